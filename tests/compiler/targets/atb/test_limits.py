"""Generated code stays within the limits that a card has, and is fit to read."""

import ast
import os
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support import SMALL, spec

import graphc
from graphc.compiler.targets import Options, get_target
from graphc.runtimes.atb_sim import simulated
from graphc.runtimes.backends.atb import RUNTIME
from graphc.runtimes.backends.base import import_artifact


def graph_of(nodes, outputs=("y",), **sections):
    return graphc.load(
        spec(nodes, outputs, **{"dtype": "float16", "dims": {"n": 3}, "inputs": {"x": ["n", 4]}, **sections})
    )


def source(graph):
    return get_target("atb").generate(graph, Options())["model.py"]


def assert_like_torch(graph, *calls):
    """One model takes all the calls, so that the simulator sees what ATB would keep between them."""
    model, reference = graphc.compile(graph, "atb"), graphc.compile(graph, "torch")
    for shapes in calls or [{"x": (3, 4)}]:
        inputs = {name: torch.randn(shape).half() for name, shape in shapes.items()}
        torch.testing.assert_close(model(inputs), reference(inputs), rtol=0, atol=0)


def layer(nodes, **sections):
    return {"inputs": {"x": ["n", 4]}, "nodes": nodes, "outputs": ["y"], **sections}


def sums(count):
    """Each node adds a weight of its own, to a view."""
    nodes = [{"op": "reshape", "in": "x", "out": "t0", "shape": ["n", 1, 4]}]
    nodes += [{"op": "add", "in": [f"t{i}", f"w{i}"], "out": f"t{i + 1}"} for i in range(count)]
    nodes.append({"op": "reshape", "in": f"t{count}", "out": "rows", "shape": ["n", 4]})
    return layer([*nodes, {"op": "neg", "in": "rows", "out": "y"}], weights={f"w{i}": [4] for i in range(count)})


@pytest.mark.parametrize(("weights", "classes"), [(63, ["Big"]), (64, ["BigStage", "BigStage_2"])])
def test_a_layer_beyond_64_inputs_is_cut_alike_in_each_iteration(weights, classes):
    graph = graph_of(
        [{"call": "big", "name": "big", "repeat": 3, "in": "x", "out": "y"}], graphs={"big": sums(weights)}
    )
    assert re.findall(r"class (\w+)\(GraphOperation", source(graph)) == [*classes, "Model"]
    assert_like_torch(graph)


def test_a_repeat_within_a_call_that_owns_more_than_64_weights():
    stack = layer([{"call": "small", "name": "small", "repeat": 9, "in": "x", "out": "y"}])
    graph = graph_of([{"call": "stack", "in": "x", "out": "y"}], graphs={"stack": stack, "small": sums(8)})
    assert_like_torch(graph)


def test_a_graph_of_more_than_256_nodes_and_few_tensors():
    """Half of the results are outputs, so neither they nor the internal tensors are too many."""
    nodes = [{"op": "neg", "in": f"t{i - 1}" if i else "x", "out": f"t{i}"} for i in range(257)]
    assert_like_torch(graph_of(nodes, [f"t{i}" for i in range(0, 257, 2)]))


def test_a_nested_call_with_more_outputs_than_inputs():
    """Only the outermost graph may pad its inputs with one tensor twice."""
    both = layer(
        [{"op": "neg", "in": "x", "out": "y"}, {"op": "add", "in": ["x", "x"], "out": "z"}], outputs=["y", "z"]
    )

    def twice(x, y):
        return [{"call": "both", "in": x, "out": [f"{y}1", f"{y}2"]}, {"op": "sub", "in": [f"{y}1", f"{y}2"], "out": y}]

    outer = layer([{"op": "neg", "in": "x", "out": "t"}, *twice("t", "y")])
    for nodes in ([], twice("x", "z")):
        nodes = [*nodes, {"call": "outer", "in": "z" if nodes else "x", "out": "y"}]
        assert_like_torch(graph_of(nodes, graphs={"both": both, "outer": outer}))


def test_a_nested_graph_whose_inputs_hide_a_dim():
    inner = {
        "inputs": {"flat": ["n * m"]},
        "nodes": [
            {"op": "reshape", "in": "flat", "out": "rows", "shape": ["n", "m"]},
            {"op": "transpose", "in": "rows", "out": "y", "perm": [1, 0]},
        ],
        "outputs": ["y"],
    }
    nodes = [
        {"op": "reshape", "in": "x", "out": "flat", "shape": [-1]},
        {"op": "neg", "in": "flat", "out": "negated"},
        {"call": "inner", "in": "negated", "out": "y"},
    ]
    graph = graph_of(nodes, dims={"n": 2, "m": 3}, inputs={"x": ["n", "m"]}, graphs={"inner": inner})
    assert_like_torch(graph, {"x": (2, 3)}, {"x": (3, 2)}, {"x": (6, 1)})


