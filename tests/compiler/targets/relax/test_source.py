"""The generated source, which needs no TVM."""

import ast

import pytest
from support import spec

import graphc
from graphc.compiler.targets import Options, get_target


def source(graph, **options):
    return get_target("relax").generate(
        graphc.load(graph) if isinstance(graph, str | dict) else graph, Options(**options)
    )["model.py"]


def calls(text):
    """The name and the keywords of each call of the kernel library that is a statement of its own."""
    values = [node.value for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Assign)]
    found = [
        value for value in values if isinstance(value, ast.Call) and ast.unparse(value.func).startswith("kernels.")
    ]
    return [(call.func.attr, *(keyword.arg for keyword in call.keywords)) for call in found]


def test_a_convolution_takes_its_activation_and_pooling():
    assert calls(source("lenet5")) == [
        ("conv2d", "padding", "activation", "pool"),
        ("conv2d", "activation", "pool"),
        ("flatten",),
        ("linear", "activation"),
        ("linear", "activation"),
        ("linear",),
    ]


def test_a_narrow_last_layer_joins_the_one_before():
    assert calls(source("mlp")) == [("linear", "activation", "head")]


def test_a_clip_is_an_activation():
    nodes = [{"op": "linear", "in": ["x", "w"], "out": "h"}, {"op": "clip", "in": "h", "out": "y", "max": 6}]
    assert "activation=kernels.Clip(None, 6" in source(spec(nodes, inputs={"x": [2, 8]}, weights={"w": [8, 8]}))


def test_an_exposed_tensor_is_not_fused_away():
    assert calls(source("mlp", expose=["fc1"])) == [("linear",), ("apply",), ("linear",)]


def test_without_fusion_every_node_is_a_call():
    assert [name for name, *_ in calls(source("mlp", fuse=False))] == ["matmul", "apply", "apply", "matmul", "apply"]


def test_a_repeated_layer_is_written_once():
    shallow, deep = (source(graphc.load("llama_decode", params={"depth": depth})) for depth in (3, 30))
    assert shallow.replace("range(3)", "range(30)") == deep
    assert calls(deep).count(("gated_linear", "activation")) == 1
    assert calls(deep).count(("linear", "residual")) == 2


@pytest.mark.parametrize("name", ["m", "kernels", "prefix", "range", "lambda", "a.b"])
def test_a_tensor_may_have_a_name_that_the_source_uses(name):
    text = source(spec([{"op": "relu", "in": name, "out": "y"}], inputs={name: [2]}))
    (define,) = (node for node in ast.parse(text).body if getattr(node, "name", "") == "define")
    assigned = {node.id for node in ast.walk(define) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    assert len(assigned) == 2
    assert name not in assigned
