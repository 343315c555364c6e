"""`--precision`: which nodes and tensors change their dtype, and that the result computes what plain torch does."""

import pytest
import torch
from conformance.cases import CASES
from support import SMALL, assert_verified, case, golden, sampled, spec
from support.graph_check import Checker

import graphc
from graphc.compiler.parallel import on_ranks
from graphc.compiler.spec.writer import as_spec
from graphc.compiler.targets import NAMES
from graphc.compiler.targets.codegen.outline import Call, outline

LLAMA = {**SMALL["llama_prefill"], "depth": 3, "blocks": 2}
STREAM = "layers.*.attention_in,layers.*.residual,layers.*.mlp_in,layers.*.mlp_out,layers.*.y,normed"


def node(op, out, *operands, **attributes):
    return {"op": op, "in": list(operands), "out": out, **attributes}


def half(nodes, precision, outputs=("y",), **sections):
    return graphc.load(spec(nodes, outputs, dtype="float16", **{"inputs": {"x": [4]}, **sections}), precision=precision)


def dtypes(graph):
    values = (*graph.computed(), *(each.value for each in graph.declarations().values()))
    return {value.name: value.dtype for value in values}


def run(graph, x, weights=None):
    return graphc.compile(graph, "torch", weights)(x=x)["y"]


def test_a_large_value_stays_wide_between_matching_nodes_and_the_signature_stays():
    nodes = [node("mul", "square", "x", "x"), node("sqrt", "y", "square")]
    x = torch.tensor([3.0, 300, 2000, 60000]).half()
    y = run(half(nodes, ["square=float32", "y=fp32"]), x)
    assert y.dtype == torch.float16 and torch.equal(y, x)
    assert run(half(nodes, {"square": torch.float32}), x).isinf().tolist() == [False, True, True, True]


def test_a_weight_of_matching_nodes_never_passes_through_the_narrow_dtype():
    nodes = [
        node("reshape", "moved", "tiny", shape=[1, 4]),
        node("mul", "a", "x", "huge"),
        node("mul", "b", "a", "moved"),
        node("mul", "c", "b", "shared"),
        node("add", "y", "c", "shared"),
    ]
    graph = half(nodes, "a,b,c=float32", weights={"huge": [4], "tiny": [4], "shared": [4]})
    weights = {"huge": torch.full([4], 2.0**30), "tiny": torch.full([4], 2.0**-30), "shared": torch.full([4], 2.0)}
    assert run(graph, torch.arange(4), weights).tolist() == [[2, 4, 6, 8]]
    assert dtypes(graph)["shared"] == "float16"


def test_tied_weights_keep_one_dtype():
    weights = {name: {"shape": [4], "from": "w"} for name in "uv"}
    nodes = [node("mul", "a", "x", "u"), node("add", "y", "a", "v")]
    for pattern, dtype in (("a", "float16"), ("*", "float32")):
        graph = half(nodes, {pattern: "float32"}, weights=weights)
        assert dtypes(graph)["u"] == dtypes(graph)["v"] == dtype
        assert run(graph, torch.ones(4), {"w": torch.arange(4)}).tolist() == [0, 2, 4, 6]


def test_numbers_and_constants_are_rounded_once_from_what_the_spec_says():
    nodes = [
        node("constant", "tiny", value=[1e-9, 2e-9, 3e-9, 4e-9]),
        node("mul", "a", "x", 1e-9),
        node("div", "y", "a", "tiny"),
    ]
    assert run(half(nodes, "a,y=float32"), torch.full([4], 12)).tolist() == [12, 6, 4, 3]


def test_a_later_pattern_wins_and_a_broad_one_leaves_the_wide_tables_wide():
    found = dtypes(graphc.load("llama_prefill", LLAMA, precision=["*=bfloat16", "layers.1.gated=float32"]))
    assert found["layers.0.gated"] == found["embed"] == "bfloat16" and found["layers.1.gated"] == "float32"
    assert found["rope.angles"] == found["cos"] == "float32"
    assert dtypes(graphc.load("llama_prefill", LLAMA, precision="rope.angles=float16"))["rope.angles"] == "float16"


