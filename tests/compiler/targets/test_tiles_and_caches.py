"""Packed attention in tiles, and caches of which only some blocks are copied: on onnx, tensorflow and relay."""

import json

import onnx
import pytest
import torch
from support import assert_verified, case, golden, spec

import graphc
from graphc.compiler.targets import Options
from graphc.runtimes.backends.base import import_artifact

BUILDS = {
    "opset17": ("onnx", {}),
    "opset23": ("onnx", {"opset": 23}),
    "static": ("onnx", {"static_shapes": True}),
    "tensorflow": ("tensorflow", {}),
    "xla": ("tensorflow", {"xla": True}),
    "relay": ("relay", {}),
}
FORMS = {
    "both_ways": {},
    "causal": {"causal": True},
    "window": {"causal": True, "window": 70},
    "capped": {"causal": True, "softcap": 3},
}
LENGTHS = [3, 127, 127, 1, 128, 300, 90, 129, 256, 5, 127, 1]
"""Short and long sequences, in each order, and ends on both sides of a tile's edge."""


def integers(*shape):
    return {"shape": list(shape), "dtype": "int32"}


def packed(form):
    inputs = {"q": ["n", 4, 8], "k": ["n", 2, 8], "v": ["n", 2, 4], "lengths": integers("b")}
    inputs |= {"sinks": [4]} if form == "capped" else {}
    node = {"op": "attention", "in": list(inputs), "out": "y", **FORMS[form]}
    return spec([node], inputs=inputs, dims={"n": sum(LENGTHS), "b": len(LENGTHS)})


def inputs_of(form, lengths):
    torch.manual_seed(0)
    shapes = {"q": (sum(lengths), 4, 8), "k": (sum(lengths), 2, 8), "v": (sum(lengths), 2, 4)}
    shapes |= {"sinks": (4,)} if form == "capped" else {}
    return {name: torch.randn(shape) for name, shape in shapes.items()} | {"lengths": torch.tensor(lengths).int()}


@pytest.mark.parametrize(
    ("build", "form"),
    [
        case(build, form, slow=build in ("xla", "static") or (build == "relay" and form != "both_ways"))
        for build in BUILDS
        for form in FORMS
    ],
)
def test_mixed_lengths_match_the_golden(build, form):
    (target, options), graph = BUILDS[build], graphc.load(packed(form))
    model = graphc.compile(graph, target, options=options)
    for lengths in (LENGTHS, LENGTHS[::-1], *([[1], [2] * 200, [700]] if target != "relay" else [])):
        inputs = inputs_of(form, lengths)
        torch.testing.assert_close(model(**inputs)["y"], golden(graph, inputs)["y"].float())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@pytest.mark.parametrize("build", BUILDS)
def test_other_dtypes_verify(verify_on, build, dtype):
    (target, settings), inputs = BUILDS[build], inputs_of("causal", LENGTHS)
    graph = graphc.load(packed("causal"), dtype=dtype)
    assert_verified(verify_on(target, graph, inputs=inputs, options=Options(settings=settings)))


def test_the_scores_of_ten_sequences_are_ten_times_those_of_one(tmp_path):
    import onnxruntime

    model = onnx.load(graphc.build(packed("both_ways"), "onnx", tmp_path) / "model.onnx")
    (softmax,) = (node for node in model.graph.node if node.op_type == "Softmax")
    model.graph.output.add(name=softmax.output[0])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    one, ten = (
        session.run(softmax.output, {name: x.numpy() for name, x in inputs_of("both_ways", [512] * n).items()})[0].size
        for n in (1, 10)
    )
    assert (one, ten) == (4 * 512 * 512, 10 * 4 * 512 * 512)


@pytest.mark.parametrize("static", [True, False])
def test_static_shapes_follow_from_the_shapes_of_the_inputs(tmp_path, static):
    source = packed("causal")
    source = json.loads(json.dumps(source | {"dims": {}}).replace('"n"', "300").replace('"b"', "3"))
    model = onnx.load(graphc.build(source, "onnx", tmp_path, options={"static_shapes": static}) / "model.onnx")
    sizes = [size for value in model.graph.value_info for size in value.type.tensor_type.shape.dim]
    assert all(size.HasField("dim_value") for size in sizes) == static


def step(*more, outputs=("y",), tables="tables"):
    x, cache = [2, 2, 8], [6, 4, 2, 8]
    return spec(
        [
            *more,
            {"op": "cache_write", "in": ["k", "v", "keys", "values", "slots"], "out": ["keys", "values"]},
            {"op": "paged_attention", "in": ["q", "keys", "values", tables, "lengths"], "out": "y"},
        ],
        outputs,
        inputs={"q": x, "k": x, "v": x, "slots": integers(2), "tables": integers(2, 2), "lengths": integers(2)},
        state={"keys": cache, "values": cache},
    )


READS_ALL = step({"op": "sum", "in": ["keys"], "out": "total", "axes": [0]}, outputs=("y", "total"))
COMPUTES_TABLES = step({"op": "identity", "in": ["tables"], "out": "own"}, tables="own")


@pytest.mark.parametrize(
    ("source", "paged"), [(step(), ["keys", "values"]), (READS_ALL, ["values"]), (COMPUTES_TABLES, [])]
)
def test_only_a_cache_that_inputs_address_is_copied_in_part(tmp_path, source, paged):
    manifest = json.loads((graphc.build(source, "tensorflow", tmp_path) / "manifest.json").read_text())
    assert manifest.get("paged", {}) == {name: {"tables": ["tables"], "slots": ["slots"]} for name in paged}


@pytest.mark.parametrize(("source", "in_place"), [(step(), {"keys", "values"}), (READS_ALL, {"values"})])
def test_onnx_writes_a_cache_in_place_unless_its_old_value_is_read(tmp_path, source, in_place):
    assert import_artifact(graphc.build(source, "onnx", tmp_path)).export({}).in_place == in_place


@pytest.mark.parametrize(
    ("build", "dtype", "source"),
    [
        case(build, dtype, source, slow=build == "xla" or dtype != "float32" or (build, source) == ("relay", "all"))
        for build in ("opset17", "tensorflow", "xla", "relay")
        for dtype in ("float32", "float16", "bfloat16")
        for source in ("blocks", "all")
    ],
)
def test_the_callers_changes_to_a_cache_are_seen_and_kept(build, dtype, source):
    (target, options), graph = BUILDS[build], graphc.load(step() if source == "blocks" else READS_ALL, dtype=dtype)
    model, reference = graphc.compile(graph, target, options=options), graphc.compile(graph, "torch")
    torch.manual_seed(0)
    for slots, tables, lengths in (
        ([21, 2], [[3, 5], [0, -1]], [6, 3]),
        ([-1, 7], [[3, 5], [1, 99]], [6, 4]),
        ([16, -1], [[2, 5], [1, 0]], [8, 1]),
    ):
        for name, cache in model.state.items():
            reference.state[name].copy_(cache.copy_(torch.randint(-2, 3, cache.shape)))
        inputs = {name: torch.randint(-2, 3, (2, 2, 8)).to(cache.dtype) for name in "qkv"}
        inputs |= {"slots": slots, "tables": tables, "lengths": lengths}
        eps = torch.finfo(cache.dtype).eps
        torch.testing.assert_close(dict(model(**inputs)), dict(reference(**inputs)), rtol=0, atol=8 * eps)
        torch.testing.assert_close(dict(model.state), dict(reference.state), rtol=0, atol=0)
