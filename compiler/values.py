"""The parts of the IR that an op speaks of: tensors, their types, and conditions on their sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from . import dims
from .dims import Shape, Size
from .dtypes import DType, Scalar


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return dims.product(self.shape)

    def with_shape(self, *shape: Size) -> TensorType:
        return TensorType(self.dtype, shape)

    def with_axis(self, axis: int, size: Size) -> TensorType:
        return self.with_shape(*self.shape[:axis], size, *self.shape[axis:][1:])

    def nbytes(self, sizes: Mapping[str, int]) -> int:
        return int(dims.substitute(self.numel, sizes)) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """A tensor. Its name is unique in its graph, so tables of values are keyed by name."""

    name: str
    type: TensorType
    state: str | None = None
    """The state tensor that this is a version of."""
    data: Any = None
    """Set for a constant, which no node writes: a Python number at rank 0, else a numpy array."""
    written: Scalar | None = None
    """A literal's number before it was rounded. `--precision` rounds that to another dtype."""

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def is_constant(self) -> bool:
        return self.data is not None

    @property
    def is_literal(self) -> bool:
        return self.data is not None and not self.type.shape

    @property
    def is_wide_number(self) -> bool:
        """It stands beside half precision, and is a float32 that its dtype does not hold."""
        return self.is_literal and self.dtype.is_half and not self.dtype.has_value(self.data)


def literal(number: Scalar, dtype: DType, *, wide: bool = False) -> Value:
    """A number as a constant of rank 0. With `wide`, it is rounded only to the dtype that kernels compute in.

    The tab keeps its name apart from a spec's names, which are printable.
    """
    rounded = (dtype.wide if wide else dtype).round(number)
    return Value(f"{dtype}({rounded!r})\t", TensorType(dtype, ()), data=rounded, written=number)


@dataclass(frozen=True, slots=True)
class Guard:
    """A condition on the free dims, checked at run time: `size` is zero, or not negative."""

    size: Size
    zero: bool
    message: str

    def holds(self, sizes: Mapping[str, int]) -> bool:
        number: int = dims.substitute(self.size, sizes)
        return number == 0 if self.zero else number >= 0
