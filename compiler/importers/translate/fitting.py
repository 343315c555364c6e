"""Makes free sizes agree where an op needs that. A source takes it on trust; a spec checks it on each call."""

from __future__ import annotations

from collections.abc import Sequence

from ... import dims, ops
from ...dims import Dim, Size
from ...dtypes import Scalar
from ...ir import Value
from ...ops.contract.checks import normal_axis
from ...ops.contract.op import Op
from .builder import GraphBuilder


class FittingBuilder(GraphBuilder):
    _settled = False

    def emptied(self) -> GraphBuilder:
        """Once every node is in, the sizes are settled."""
        self._settled = True
        return super().emptied()

    def common(self, sizes: Sequence[Size]) -> Size:
        """The size that these broadcast to."""
        return _simplest([size for size in sizes if size != 1] or [1])

    def broadcast(self, *values: Value, skip: int = 0) -> list[Value]:
        """The values, with sizes that broadcast on all but the last `skip` axes."""
        fitted = list(values)
        for axis in range(-max(value.rank for value in values), -skip):
            size = self.common([value.shape[axis] for value in fitted if value.rank >= -axis])
            fitted = [x if x.rank < -axis or x.shape[axis] == 1 else self.fit(x, axis, size) for x in fitted]
        return fitted

    def apply(self, op: Op, *operands: Value | Scalar) -> tuple[Value, ...]:
        values = [each for each in operands if isinstance(each, Value)]
        if len(values) > 1 and self.dims and not self._settled:
            agreed = iter(self._agreed(op, values))
            operands = tuple(next(agreed) if isinstance(each, Value) else each for each in operands)
        return super().apply(op, *operands)

    def _agreed(self, op: Op, values: list[Value]) -> list[Value]:
        first, second = values[:2]
        if op.takes_numbers:
            return self.broadcast(*values)
        if isinstance(op, ops.Concat) and len({value.rank for value in values}) == 1:
            for axis in set(range(first.rank)) - {normal_axis(op.axis, first.type)}:
                size = _simplest([value.shape[axis] for value in values])
                values = [self.fit(value, axis, size) for value in values]
        if isinstance(op, ops.Linear) and first.rank and second.rank:
            return [self.fit(first, -1, second.shape[-1]), *values[1:]]
        if isinstance(op, ops.Matmul) and first.rank and second.rank:
            return self.broadcast(self.fit(first, -1, second.shape[-2:][0]), second, skip=2)
        return values


def _simplest(sizes: Sequence[Size]) -> Size:
    return min(sizes, key=lambda size: (isinstance(size, Dim), not dims.is_polynomial(size), len(str(size))))
