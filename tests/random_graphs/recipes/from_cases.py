"""The recipe of an op that has none of its own: one of the op's cases, on a tensor of the graph where one fits."""

import functools

from conformance.cases import CASES, cases_of
from random_graphs.operands import FLOATS, any_dtype, any_shape, existing, like

import graphc
from graphc.compiler import dims
from graphc.compiler.ir import TensorType


@functools.cache
def _loaded(case, dtype):
    return graphc.load(CASES[case], dtype=dtype.value)


def from_cases(d, name):
    graph = _loaded(d.dice.pick(cases_of(name)), any_dtype(d, FLOATS))
    (node,) = graph.nodes
    op = node.op.at(graph.dims)
    types = [TensorType(value.dtype, dims.concrete(value.shape, graph.dims)) for value in node.inputs]
    roles = op.roles(*types)
    attributes = {key: value for key, value in op.as_written() if value is not None and key not in op.internal}

    def fits(first):
        """The attributes were resolved for the case's rank."""
        if (first.dtype, first.rank) != (types[0].dtype, types[0].rank):
            return False
        try:
            resolved, _ = op.model_validate(attributes).typed([first, *types[1:]])
            return all(guard.holds(d.style.sizes) for guard in resolved.guards(first, *types[1:]))
        except graphc.GraphcError:
            return False

    def operand(position, value, type):
        if value.is_literal:
            return value.data
        if value.state or position in roles:  # the sampler makes its data from this use, so no other op may read it
            section = "state" if value.state else "weights" if value.name in graph.weights else "inputs"
            return d.declare(section, type, shared=False)
        if position == 0 and not roles:
            if found := existing(d, lambda x: fits(x.type)):
                return found
            other = type.with_shape(*any_shape(d, type.rank))
            type = other if fits(other) else type
        return like(d, type.dtype, *type.shape)

    operands = [operand(position, *pair) for position, pair in enumerate(zip(node.inputs, types, strict=True))]
    states = {value.state: tensor for value, tensor in zip(node.inputs, operands, strict=True) if value.state}
    into = [states[value.state] for value in node.outputs if value.state]
    # Targets may break ties in different ways, and a later op would carry the difference on.
    d.node(name, *operands, into=into, shared=not op.open_ties, **attributes)
