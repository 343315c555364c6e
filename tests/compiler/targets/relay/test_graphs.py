"""Whole graphs, state and run-time errors, through the public interface."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import spec

import graphc

pytestmark = pytest.mark.usefixtures("relay_python")


def node(op, inputs, out, **attributes):
    return {"op": op, "in": inputs, "out": out, **attributes}


def integers(*shape):
    return {"shape": list(shape), "dtype": "int64"}


@pytest.fixture(scope="module")
def tally():
    """Adds the row `ids // by` of `x` to its state."""
    nodes = [
        node("reshape", "total", "before", shape=[2]),
        node("div", ["ids", "by"], "row", rounding="floor"),
        node("gather", ["x", "row"], "picked"),
        node("add", ["total", "picked"], "total"),
    ]
    inputs = {"x": [3, 2], "ids": integers(1), "by": integers(1)}
    model = graphc.compile(spec(nodes, ["before"], inputs=inputs, state={"total": [1, 2]}), "relay")
    return model, lambda ids, by=1: model(x=[[1, 2], [3, 4], [5, 6]], ids=[ids], by=[by])["before"]


def test_state_lasts_and_may_be_changed_between_calls(tally):
    model, add = tally
    total = model.state["total"].zero_()
    first, second = add(1), add(-1)
    total.numpy()[0, 0] = 100
    third = add(0)
    assert [first.tolist(), second.tolist(), third.tolist()] == [[0, 0], [3, 4], [100, 10]]
    assert total.tolist() == [[101, 12]]


@pytest.mark.parametrize(
    ("ids", "by", "message"),
    [(6, 2, "gather 'picked': an index must be from -3 to 2"), (1, 0, "div 'row': an integer is divided by zero")],
)
def test_a_bad_operand_names_its_node_and_leaves_the_state(tally, ids, by, message):
    model, add = tally
    model.state["total"].fill_(7)
    with pytest.raises(graphc.GraphcError, match=f"^{message}$") as raised:
        add(ids, by)
    assert raised.value.exit_status == 2
    assert add(0).tolist() == [7, 7]


def test_threads_may_share_a_model(tally):
    model, add = tally
    total = model.state["total"].zero_()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, [0] * 200))
    assert total.tolist() == [[200, 400]]


def test_models_share_state(scaler):
    first = graphc.compile(scaler, "relay", weights={"w": torch.ones(4)})
    second = graphc.compile(scaler, "relay", share=first)
    for model in (first, second, first):
        model(x=torch.ones(3, 4))
    assert second.state["total"].tolist() == [3] * 4


def test_only_the_rows_written_to_a_cache_leave_the_module(tmp_path, in_relay):
    nodes = [
        node("cache_write", ["k", "k", "keys", "values", "first"], ["keys", "values"], name="early"),
        node("neg", "k", "y"),
        node("add", ["values", 10], "values"),
        node("cache_write", ["y", "y", "keys", "values", "second"], ["keys", "values"], name="late"),
    ]
    inputs = {"k": [2, 1, 1], "first": integers(2), "second": integers(2)}
    graph = spec(nodes, inputs=inputs, state={"keys": [2, 2, 1, 1], "values": [2, 2, 1, 1]})
    given = {"k": [[[1]], [[2]]], "first": [3, 0], "second": [-1, 3]}
    expected = {"keys": [2, 0, 0, -2], "values": [12, 10, 10, -2]}

    model = graphc.compile(graph, "relay")
    model(given)
    assert {name: cache.flatten().tolist() for name, cache in model.state.items()} == expected

    graphc.build(graph, "relay", tmp_path, inputs=given)
    assert list(json.loads((tmp_path / "export.json").read_text())["state"]) == ["values"]
    in_relay(tmp_path, "import run, sys; sys.argv[1:] = 'inputs.safetensors', 'out.npz'; sys.exit(run.main())")
    with np.load(tmp_path / "out.npz") as results:
        assert {name: results[name].flatten().tolist() for name in expected} == expected


def test_names_that_relay_keeps_for_itself_are_told_apart():
    names = ["p0", "p1", "a.b", "a_b", "relay", "scope"]
    nodes = [node("concat", names, "all"), node("constant", [], "c", value=[1, 2, 3, 4, 5, 6])]
    graph = spec([*nodes, node("mul", ["all", "c"], "y")], inputs={name: [1] for name in names})
    outputs = graphc.compile(graph, "relay")({name: [10**power] for power, name in enumerate(names)})
    assert outputs["y"].tolist() == [1, 20, 300, 4000, 50000, 600000]


def test_a_weight_is_bound_where_it_is_only_reshaped_or_returned():
    nodes = [node("reshape", "v", "column", shape=[2, 1]), node("identity", "w", "same"), node("neg", "x", "y")]
    graph = spec(nodes, ["column", "same", "y"], inputs={"x": [1], "idle": [1]}, weights={"v": [2], "w": [2]})
    outputs = graphc.compile(graph, "relay", weights={"v": [1, 2], "w": [3, 4]})(x=[5], idle=[6])
    assert {name: y.tolist() for name, y in outputs.items()} == {"column": [[1], [2]], "same": [3, 4], "y": [-5]}


def test_constant_factors_are_not_merged():
    graph = spec([node("mul", ["x", 512], "a"), node("mul", ["a", 512], "y")], inputs={"x": [1]}, dtype="float16")
    assert graphc.compile(graph, "relay")(x=[0.125])["y"].item() == 32768


def test_float64_keeps_its_precision_and_narrows_to_float16():
    x = torch.linspace(-3, 3, 40, dtype=torch.float64)
    nodes = [node("erf", "x", "y"), node("cast", "x", "half", to="float16")]
    outputs = graphc.compile(spec(nodes, ["y", "half"], inputs={"x": [40]}, dtype="float64"), "relay")(x=x)
    torch.testing.assert_close(outputs, {"y": x.erf(), "half": x.half()}, rtol=1e-15, atol=0)


def test_bfloat16_rounds_as_torch_does_around_every_value():
    upper = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32)[:, None] << 16
    x = (upper + torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)).view(torch.float32)
    nodes = [node("cast", "x", "y", to="bfloat16"), node("cast", "y", "back", to="float32")]
    outputs = graphc.compile(spec(nodes, ["y", "back"], inputs={"x": list(x.shape)}), "relay")(x=x)
    expected = {"y": x.bfloat16(), "back": x.bfloat16().float()}
    torch.testing.assert_close(outputs, expected, rtol=0, atol=0, equal_nan=True)
