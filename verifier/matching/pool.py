"""The tensors of a dump that have no name in the graph, by size, and which of them are taken."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compiler.dims import concrete
from ...compiler.errors import GraphcError
from ...compiler.ir import Graph, Value
from ...golden.interpreter import Held
from ...runtimes.files.dumps import Entry
from ...runtimes.files.lazy import Lazy
from ...runtimes.tensors import as_tensor, name_of
from . import fingerprints
from .fingerprints import Probe
from .places import Place, Shape, regroups, squeezed, swapped

_ROUNDOFF = {"float64": 2.0**-53, "float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}
_ROUNDOFF |= dict.fromkeys(("bool", "int8", "int16", "int32", "int64", "uint8"), 0.0)
_MOST_FUSED = 4
Size = tuple[int, bool]
"""The number of elements, and whether they are floats."""


class Header(NamedTuple):
    shape: Shape
    roundoff: float
    """0 for integers and booleans."""


@dataclass(frozen=True)
class View:
    """One way to read one tensor of the dump."""

    place: Place
    shape: Shape
    roundoff: float
    content: int
    """Views with the same values in the same order have the same number."""
    contents: tuple[int, ...]
    """Those of every view of the same elements."""


class Sighting(NamedTuple):
    distance: float
    view: View


def headers_of(tensors: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Header]:
    """Of those that are arrays of real numbers. A file may hold anything under a name that the graph lacks."""
    known, found = tensors.headers if isinstance(tensors, Lazy) else {}, {}
    for key in keys:
        with contextlib.suppress(GraphcError):
            if (header := known.get(key)) is None:
                tensor = as_tensor(tensors[key], key)
                header = name_of(tensor.dtype), tuple(tensor.shape)
            if header[0] in _ROUNDOFF and 0 not in header[1]:
                found[key] = Header(tuple(header[1]), _ROUNDOFF[header[0]])
    return found


class Pool:
    """A tensor is first read when the graph has one of its size. Only its fingerprints are kept."""

    def __init__(
        self, graph: Graph, tensors: Mapping[str, Any], headers: Mapping[str, Header], entries: Mapping[str, Entry]
    ) -> None:
        self.tensors, self.entries, self._graph = tensors, entries, graph
        self._parts: dict[Size, dict[Place, Header]] = {}
        self._views: dict[Size, list[View]] = {}
        self._tables: dict[tuple[Size, Probe], Tensor] = {}
        self._contents: dict[tuple[Size, int, bytes], int] = {}
        self._misfits: dict[tuple[Size, Shape, float], Tensor] = {}
        self._taken, self._used = Counter[int](), Counter[Place]()
        self.shapes = {v.name: concrete(v.shape, graph.dims) for v in graph.computed()}
        self.shapes |= {name: concrete(d.type.shape, graph.dims) for name, d in graph.declarations().items()}
        fused = self._fused()
        for key, (shape, roundoff) in headers.items():
            for columns in (None, *fused.get((math.prod(shape[:-1]), *shape[-1:]), ())):
                own = (*shape[:-1], columns[1] - columns[0]) if columns else shape
                self._parts.setdefault((math.prod(own), roundoff > 0), {})[Place(key, columns)] = Header(own, roundoff)

    def _fused(self) -> dict[tuple[int, ...], list[tuple[int, int]]]:
        """A port may join the products that read one tensor. For each such number of rows and columns: the parts."""
        groups: dict[tuple[str, int], list[int]] = {}
        for node in self._graph.nodes:
            if node.op.as_product(*node.input_types) and (shape := self.shapes[node.outputs[0].name]):
                groups.setdefault((node.inputs[0].name, math.prod(shape[:-1])), []).append(shape[-1])
        found: dict[tuple[int, ...], set[tuple[int, int]]] = {}
        for rows, widths in {(rows, tuple(widths)) for (_, rows), widths in groups.items()}:
            for count in range(2, min(len(widths), _MOST_FUSED) + 1):
                for order in itertools.permutations(widths[:_MOST_FUSED], count):
                    edges = itertools.accumulate(order, initial=0)
                    found.setdefault((rows, sum(order)), set()).update(itertools.pairwise(edges))
        return {size: sorted(parts) for size, parts in found.items()}

    def size(self, value: Value) -> Size:
        return math.prod(self.shapes[value.name]), value.dtype.is_float

    def count(self, value: Value) -> int:
        """How many tensors have its size. None is read."""
        return len(self._parts.get(self.size(value), ()))

    def has_shape_of(self, value: Value) -> bool:
        own = squeezed(self.shapes[value.name])
        return any(squeezed(header.shape) == own for header in self._parts.get(self.size(value), {}).values())

    def _read(self, size: Size) -> list[View]:
        if size not in self._views:
            views, rows = [], []
            for part, (shape, roundoff) in self._parts.get(size, {}).items():
                tensor = part.read(self.tensors)
                checksum, ways = fingerprints.checksum(tensor), [(part, shape, tensor)]
                if other := swapped(shape):
                    ways.append((part._replace(swapped=True), other, tensor.transpose(-3, -2)))
                rows += (taken := [Probe().take(read) for _, _, read in ways])
                marks = ((size, checksum, row.numpy().tobytes()) for row in taken)
                contents = tuple(self._contents.setdefault(mark, len(self._contents)) for mark in marks)
                views += [View(*way[:2], roundoff, own, contents) for way, own in zip(ways, contents, strict=True)]
            self._views[size] = views
            self._tables[size, Probe()] = torch.stack(rows) if rows else torch.zeros(0)
        return self._views[size]

    def _misfit(self, value: Value, shape: Shape) -> Tensor:
        """Infinity for each view that cannot be the value, and else 0.

        A library may round a table that the graph keeps wider than the model. That copy is another tensor.
        """
        coarsest = 1.0 if value.dtype is self._graph.dtype or not value.dtype.is_float else value.dtype.roundoff
        if (key := (self.size(value), shape, coarsest)) not in self._misfits:
            views = self._read(key[0])
            ways = {(view.shape, view.place.swapped) for view in views}
            # A tensor that is stored in the right shape is not one whose axes are swapped.
            fits = {
                (own, turned): regroups(own, shape) and (own == shape or not turned or swapped(own) != shape)
                for own, turned in ways
            }
            good = [fits[view.shape, view.place.swapped] and view.roundoff <= coarsest for view in views]
            self._misfits[key] = torch.tensor([0 if each else math.inf for each in good])
        return self._misfits[key]

    def fitting(self, value: Value) -> list[View]:
        """In the order of the dump."""
        misfit = self._misfit(value, self.shapes[value.name]).tolist()
        return [view for view, bad in zip(self._read(self.size(value)), misfit, strict=True) if not bad]

    def spare(self, value: Value, among: Container[str] | None = None) -> list[View]:
        """The tensors of its very shape that are left over, with one view for each content."""
        own = squeezed(self.shapes[value.name])
        views = (v for v in self.fitting(value) if self.is_spare(v) and not v.place.swapped and not v.place.columns)
        views = (v for v in views if among is None or v.place.key in among)
        return list({v.content: v for v in reversed([v for v in views if squeezed(v.shape) == own])}.values())[::-1]

    def nearest(self, value: Value, held: Held, probe: Probe) -> Iterator[Sighting]:
        """Every view that fits, from the nearest."""
        size, shape = self.size(value), self.shapes[value.name]
        if not (views := self._read(size)):
            return
        if (size, probe) not in self._tables:
            self._tables[size, probe] = torch.stack([probe.take(view.place.read(self.tensors)) for view in views])
        table = self._tables[size, probe]
        found = fingerprints.distances(probe.take(held), table) + self._misfit(value, shape)
        # The dump may also have merged the heads that the graph holds before the tokens.
        if (other := swapped(shape)) and len(shape) > 3 and isinstance(held, Tensor) and probe == Probe():
            turned = fingerprints.distances(probe.take(held.transpose(-3, -2)), table) + self._misfit(value, other)
            found = torch.cat([found, turned])
        ordered, order = found.sort(stable=True)
        for distance, index in zip(ordered.tolist(), order.tolist(), strict=True):
            view = views[index % len(views)]
            if distance == math.inf:
                return
            if index < len(views):
                yield Sighting(distance, view)
            elif len(view.shape) < len(shape) and not view.place.swapped:
                yield Sighting(distance, replace(view, place=view.place._replace(shape=other, swapped=True)))

    def take(self, view: View, count: int = 1) -> None:
        """A negative count gives it back."""
        self._taken[view.content] += count
        self._used[view.place.part] += count

    def is_spare(self, view: View) -> bool:
        """No tensor of the graph has these values."""
        return not any(self._taken[content] for content in view.contents)

    def is_unused(self, view: View) -> bool:
        """It may still be a copy of a tensor that is taken."""
        return not self._used[view.place.part]

    def accounted_for(self) -> set[str]:
        """The keys that were taken, and their copies."""
        return {view.place.key for views in self._views.values() for view in views if not self.is_spare(view)}
