"""Sizes that are reached by different routes are known to be equal."""

import itertools

import pytest
import torch
from support import spec

import graphc
from graphc.compiler import dims

N = dims.symbol("n")


def test_nested_quotients_have_one_form():
    assert N // 5 // 2 == N // 10
    assert ((N + 1) // 2 + 1) // 2 == (N + 3) // 4


def test_nested_quotients_keep_their_values():
    def size(n, factor, a, b, c, d):
        return (factor * ((n + a) // b) + c) // d

    for numbers in itertools.product((1, -1, 3), (-3, 0, 2), (2, -3), (-4, 0, 1), (2, 5)):
        symbolic = size(N, *numbers)
        assert all(dims.substitute(symbolic, {"n": n}) == size(n, *numbers) for n in range(1, 32)), numbers


def test_a_slice_of_a_free_axis_has_a_plain_size_and_may_not_be_empty():
    nodes = [{"op": "slice", "in": "x", "out": "y", "start": 2, "stop": -3}]
    graph = graphc.load(spec(nodes, dims={"n": 9}, inputs={"x": ["n"]}))
    assert graph.outputs["y"].shape == (N - 5,)
    model = graphc.compile(graph, "torch")
    assert model({"x": torch.arange(6.0)})["y"].tolist() == [2]
    for length in (1, 5):
        with pytest.raises(graphc.GraphcError, match="slice 'y'"):
            model({"x": torch.zeros(length)})
