"""Integer arithmetic that ONNX lacks, or that onnxruntime does in float64 and so gets wrong beyond 2 ** 53."""

from __future__ import annotations

from ... import ops
from ...builder import Builder
from ...ir import Node, Value
from ...passes import node_pass

_EXPONENT_BITS = 6
"""With a larger exponent only the powers of -1, 0 and 1 fit, and for those its parity decides."""


@node_pass
def expand_floor_division(b: Builder, node: Node) -> Value | None:
    """Div truncates. The two remainders differ by the divisor just where the quotients differ. No step overflows."""
    if node.op != ops.Div(rounding="floor") or node.outputs[0].dtype.is_float:
        return None
    x, y = node.inputs
    quotient = b(ops.Div(rounding="trunc"), x, y)
    gap = b(ops.Sub(), b(ops.Mod(rounding="floor"), x, y), b(ops.Sub(), x, b(ops.Mul(), quotient, y)))
    return b(ops.Sub(), quotient, b(ops.Div(rounding="trunc"), gap, y))


def total(b: Builder, op: ops.Sum, x: Value) -> Value:
    """CumSum is exact, unlike ReduceSum."""
    for axis in op.reduced:
        x = b(ops.Slice(axis=axis, start=-1), b(ops.Cumsum(axis=axis), x))
    return b.reshape(x, *b.node.outputs[0].shape)


def power(b: Builder, base: Value, exponent: Value) -> Value:
    """Square and multiply."""
    if exponent.is_literal and exponent.data > 0:
        result = base
        for bit in f"{exponent.data:b}"[1:]:
            result = b(ops.Mul(), result, result)
            result = b(ops.Mul(), result, base) if bit == "1" else result
        return result
    rest = b(ops.Minimum(), exponent, b(ops.Add(), b(ops.Mod(), exponent, 2), 2**_EXPONENT_BITS - 2))
    result = _if_odd(b, rest, base)
    for _ in range(_EXPONENT_BITS - 1):
        rest, base = b(ops.Div(rounding="trunc"), rest, 2), b(ops.Mul(), base, base)
        result = b(ops.Mul(), result, _if_odd(b, rest, base))
    return result


def _if_odd(b: Builder, number: Value, factor: Value) -> Value:
    return b(ops.Where(), b(ops.Equal(), b(ops.Mod(), number, 2), 1), factor, 1)
