"""causal_conv and gated_delta_rule, held to the Qwen3-Next functions of the transformers library."""

import pytest
import torch
import torch.nn.functional as F
from conformance.cases import CASES, cases_of
from support import assert_verified, case, golden, spec
from support.judging import node

import graphc
from graphc.compiler.targets import NAMES, Options, get_target
from graphc.golden import interpreter, replay

KEY_HEADS, HEADS, SIZE, BLOCKS, BLOCK = 2, 4, 16, 64, 4
PARTS = [KEY_HEADS * SIZE, KEY_HEADS * SIZE, HEADS * SIZE]
TABLES = torch.randperm(BLOCKS, generator=torch.Generator().manual_seed(0)).view(2, -1)


def library():
    from transformers.models.qwen3_next import modeling_qwen3_next

    return modeling_qwen3_next


def layer(dtype="float32", *, cached=True):
    """The middle of a Qwen3-Next layer."""
    places = {"slots": ["n"], "seq_len": ["b"]} | (
        {"block_tables": ["b", "m"], "context_lens": ["b"]} if cached else {}
    )
    inputs = {"x": ["n", sum(PARTS)], "log_decay": {"shape": ["n", HEADS], "dtype": "float32"}, "beta": ["n", HEADS]}
    inputs |= {name: {"shape": shape, "dtype": "int32"} for name, shape in places.items()}
    rule = "q", "k", "v", "log_decay", "beta", "memory", *places
    nodes = [
        node("causal_conv", "x", "taps", "recent", *places, out=["mixed", "recent"], block_size=BLOCK),
        node("silu", "mixed", out="active"),
        node("split", "active", out=["flat_q", "flat_k", "flat_v"], sizes=PARTS, axis=1),
        *(node("reshape", f"flat_{name}", out=name, shape=["n", -1, SIZE]) for name in "qkv"),
        node("gated_delta_rule", *rule, out=["y", "memory"], block_size=BLOCK, normalize=True),
    ]
    state = {
        "recent": {"shape": [BLOCKS, 3, sum(PARTS)], "shard": 2},
        "memory": {"shape": [BLOCKS, HEADS, SIZE, SIZE], "dtype": "float32", "shard": 1},
    }
    weights = {"taps": {"shape": [sum(PARTS), 4], "shard": 0}}
    sections = {"dims": {"n": 11, "b": 3, "m": 5}, "inputs": inputs, "weights": weights, "state": state}
    return graphc.load(spec(nodes, dtype=dtype, **sections))


