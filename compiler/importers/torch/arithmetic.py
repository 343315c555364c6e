"""Elementwise ATen ops, with torch's promotion of dtypes made explicit, and Python's arithmetic on sizes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ... import dims, ops
from ...dims import Dim
from ...dtypes import BOOL, F32, I64, DType
from ...errors import GraphcError
from ...ir import Value
from ...ops import OPS, Op
from ..common.resizing import scaled_size
from ..translate import composed
from ..translate.builder import dtype_named
from .table import CONVERTERS, Call, converts, name_of, only

_SAME_NAME = "abs neg exp log sqrt rsqrt sin cos erf tanh sigmoid relu silu sign hardsigmoid hardswish floor ceil round"
_COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"}
_COMPARISONS |= {"ge": "greater_equal"}


def _unary(op: Op, c: Call, x: Value) -> Value:
    whole = op.name in ("floor", "ceil", "round") and not x.dtype.is_float
    return x if whole else c.g(op, c.tensor(x))


def _composed(function: Callable[..., Value], c: Call, x: Value) -> Value:
    return function(c.g, c.tensor(x))


def _binary(op: Op, c: Call, a: Any, b: Any) -> Value:
    if c.dtype is BOOL:
        op = ops.LogicalAnd() if op.name in ("mul", "minimum") else ops.LogicalOr()
    dtype = c.dtype
    if dtype.is_float and any(map(_is_of_sizes, c.node.args)):  # torch takes it in float32; half may not hold it
        dtype, c.g.widened = dtype.wide, True
    return c.tensor(c.g(op, *(_operand(op, c, each, dtype) for each in (a, b))))


def _is_of_sizes(argument: Any) -> bool:
    return isinstance(argument, torch.fx.Node) and isinstance(argument.meta["val"], torch.SymInt | torch.SymFloat)


def _operand(op: Op, c: Call, operand: Any, dtype: DType) -> Value:
    """torch takes a tensor without axes as it takes a number."""
    number = operand.data if isinstance(operand, Value) and operand.is_literal else operand
    return op.number(number, dtype) if dtype.is_half and isinstance(number, int | float) else c.tensor(operand, dtype)


def _with_alpha(op: Op, c: Call, a: Value, b: Any, alpha: Any = 1) -> Value:
    return _binary(op, c, a, b if alpha == 1 else _binary(ops.Mul(), c, b, alpha))


def _comparison(op: Op, c: Call, a: Value, b: Any) -> Value:
    fakes = [arg.meta["val"] if isinstance(arg, torch.fx.Node) else arg for arg in c.node.args]
    stand_ins: list[Any] = [{torch.SymInt: 1, torch.SymFloat: 1.0}.get(type(fake), fake) for fake in fakes]
    promoted = torch.result_type(*stand_ins)
    if promoted == torch.uint8:
        only(isinstance(b, Value) or b in range(256), "comparing uint8 with a number that it cannot hold")
        promoted = torch.int32
    dtype = dtype_named(promoted)
    if a.dtype is BOOL and op.name in ("equal", "not_equal") and isinstance(b, int | float) and b in (0, 1):
        return a if (op.name == "equal") == bool(b) else c.g(ops.LogicalNot(), a)
    dtype = I64 if dtype is BOOL else dtype
    return c.g(op, *(_operand(op, c, each, dtype) for each in (a, b)))


def _logical(op: Op, bitwise: bool, c: Call, *operands: Any) -> Value:
    only(not bitwise or c.dtype is BOOL, "a bitwise op on integers")
    return c.g(op, *(c.tensor(operand, BOOL) for operand in operands))


for _name in _SAME_NAME.split():
    CONVERTERS[_name] = functools.partial(_unary, OPS[_name]())
for _name in ("reciprocal", "log1p", "expm1", "tan"):
    CONVERTERS[_name] = functools.partial(_composed, getattr(composed, _name))
for _name in ("mul", "pow", "maximum", "minimum"):
    CONVERTERS[_name] = functools.partial(_binary, OPS[_name]())
for _name in ("add", "sub"):
    CONVERTERS[_name] = functools.partial(_with_alpha, OPS[_name]())
for _name, _op in _COMPARISONS.items():
    CONVERTERS[_name] = functools.partial(_comparison, OPS[_op]())
for _name in ("and", "or", "xor", "not"):
    CONVERTERS[f"logical_{_name}"] = functools.partial(_logical, OPS[f"logical_{_name}"](), False)
    CONVERTERS[f"bitwise_{_name}"] = functools.partial(_logical, OPS[f"logical_{_name}"](), True)
CONVERTERS["isnan"] = lambda c, x: composed.is_nan(c.g, x)
CONVERTERS["floor_divide"] = functools.partial(_binary, ops.Div(rounding="floor"))
CONVERTERS["remainder"] = functools.partial(_binary, ops.Mod(rounding="floor"))
CONVERTERS["fmod"] = functools.partial(_binary, ops.Mod(rounding="trunc"))


@converts("div")
def _div(c: Call, a: Value, b: Any, rounding_mode: Any = None) -> Value:
    return _binary(ops.Div(rounding=rounding_mode or "none"), c, a, b)


@converts("where")
def _where(c: Call, condition: Value, a: Any, b: Any) -> Value:
    return c.g(ops.Where(), c.tensor(condition, BOOL), c.tensor(a), c.tensor(b))


@converts("masked_fill")
def _masked_fill(c: Call, x: Value, mask: Value, value: Any) -> Value:
    return _where(c, mask, value, x)


@converts("clamp", "hardtanh")
def _clamp(c: Call, x: Value, low: Any, high: Any) -> Value:
    if not any(isinstance(bound, Value | Dim) for bound in (low, high)):
        return c.g(ops.Clip(min=low, max=high), c.tensor(x))
    raised = x if low is None else _binary(ops.Maximum(), c, x, low)
    return raised if high is None else _binary(ops.Minimum(), c, raised, high)


@converts("gelu")
def _gelu(c: Call, x: Value, approximate: Any = "none") -> Value:
    return c.g(ops.Gelu(approximate=approximate), x)


@converts("leaky_relu")
def _leaky_relu(c: Call, x: Value, slope: float) -> Value:
    return c.g(ops.LeakyRelu(slope=slope), x)


@converts("elu")
def _elu(c: Call, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    inner = c.g(ops.Mul(), x, input_scale)
    if input_scale != 1:
        inner = c.g(ops.Where(), c.g(ops.Greater(), x, 0), x, inner)
    return c.g(ops.Mul(), c.g(ops.Elu(alpha=alpha), inner), scale)


@converts("softplus")
def _softplus(c: Call, x: Value, beta: float, threshold: float) -> Value:
    scaled = c.g(ops.Mul(), x, beta)
    smooth = c.g(ops.Div(), c.g(ops.Softplus(), scaled), beta)
    return smooth if threshold == 20 else c.g(ops.Where(), c.g(ops.Greater(), scaled, threshold), x, smooth)


@converts("log2", "log10")
def _log_to_base(c: Call, x: Value) -> Value:
    return c.g(ops.Div(), _unary(ops.Log(), c, x), math.log(2 if "log2" in str(c.node.target) else 10))


@converts("sinh")
def _sinh(c: Call, x: Value) -> Value:
    return c.g(ops.Mul(), _unary(ops.Tanh(), c, x), _cosh(c, x))


@converts("cosh")
def _cosh(c: Call, x: Value) -> Value:
    x = c.g.widen(c.tensor(x))
    return c.tensor(c.g(ops.Div(), c.g(ops.Add(), c.g(ops.Exp(), x), c.g(ops.Exp(), c.g(ops.Neg(), x))), 2))


@converts("exp2")
def _exp2(c: Call, x: Value) -> Value:
    return _binary(ops.Pow(), c, 2, x)


@converts("trunc")
def _trunc(c: Call, x: Value) -> Value:
    return c.g(ops.Div(rounding="trunc"), x, 1)


@converts("isinf")
def _isinf(c: Call, x: Value) -> Value:
    return composed.is_inf(c.g, x) if x.dtype.is_float else c.g.full(False, BOOL, *x.shape)


@converts("sym_size")
def _size(c: Call, x: Value, axis: int) -> dims.Size:
    return x.shape[axis]


@converts("sym_numel")
def _numel(c: Call, x: Value) -> dims.Size:
    return x.type.numel


@converts("py.getitem")
def _item(c: Call, results: Any, index: int) -> Any:
    only(index < len(results), f"result {index} of {getattr(c.node.args[0], 'target', '')}")
    return results[index]


def _on_sizes(whole: Any, op: Op | None, c: Call, *operands: Any) -> Any:
    """Whole numbers stay sizes. Others become tensors, which are folded again if they come out whole."""
    if whole is not None and all(isinstance(operand, int | Dim) for operand in operands):
        return whole(*operands)
    if isinstance(op, ops.Pow) and isinstance(operands[0], Dim) and operands[1] in range(9) and _is_size(c):
        return dims.product([operands[0]] * int(operands[1]))
    if whole is not None and op is not None and _is_size(c):  # an operand was taken from a tensor
        return c.g(op, *(c.tensor(operand, I64) for operand in operands))
    if _is_size(c) and (rounded := _rounded_size(c, op, operands[0])) is not None:
        return rounded
    tensors = [c.tensor(operand, F32) for operand in operands]
    result = tensors[0] if op is None else c.g(op, *tensors)
    if not _is_size(c):
        return result
    if (known := c.g.known(result)) is None:
        raise GraphcError("a size that is rounded from a fraction of a free dim is not implemented")
    return known.item() if known.dtype == object else int(known)


def _rounded_size(c: Call, op: Op | None, fraction: Any) -> dims.Size | None:
    """For `int(size * 1.5)` and `math.ceil(size / 2)`, whose number the program still has in full precision."""
    node = c.g.made_by(fraction, ops.Mul, ops.Div) if isinstance(fraction, Value) else None
    source: Any = c.node.args[0]
    if node is None or name_of(getattr(source, "target", "")) not in ("py.mul", "py.truediv"):
        return None
    pairs = list(zip(node.inputs, source.args, strict=True))
    (scaled, _), (_, number) = pairs[::-1] if isinstance(node.op, ops.Mul) and pairs[0][0].is_literal else pairs
    known = c.g.known(scaled)
    if known is None or known.dtype != object or not isinstance(number, int | float) or number <= 0:
        return None
    size, sign = known.item(), -1 if isinstance(op, ops.Ceil) else 1
    if op is None and dims.substitute(size, c.g.dims) < 0:  # toward zero
        sign = -1
    if isinstance(node.op, ops.Mul):
        return scaled_size(size, number, up=sign < 0)
    return sign * (sign * size // int(number)) if number % 1 == 0 else None


def _is_size(c: Call) -> bool:
    return isinstance(c.node.meta["val"], torch.SymInt)


_ON_SIZES: dict[str, tuple[Any, Op | None]] = {
    **{name: (getattr(operator, name), OPS[name]()) for name in ("add", "sub", "mul", "neg")},
    "floordiv": (operator.floordiv, ops.Div(rounding="floor")),
    "mod": (operator.mod, ops.Mod(rounding="floor")),
    "pow": (None, ops.Pow()),
    "truediv": (None, ops.Div()),
    "sym_max": (dims.maximum, ops.Maximum()),
    "sym_min": (dims.minimum, ops.Minimum()),
    "floor": (None, ops.Floor()),
    "ceil": (None, ops.Ceil()),
    **dict.fromkeys(("sym_sqrt", "_sym_sqrt"), (None, ops.Sqrt())),
    **dict.fromkeys(("sym_float", "sym_int", "trunc"), (None, None)),
}
CONVERTERS |= {f"py.{name}": functools.partial(_on_sizes, *how) for name, how in _ON_SIZES.items()}
