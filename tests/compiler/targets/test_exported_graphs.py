"""Graphs that the one-node cases do not reach: layouts, state, unusual dtypes and unusual names."""

import pytest
from support import assert_verified, case, spec

import graphc
from graphc.compiler.targets import Options

BUILDS = {
    "opset17": ("onnx", {}),
    "opset23": ("onnx", {"opset": 23}),
    "session": ("tensorflow", {}),
    "xla": ("tensorflow", {"xla": True}),
}


def node(op, inputs, out, **attributes):
    return {"op": op, "in": inputs.split(), "out": out.split(), **attributes}


def graph_of(nodes, **sections):
    """Every tensor that no node reads is an output."""
    read = {name for step in nodes for name in step["in"]} | set(sections.get("state", ()))
    return spec(nodes, [name for step in nodes for name in step["out"] if name not in read], **sections)


IMAGES = graph_of(
    [
        node("transpose", "pixels", "x", perm=[0, 3, 1, 2]),
        node("conv2d", "x w", "a", padding=1),
        node("batch_norm", "a gain bias mean var", "normed"),
        node("conv2d", "normed grouped bias", "b", groups=2, padding=2, dilation=2),
        node("conv2d", "b depthwise bias", "c", groups=4, stride=[1, 2], padding=1),
        node("add", "b other", "mixed"),
        node("mul", "mixed row", "scaled"),
        node("split", "scaled", "left right", axis=1, sizes=[1, 3]),
        node("concat", "right a left", "joined", axis=1),
        node("slice", "joined", "rows", axis=2, start=1, step=2),
        node("pad", "rows", "padded", pads=[[0, 0], [1, 0], [0, 2], [1, 1]]),
        node("softmax", "padded", "shares", axis=1),
        node("transpose", "shares", "turned", perm=[0, 3, 2, 1]),
        node("mean", "c", "pooled", axes=[2, 3]),
        node("max", "c", "by_row", axes=[3]),
        node("sum", "c", "kept", axes=[1], keepdims=True),
        node("argmax", "c", "classes", axis=1),
        node("flatten", "c", "flat"),
        node("linear", "flat dense", "logits"),
        node("matmul", "flat by_column", "product"),
    ],
    dims={"n": 2},
    inputs={"pixels": ["n", 5, 6, 3], "other": ["n", 4, 5, 6]},
    weights={
        "w": [4, 3, 3, 3],
        "grouped": [4, 2, 3, 3],
        "depthwise": [4, 1, 3, 3],
        "row": [6],
        "gain": [4],
        "bias": [4],
        "mean": [4],
        "var": [4],
        "dense": [7, 60],
        "by_column": [60, 2],
    },
)

STATE = graph_of(
    [
        node("identity", "total", "before"),
        node("add", "total x", "total"),
        node("identity", "x", "latest"),
        node("mul", "total fixed", "after"),
        node("paged_attention", "q keys values tables lengths", "stale"),
        node("cache_write", "q q keys values slots", "keys values"),
        node("paged_attention", "q keys values tables lengths", "fresh"),
        node("sum", "values", "whole", axes=[0]),
    ],
    dims={"n": 2},
    inputs={
        "x": [3],
        "q": ["n", 1, 4],
        "tables": {"shape": ["n", 2], "dtype": "int32"},
        **{name: {"shape": ["n"], "dtype": "int32"} for name in ("lengths", "slots")},
    },
    state={"total": [3], "latest": [3], "fixed": [3], "unused": [2], "keys": [9, 2, 1, 4], "values": [9, 2, 1, 4]},
)

LONG_SUMS = graph_of(
    [
        node("matmul", "a b", "batched"),
        node("linear", "a w", "flat"),
        node("matmul", "w v", "vector"),
        node("conv2d", "image filters", "convolved"),
        node("mean", "w", "mean", axes=[1]),
        node("less", "flat vector", "below"),
    ],
    inputs={"a": [2, 9, 4096], "b": [2, 4096, 9], "v": [4096], "image": [1, 256, 4, 4]},
    weights={"w": [9, 4096], "filters": [8, 256, 3, 3]},
)

