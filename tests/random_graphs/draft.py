"""A graph that is being drawn: its tensors with their types, and its nodes as a spec writes them."""

import collections
import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from random_graphs.atb_filter import is_taken
from random_graphs.names import TRICKY

from graphc.compiler import dims
from graphc.compiler.dtypes import DType
from graphc.compiler.ir import TensorType
from graphc.compiler.ops import OPS
from graphc.compiler.targets.atb.interfaces import Interface

MOST_ELEMENTS = 12_000
MOST_ELEMENTS_IF_LARGE = 4000
MOST_DEPTH = 6
"""In a large graph, no op reads a tensor behind more roundings than this. The errors would hide a fault."""
PARAM = "gain"


class UnfitError(Exception):
    """The step would make an empty or a large tensor, or a node that ATB refuses. What it has declared so far stays."""


class Tensor(NamedTuple):
    name: str
    type: TensorType
    is_state: bool = False
    section: str | None = None
    """`inputs` or `weights`, if the outermost graph is given it."""
    depth: int = 0
    """How many nodes that round lie on the longest path to it."""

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
    taken_by: Interface | None
    """Draw no node that ATB's rules refuse for this interface."""
    is_large: bool
    graphs: dict = field(default_factory=dict)


class Draft:
    def __init__(self, dice, style, caller=None):
        self.dice, self.style, self.caller = dice, style, caller
        self.sections = {"inputs": {}, "weights": {}, "state": {}}
        self.nodes = []
        self.count = 0
        """The nodes after the calls are inlined."""
        self.pool = []
        """The tensors that any op may read. Indices, masks and other special data stay out."""
        self.too_deep = []
        """The results that only their depth keeps out of the pool."""
        self.unread = {}
        self.arguments = []
        """The caller's tensor for each input."""
        self.repeats = False
        self.has_guards = False
        self._taken = {*style.sizes, PARAM, "i"}
        self._numbers = collections.defaultdict(itertools.count)

    def name(self, plain):
        tricky = self.style.tricky_names and self.dice.chance(80)
        name = self.dice.pick(self.dice.pick(TRICKY)) if tricky else None
        if name is None or name in self._taken:
            name = next(name for n in self._numbers[plain] if (name := f"{plain}{n}") not in self._taken)
        self._taken.add(name)
        return name

    def size(self, size):
        return dims.substitute(size, self.style.sizes)

    def check(self, type):
        sizes = [self.size(size) for size in type.shape]
        most = MOST_ELEMENTS_IF_LARGE if self.style.is_large else MOST_ELEMENTS
        if min(sizes, default=1) < 1 or math.prod(sizes) > most or len(sizes) > 6:
            raise UnfitError
        self.has_guards |= any(dims.bounds(size)[0] < 1 for size in type.shape)

    def declare(self, section, type, shared=True, **more):
        """A callee's new input is also a new input of its caller."""
        self.check(type)
        if section == "inputs" and self.caller:
            return self.receive(self.caller.declare(section, type, False, **more), shared)
        is_state = section == "state"
        return self._declare(section, Tensor("", type, is_state, None if is_state else section), shared, more)

    def receive(self, argument, shared=True, writable=False, carried=False):
        self.arguments.append(argument)
        own = argument._replace(is_state=writable and argument.is_state, section=None if carried else argument.section)
        return self._declare("inputs", own, shared, {})

    def _declare(self, section, tensor, shared, more):
        tensor = tensor._replace(name=self.name({"inputs": "x", "weights": "w", "state": "s"}[section]))
        self.sections[section][tensor.name] = {"shape": tensor.shape, "dtype": tensor.dtype, **more}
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
        if self.style.taken_by and not is_taken(self.style, resolved, operands, types, results):
            raise UnfitError
        depth = max((operand.depth for operand in values), default=0) + (not resolved.exact)
        outputs = self.add({"op": op, **attributes}, operands, [(type, depth) for type in results], into, shared)
        self.count += 1
        return outputs if parts or len(outputs) > 1 else outputs[0]

    def add(self, node, operands, results, into=(), shared=True):
        """Each result is a type and a depth. `into` holds the state tensors that take the last results."""
        new = [Tensor(self.name("t"), type, depth=depth) for type, depth in results[: len(results) - len(into)]]
        outputs = [*new, *into]
        names = [operand.name if isinstance(operand, Tensor) else operand for operand in operands]
        self.nodes.append({**node, "in": names, "out": [output.name for output in outputs]})
        for name in names:
            self.unread.pop(name, None)
        self.unread.update((output.name, output) for output in new)
        for x in new if shared else ():
            (self.too_deep if self.style.is_large and x.depth > MOST_DEPTH else self.pool).append(x)
        return outputs

    def loose_ends(self):
        """The results that no node reads yet, and that any op could."""
        shared = {x.name for x in (*self.pool, *self.too_deep)}
        return [x for x in self.unread.values() if x.name in shared]

    def written(self, outputs):
        sections = {key: section for key, section in self.sections.items() if section}
        return _plain({**sections, "nodes": self.nodes, "outputs": [output.name for output in outputs]})


def _plain(item):
    if isinstance(item, dict):
        return {key: _plain(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_plain(value) for value in item]
    return str(item) if isinstance(item, dims.Dim | DType) or item in (math.inf, -math.inf) else item
