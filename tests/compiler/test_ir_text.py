"""The text form of the IR. The cases of the passes show more of it."""

from dataclasses import replace
from typing import Any

import pytest
from support import SMALL, assert_verified, spec
from support.ir_parser import parse

import graphc
from graphc.compiler.dims import symbol
from graphc.compiler.dtypes import F16
from graphc.compiler.ir import Guard, TensorType
from graphc.compiler.ir_text import graph_text
from graphc.compiler.ops import OPS, Op
from graphc.compiler.ops.contract.cases import Rejects
from graphc.compiler.targets import NAMES, Options, get_target


def with_tuples(value):
    if isinstance(value, dict):
        return {key: with_tuples(item) for key, item in value.items()}
    return tuple(map(with_tuples, value)) if isinstance(value, list | tuple) else value


def assert_round_trip(graph):
    """The parser gives the same ops and types, so the text hides nothing about them."""
    text = graph_text(graph)
    again = parse(text)
    assert graph_text(again) == text
    for old, new in zip(graph.nodes, again.nodes, strict=True):
        assert (type(new.op), new.input_types) == (type(old.op), old.input_types)
        assert with_tuples(dict(new.op)) == with_tuples(dict(old.op))


def test_each_kind_of_line():
    nodes = [
        {"op": "slice", "name": "cut", "in": "x", "stop": "n - 1", "out": "head"},
        {"op": "mul", "in": ["head", 0.5], "out": "y"},
        {"op": "add", "name": "count", "in": ["total", "v"], "out": "total"},
    ]
    weights = {"w": {"shape": [4], "from": "a", "shard": 0}, "v": {"shape": [4], "from": "a", "shard": 0}}
    graph = graphc.load(spec(nodes, dims={"n": 3}, inputs={"x": ["n"]}, weights=weights, state={"total": [4]}))
    assert graph_text(graph).splitlines() == [
        "graph test: float32",
        "dim n = 3",
        "input x: float32[n]",
        "weight w: float32[4] shard 0",
        "weight v: float32[4] tied to w shard 0",
        "state total: float32[4]",
        "  head: float32[n - 1] = slice(x, resolved=True, start=0, stop=n - 1) from cut",
        "  y: float32[n - 1] = mul(head, float32(0.5))",
        "  count.total: float32[4] version of total = add(total, v)",
        "guard n - 2 >= 0: \"slice 'cut': a tensor of shape [n - 1] would be empty\"",
        "output y",
        "update total = count.total",
    ]


@pytest.mark.parametrize("name", OPS)
def test_every_case_of_an_op_is_read_back(name):
    for case in OPS[name].cases:
        if not isinstance(case, Rejects):
            assert_round_trip(graphc.load(case.spec(name)))


@pytest.mark.parametrize("target", NAMES)
@pytest.mark.parametrize("name", ["llama_layer", "lenet5"])
def test_a_lowered_model_is_read_back(name, target):
    graph = graphc.load(name, SMALL[name], "float16")
    for step in get_target(target).passes(graph, Options()):
        graph = step(graph)
    assert_round_trip(graph)


def test_an_op_is_written_from_its_fields():
    class Novel(Op):
        name = "novel"
        table: Any
        usual: int = 1

    graph = parse("graph g: float16\ninput x: float16[2]\n  y = neg(x)")
    table = {"rows": [symbol("n") + 1], "of": TensorType(F16, ()), "long": tuple(range(13)), "text": "a\n"}
    graph = replace(graph, nodes=(replace(graph.nodes[0], op=Novel(table=table)),))
    assert graph_text(graph).splitlines()[-1] == (
        "  y: float16[2] = novel(x, table={'rows': [n + 1], 'of': float16[], "
        "'long': [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, ...], 'text': 'a\\n'})"
    )


@pytest.mark.parametrize(
    "name", ["a b", "x, y", "it's", '"', "\\", "[red]x[/red]", "f(x) from y", "x=1", "float32(1.0)"]
)
def test_a_name_that_could_be_misread_is_quoted(name):
    graph = graphc.load(spec([{"op": "add", "name": f"{name}n", "in": [name, 1], "out": "y"}], inputs={name: [2]}))
    assert f"add({name!r}, float32(1.0)) from {name + 'n'!r}" in graph_text(graph)
    assert_round_trip(graph)


def test_no_control_character_reaches_the_terminal():
    graph = replace(parse("graph g: float32"), name="a\x1b[2J\n\u202e", guards=(Guard(0, True, "\x1b[2J\r"),))
    assert graph_text(graph) == "graph 'a\\x1b[2J\\n\\u202e': float32\nguard 0 == 0: '\\x1b[2J\\r'"


def test_a_tensor_may_be_named_as_a_number_is_written(verify_on):
    nodes = [{"op": "neg", "in": "x", "out": "float32(1.0)"}, {"op": "add", "in": ["float32(1.0)", 1], "out": "y"}]
    assert_verified(verify_on("torch", graphc.load(spec(nodes, inputs={"x": [2]}))))
