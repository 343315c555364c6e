"""The parts of each op's definition agree: its types, its decomposition and its folding, with its `compute`."""

from dataclasses import replace

import pytest
import torch
from conformance.cases import CASES
from support import golden

import graphc
from graphc.compiler.builder import rewrite
from graphc.compiler.dims import concrete
from graphc.compiler.ops import OPS, Op
from graphc.compiler.passes import fold_constants
from graphc.golden.interpreter import torch_dtype

OWN = [name for name in CASES if name.partition(":")[0] in OPS]


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-6, equal_nan=True)


@pytest.mark.parametrize("name", OWN)
def test_the_inferred_types_are_the_real_ones(name):
    graph = graphc.load(CASES[name])
    results = golden(graph)
    for value in graph.computed():
        assert results[value.name].shape == concrete(value.shape, graph.dims)
        assert results[value.name].dtype == torch_dtype(value.dtype)


def has_parts(node):
    primitive = (node["op"] == "pad" and "mode" not in node) or (node["op"], node.get("rounding")) == ("mod", "trunc")
    return OPS[node["op"]].decompose is not Op.decompose and not primitive


@pytest.mark.parametrize("name", [name for name in OWN if has_parts(CASES[name]["nodes"][0])])
def test_the_decomposition_means_the_same(name):
    graph = graphc.load(CASES[name])
    expected = golden(graph)
    parts = rewrite(graph, lambda b, node: node.op.decompose(b, *node.inputs))
    assert all((node.op, node.input_types) != (graph.nodes[0].op, graph.nodes[0].input_types) for node in parts.nodes)
    actual = golden(parts, *({name: expected[name] for name in given} for given in (graph.inputs, graph.weights)))
    for output, value in parts.outputs.items():
        close(actual[value.name], expected[output])


@pytest.mark.parametrize("name", [name for name in OWN if OPS[name.partition(":")[0]].fold is not Op.fold])
def test_folding_gives_the_goldens_values(name):
    graph = graphc.load(CASES[name])
    expected, (node,) = golden(graph), graph.nodes

    def constant(value):
        if value.is_constant:
            return value
        tensor = expected[value.name]
        return replace(
            value, type=value.type.with_shape(*tensor.shape), data=tensor.numpy() if tensor.ndim else tensor.item()
        )

    outputs = tuple(replace(v, type=v.type.with_shape(*expected[v.name].shape)) for v in node.outputs)
    fixed = replace(node, op=node.op.at(graph.dims), inputs=tuple(map(constant, node.inputs)), outputs=outputs)
    folded = fold_constants(replace(graph, nodes=(fixed,), outputs={value.name: value for value in outputs}))
    for output, value in folded.outputs.items():
        close(torch.as_tensor(value.data, dtype=expected[output].dtype), expected[output])
