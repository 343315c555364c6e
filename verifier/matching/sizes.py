"""The sizes of a run whose inputs have no names: those at which most tensors of the dump fit one of the graph."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from ...compiler import dims
from ...compiler.ir import Graph, TensorType
from ..data.dump import at_the_sizes_of
from .places import Shape, squeezed
from .pool import Header

_MOST_TRIED = 500
_OF_A_RESULT = 3
"""An input or an output that fits counts for this many other tensors."""


def at_the_sizes_among(graph: Graph, headers: Iterable[Header]) -> Graph:
    found = Counter((header.shape, header.roundoff > 0) for header in headers)
    weights = Counter(
        (dims.concrete(w.type.shape, {}), w.type.dtype.is_float) for w in graph.weights.values() if not w.tied_to
    )
    found -= weights if weights <= found else Counter()
    ends = [declaration.type for declaration in graph.inputs.values()] + [v.type for v in graph.outputs.values()]
    types = Counter(value.type for value in graph.computed()) + Counter(d.type for d in graph.inputs.values())
    votes = {name: Counter[int]() for name in graph.dims}
    for type, ((shape, is_float), count) in itertools.product(types, found.items()):
        for name, size in _solutions(type, shape) if is_float == type.dtype.is_float else ():
            votes[name][size] += min(count, types[type])
    each = max(1, int(_MOST_TRIED ** (1 / len(votes))) - 1)
    options = [[graph.dims[name], *(size for size, _ in votes[name].most_common(each))] for name in votes]
    there = _tally(found)

    def fitting(sizes: Mapping[str, int]) -> int:
        def tally(counts: Mapping[TensorType, int]) -> Counter[tuple[Shape, bool]]:
            shapes = Counter[tuple[Shape, bool]]()
            for type, count in counts.items():
                shapes[dims.concrete(type.shape, sizes), type.dtype.is_float] += count
            return _tally(shapes)

        return (tally(types) & there).total() + _OF_A_RESULT * (tally(Counter(ends)) & there).total()

    tried = (
        dict(zip(votes, sizes, strict=True)) for sizes in itertools.islice(itertools.product(*options), _MOST_TRIED)
    )
    best = max((s for s in tried if all(guard.holds(s) for guard in graph.guards)), key=fitting, default=graph.dims)
    return at_the_sizes_of(graph, [(type, dims.concrete(type.shape, best)) for type in ends])


def _tally(shapes: Mapping[tuple[Shape, bool], int]) -> Counter[tuple[Shape, bool]]:
    """A tensor counts once by its shape, and once by its number of elements, since its axes may be merged."""
    found = Counter[tuple[Shape, bool]]()
    for (shape, is_float), count in shapes.items():
        found[squeezed(shape), is_float] += count
        found[(0, math.prod(shape)), is_float] += count
    return found


def _solutions(type: TensorType, shape: Shape) -> Iterator[tuple[str, int]]:
    """The dims that make the type this shape, once its leading axes are merged or filled up with ones."""
    if not type.rank:
        return
    padded = (1,) * type.rank + shape
    own = (math.prod(padded[: len(shape) + 1]), *padded[len(shape) + 1 :])
    if all(size == number for size, number in zip(type.shape, own, strict=True) if isinstance(size, int)):
        for size, number in zip(type.shape, own, strict=True):
            for _, name, factor, offset in dims.solving_order([size]):
                if isinstance(factor, int) and isinstance(offset, int) and not (number - offset) % factor:
                    yield from [(name, (number - offset) // factor)] * ((number - offset) // factor > 0)