def test_the_sample_data_and_the_names_do_not_change():
    plain, mixed = (graphc.load("llama_prefill", LLAMA, precision=p) for p in (None, "layers.*.attended=float32"))
    assert plain.tensor_names() < mixed.tensor_names() and plain.spec_hash != mixed.spec_hash
    torch.testing.assert_close(sampled(plain), sampled(mixed), rtol=0, atol=0)


def test_a_dump_of_the_named_tensors_alone_is_judged_in_the_new_dtype():
    graph = graphc.load("llama_prefill", LLAMA, precision="layers.*.mlp_out=bfloat16")
    names = {value.name for value in graph.unmixed.computed()} | set(graph.state)
    dump = {name: tensor for name, tensor in golden(graph).items() if name in names}
    assert dump["layers.1.mlp_out"].dtype == torch.bfloat16
    assert graphc.verify(graph, against=dump).passed
    assert graphc.verify(graph, against=dump, nodes="layers.1.mlp_out").passed
    assert graphc.verify(graph.unmixed, against=dump).results[0].first_bad_node == "layers.0.mlp_out"


def loops(graph):
    return [len(step.iterations) for step in outline(graph)[-1].body if isinstance(step, Call) and step.iterations]


@pytest.mark.parametrize("pattern", ["layers", "layers.*.mlp_out", "layers.*.y", "embedded", "*", STREAM])
def test_a_repeat_stays_one_loop_when_all_rounds_match(pattern):
    assert loops(graphc.load("llama_prefill", LLAMA, precision={pattern: "bfloat16"})) == [3]


def repeated(precision):
    step = {"inputs": {"h": [4]}, "weights": {"w": [4]}, "outputs": ["z"]}
    step["nodes"] = [node("mul", "a", "h", "w"), node("add", "z", "a", "h")]
    nodes = [{"call": "step", "name": "steps", "repeat": 4, "in": "x", "out": "y"}]
    return half(nodes, precision, graphs={"step": step})


@pytest.mark.parametrize(("pattern", "wide", "rounds"), [("steps", range(4), [4]), ("steps.1", [1], [1, 1, 1, 1])])
def test_the_rounds_that_match_are_those_that_run_wide(pattern, wide, rounds):
    graph, generator = repeated({pattern: "float32"}), torch.Generator().manual_seed(0)
    weights = {f"steps.{i}.w": torch.randn(4, generator=generator) for i in range(4)}
    h = x = torch.randn(4, generator=generator).half()
    for i, w in enumerate(weights.values()):
        h, w = (each.to(torch.float32 if i in wide else torch.float16) for each in (h, w))
        h = h * w + h
    assert torch.equal(run(graph, x, weights), h.half()) and loops(graph) == rounds


def test_a_cache_follows_its_writer_so_that_prefill_and_decode_share_it():
    for pattern, dtype in (("layers.*.cache_write", "bfloat16"), ("layers.*.attended", "float16")):
        for name in ("llama_prefill", "llama_decode"):
            graph = graphc.load(name, SMALL[name], precision={pattern: "bfloat16"})
            assert {state.type.dtype for state in graph.state.values()} == {dtype}


def test_state_with_writers_that_differ_keeps_its_dtype():
    nodes = [node("add", "total", "total", "x", name="first"), node("add", "total", "total", "x", name="second")]
    for pattern, expected in (("first", 2048), ("first,second", 2050)):
        model = graphc.compile(half(nodes, {pattern: "float32"}, (), state={"total": [4]}), "torch")
        model.state["total"].fill_(2048)
        model(x=torch.ones(4))
        assert model.state["total"].tolist() == [expected] * 4


