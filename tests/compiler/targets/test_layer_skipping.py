"""A deep model is lowered from four of its rounds. The source must be what all of them give."""

from dataclasses import replace

import pytest
from support import SMALL, spec

import graphc
from graphc.compiler.parallel import on_ranks
from graphc.compiler.targets import Options, get_target

ATB = get_target("atb")


def took_the_shortcut(graph):
    fell_back = []
    counting = replace(ATB, emit=lambda *given: fell_back.append(True) or ATB.emit(*given))
    assert counting.generate(graph, Options()) == replace(ATB, emit_stretched=None).generate(graph, Options())
    return not fell_back


@pytest.mark.parametrize(
    ("name", "depth", "ranks"), [("llama_model", 5, 1), ("llama_prefill", 12, 1), ("llama_decode", 7, 2)]
)
def test_shipped_models(name, depth, ranks):
    assert took_the_shortcut(on_ranks(graphc.load(name, {**SMALL[name], "depth": depth}), ranks))


def node(op, operands, out="y", **more):
    return {"op": op, "in": operands, "out": out, **more}


ADD = node("add", ["x", "w"], "h")


@pytest.mark.parametrize(
    ("nodes", "weight", "expected"),
    [
        ([ADD, node("tanh", "h")], {}, True),
        ([ADD, node("tanh", "h", when="i < 8"), node("sin", "h", when="i == 8")], {}, True),
        ([ADD, node("tanh", "h", when="i > 0"), node("sin", "h", when="i == 0")], {}, True),
        ([ADD, node("tanh", "h", when="i != 4"), node("sin", "h", when="i == 4")], {}, False),
        ([ADD, node("mul", ["h", "i"])], {}, False),
        ([ADD, node("tanh", "h")], {"from": "w{i // 2}"}, False),
        ([node("batch_norm", ["x", "w", "w", "w", "w"])], {}, False),
        ([node("identity", "x")], {}, False),
        ([ADD, node("tanh", "h")], {"from": "w{i}"}, True),
        ([ADD, node("softmax", "h", axis="1 if i == 4 else 0")], {}, False),
    ],
    ids=[
        "alike",
        "last differs",
        "first differs",
        "one differs",
        "uses i",
        "tied",
        "own tables",
        "no kernel",
        "i in from",
        "i in an attribute",
    ],
)
def test_rounds_that_differ_are_all_lowered(nodes, weight, expected):
    layer = {"inputs": {"x": [2, 4]}, "weights": {"w": {"shape": [4], **weight}}, "nodes": nodes, "outputs": ["y"]}
    call = {"call": "layer", "repeat": 9, "in": "x", "out": "y"}
    graph = graphc.load(spec([call], dtype="float16", inputs={"x": [2, 4]}, graphs={"layer": layer}))
    assert took_the_shortcut(graph) == expected
