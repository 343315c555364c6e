"""Elementwise ops, and tensors made from nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tvm import tirx

from ..building.module import Module, Tensor
from ..formulas.dtypes import compute_type, is_float, scalar
from ..formulas.formula import Scope
from ..formulas.scalars import COMPARISONS, FUNCTIONS
from ..formulas.shapes import Expr, Index, as_index, broadcast_index, broadcast_shape
from .images import from_channels_last, to_channels_last


def apply(function: str, *operands: Tensor | float) -> Tensor:
    """One of `scalars.FUNCTIONS` over broadcast operands. A number takes the type of the last tensor."""
    like = [operand for operand in operands if isinstance(operand, Tensor)][-1]
    tensors = [each if isinstance(each, Tensor) else full(like.module, (), each, like.dtype) for each in operands]
    dtype = "bool" if function in COMPARISONS else like.dtype

    def element(scope: Scope, *values: Expr) -> Expr:
        if like.dtype == "bool" and function != "where":
            result = FUNCTIONS[function](scope, *(value.astype("int8") for value in values))
            return result if function in COMPARISONS else tirx.NE(result, tirx.const(0, "int8"))
        return FUNCTIONS[function](scope, *values)

    return broadcast(function, tensors, dtype, element)


def broadcast(name: str, operands: Sequence[Tensor], dtype: str, element: Callable[..., Expr]) -> Tensor:
    """`element(scope, *values)` at every index, rounded. If an operand is a channels-last image, so is the result."""
    shape = broadcast_shape(*(operand.shape for operand in operands))
    if len(shape) == 4 and any(operand.channels_last for operand in operands):
        return from_channels_last(broadcast(name, [to_channels_last(each) for each in operands], dtype, element))

    def definition(scope: Scope, index: Index) -> Expr:
        values = [scope.read(operand, broadcast_index(index, operand.shape)) for operand in operands]
        return scope.rounded(element(scope, *values), dtype)

    def memory_axis() -> int | None:
        return next((operand.memory_axis for operand in operands if str(operand.shape) == str(shape)), None)

    return operands[0].module.compute(name, operands, shape, dtype, definition, memory_axis=memory_axis)


def cast(x: Tensor, dtype: str) -> Tensor:
    def element(scope: Scope, value: Expr) -> Expr:
        if dtype == "bool":
            return value if x.dtype == "bool" else tirx.Not(tirx.EQ(value, tirx.const(0, compute_type(x.dtype))))
        if is_float(x.dtype) and dtype == "int8":
            value = value.astype("int32")
        return value.astype(compute_type(dtype))

    return x if x.dtype == dtype else broadcast("cast", [x], dtype, element)


def widened(x: Tensor) -> Tensor:
    return cast(x, compute_type(x.dtype))


def clip(x: Tensor, low: float | None, high: float | None) -> Tensor:
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


def full(module: Module, shape: Sequence[Expr], number: float, dtype: str) -> Tensor:
    def definition(scope: Scope, index: Index) -> Expr:
        return scope.rounded(scalar(number, dtype), dtype)

    return module.compute("full", [], shape, dtype, definition, repr(number))


def arange(module: Module, length: Expr, start: Expr, step: Expr, dtype: str) -> Tensor:
    exact = "float64" if isinstance(start, float) or isinstance(step, float) else "int64"

    def definition(scope: Scope, index: Index) -> Expr:
        first, stride = (tirx.const(n, exact) if isinstance(n, int | float) else n.astype(exact) for n in (start, step))
        value = first + as_index(index[0]).astype(exact) * stride
        return scope.rounded(value.astype(compute_type(dtype)), dtype)

    return module.compute("arange", [], [length], dtype, definition, (str(start), str(step)))