def placed(spans):
    """The inputs that put a range of each sequence's tokens in its blocks."""
    slots = [table[at // BLOCK] * BLOCK + at % BLOCK for table, span in zip(TABLES, spans, strict=True) for at in span]
    lengths = {"seq_len": [len(span) for span in spans], "context_lens": [span.stop for span in spans]}
    return {"slots": torch.stack(slots), "block_tables": TABLES} | {k: torch.tensor(v) for k, v in lengths.items()}


@pytest.mark.parametrize("runner", ["golden", "torch"])
def test_prefill_extend_and_decode_give_what_the_library_gives_for_the_whole_text(runner):
    torch.manual_seed(0)
    taps, x = torch.randn(sum(PARTS), 4) / 2, torch.randn(2, 100, sum(PARTS))
    log_decay, beta = -torch.rand(2, 100, HEADS) * torch.tensor([0.01, 0.1, 1, 5]), torch.rand(2, 100, HEADS)
    active = library().causal_conv1d_fn(x.mT, taps, activation="silu").mT
    q, k, v = (part.unflatten(2, (-1, SIZE)) for part in active.split(PARTS, 2))
    expected, _ = library().torch_chunk_gated_delta_rule(q, k, v, log_decay, beta, use_qk_l2norm_in_kernel=True)

    prefill, later = layer(cached=False), layer()
    state = {name: torch.randn(declared.type.shape) for name, declared in later.state.items()}  # left by other texts
    models = {prefill: (first := graphc.compile(prefill, "torch", {"taps": taps}))}
    models[later] = graphc.compile(later, "torch", share=first)
    for name, tensor in state.items():
        first.state[name].copy_(tensor)
    storage = first.state["memory"].data_ptr()
    done = [0, 0]
    for graph, counts in [(prefill, (70, 2)), (later, (1, 67)), (later, (5, 3)), *[(later, (1, 1))] * 5]:
        spans = [range(start, start + count) for start, count in zip(done, counts, strict=True)]
        done = [span.stop for span in spans]

        def packed(whole, spans=spans):
            return torch.cat([rows[span.start : span.stop] for rows, span in zip(whole, spans, strict=True)])

        given = {"x": packed(x), "log_decay": packed(log_decay), "beta": packed(beta), **placed(spans)}
        given = {name: given[name] for name in graph.inputs}
        if runner == "golden":
            found = golden(graph, given | state, {"taps": taps})
            state = {name: found[name] for name in state}
        else:
            found = models[graph](given)
        torch.testing.assert_close(found["y"], packed(expected), rtol=1e-4, atol=2e-6)
    assert models[later].state["memory"].data_ptr() == storage


def test_a_sequence_with_no_cached_token_starts_from_zeros_and_a_negative_slot_writes_nothing():
    graph, torch_inputs = layer(), {"x": torch.randn(5, sum(PARTS)), "log_decay": -torch.rand(5, HEADS)}
    given = torch_inputs | {"beta": torch.rand(5, HEADS), **placed([range(2), range(3)])}
    given["slots"][-1] = -1
    state = {name: torch.randn(declared.type.shape) for name, declared in graph.state.items()}
    found = golden(graph, given | state)
    torch.testing.assert_close(found["y"], golden(graph, given)["y"])
    for name, before in state.items():
        assert (found[name] != before).flatten(1).any(1).nonzero().flatten().tolist() == [TABLES[0, 0]]
    assert_verified(graphc.verify(graph, "torch", inputs=given | state).results[0])
    with pytest.raises(graphc.GraphcError, match="must count the 3 new tokens"):
        golden(graph, given | {"context_lens": torch.tensor([2, 2])})


def test_the_golden_holds_only_the_entries_that_were_written():
    graph = layer()
    tensors = golden(graph)
    written = [held for value, held in interpreter.run(graph, tensors, graph.dims) if value.state]
    assert [len(held.rows) for held in written] == [3 * 3, 3 * HEADS]
    assert all(held.base is tensors[name] for held, name in zip(written, graph.state, strict=True))


def rule_alone(dtype, kind, seed=0, tokens=150, size=32):
    """One node, and data of a kind that strains a kernel."""
    torch.manual_seed(seed)
    q, k, v = (torch.randn(tokens, 4, size) for _ in range(3))
    log_decay, beta = -torch.rand(tokens, 4) * torch.tensor([0, 0.02, 0.3, 2]), torch.rand(tokens, 4)
    if kind == "alike keys":
        q, k, v = (x * 0.1 + common for x, common in zip((q, k, v), (k[0], k[0], v[0]), strict=True))
    elif kind == "strong decay":
        log_decay = log_decay - 100 * (torch.rand(tokens, 4) < 0.3)
    elif kind == "outliers":
        v[:, :, 3] *= 300
        v[70] *= 30
        k[:, :, 5] *= 30
    narrow = getattr(torch, dtype)
    given = {"q": q.to(narrow), "k": k.to(narrow), "v": v.to(narrow), "log_decay": log_decay, "beta": beta.to(narrow)}
    given |= {"slots": torch.arange(tokens), "seq_len": torch.tensor([tokens])}
    inputs = {name: {"shape": list(x.shape), "dtype": str(x.dtype)} for name, x in given.items()}
    names = *list(given)[:5], "memory", "slots", "seq_len"
    nodes = [node("gated_delta_rule", *names, out=["y", "memory"], block_size=tokens, normalize=True)]
    state = {"memory": {"shape": [1, 4, size, size], "dtype": "float32"}}
    return graphc.load(spec(nodes, dtype=dtype, inputs=inputs, state=state)), given


def with_narrow_factors(q, k, v, log_decay, beta, **_):
    """As the GPU kernels work: in chunks, with float32 sums of factors that are rounded to the dtype of q."""

    def narrow(x):
        return x.to(v.dtype).float()

    unit_q, unit_k = (narrow(F.normalize(x.float(), dim=-1)) for x in (q, k))
    given = unit_q, unit_k, v.float(), log_decay[..., None], beta.float()[..., None]
    state, parts = torch.zeros(v.shape[2], k.shape[3], v.shape[3]), []
    for queries, keys, values, decays, rates in zip(*(x[0].transpose(0, 1).split(64, 1) for x in given), strict=True):
        total = decays.cumsum(1)
        between = (total - total.mT).tril().exp().tril()
        system = (narrow(rates * keys) @ keys.mT * between).tril(-1) + torch.eye(total.shape[1])
        inverse = narrow(system.double().inverse())
        new, old = (narrow(inverse @ narrow(rates * x)) for x in (values, keys * total.exp()))
        changes = new - old @ narrow(state)
        parts.append(queries @ narrow(state) * total.exp() + narrow(queries @ keys.mT * between) @ narrow(changes))
        state = state * total[:, -1:].exp() + keys.mT @ narrow(changes * (total[:, -1:] - total).exp())
    return (torch.cat(parts, 1).transpose(0, 1)[None] * k.shape[3] ** -0.5).to(v.dtype), state[None]


@pytest.mark.parametrize("kind", ["plain", "alike keys", "strong decay", "outliers"])
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [("torch_chunk_gated_delta_rule", "float32"), ("torch_recurrent_gated_delta_rule", "float32"), ("", "bfloat16")],
)
def test_dumps_of_honest_kernels_pass(kernel, dtype, kind):
    graph, given = rule_alone(dtype, kind)
    run = getattr(library(), kernel) if kernel else with_narrow_factors
    y, state = run(*(x[None] for x in list(given.values())[:5]), output_final_state=True, use_qk_l2norm_in_kernel=True)
    assert_verified(graphc.verify(graph, inputs=given, against={"y": y[0], "memory": state}).results[0])


@pytest.mark.parametrize("dtype", ["float32", case("bfloat16", slow=True)])
@pytest.mark.parametrize("name", [*cases_of("causal_conv")[:2], *cases_of("gated_delta_rule")])
def test_each_known_mistake_fails_and_is_named(name, dtype):
    graph = graphc.load(CASES[name], dtype=dtype)
    torch.manual_seed(0)
    (only,), ((state, declared),) = graph.nodes, graph.state.items()
    tensors = golden(graph) | {state: torch.randn(declared.type.shape).to(getattr(torch, declared.type.dtype))}
    given = {key: tensors[key] for key in (*graph.inputs, state)}
    for mistake in replay.mistakes_of(only, graph.dims):
        y, after = replay.apply(only, interpreter.operands_of(only, tensors), graph.dims, mistake, exact=True)
        dump = {"y0": interpreter.dense(y, graph.dtype), state: interpreter.dense(after, declared.type.dtype)}
        result = graphc.verify(graph, inputs=given, against=dump).to_dict()["results"][0]
        assert not result["passed"] and result["cause"] == f"the values match a run with {mistake.says}"


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_layer_verifies_on_sample_data(dtype):
    assert_verified(graphc.verify(layer(dtype), "torch").results[0])


@pytest.mark.slow
def test_ranks_divide_the_channels_and_the_heads():
    assert_verified(graphc.verify(layer(), "torch", tensor_parallel=2).results[0])


@pytest.mark.parametrize("target", [name for name in NAMES if name != "torch"])
@pytest.mark.parametrize("op", ["causal_conv", "gated_delta_rule"])
def test_the_other_targets_refuse_and_give_a_way_out(target, op):
    with pytest.raises(graphc.UnsupportedError, match=f"has no {op}; .*(the torch|another) target"):
        get_target(target).generate(graphc.load(CASES[cases_of(op)[0]], dtype="float16"), Options())
