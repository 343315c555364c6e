"""What is decided once the walk is over: the last tensors of a shape, fused tensors, and the doubts that remain."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator

import torch

from ...compiler.ir import Value
from ...golden.interpreter import torch_dtype
from ..report.matches import Doubt
from .fingerprints import Probe
from .places import Place
from .pool import View
from .search import Search
from .walk import Walk

_MOST_STARTS = 3


def take_last_outputs(search: Search) -> None:
    """An output may be wrong beyond recognition. It is the one tensor of its shape, if nothing else can be that."""
    walk, pool = search.walk, search.pool
    lacking = [value for value in search.values if walk.is_open(value) and value.name not in walk.aliases]
    lacking += search.operands.unsettled()
    sizes = Counter(map(pool.size, lacking))
    for value in (value for value in lacking if value.name in search.results and not value.state):
        if sizes[pool.size(value)] == 1 and len(spare := pool.spare(value)) == 1:
            walk.pin(value.name, spare[0])


def take_returned(search: Search) -> list[Doubt]:
    """A program may compute an output rightly, change it, and return the changed tensor. That one is its output.

    If recorded calls lie between the two, the program may only do more than the graph, so the match is doubtful.
    """
    walk, pool, entries, found = search.walk, search.pool, search.pool.entries, []
    for value in walk.graph.outputs.values():
        if not (view := walk.pins.get(value.name)) or view.place.key not in entries:
            continue
        same = (entries.get(each.place.key) for each in pool.fitting(value) if each.content in view.contents)
        holder = max(filter(None, same), key=lambda entry: entry.call)
        outermost = min((e.call for e in entries.values() if e.call >= holder.call and not e.depth), default=None)
        keys = {key for key, entry in entries.items() if entry.call == outermost and entry.role == "output"}
        if not holder.depth or not (returned := pool.spare(value, among=keys)):
            continue
        if len(returned) == 1 and holder.role == "output" and outermost == holder.call + 1:
            walk.pin(value.name, returned[0])
        else:
            paths = tuple(str(each.place) for each in returned)
            found.append(Doubt(value.name, paths, f"the program returns it in place of {view.place}"))
    return found


def starting_caches(walk: Walk, given: Collection[str]) -> Iterator[tuple[str, View, bool]]:
    """For each paged cache that was found after its write: the tensor that it started as, and if that is its own.

    Its own differs from the final cache in few rows. Without one, the final cache has the earlier tokens too.
    """
    pool, read = walk.pool, {x.name for node in walk.nodes for x in node.inputs}
    for name, last in walk.graph.updates.items():
        node, final = walk.writers.get(last.name), walk.pins.get(last.name)
        if name in given or not (node and node.op.caches and final and (after := walk.given(last)) is not None):
            continue
        rows, written = after.flatten(0, 1).flatten(1), math.prod(pool.shapes.get(node.inputs[-1].name, ()))
        near = [
            view for _, view in pool.nearest(last, after, Probe()) if pool.is_unused(view) and not view.place.swapped
        ]
        for view in near[:_MOST_STARTS]:
            before = view.place.read(pool.tensors).reshape(rows.shape).to(torch_dtype(last.dtype))
            changed = int((before.view(torch.uint8) != rows.contiguous().view(torch.uint8)).any(1).sum())
            if 0 < changed <= 2 * written and (changed < len(rows) or not before.any()):
                pool.take(view)
                yield name, view, True
                break
        else:
            if last.name in read:
                yield name, final, False


def fused(walk: Walk) -> Iterator[tuple[Value, tuple[Place, ...]]]:
    """The tensors that the graph splits along their last axis, where the dump has only the parts."""
    for node in walk.nodes:
        axis, value = node.op.picks_along, node.inputs[0] if node.inputs else None
        if not (value and node.op.view and axis is not None and len(node.outputs) > 1):
            continue
        shapes = walk.pool.shapes
        if value.name not in walk.writers or not all(y.name in walk.pins for y in node.outputs):
            continue
        width, places = math.prod(shapes[value.name][axis:]), tuple(walk.pins[y.name].place for y in node.outputs)
        while walk.is_open(value) and (writer := walk.writers.get(value.name)):
            if shapes[value.name][-1:] == (width,):
                yield value, places
            # Only a reshape keeps the elements in their order.
            source = writer.inputs[0] if writer.op.view and writer.op.exact and writer.op.picks_along is None else None
            if not source or source.name not in shapes or writer.op.moves_axis(0) is not None:
                break
            if math.prod(shapes[source.name]) != math.prod(shapes[value.name]):
                break
            value = source


def doubts(search: Search, placed: Collection[str]) -> Iterator[Doubt]:
    """The values without a match that a leftover tensor may well be. If it is one of them, it is wrong."""
    walk, pool = search.walk, search.pool
    missing = {value.name: value for value in search.missing() if value.name not in placed}
    gaps = Counter(map(pool.size, missing.values()))
    for value in (v for v in search.values if walk.is_open(v) and v.name not in placed):
        seen = walk.seen[value.name]
        if seen.view and search.is_near(seen) and (value.name, seen.view.content) not in search.refuted:
            yield Doubt(
                value.name, (str(seen.view.place),), "its values are close, but no later tensor confirms the match"
            )
        elif value.name in missing or value.name in search.results:
            paths = tuple(str(view.place) for view in pool.spare(value))
            if paths and value.name in search.results:
                yield Doubt(value.name, paths, "it has the shape of that result, but different values")
            elif paths and len(paths) <= gaps[pool.size(value)]:
                yield Doubt(
                    value.name,
                    paths,
                    "the dump has that tensor for the other layers, and this is the unmatched tensor of the same shape",
                )