NAMES = spec(
    [
        node("add", "=cmd() _x", "größe"),
        node("mul", "größe tf", "gr__e"),
        node("neg", "gr__e", "saved_model/updated"),
        node("add", "s saved_model/updated", "s"),
        node("abs", "s", "s.next"),
        node("relu", "s.next", 'ops"""'),
    ],
    ["größe", "gr__e", "saved_model/updated", "s.next", 'ops"""', "_x", "tf"],
    dims={"min": 3},
    inputs={"=cmd()": [2], "_x": [2], "_X": ["min"]},
    weights={"tf": [2]},
    state={"s": [2]},
)

_MOVES = [
    node("where", "c a b", "where"),
    node("pad", "a", "pad", pads=[[1, 0], [0, 2]], value=1),
    node("expand", "b", "expand", shape=[2, "n", 4]),
    node("transpose", "a", "transpose", perm=[1, 0]),
    node("slice", "a", "slice", step=-2),
    node("split", "a", "first second", axis=1, sizes=[1, 3]),
    node("concat", "a a", "concat"),
    node("gather", "a i", "gather"),
    node("cast", "a", "cast", to="float32"),
    *(node(op, "a b", op) for op in ("equal", "less", "greater")),
]
_ARITHMETIC = [
    *(node(op, "a b", op) for op in ("add", "sub", "mul", "maximum", "minimum")),
    *(node(op, "a", op) for op in ("neg", "abs", "relu", "sum", "max", "argmax")),
    *(node("div", "a d", rounding, rounding=rounding) for rounding in ("floor", "trunc")),
    node("pow", "d d", "pow"),
    node("clip", "a", "clip", min=-1, max=2),
]
_FLOATS = [
    *(node(op, "d", op) for op in ("exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh", "sigmoid", "silu")),
    *(node(op, "a", op) for op in ("softmax", "log_softmax", "mean")),
    *(node(op, "a b", op) for op in ("rms_norm", "layer_norm", "matmul")),
    node("gelu", "a", "gelu", approximate="tanh"),
    node("linear", "a a", "linear"),
    node("batch_norm", "a b b b d", "batch_norm"),
    node("max_pool2d", "image", "pool", kernel=2),
    node("sdpa", "image image image", "sdpa", causal=True),
]


def of_dtype(dtype, nodes):
    inputs = {name: {"shape": shape, "dtype": dtype} for name, shape in (("a", ["n", 4]), ("b", [4]), ("d", [4]))}
    others = {"c": {"shape": [4], "dtype": "bool"}, "i": {"shape": [2], "dtype": "int64"}}
    return graph_of(nodes, dims={"n": 5}, inputs={**inputs, **others, "image": {"shape": [1, 2, 4, 4], "dtype": dtype}})


GRAPHS = {
    "images": (IMAGES, "float32"),
    "half_images": (IMAGES, "float16"),
    "state": (STATE, "float16"),
    "long_sums": (LONG_SUMS, "float16"),
    "long_bfloat16_sums": (LONG_SUMS, "bfloat16"),
    "names": (NAMES, "float32"),
    "bool": (of_dtype("bool", _MOVES), "float32"),
    **{dtype: (of_dtype(dtype, _MOVES + _ARITHMETIC), "float32") for dtype in ("int8", "int32", "int64")},
    "float64": (of_dtype("float64", _MOVES + _ARITHMETIC + _FLOATS), "float32"),
}


QUICK_ON_XLA = ("state", "names")


@pytest.mark.parametrize(
    ("build", "name"),
    [case(build, name, slow=build == "xla" and name not in QUICK_ON_XLA) for build in BUILDS for name in GRAPHS],
)
def test_graph_verifies(verify_on, build, name):
    (target, settings), (source, dtype) = BUILDS[build], GRAPHS[name]
    assert_verified(verify_on(target, graphc.load(source, dtype=dtype), options=Options(settings=settings)))