@pytest.mark.parametrize("place", ["host", "placed", "moved whole"])
def test_tensors_of_rank_5(tmp_path, place):
    shape = [2, 1, 2, 1, 2]
    nodes = [{"op": "add", "in": ["x", "w"], "out": "y"}, {"op": "add", "in": ["s", "y"], "out": "s"}]
    graphc.build(
        graph_of(nodes, dims={}, inputs={"x": shape}, weights={"w": shape}, state={"s": shape}), "atb", tmp_path
    )
    move = {"host": lambda x: x, "placed": lambda x: RUNTIME.place(x, "npu"), "moved whole": lambda x: x.npu()}[place]
    x = torch.arange(8).half().view(shape)
    with simulated():
        state = {"s": (given := move(x.clone()))}
        y = import_artifact(tmp_path).load({"w": move(x)}, state)({"x": move(x)})["y"]
        assert torch.equal(y.cpu(), 2 * x) and torch.equal(state["s"].cpu(), 3 * x)
        assert place != "placed" or torch.equal(given.cpu(), 3 * x)  # models that share state hold this tensor


@pytest.mark.parametrize("size", [128, 129, 192, 224, 256])
def test_the_causal_tile_is_used_only_where_it_is_right(size):
    node = {"op": "sdpa", "in": ["x", "x", "x"], "out": "y", "causal": True}
    graph = graph_of([node], inputs={"x": [1, 1, "n", size]})
    assert ("torch.ones(128, 128)" in source(graph)) == (size in (128, 256))
    x = torch.randn(1, 1, 130, size).half() / 4
    expected = torch.nn.functional.scaled_dot_product_attention(*[x.float()] * 3, is_causal=True).half()
    torch.testing.assert_close(graphc.compile(graph, "atb")(x=x)["y"], expected)


@pytest.mark.parametrize("api", ["libatb_torch", "torch_atb"])
def test_calls_from_several_threads_take_turns(api):
    """The state counts every call once, and each caller gets the result for its own sizes. The first callers end."""
    nodes = [{"op": "add", "in": ["count", 1], "out": "count"}, {"op": "neg", "in": "x", "out": "y"}]
    model = graphc.compile(graph_of(nodes, state={"count": [1]}), "atb", options={"atb_api": api})
    inputs = [torch.randn(1 + i % 5, 4).half() for i in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: model(x=x)["y"], inputs[:-1]))
    results.append(model(x=inputs[-1])["y"])
    assert all(torch.equal(y, -x) for x, y in zip(inputs, results, strict=True))
    assert model.state["count"].item() == len(inputs)


@pytest.mark.parametrize("name", ["lenet5", "ranker", "llama_extend"])
def test_no_op_name_is_used_twice_and_no_loop_is_empty(name):
    tree = ast.parse(source(graphc.load(name, dtype="float16")))
    for graph in (node for node in tree.body if isinstance(node, ast.ClassDef)):
        calls = (node for node in ast.walk(graph) if isinstance(node, ast.Call))
        names = [call.args[2].value for call in calls if ast.unparse(call.func) == "BaseOperation"]
        assert len(set(names)) == len(names)
    loops = [node for node in ast.walk(tree) if isinstance(node, ast.For | ast.comprehension)]
    assert loops and "[]" not in [ast.unparse(loop.iter) for loop in loops]


def test_each_job_has_its_own_shared_memory_and_hosts_need_a_rank_table(tmp_path):
    graphc.build(graphc.load("llama_decode", SMALL["llama_decode"]), "atb", tmp_path, tensor_parallel=2)

    def suffix(**environment):
        with mock.patch.dict(os.environ, environment), simulated():
            import_artifact(tmp_path)
            return os.environ["ATB_SHARE_MEMORY_NAME_SUFFIX"]

    assert suffix(MASTER_PORT="1") != suffix(MASTER_PORT="2")
    assert suffix(MASTER_PORT="1", ATB_SHARE_MEMORY_NAME_SUFFIX="mine") == "mine"
    with pytest.raises(ValueError, match=r"1 of the 2 ranks.*RANK_TABLE_FILE"):
        suffix(MASTER_PORT="1", LOCAL_WORLD_SIZE="1")
    with pytest.raises(ValueError, match="no such file"):
        suffix(MASTER_PORT="1", RANK_TABLE_FILE=str(tmp_path / "table.json"))
    assert suffix(MASTER_PORT="1", LOCAL_WORLD_SIZE="1", RANK_TABLE_FILE=str(tmp_path / "manifest.json"))
