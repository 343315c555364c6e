"""What `topk` means, and which results the verifier accepts for it."""

import math

import pytest
import torch
from support import golden, spec

import graphc
from graphc.compiler.passes import fold_constants

NAN, INF = math.nan, math.inf


def topk(k, source="x"):
    return {"op": "topk", "in": source, "out": ["values", "indices"], "k": k}


def verdict(nodes, x, tensors, **more):
    inputs = {"x": x, **more}
    declared = {name: {"shape": list(each.shape), "dtype": str(each.dtype)} for name, each in inputs.items()}
    graph = graphc.load(spec(nodes, tensors, dtype="float16", inputs=declared))
    return graphc.verify(graph, inputs=inputs, against=tensors).to_dict()["results"][0]


def test_nan_is_largest_and_the_first_of_equal_elements_comes_first():
    row = [1, -INF, 3, NAN, 3, INF, -INF]
    found = golden(graphc.load(spec([topk(7)], ["values", "indices"], inputs={"x": [7]})), {"x": row})
    assert found["indices"].tolist() == [3, 5, 2, 4, 0, 1, 6]
    torch.testing.assert_close(found["values"], torch.tensor([NAN, INF, 3, 3, 1, -INF, -INF]), equal_nan=True)


def test_a_constant_is_folded():
    nodes = [{"op": "constant", "value": [[2, 9, 2, -5]], "dtype": "int32", "out": "x"}, topk(3)]
    folded = fold_constants(graphc.load(spec(nodes, ["values", "indices"])))
    assert [value.data.tolist() for value in folded.outputs.values()] == [[[9, 2, 2]], [[1, 0, 2]]]


def test_an_axis_that_is_too_short_at_run_time_is_refused():
    graph = graphc.load(spec([topk(3)], ["values"], dims={"n": 5}, inputs={"x": ["n"]}))
    with pytest.raises(graphc.GraphcError, match="needs at least 3 elements"):
        graphc.compile(graph, "torch")(x=[1.0, 2.0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64])
@pytest.mark.parametrize(
    ("indices", "passed"),
    [
        ([1, 0, 2], True),
        ([1, 4, 0], True),  # any of the equal elements, in any order
        ([1, 2, 2], False),
        ([1, 4, 4], False),
        ([0, 1, 2], False),
        ([1, 0, 3], False),
        ([1, 0, -1], False),
        ([1, 0, 5], False),
    ],
)
def test_ties_may_be_broken_in_any_way(dtype, indices, passed):
    x = torch.tensor([5, 9, 5, 4, 5], dtype=dtype)
    tensors = {"values": x[[1, 0, 2]], "indices": torch.tensor(indices)}
    assert verdict([topk(3)], x, tensors)["passed"] is passed


def test_large_integers_are_not_taken_for_a_tie():
    x = torch.tensor([2**60, 2**60 + 1, 0])
    assert verdict([topk(1)], x, {"indices": torch.tensor([1])})["passed"]
    assert not verdict([topk(1)], x, {"indices": torch.tensor([0])})["passed"]


@pytest.mark.parametrize(("indices", "passed"), [([3, 1, 4], True), ([1, 3, 0], True), ([4, 1, 3], False)])
def test_nans_tie_with_each_other_only(indices, passed):
    x = torch.tensor([INF, NAN, 0, NAN, INF]).half()
    assert verdict([topk(3)], x, {"indices": torch.tensor(indices)})["passed"] is passed


@pytest.mark.parametrize(("indices", "passed"), [([1, 0], True), ([0, 1], True), ([1, 2], False)])
def test_a_near_tie_is_open_only_within_the_operands_error(indices, passed):
    nodes = [{"op": "tanh", "in": "x", "out": "t"}, topk(2, "t")]
    assert verdict(nodes, torch.tensor([2, 2.002, 1]).half(), {"indices": torch.tensor(indices)})["passed"] is passed


@pytest.mark.parametrize(("picked", "passed"), [([1, 0, 2], True), ([1, 4, 2], True), ([3, 0, 2], False)])
def test_a_reader_of_the_indices_may_follow_any_tie(picked, passed):
    nodes = [topk(3), {"op": "gather", "in": ["ids", "indices"], "out": "y"}]
    x, ids = torch.tensor([5, 9, 5, 4, 5]).half(), torch.arange(5) * 10
    assert verdict(nodes, x, {"y": ids[picked]}, ids=ids)["passed"] is passed


@pytest.mark.parametrize(("expert", "passed"), [(1, True), (2, True), (5, True), (6, False)])
def test_a_reader_may_follow_a_long_tie_whose_first_elements_are_alike(expert, passed):
    """Masked scores all tie. The first two experts are nearly equal, so swapping those shows too small an error."""
    nodes = [topk(1), {"op": "gather", "in": ["experts", "indices"], "out": "y"}]
    x = torch.tensor([0] * 6 + [-1]).half().repeat(16, 1)
    experts = torch.tensor([50, 50.1, 51, 49, 52, 48, -50]).half()
    assert verdict(nodes, x, {"y": experts[expert].repeat(16, 1)}, experts=experts)["passed"] is passed


def test_a_reader_may_follow_a_tie_that_replaces_several_elements():
    nodes = [topk(4), {"op": "gather", "in": ["experts", "indices"], "out": "rows"}]
    nodes.append({"op": "sum", "in": "rows", "out": "y", "axes": [0]})
    experts = (4 + torch.randn(8, 256, generator=torch.Generator().manual_seed(0))).half()
    assert verdict(nodes, torch.zeros(8).half(), {"y": experts[4:].sum(0)}, experts=experts)["passed"]


def test_the_cause_does_not_blame_a_row_that_only_broke_a_tie():
    x = torch.randn(16, 32, generator=torch.Generator().manual_seed(0)).half()
    x[9, :2] = 8
    indices = x.topk(4).indices
    indices[9, :2], indices[3, 1] = torch.tensor([1, 0]), indices[3, 0]
    (finding,) = verdict([topk(4)], x, {"indices": indices})["nodes"]
    assert "3" in finding["cause"] and "9" not in finding["cause"], finding["cause"]


def test_wrong_values_fail_with_their_cause():
    x = torch.randn(4, 32, generator=torch.Generator().manual_seed(0)).half()
    values, indices = x.topk(4, largest=False)
    found = verdict([topk(4)], x, {"values": values, "indices": indices})
    assert found["first_bad_node"] == "values"
    assert "the smallest elements" in str(found)


def test_the_gradient_follows_the_targets_own_choice_among_ties(verify_on):
    graph = graphc.load(spec([topk(5)], ["values"], inputs={"x": [8, 200]}))
    x = torch.randint(3, (8, 200), generator=torch.Generator().manual_seed(0)).float()
    assert not torch.equal(x.topk(5).indices, golden(graph, {"x": x})["indices"])
    result = verify_on("torch", graph, inputs={"x": x}, grad=True)
    assert result.passed and result.gradients
