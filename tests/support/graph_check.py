"""Checks the graph after each pass, and blames the pass that broke it. conftest.py turns it on for every build."""

import math

import numpy as np

from graphc.compiler import dims, ops
from graphc.compiler.dtypes import BF16
from graphc.compiler.errors import GraphcError
from graphc.compiler.ir import TensorType
from graphc.compiler.ops.spatial.windows import Pool2d
from graphc.compiler.passes import named
from graphc.compiler.targets.relax.fusion import Fused, GatedLinear

MOST_NODES = 2000
"""A larger graph only repeats what smaller ones have, and is there to test speed or a limit."""


class BrokenGraphError(AssertionError):
    pass


def with_checks(passes):
    """`Target.passes`, with a check of the graph as given and after each pass."""

    def checked_passes(target, graph, *arguments):
        steps = passes(target, graph, *arguments)
        return steps if len(graph.nodes) > MOST_NODES else map(Checker(graph).around, steps)

    return checked_passes


class Checker:
    """Follows one graph through its passes. What an earlier graph had too is not checked again."""

    def __init__(self, graph):
        self.passes = []
        self._typed = {}
        self._blaming("the graph is broken before any pass", self._check, graph)

    def around(self, step):
        def checked(before):
            after = step(before)
            self.passes.append(step.__name__)
            if vars(after) != vars(before):  # nodes and values compare by identity
                blame = f"the pass {step.__name__} broke the graph"
                self._blaming(blame, self._check, after)
                self._blaming(blame, _check_signature, before, after, step.__name__)
            return after

        return named(step.__name__, checked)

    def _blaming(self, blame, check, *arguments):
        try:
            check(*arguments)
        except BrokenGraphError as error:
            raise BrokenGraphError(f"{blame}: {error}") from None

    def _check(self, graph):
        _check_names(graph)
        _check_state(graph, in_place="write_state_in_place" in self.passes)
        for node in graph.nodes:
            if self._typed.get(key := (node.inputs, node.outputs)) is not node.op:
                self._check_types(graph, node)
                self._typed[key] = node.op

    def _check_types(self, graph, node):
        op, types, stated = node.op, node.input_types, tuple(value.type for value in node.outputs)
        if "channels_last" in self.passes and isinstance(op, ops.Conv2d | Pool2d | ops.Resize):
            axes = ((0, 3, 1, 2), (3, 2, 0, 1), (0,))  # of the image, the filter and the bias
            types, stated = tuple(map(_permuted, types, axes)), tuple(map(_permuted, stated, axes))
        try:
            if "count_from_the_end" in self.passes and isinstance(op, ops.Reshape | ops.Slice):
                # They now mean what Python means by them, which is sure to be comparable only at given sizes.
                types, stated = ([_at(type, graph.dims) for type in each] for each in (types, stated))
                op = op.at(graph.dims).replace(**{"resolved": False} if isinstance(op, ops.Slice) else {})
                op = op.resolve(*types)
            inferred = _inferred(op, types)
        except GraphcError as error:
            raise BrokenGraphError(f"{node} does not take its operands: {error}") from None
        if inferred != tuple(stated):
            raise BrokenGraphError(f"{node} gives {_listed(inferred)}, but its results are {_listed(stated)}")


