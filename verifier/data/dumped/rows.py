"""Turns the tensors of a padded batch into those of a packed spec, which has one row for each real token.

The decode steps of `generate` become further rows of each sequence. A decode step must give what a prefill of the
longer sequence gives, so the step is judged on the dump's own keys and values, with no KV cache.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ....runtimes.files.dumps import Dump
from ....runtimes.files.lazy import Lazy

Shape = tuple[int, ...]
_MERGED = -1
"""In place of the axis of the columns: axis 0 has the rows and the columns together."""


def packed(dump: Dump, reals: Sequence[Tensor]) -> Dump:
    """`reals` marks the real tokens of each forward pass. A tensor with no axis of tokens comes from the last pass."""
    passes, real = [dump, *dump.later][: len(reals)], torch.cat(list(reals), 1)
    rows, widths = len(real), [each.shape[1] for each in reals]
    if rows == 1 and len(passes) == 1 and real.all():
        return dump
    readers: dict[str, Callable[[], Tensor]] = {}
    headers: dict[str, tuple[str, Shape]] = {}
    for keys in _counterparts(passes):
        key, shapes = keys[0], [each.shape(key) for each, key in zip(passes, keys, strict=True)]
        parts = [each.tensors.readers[key] for each, key in zip(passes, keys, strict=True)]
        axes = [] if dump.entries[key].role == "weight" else _token_axes(shapes, rows, widths)
        if len(axes) == 1 or (axes and len(shapes[0]) <= 3):  # of several, a hidden size follows the tokens
            readers[key] = partial(_real_rows, parts, axes[0], real)
            headers[key] = dump.dtype(key), (int(real.sum()), *_others(shapes[0], axes[0]))
        elif len(set(shapes)) == 1 and (not axes or real.all()):
            readers[key], headers[key] = parts[-1], dump.tensors.headers[key]
    kept = dump.only(key for key in dump.entries if key in readers)
    return replace(kept, tensors=Lazy({key: readers[key] for key in kept.entries}, headers))


def _counterparts(passes: Sequence[Dump]) -> list[tuple[str, ...]]:
    """The keys of one tensor in every pass. Tensors that look alike are paired in order, if each pass has as many."""
    groups: list[dict[object, list[str]]] = [defaultdict(list) for _ in passes]
    for dump, group in zip(passes, groups, strict=True):
        for key, e in dump.entries.items():
            shape = dump.shape(key)
            group[e.rank, e.scope, e.op, e.role, e.port, dump.dtype(key), len(shape), shape[-1:]].append(key)
    alike = ([group[look] for group in groups] for look in list(groups[0]))
    return [keys for each in alike if len(set(map(len, each))) == 1 for keys in zip(*each, strict=True)]


def _token_axes(shapes: Sequence[Shape], rows: int, widths: Sequence[int]) -> list[int]:
    """The axes that have the size of the columns in every pass. A first axis of size 1 stands for all rows."""

    def fits(axis: int) -> bool:
        if len({_others(shape, axis) for shape in shapes}) > 1:
            return False
        pairs = zip(shapes, widths, strict=True)
        if axis == _MERGED:
            return all(shape[:1] == (rows * width,) for shape, width in pairs)
        return all(shape[axis] == width and shape[axis == 0] in (rows, 1)[: 1 + bool(axis)] for shape, width in pairs)

    rank = len(shapes[0])
    return [axis for axis in range(1, rank) if fits(axis)] or [a for a in (0, _MERGED)[rank < 3 :] if fits(a)][:1]


def _others(shape: Shape, axis: int) -> Shape:
    """What one token has."""
    return shape[1:] if axis == _MERGED else shape[2:] if axis == 0 else (*shape[1:axis], *shape[axis + 1 :])


def _real_rows(parts: Sequence[Callable[[], Tensor]], axis: int, real: Tensor) -> Tensor:
    def by_row(tensor: Tensor) -> Tensor:
        tensor = torch.unflatten(tensor, 0, (len(real), -1)) if axis == _MERGED else tensor.movedim(axis, 1)
        return tensor.expand(len(real), *tensor.shape[1:])

    return torch.cat([by_row(read()) for read in parts], 1)[real]
