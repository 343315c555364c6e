"""The tensors of one graph, or of one iteration of a call, while its nodes are read."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from .. import dims
from ..errors import GraphcError, suggest
from ..ir import Declaration, Frame, Guard, Node, TensorType, Value
from .declarations import declare
from .limits import MAX_ELEMENTS, MAX_STACKED_KEYS, MAX_TEXT, Expansion, excess_of_rank
from .schema import GraphForm, SpecForm
from .scope import Scope
from .text.source import Key, Source


@dataclass
class Cell:
    """A state tensor, and its latest version. A callee that is passed the state shares the cell."""

    value: Value


Binding = Value | Cell | None
"""What a name stands for. None is a declaration that `when` dropped."""


def current(binding: Value | Cell) -> Value:
    return binding.value if isinstance(binding, Cell) else binding


@dataclass
class Model:
    """The flat graph that is being put together."""

    sizes: dict[str, int] = field(default_factory=dict)
    inputs: dict[str, Declaration] = field(default_factory=dict)
    weights: dict[str, Declaration] = field(default_factory=dict)
    state: dict[str, Declaration] = field(default_factory=dict)
    cells: dict[str, Cell] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    guards: dict[tuple[dims.Size, bool], Guard] = field(default_factory=dict)
    files: dict[Path, tuple[Source, SpecForm]] = field(default_factory=dict)
    names: dict[tuple[str, str], tuple[Source, Key]] = field(default_factory=dict)
    """Where each full name was given, by kind and name."""
    stored: dict[object, str] = field(default_factory=dict)
    """The first weight read from each place in a checkpoint."""
    stacked_keys: int = 0
    size: Expansion = field(default_factory=Expansion)
    lengths: dict[int, int] = field(default_factory=dict)
    """The characters of each call and each callee, by the id of its form."""
    dtypes_may_change: bool = False
    """Some nodes will get another precision. Only then is it known whether a float overflows its dtype."""


@dataclass
class Body:
    model: Model
    file: SpecForm
    form: GraphForm
    scope: Scope
    frames: tuple[Frame, ...] = ()
    callers: tuple[GraphForm, ...] = ()
    output_names: dict[str, str] = field(default_factory=dict)
    """The caller's full names for this graph's outputs."""
    bindings: dict[str, Binding] = field(default_factory=dict)
    places: dict[str, Key] = field(default_factory=dict)
    suffixes: dict[tuple[str, str], int] = field(default_factory=dict)
    """The last number that told apart the unnamed nodes or calls that wanted one name."""

    @property
    def source(self) -> Source:
        return self.scope.source

    @property
    def prefix(self) -> str:
        return self.frames[-1].prefix if self.frames else ""

    def full_name(self, name: str) -> str:
        return self.output_names.get(name, self.prefix + name)

    def claim(self, kind: str, full_name: str, key: Key) -> None:
        self.model.size.add(Expansion(nodes=int(kind == "node"), names=1))
        if message := self.model.size.excess():
            raise self.source.error(message, key)
        if len(full_name) > MAX_TEXT:
            raise self.source.error(
                f"a full name may have {MAX_TEXT:,} characters, and this has {len(full_name):,}", key
            )
        if (kind, full_name) == ("tensor", "__metadata__"):
            raise self.source.error("'__metadata__' is reserved by .safetensors files; choose another name", key)
        if (kind, full_name) in self.model.names:
            source, first = self.model.names[kind, full_name]
            raise self.source.error(f"there is already a {kind} named '{full_name}', at {source.span(first)}", key)
        self.model.names[kind, full_name] = self.source, key

    def check_new(self, name: str, key: Key) -> None:
        declared = key[-2] in ("inputs", "weights", "state")
        if self.scope.has(name):
            raise self.source.error(f"the tensor '{name}' shares its name with a param or a dim", key, name=declared)
        if self.bindings.get(name) is not None:
            first = self.source.span(self.places[name])
            message = f"'{name}' is already defined, at {first}; only state may be written again"
            raise self.source.error(message, key, name=declared)

    def bind(self, name: str, binding: Binding, key: Key) -> None:
        if binding is not None:
            self.check_new(name, key)
        if self.bindings.get(name) is None:
            self.bindings[name], self.places[name] = binding, key

    def declare(self, section: str) -> None:
        for name, form in getattr(self.form, section).items():
            key = (*self.scope.key, section, name)
            if not self.scope.truth(form.when, (*key, "when")):
                self.bind(name, None, key)
                continue
            declaration = declare(self.scope, section, name, self.prefix + name, form)
            value = declaration.value
            if declaration.sources:
                first = self.model.stored.setdefault(
                    (declaration.sources, declaration.transpose, declaration.stack, value.type), value.name
                )
                declaration = replace(declaration, tied_to=None if first == value.name else first)
            if declaration.stack:
                self.model.stacked_keys += dims.concrete(value.shape, {})[0] * len(declaration.sources)
                if self.model.stacked_keys > MAX_STACKED_KEYS:
                    message = f"the stacks of a model may read {MAX_STACKED_KEYS:,} keys in all, and these read more"
                    raise self.source.error(message, (*key, "stack"))
            self.bind(name, self.model.cells.setdefault(value.name, Cell(value)) if value.state else value, key)
            self.claim("tensor", value.name, key)
            self.require_elements(value.type, f"'{value.name}'", key)
            getattr(self.model, section)[value.name] = declaration

    def find(self, name: str, key: Key) -> Binding:
        if name in self.bindings:
            return self.bindings[name]
        writers = [index for index, node in enumerate(self.form.nodes) if name in node.out]
        if not writers:
            hint = suggest(name, self.bindings)
            if self.scope.has(name):
                hint = "; it is a param or a dim, and only an elementwise op takes a number"
            elif self.frames and not hint:
                hint = "; a called graph sees only its own inputs, weights and state"
            raise self.source.error(f"unknown tensor '{name}'{hint}", key)
        for index in writers:
            place = (*self.scope.key, "nodes", index)
            if self.scope.truth(self.form.nodes[index].when, (*place, "when")):
                raise self.source.error(f"'{name}' is read before it is written, at {self.source.span(place)}", key)
        raise self.source.error(f"no node writes '{name}': `when` drops every node that would", key)

    def require(self, name: str, key: Key) -> Value | Cell:
        if (binding := self.find(name, key)) is None:
            raise self.source.error(f"`when` drops '{name}', but it is needed here", key)
        return binding

    def guard(self, guard: Guard, subject: str, key: Key) -> None:
        """Record a condition on the dims. It must hold at their sample sizes."""
        with self.arithmetic(subject, key):
            holds = guard.holds(self.model.sizes)
        if not holds:
            sizes = ", ".join(f"{name} = {self.model.sizes[name]}" for name in dims.symbols(guard.size))
            raise self.source.error(f"{subject}: {guard.message}" + (f", with {sizes}" if sizes else ""), key)
        self.model.guards.setdefault((guard.size, guard.zero), replace(guard, message=f"{subject}: {guard.message}"))

    def require_elements(self, type: TensorType, subject: str, key: Key) -> None:
        """A tensor is neither empty nor too large for any machine."""
        if message := excess_of_rank(type.rank):
            raise self.source.error(f"{subject}: {message}", key)
        with self.arithmetic(subject, key):
            for size in type.shape:
                if dims.bounds(size)[0] < 1:
                    message = f"a tensor of shape {list(type.shape)} would be empty"
                    self.guard(Guard(size - 1, False, message), subject, key)
            shape = dims.concrete(type.shape, self.model.sizes)
            if math.prod(shape) > MAX_ELEMENTS:
                message = f"a tensor may have 2 ** {MAX_ELEMENTS.bit_length() - 1} elements, and this has the shape"
                raise GraphcError(f"{message} {list(shape)}")

    @contextlib.contextmanager
    def arithmetic(self, subject: str, key: Key) -> Iterator[None]:
        """Gives a cause and a place to whatever goes wrong in working out sizes."""
        try:
            yield
        except ZeroDivisionError:
            raise self.source.error(f"{subject}: a size divides by zero", key) from None
        except (OverflowError, ValueError):
            raise self.source.error(f"{subject}: a size is too large", key) from None
        except GraphcError as error:
            if error.span is not None:
                raise
            raise self.source.error(f"{subject}: {error.message}", key) from None
