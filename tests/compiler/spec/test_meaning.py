"""What params, calls, repeats, conditions and state mean, on the golden and on torch, with values worked by hand."""

import json

import jsonschema
import pytest
import torch
from ruamel.yaml import YAML
from support import golden, spec

import graphc
from graphc.compiler.spec.json_schema import json_schema
from graphc.compiler.spec.loader import shipped_specs


def node(op, operands, out, **more):
    return {"op": op, "in": operands, "out": out, **more}


@pytest.fixture(params=["golden", "torch"])
def run(request):
    """The outputs and the state after one call, as lists."""

    def run(graph, inputs, weights=None):
        if request.param == "golden":
            results = golden(graph, inputs, weights)
        else:
            model = graphc.compile(graph, "torch", weights)
            results = {**model(inputs), **model.state}
        return {name: results[name].tolist() for name in graph.results()}

    return run


def test_params_are_evaluated_after_overrides_in_any_order(run):
    model = spec([node("mul", ["x", "c"], "y")], params={"c": "a * b", "a": 2, "b": "a + 1"}, inputs={"x": [1]})
    assert run(graphc.load(model), {"x": [1]}) == {"y": [6]}
    assert run(graphc.load(model, {"a": "2 ** 2"}), {"x": [1]}) == {"y": [20]}


def test_a_text_param_stands_for_a_word(run):
    nodes = [node("div", ["x", 2], "y", rounding="mode")]
    model = spec(nodes, params={"mode": {"text": "floor"}}, inputs={"x": {"shape": [1], "dtype": "int32"}})
    assert run(graphc.load(model), {"x": [-3]}) == {"y": [-2]}
    assert run(graphc.load(model, {"mode": "trunc"}), {"x": [-3]}) == {"y": [-1]}


def test_dtype_changes_only_the_default():
    model = spec([node("cast", "x", "y", to="default")], inputs={"x": {"shape": [1], "dtype": "float32"}, "z": [1]})
    graph = graphc.load(model, dtype="bf16")
    assert [str(value.type) for value in (*graph.inputs.values(), graph.outputs["y"])] == [
        "float32[1]",
        "bfloat16[1]",
        "bfloat16[1]",
    ]


STEP = {
    "params": {"by": 10},
    "inputs": {"total": ["n"], "extra": ["n"]},
    "weights": {"w": {"shape": [1], "from": "stack.{i + 1}.w"}},
    "nodes": [node("mul", ["total", "by"], "a"), node("add", ["a", "w"], "b"), node("add", ["b", "extra"], "next")],
    "outputs": ["next"],
}


def repeated(**more):
    call = {"call": "step", "name": "steps", "repeat": "depth", "in": ["x", "z"], "out": "y", **more}
    return spec([call], params={"depth": 3}, dims={"n": 1}, inputs={"x": ["n"], "z": ["n"]}, graphs={"step": STEP})


WEIGHTS = {f"stack.{number}.w": [number] for number in (1, 2, 3)}


def test_a_repeat_feeds_its_outputs_back_and_owns_weights_for_each_round(run):
    graph = graphc.load(repeated())
    assert list(graph.weights) == ["steps.0.w", "steps.1.w", "steps.2.w"]
    assert [value.name for value in graph.computed()][2::3] == ["steps.0.next", "steps.1.next", "y"]
    assert run(graph, {"x": [0, 4], "z": [0, 1]}, WEIGHTS) == {"y": [123, 4234]}


def test_the_round_reaches_a_calls_params_and_inputs_may_go_by_name(run):
    graph = graphc.load(repeated(params={"by": "i + 1"}, **{"in": {"extra": "z", "total": "x"}}))
    assert run(graph, {"x": [1], "z": [0]}, WEIGHTS) == {"y": [21]}


def test_a_repeat_of_zero_passes_its_inputs_on(run):
    assert run(graphc.load(repeated(), {"depth": 0}), {"x": [5], "z": [1]}) == {"y": [5]}


def test_a_called_file_binds_its_dims_afresh(run, tmp_path):
    flip = spec([node("slice", "a", "b", step=-1)], ["b"], dims={"m": 2}, inputs={"a": ["m"]})
    calls = [{"call": "parts/flip.json", "in": name, "out": f"{name}2"} for name in "xz"]
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "flip.json").write_text(json.dumps(flip))
    (tmp_path / "m.json").write_text(json.dumps(spec(calls, ["x2", "z2"], inputs={"x": [2], "z": [3]})))
    assert run(graphc.load(tmp_path / "m.json"), {"x": [1, 2], "z": [3, 4, 5]}) == {"x2": [2, 1], "z2": [5, 4, 3]}


@pytest.mark.parametrize(("bias", "expected"), [(True, 7), (False, -6)])
def test_when_drops_nodes_and_optional_weights(run, bias, expected):
    nodes = [
        node("linear", ["x", "w", "b"], "z"),
        node("identity", "z", "y", when="bias"),
        node("neg", "z", "y", when="not bias"),
    ]
    weights = {"w": [1, 1], "b": {"shape": [1], "when": "bias"}}
    graph = graphc.load(spec(nodes, params={"bias": True}, inputs={"x": [1]}, weights=weights), {"bias": bias})
    assert run(graph, {"x": [2]}, {"w": [[3]], "b": [1]}) == {"y": [expected]}


