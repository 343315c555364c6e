"""Complex numbers, which a spec holds as two real tensors. `emit` adds one node to operands of the importer's kind."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ... import ops

Emit = Callable[..., Any]


@dataclass(frozen=True)
class Complex:
    real: Any
    imag: Any


def product(emit: Emit, a: Complex, b: Complex, times: Emit | None = None) -> Complex:
    """`times` multiplies two real operands, if not element by element."""

    def of(x: Any, y: Any) -> Any:
        return times(x, y) if times else emit(ops.Mul(), x, y)

    real = emit(ops.Sub(), of(a.real, b.real), of(a.imag, b.imag))
    return Complex(real, emit(ops.Add(), of(a.real, b.imag), of(a.imag, b.real)))


def quotient(emit: Emit, a: Complex, b: Complex) -> Complex:
    length = magnitude(emit, b)
    turned = product(emit, a, conjugate(emit, _divided(emit, b, length)))
    return _divided(emit, turned, length)


def conjugate(emit: Emit, z: Complex) -> Complex:
    return Complex(z.real, emit(ops.Neg(), z.imag))


def magnitude(emit: Emit, z: Complex) -> Any:
    return emit(ops.Sqrt(), emit(ops.Add(), emit(ops.Mul(), z.real, z.real), emit(ops.Mul(), z.imag, z.imag)))


def polar(emit: Emit, length: Any, angle: Any) -> Complex:
    return Complex(*(emit(ops.Mul(), length, emit(part, angle)) for part in (ops.Cos(), ops.Sin())))


def exp(emit: Emit, z: Complex) -> Complex:
    return polar(emit, emit(ops.Exp(), z.real), z.imag)


def _divided(emit: Emit, z: Complex, divisor: Any) -> Complex:
    return Complex(emit(ops.Div(), z.real, divisor), emit(ops.Div(), z.imag, divisor))