@pytest.mark.parametrize(
    ("precision", "message"),
    [
        ("layers.*.mlp_ot=bfloat16", "no node of llama_prefill matches 'layers.\\*.mlp_ot'; did you mean"),
        ("normed,nothing=bfloat16", "matches 'nothing'"),
        ("layers.0.q=float32", "is a tensor, which the node 'layers.0.qkv_split' writes"),
        ("normed", "PATTERN=DTYPE"),
        ("=float32", "PATTERN=DTYPE"),
        (3, "PATTERN=DTYPE"),
        ("normed=bfloat", "did you mean 'bfloat16'"),
        ({"normed": "int8"}, "must be a float dtype"),
    ],
)
def test_a_bad_precision_is_refused(precision, message):
    with pytest.raises(graphc.GraphcError, match=message):
        graphc.load("llama_prefill", LLAMA, precision=precision)


def test_a_number_that_overflows_the_new_dtype_is_refused_at_its_node():
    with pytest.raises(graphc.GraphcError, match=r"where 'y': .* overflows float16"):
        nodes = [node("less", "negative", "x", 0), node("where", "y", "negative", "x", 1e6)]
        graphc.load(spec(nodes, inputs={"x": [4]}), precision="y=float16")


def test_the_end_of_a_dtype_follows_a_narrower_node_and_stays_in_a_wider_one():
    fill = [node("less", "negative", "x", 0), node("where", "y", "negative", "lowest", "x")]
    narrowed = graphc.load(spec(fill, inputs={"x": [4]}), precision="y=float16")
    assert run(narrowed, torch.arange(4) - 1).tolist() == [-65504, 0, 1, 2]
    bounded = [node("mul", "big", "x", 30000), node("minimum", "y", "big", 65504)]
    assert run(half(bounded, "big,y=float32"), torch.arange(4)).tolist() == [0, 30000, 60000, 65504]


def test_a_number_that_overflows_the_default_dtype_needs_a_wider_node():
    nodes = [node("constant", "big", value=[1e6] * 4), node("less", "small", "x", 2)]
    nodes += [node("where", "a", "small", 0, 2e6), node("div", "y", "a", "big")]
    assert run(half(nodes, "a,y=float32"), torch.arange(4)).tolist() == [0, 0, 2, 2]
    for precision, refused in (("y=float32", "where 'a'"), ("a=float32", "constant 'big'")):
        with pytest.raises(graphc.GraphcError, match=f"{refused}: .* overflows float16"):
            half(nodes, precision)


def test_a_target_that_lacks_the_dtype_says_so(command):
    shown = command("check", "llama_layer", "-t", "atb", "--precision", "*=float32", status=2)
    assert "ATB has no float32" in shown and "with --precision" in shown


def test_every_case_of_every_op_stays_well_typed_and_can_be_written_as_a_spec():
    for each in CASES.values():
        plain = graphc.load(each, dtype="float16")
        if any(value.dtype.is_float for value in plain.computed()):
            graph = graphc.load(each, dtype="float16", precision="*=float64")
            Checker(graph)
            again = graphc.load(as_spec(graph, graph.dims, free=False))
            assert all(dtypes(again)[v.name] == v.dtype for v in graph.computed() if not v.state)


@pytest.mark.parametrize("target", [case(name, slow=name != "atb") for name in NAMES if name != "relay"])
def test_a_mixed_decoder_verifies(verify_on, target):
    precision = [f"{STREAM},layers.1.attended=bfloat16", "layers.0.cache_write=bfloat16", "layers.0.y=float32"]
    assert_verified(verify_on(target, graphc.load("llama_decode", SMALL["llama_decode"], precision=precision)))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["torch", "atb"])
@pytest.mark.parametrize("pattern", [STREAM, "layers.*.qkv,layers.*.gate_up_split,logits", "layers.1"])
def test_it_verifies_on_two_ranks(verify_on, target, pattern):
    graph = graphc.load("llama_prefill", SMALL["llama_prefill"], precision={pattern: "bfloat16"})
    assert_verified(verify_on(target, on_ranks(graph, 2)))


@pytest.mark.slow
def test_gradients_pass_through_the_casts(verify_on):
    result = verify_on("torch", repeated("steps.*.a=float32"), grad=True)
    assert_verified(result)
    assert len(result.gradients) == 5
