"""A graph that is being drawn: its tensors with their types, and its nodes as a spec writes them."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from random_graphs.names import TRICKY

from graphc.compiler import dims
from graphc.compiler.dtypes import DType
from graphc.compiler.ir import TensorType
from graphc.compiler.ops import OPS

MOST_ELEMENTS = 12_000
PARAM = "gain"


class UnfitError(Exception):
    """The step would make an empty or a large tensor. What it has declared so far stays, unused."""


class Tensor(NamedTuple):
    name: str
    type: TensorType
    is_state: bool = False

    dtype = property(lambda self: self.type.dtype)
    shape = property(lambda self: self.type.shape)
    rank = property(lambda self: self.type.rank)


@dataclass
class Style:
    """What the graphs of one spec share."""

    dtype: DType
    sizes: dict
    """The free dims, with their sample sizes."""
    tricky_names: bool
    for_atb: bool
    """Keep to what ATB is likely to take."""
    scale: int
    """About how many times the usual number of nodes to draw."""
    graphs: dict = field(default_factory=dict)


class Draft:
    def __init__(self, dice, style, caller=None):
        self.dice, self.style, self.caller = dice, style, caller
        self.sections = {"inputs": {}, "weights": {}, "state": {}}
        self.nodes = []
        self.pool = []
        """The tensors that any op may read. Indices, masks and other special data stay out."""
        self.unread = {}
        self.arguments = []
        """The caller's tensor for each input."""
        self.repeats = False
        self.has_guards = False
        self._taken = {*style.sizes, PARAM, "i"}

    def name(self, plain):
        tricky = self.style.tricky_names and self.dice.chance(80)
        name = self.dice.pick(self.dice.pick(TRICKY)) if tricky else None
        if name is None or name in self._taken:
            name = next(f"{plain}{n}" for n in range(len(self._taken) + 1) if f"{plain}{n}" not in self._taken)
        self._taken.add(name)
        return name

    def size(self, size):
        return dims.substitute(size, self.style.sizes)

    def check(self, type):
        sizes = [self.size(size) for size in type.shape]
        if min(sizes, default=1) < 1 or math.prod(sizes) > MOST_ELEMENTS or len(sizes) > 6:
            raise UnfitError
        self.has_guards |= any(dims.bounds(size)[0] < 1 for size in type.shape)

    def declare(self, section, type, shared=True, **more):
        """A callee's new input is also a new input of its caller."""
        self.check(type)
        if section == "inputs" and self.caller:
            return self.receive(self.caller.declare(section, type, False, **more), shared)
        return self._declare(section, type, shared, more)

    def receive(self, argument, shared=True, writable=False):
        self.arguments.append(argument)
        return self._declare("inputs", argument.type, shared, {}, writable and argument.is_state)

    def _declare(self, section, type, shared, more, is_state=False):
        tensor = Tensor(self.name({"inputs": "x", "weights": "w", "state": "s"}[section]), type, section == "state")
        tensor = tensor._replace(is_state=True) if is_state else tensor
        self.sections[section][tensor.name] = {"shape": type.shape, "dtype": type.dtype, **more}
        self.pool += [tensor] if shared else []
        return tensor

    def node(self, op, *operands, parts=None, into=(), shared=True, **attributes):
        """Add a node, and give its result, or a list if it has several. An operand is a Tensor or a number."""
        values = [operand for operand in operands[op == "where" :] if isinstance(operand, Tensor)]
        number = TensorType(values[0].dtype if values else self.style.dtype, ())
        types = [operand.type if isinstance(operand, Tensor) else number for operand in operands]
        resolved, results = OPS[op].model_validate(attributes | ({"parts": parts} if parts else {})).typed(types)
        for guard in resolved.guards(*types):
            self.has_guards = True
            if not guard.holds(self.style.sizes):
                raise UnfitError
        for type in results:
            self.check(type)
        outputs = self.add({"op": op, **attributes}, operands, results, into, shared)
        return outputs if parts or len(outputs) > 1 else outputs[0]

    def add(self, node, operands, types, into=(), shared=True):
        """`into` holds the state tensors that take the last results."""
        new = [Tensor(self.name("t"), type) for type in types[: len(types) - len(into)]]
        outputs = [*new, *into]
        names = [operand.name if isinstance(operand, Tensor) else operand for operand in operands]
        self.nodes.append({**node, "in": names, "out": [output.name for output in outputs]})
        for name in names:
            self.unread.pop(name, None)
        self.unread.update((output.name, output) for output in new)
        self.pool += new if shared else []
        return outputs

    def written(self, outputs):
        sections = {key: section for key, section in self.sections.items() if section}
        return _plain({**sections, "nodes": self.nodes, "outputs": [output.name for output in outputs]})


def _plain(item):
    if isinstance(item, dict):
        return {key: _plain(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_plain(value) for value in item]
    return str(item) if isinstance(item, dims.Dim | DType) or item in (math.inf, -math.inf) else item
