"""The typed IR: one flat, immutable list of nodes in single-assignment form.

Calls are inlined. Each node remembers the calls that it came from (its `scope`), from which the code
generator rebuilds one function for a repeated layer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import dims
from .dtypes import DType
from .errors import Span
from .manifest import stacked_keys, weighted_parts
from .ops.contract.division import Division
from .ops.contract.op import Op
from .values import Guard as Guard
from .values import TensorType as TensorType
from .values import Value as Value
from .values import literal as literal


@dataclass(frozen=True, slots=True, eq=False)
class Frame:
    """One iteration of one call."""

    name: str
    """The call's name within its caller."""
    callee: str
    prefix: str
    """What the full names inside begin with, such as `layers.3.`."""
    iteration: int | None
    """None without `repeat`."""
    local_names: Mapping[str, str]
    """The callee's own names for its inputs and outputs, by full name, in declared order."""


class Sharding(NamedTuple):
    axis: int
    parts: tuple[int, ...]
    """The runs of the axis. Each rank holds its even share of every one, in order."""
    copies: tuple[int, ...] = ()
    """For each part, how many ranks in a row hold the same share of it. Empty if that is 1 for all."""

    def entry(self) -> dict[str, Any]:
        """As a manifest has it."""
        return {"axis": self.axis, "parts": list(self.parts)} | ({"copies": list(self.copies)} if self.copies else {})

    def own(self, size: dims.Size, ranks: int) -> dims.Size:
        """One rank's share of a size that is in proportion to the axis."""
        if not self.copies:
            return size // ranks
        return size * sum(weighted_parts(self.parts, self.copies)) // (sum(self.parts) * ranks)


class DividedWork(NamedTuple):
    """How the ranks share the work of a node."""

    ranks: int
    operands: tuple[Sharding | None, ...]
    division: Division

    @property
    def summed(self) -> bool:
        """Each rank computes a partial sum of the whole result."""
        return self.division.summed


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    name: str
    op: Op
    inputs: tuple[Value, ...]
    """Omitted optional inputs are left off the end."""
    outputs: tuple[Value, ...]
    scope: tuple[Frame, ...] = ()
    span: Span | None = None
    divided: DividedWork | None = None
    """For the verifier, which allows for the rounding of partial sums."""
    written: Op | None = None
    """In a loaded spec, the op before it was resolved. Its numbers are not yet rounded to a dtype."""

    @property
    def input_types(self) -> tuple[TensorType, ...]:
        return tuple(value.type for value in self.inputs)

    @property
    def in_place(self) -> tuple[Value, ...]:
        """The outputs that take over the storage of the operands `op.overwritten`."""
        return self.outputs[len(self.outputs) - len(self.op.overwritten) :]

    def __str__(self) -> str:
        return f"{self.op.name} '{self.name}'"


def leading_to(
    nodes: Sequence[Node], names: Iterable[str], known: Callable[[Value], bool] = lambda _: False
) -> list[Node]:
    """The nodes that compute these tensors, back to those that are declared or known."""
    needed, found = set(names), []
    for node in reversed(nodes):
        if any(value.name in needed and not known(value) for value in node.outputs):
            found.append(node)
            needed.update(value.name for value in node.inputs)
    return found[::-1]


@dataclass(frozen=True, slots=True)
class Init:
    """How sample data is made for a tensor: `kind` is a key of a spec's `init`."""

    kind: str
    arguments: Any


@dataclass(frozen=True, slots=True, eq=False)
class Declaration:
    """An input, a weight or a state tensor."""

    value: Value
    init: Init | None = None
    sources: tuple[str, ...] = ()
    """A weight's keys in a checkpoint, joined along axis 0."""
    transpose: bool = False
    tied_to: str | None = None
    """An earlier weight whose storage this one shares."""
    span: Span | None = None
    shard: int | None = None
    """The axis along which tensor parallelism divides a weight or a state tensor."""
    stack: bool = False
    """`sources` hold `{e}`. They give each entry of axis 0 in turn."""

    @property
    def type(self) -> TensorType:
        return self.value.type

    def stored_keys(self) -> list[str]:
        """`sources`, and for a stack those of each entry in turn."""
        return stacked_keys(self.sources, dims.concrete(self.type.shape, {})[0]) if self.stack else list(self.sources)


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A loaded spec. Its fields are graphc's own and may change; pass it to `compile` or `verify`."""

    name: str
    dtype: DType
    dims: Mapping[str, int]
    """The free dims, with their sizes for sample data."""
    inputs: Mapping[str, Declaration]
    weights: Mapping[str, Declaration]
    state: Mapping[str, Declaration]
    nodes: tuple[Node, ...]
    outputs: Mapping[str, Value]
    """After passes, a value may stand under a name that is not its own, and may be an input or a constant."""
    updates: Mapping[str, Value] = field(default_factory=dict)
    """The last version of each state tensor that is written."""
    guards: tuple[Guard, ...] = ()
    spec_hash: str = ""
    ranks: int = 1
    """How many ranks a target divides it among. The nodes stay those of a single device."""
    shardings: Mapping[str, Sharding] = field(default_factory=dict)
    """For the verifier: the tensors that the ranks declare or compute in slices."""
    precision: tuple[tuple[str, DType], ...] = ()
    """The patterns of nodes that were given another dtype. The nodes above already have it, and the casts."""
    unmixed: Graph | None = None
    """With `precision`, the whole graph as it was without."""

    def declarations(self) -> dict[str, Declaration]:
        return {**self.inputs, **self.weights, **self.state}

    def computed(self) -> Iterator[Value]:
        """Every tensor that a node writes."""
        return (value for node in self.nodes for value in node.outputs)

    def results(self) -> dict[str, Value]:
        """What a caller sees after a run: the outputs, and the last version of every state tensor."""
        return {**self.outputs, **{name: self.updates.get(name, state.value) for name, state in self.state.items()}}

    def constants(self) -> dict[str, Value]:
        """The constants in use, other than literals."""
        read = [value for node in self.nodes for value in node.inputs] + list(self.results().values())
        return {value.name: value for value in read if value.is_constant and not value.is_literal}

    def tensor_names(self) -> set[str]:
        return {*self.declarations(), *self.constants(), *(value.name for value in self.computed())}

    def parameter_count(self) -> int:
        return sum(dims.substitute(w.type.numel, {}) for w in self.weights.values() if w.tied_to is None)

    def __repr__(self) -> str:
        return f"<graphc.Graph {self.name}: {len(self.nodes)} nodes, {self.dtype}>"
