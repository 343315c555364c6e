"""Windows, soft caps, sinks, chunks and latent caches: against the transformers library, and against one another."""

import importlib
from types import SimpleNamespace

import pytest
import torch
from conformance.cases import CASES, cases_of
from support import case, golden, sampled, spec

import graphc
from graphc.golden import interpreter
from graphc.golden.sample import Sampler

LIMITS = {"window": 5, "softcap": 2.5}


def normal(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]


def graph_of(op, tensors, outputs=("y",), **attributes):
    inputs = {name: {"shape": list(x.shape), "dtype": str(x.dtype)[6:]} for name, x in tensors.items()}
    node = {"op": op, "in": list(tensors), "out": list(outputs), **attributes}
    return graphc.load(spec([node], outputs, inputs=inputs))


def run(op, tensors, **attributes):
    return golden(graph_of(op, tensors, **attributes), tensors)["y"]


def library(family):
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def assert_near(actual, expected):
    """The library computes parts in float32."""
    torch.testing.assert_close(actual, expected.double(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_attention_is_the_librarys(family):
    masks = importlib.import_module("transformers.masking_utils")
    q, k, v, sinks = normal((12, 4, 8), (12, 2, 8), (12, 2, 6), (4,))
    places = torch.arange(12)
    seen = masks.sliding_window_causal_mask_function(5)(0, 0, places[:, None], places)
    layer = SimpleNamespace(num_key_value_groups=2, sinks=sinks, training=False, head_dim=8)
    cap, extra = ({"softcap": 2.5}, {}) if family == "gemma2" else ({}, {"sinks": sinks})
    by_head = (x.transpose(0, 1)[None] for x in (q, k, v))
    bias = torch.where(seen, 0, -torch.inf)[None, None]
    expected, _ = library(family).eager_attention_forward(layer, *by_head, bias, scaling=0.7, **cap)
    tensors = {"q": q, "k": k, "v": v, "seq_len": torch.tensor([12]), **extra}
    assert_near(run("attention", tensors, causal=True, scale=0.7, window=5, **cap), expected[0])


def test_partial_rope_is_the_librarys():
    q, k, angles = normal((5, 2, 10), (5, 1, 10), (5, 2))
    tensors = {"q": q, "k": k, "cos": angles.repeat(1, 2).cos(), "sin": angles.repeat(1, 2).sin()}
    expected = library("gpt_neox").apply_rotary_pos_emb(*tensors.values(), unsqueeze_dim=1)
    actual = golden(graph_of("rope", tensors, ("y", "z")), tensors)
    assert_near(torch.cat([actual["y"], actual["z"]], 1), torch.cat(expected, 1))


def test_a_gain_of_one_plus_the_weight_is_the_librarys():
    x, weight = normal((3, 8), (8,))
    norm = library("gemma2").Gemma2RMSNorm(8, eps=0.1)
    norm.weight.data = weight
    assert_near(run("rms_norm", {"x": x, "weight": weight}, eps=0.1, plus_one=True), norm(x).detach())


def paged(lengths, *packed):
    """Caches in blocks of 4 that hold the packed rows, then the tables and lengths. All else is NaN or out of range."""
    counts = [-(-length // 4) for length in lengths]
    blocks = torch.randperm(sum(counts) + 1, generator=torch.Generator().manual_seed(0))[1:].split(counts)
    slots = torch.cat(
        [(own[:, None] * 4 + torch.arange(4)).flatten()[:n] for own, n in zip(blocks, lengths, strict=True)]
    )
    caches = [x.new_full((4 * sum(counts) + 4, *x.shape[1:]), torch.nan).index_copy(0, slots, x) for x in packed]
    tables = torch.nn.utils.rnn.pad_sequence(blocks, batch_first=True, padding_value=-1)
    return *(cache.unflatten(0, (-1, 4)) for cache in caches), tables, torch.tensor(lengths)


def last_rows(x, lengths, new):
    return torch.cat([own[-count:] for own, count in zip(x.split(lengths), new, strict=True)])


def chunk(op, lengths, new):
    """The operands for the last tokens of each sequence, and those rows of attention over the whole sequences."""
    tokens, is_latent = sum(lengths), op == "latent_attention"
    q, k, v, sinks = normal((tokens, 4, 8), (tokens, 1 if is_latent else 2, 8), (tokens, 2, 6), (4,))
    v, extra, options = (k[..., :6], {}, {}) if is_latent else (v, {"sinks": sinks}, LIMITS)
    whole = run("attention", {"q": q, "k": k, "v": v, "n": torch.tensor(lengths), **extra}, causal=True, **options)
    *caches, tables, context = paged(lengths, *([k] if is_latent else [k, v]))
    tensors = {"q": last_rows(q, lengths, new), **dict(zip(("keys", "values"), caches, strict=False))}
    tensors |= {"tables": tables, "context_lens": context, **({"seq_len": torch.tensor(new)} if max(new) > 1 else {})}
    tensors |= extra
    graph = graph_of(op, tensors, **({"value_size": 6} if is_latent else options))
    return graph, tensors, last_rows(whole, lengths, new)


CHUNKS = [
    ("extend_attention", [14, 3, 9], [4, 3, 1]),
    ("paged_attention", [14, 3, 9], [1, 1, 1]),
    ("latent_attention", [14, 3, 9], [4, 3, 1]),
    ("latent_attention", [14, 3, 9], [1, 1, 1]),
    ("extend_attention", [290, 7], [270, 2]),  # more queries than torch takes in one block
]


@pytest.mark.parametrize(("op", "lengths", "new"), CHUNKS)
@pytest.mark.parametrize(
    "target",
    [case(name, slow=name in ("tensorflow", "relay")) for name in (None, "torch", "onnx", "tensorflow", "relay")],
)
def test_new_tokens_over_a_cache_give_the_rows_of_the_whole_sequence(target, op, lengths, new):
    graph, tensors, expected = chunk(op, lengths, new)
    actual = graphc.compile(graph, target)(tensors) if target else golden(graph, tensors)
    torch.testing.assert_close(actual["y"], expected)


def test_a_context_that_does_not_count_the_new_tokens_is_refused():
    graph, tensors, _ = chunk(*CHUNKS[0])
    tensors["context_lens"] = torch.tensor([14, 2, 9])
    with pytest.raises(graphc.GraphcError, match=r"'context_lens'.* holds 2, but must count the 3 new tokens"):
        graphc.compile(graph, "torch")(tensors)


def test_inf_means_no_window_and_no_cap():
    graph, tensors, _ = chunk(*CHUNKS[0])
    plain, unlimited = (graph_of("extend_attention", tensors, **a) for a in ({}, {"window": "inf", "softcap": "inf"}))
    assert graph.nodes[0].op != plain.nodes[0].op == unlimited.nodes[0].op


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("tokens", [3, 11, 24])
def test_sample_data_puts_a_chunk_at_the_end_of_its_context(tokens, ragged):
    write = {"op": "latent_write", "in": ["x", "cache", "slots"], "out": "cache"}
    attend = {"op": "latent_attention", "in": ["x", "cache", "tables", "context", "new"], "out": "y", "value_size": 2}
    integers = {"slots": [tokens], "tables": [3, 2], "context": [3], "new": [3]}
    inputs = {"x": [tokens, 1, 4], **{name: {"shape": shape, "dtype": "int32"} for name, shape in integers.items()}}
    graph = graphc.load(spec([write, attend], inputs=inputs, state={"cache": [6, 4, 1, 4]}))
    given = {name: x.tolist() for name, x in Sampler(graph, 0).inputs({}, ragged=ragged).items()}
    rows = list(zip(given["tables"], given["context"], given["new"], strict=True))
    assert sum(given["new"]) == tokens and all(1 <= new <= context <= 8 for _, context, new in rows)
    assert given["slots"] == [table[i // 4] * 4 + i % 4 for table, end, new in rows for i in range(end - new, end)]


def find(op, word):
    return CASES[next(name for name in cases_of(op) if word in name)]


@pytest.mark.parametrize(
    ("op", "word", "says"),
    [
        ("attention", "softcap", "the sliding window one key too long"),
        ("attention", "softcap", "the soft cap left out"),
        ("paged_attention", "softcap", "the sinks ignored"),
        ("extend_attention", "softcap", "the sliding window ignored"),
        ("extend_attention", "softcap", "the cached prefix ignored"),
        ("extend_attention", "softcap", "the causal mask counted from the top left"),
        ("latent_attention", "scale", "the columns after the value left out of the key"),
        ("rope", "[n,4,32]", "the last columns of each head rotated"),
        ("rms_norm", "plus_one", "without the 1"),
    ],
)
def test_a_mistake_fails_in_bfloat16_and_is_named(op, word, says):
    graph = graphc.load(find(op, word), dtype="bfloat16")
    (node,), (inputs, weights) = graph.nodes, sampled(graph)
    (mistake,) = (each for each in node.op.mistakes(*node.input_types) if says in each.says)
    operands = interpreter.prepare(node, interpreter.operands_of(node, inputs | weights), torch.float64)
    wrong = interpreter.evaluate(node, operands, graph.dims, torch.float64, mistake.compute)
    against = {value.name: x.bfloat16() for value, x in zip(node.outputs, wrong, strict=True)}
    report = graphc.verify(graph, inputs=inputs, weights=weights or None, against=against)
    assert not report.passed and says in str(report)


@pytest.mark.parametrize("op", ["attention", "extend_attention"])
def test_gradients_pass_through_a_cap_and_reach_the_sinks(op):
    report = graphc.verify(graphc.load(find(op, "softcap")), ["torch"], grad=True)
    assert report.passed, str(report)