def test_a_write_to_state_changes_no_earlier_value(run):
    nodes = [
        node("add", ["count", "x"], "count"),
        node("reshape", "count", "before", shape=[1, 1]),
        node("mul", ["count", 10], "count"),
        node("add", ["before", "count"], "y"),
    ]
    graph = graphc.load(spec(nodes, ["y", "before"], inputs={"x": [1]}, state={"count": [1]}))
    assert [value.name for value in graph.computed()] == ["add.count", "before", "mul.count", "y"]
    assert run(graph, {"x": [2]}) == {"y": [[22]], "before": [[2]], "count": [20]}


def test_state_passed_to_a_call_is_shared_and_its_own_is_not(run):
    bump = {
        "inputs": {"x": [1], "shared": [1]},
        "state": {"own": [1]},
        "nodes": [node("add", ["shared", "x"], "shared"), node("add", ["own", "x"], "own"), node("add", ["x", 1], "z")],
        "outputs": ["z"],
    }
    call = {"call": "bump", "name": "b", "repeat": 2, "in": ["x", "total"], "out": "y"}
    graph = graphc.load(spec([call], inputs={"x": [1]}, state={"total": [1]}, graphs={"bump": bump}))
    assert run(graph, {"x": [1]}) == {"y": [3], "total": [3], "b.0.own": [1], "b.1.own": [2]}


def test_checkpoint_keys_are_joined_transposed_and_tied(run):
    weights = {
        "joined": {"shape": [2, 1], "from": ["a", "b"]},
        "turned": {"shape": [1, 2], "from": "c", "transpose": True},
        "twin": {"shape": [2, 1], "from": ["a", "b"]},
    }
    nodes = [node("matmul", ["joined", "turned"], "z"), node("add", ["z", "twin"], "y")]
    graph = graphc.load(spec(nodes, weights=weights))
    assert graph.parameter_count() == 4
    assert run(graph, {}, {"a": [[1]], "b": [[2]], "c": [[10], [100]]}) == {"y": [[11, 101], [22, 202]]}


def test_a_transposed_weight_named_as_its_key_is_read_in_either_layout_unless_it_is_square(run):
    def load(shape):
        weights = {"w": {"shape": shape, "from": "w", "transpose": True}}
        return graphc.load(spec([node("neg", ["w"], "y")], weights=weights))

    assert run(load([1, 2]), {}, {"w": [[1], [2]]}) == run(load([1, 2]), {}, {"w": [[1, 2]]}) == {"y": [[-1, -2]]}
    with pytest.raises(graphc.GraphcError, match="a name that differs from its `from`"):
        load([2, 2])


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_a_slice_is_pythons_at_every_size(step):
    bounds = [None, -9, -3, -1, 0, 2, 9]
    pairs = [(start, stop) for start in bounds for stop in bounds if all(range(n)[start:stop:step] for n in (4, 7))]
    nodes = [node("slice", "x", f"y{i}", start=start, stop=stop, step=step) for i, (start, stop) in enumerate(pairs)]
    graph = graphc.load(spec(nodes, [n["out"] for n in nodes], dims={"n": 7}, inputs={"x": ["n"]}))
    model = graphc.compile(graph, "torch")
    for size in (4, 7, 12):
        x = list(range(size))
        if all(x[start:stop:step] for start, stop in pairs):
            for results in (golden(graph, {"x": x}), model(x=x)):
                assert [results[name].tolist() for name in graph.outputs] == [x[a:b:step] for a, b in pairs]


def test_a_bound_that_holds_a_dim_is_checked_at_run_time():
    nodes = [node("slice", "table", "rows", stop="n"), node("add", ["rows", "x"], "y")]
    model = graphc.compile(spec(nodes, dims={"n": 2}, inputs={"x": ["n"]}, weights={"table": [4]}), "torch")
    assert model(x=torch.zeros(4))["y"].shape == (4,)
    with pytest.raises(graphc.GraphcError, match="must lie within an axis of 4, with n = 5"):
        model(x=torch.zeros(5))


@pytest.fixture(scope="module")
def validator():
    kind = jsonschema.validators.validator_for(schema := json_schema())
    kind.check_schema(schema)
    return kind(schema)


@pytest.mark.parametrize("name", shipped_specs())
def test_a_shipped_spec_fits_the_json_schema(validator, name):
    data = YAML(typ="safe", pure=True).load(shipped_specs()[name])
    validator.validate(data)
    with pytest.raises(jsonschema.ValidationError):
        validator.validate({**data, "nodes": [{"op": "rellu", "in": "x", "out": "y"}]})


@pytest.mark.parametrize(("dtype", "wide"), [("float16", "float32"), ("bfloat16", "float32"), ("float64", "float64")])
def test_wide_and_lowest_follow_the_default_dtype(dtype, wide):
    nodes = [
        {"op": "constant", "out": "fill", "value": "lowest"},
        {"op": "cast", "in": "fill", "out": "y", "to": "wide"},
    ]
    y = golden(graphc.load(spec(nodes), dtype=dtype))["y"]
    assert (y.dtype, y.item()) == (getattr(torch, wide), torch.finfo(getattr(torch, dtype)).min)
    assert golden(graphc.load(spec(nodes, params={"lowest": 3}), dtype=dtype))["y"] == 3
