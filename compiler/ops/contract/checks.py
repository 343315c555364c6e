"""The checks that ops make of their operands."""

from __future__ import annotations

from ... import dims
from ...dims import Dim, Shape, Size
from ...errors import GraphcError
from ...values import Guard, TensorType


class OperandError(GraphcError):
    """An op's complaint about one operand or attribute, so that the loader can point at it."""

    def __init__(self, message: str, about: str) -> None:
        super().__init__(message)
        self.about = about


def expect(condition: object, about: str, message: str) -> None:
    if not condition:
        raise OperandError(message, about)


def expect_float(**operands: TensorType | None) -> None:
    """The operands have one float dtype."""
    name, first = next(iter(operands.items()))
    assert first is not None
    expect(first.dtype.is_float, name, f"{name} must be a float tensor, and is {first}; add a cast")
    expect_one_dtype(**operands)


def expect_one_dtype(**operands: TensorType | None) -> None:
    (first_name, first), *rest = ((name, type) for name, type in operands.items() if type is not None)
    for name, other in rest:
        if other.dtype is not first.dtype:
            message = (
                f"{name} is {other.dtype}, but {first_name} is {first.dtype}; the dtypes must match, so add a cast"
            )
            raise OperandError(message, name)


def expect_index(**operands: TensorType) -> None:
    for name, type in operands.items():
        expect(type.dtype in ("int32", "int64"), name, f"{name} must be int32 or int64, and is {type.dtype}")


def expect_layout(name: str, type: TensorType, *axes: str) -> Shape:
    """The shape, which must have one size for each named axis."""
    if type.rank != len(axes):
        raise OperandError(f"{name} must be [{', '.join(axes)}], and has shape {list(type.shape)}", name)
    return type.shape


def expect_shape(name: str, type: TensorType | None, shape: Shape, because: str) -> None:
    if type is not None and type.shape != shape:
        raise OperandError(f"{name} has shape {list(type.shape)}, but must be {list(shape)} to match {because}", name)


def fixed(size: Size, about: str, what: str) -> int:
    if isinstance(size, Dim):
        raise OperandError(f"{what} is {size}, which is free at run time; it must be fixed, so use a param", about)
    return size


def normal_axis(axis: int, x: TensorType, about: str = "axis") -> int:
    expect(-x.rank <= axis < x.rank, about, f"axis {axis} is out of range for shape {list(x.shape)}")
    return axis % x.rank


def broadcast(about: str, *shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        distinct = {size for size in sizes if size != 1}
        if len(distinct) > 1:
            raise OperandError(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast", about)
        result.append(distinct.pop() if distinct else 1)
    return tuple(result)


def equal_sizes(a: Size, b: Size, about: str, message: str) -> list[Guard]:
    """No guard if the sizes are always equal, one if a rounded division leaves it open, else an error."""
    expect(a == b or not dims.is_polynomial(a - b), about, message)
    return [] if a == b else [Guard(a - b, True, message)]


def at_least(size: Size, least: Size, about: str, message: str) -> list[Guard]:
    """No guard if the size is always large enough, one if that depends on the dims, else an error."""
    low, high = dims.bounds(size - least)
    expect(high >= 0, about, message)
    return [] if low >= 0 else [Guard(size - least, False, message)]