def _inferred(op, types):
    if isinstance(op, Fused):
        operands = dict(zip(op.keywords, types, strict=True))
        result = op.product.infer(operands["x"], operands["weight"])
        result = op.pool.infer(result) if op.pool else result
        return (op.head.infer(result, operands["head_weight"]) if op.head else result,)
    if isinstance(op, GatedLinear):
        x, weight, *up = types
        return (x.with_axis(-1, weight.shape[0] // (1 if up else 2)),)
    result = op.infer(*types)
    return (result,) if isinstance(result, TensorType) else tuple(result)


def _check_names(graph):
    """One name is one tensor, which is written once, before it is read."""
    known = {}

    def define(value, writer):
        if known.setdefault(value.name, value) is not value or value.name in written:
            raise BrokenGraphError(f"'{value.name}' is defined twice, the second time by {writer}")
        written.add(value.name)

    def read(value, reader):
        if (first := known.get(value.name)) is value:
            return
        if first is None and value.is_constant:
            _check_constant(value)
            known[value.name] = value
        elif first is None:
            raise BrokenGraphError(f"{reader} reads '{value.name}' before it is defined")
        elif first.is_constant != value.is_constant or (value.is_constant and not _same_data(first, value)):
            raise BrokenGraphError(f"{reader} reads '{value.name}', which is the name of two tensors")
        elif (first.type, first.state) != (value.type, value.state):
            raise BrokenGraphError(f"{reader} reads '{value.name}' as {_kind(value)}, but it is {_kind(first)}")

    written = set()
    for section in (graph.inputs, graph.weights, graph.state):
        for name, declaration in section.items():
            if declaration.value.name != name:
                raise BrokenGraphError(f"'{declaration.value.name}' is declared under the name '{name}'")
            define(declaration.value, "a declaration")
    for node in graph.nodes:
        for value in node.inputs:
            read(value, node)
        for value in node.outputs:
            if value.is_constant:
                raise BrokenGraphError(f"{node} writes the constant '{value.name}'")
            define(value, node)
    for kind, results in (("output", graph.outputs), ("update", graph.updates)):
        for name, value in results.items():
            read(value, f"the {kind} '{name}'")


def _check_constant(value):
    data, dtype = value.data, value.dtype
    if value.is_literal:
        fits = type(data) is type(dtype.round(0)) and (math.isnan(data) or _holds(dtype.wide, data))
    else:
        stored = "float32" if dtype is BF16 else dtype.value
        fits = isinstance(data, np.ndarray) and data.shape == value.shape and data.dtype == stored
        fits = fits and (dtype is not BF16 or not (data[~np.isnan(data)].view("uint32") & 0xFFFF).any())
    if not fits:
        raise BrokenGraphError(f"the data of the constant '{value.name}' does not fit {value.type}")


def _check_state(graph, *, in_place):
    """Each version has its state tensor's type, and the last one is the update."""
    latest = {name: declaration.value for name, declaration in graph.state.items()}

    def read(values, reader):
        for value in values if in_place else ():
            if value.state and value.name != latest[value.state].name:
                raise BrokenGraphError(f"{reader} reads '{value.name}' after its storage is overwritten")

    for node in graph.nodes:
        read(node.inputs, node)
        for value in node.outputs:
            if value.state:
                if value.state not in latest or value.type != latest[value.state].type:
                    raise BrokenGraphError(f"{node} writes {_kind(value)}, but there is no such state tensor")
                latest[value.state] = value
    read(graph.outputs.values(), "an output")
    for name in graph.updates.keys() - latest.keys():
        raise BrokenGraphError(f"'{name}' has an update, but is no state tensor")
    for name, last in latest.items():
        if (update := graph.updates.get(name, graph.state[name].value)).name != last.name:
            raise BrokenGraphError(f"the last version of '{name}' is '{last.name}', but it ends as '{update.name}'")


def _check_signature(before, after, name):
    """A caller sees the same inputs and outputs, and the same state tensors are written."""
    for kind in ("inputs", "outputs"):
        old, new = ([(key, each.type) for key, each in getattr(graph, kind).items()] for graph in (before, after))
        if old != (new[: len(old)] if (name, kind) == ("expose", "outputs") else new):
            old, new = (_listed(f"{key}: {type}" for key, type in each) for each in (old, new))
            raise BrokenGraphError(f"the {kind} were {old}, and are {new}")
    for kind in ("state", "updates"):
        if (old := list(getattr(before, kind))) != (new := list(getattr(after, kind))):
            raise BrokenGraphError(f"the names of the {kind} were {old}, and are {new}")


def _same_data(a, b):
    return repr(a.data) == repr(b.data) if a.is_literal else np.array_equal(a.data, b.data, equal_nan=True)


def _holds(dtype, number):
    try:
        return dtype.round(number) == number
    except GraphcError:
        return False


def _permuted(type, axes):
    return type.with_shape(*(type.shape[axis] for axis in axes))


def _at(type, sizes):
    return type.with_shape(*dims.concrete(type.shape, sizes))


def _kind(value):
    return f"{value.type}" + (f" version of '{value.state}'" if value.state else "")


def _listed(items):
    return f"({', '.join(map(str, items))})"
