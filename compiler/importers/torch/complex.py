"""ATen ops on complex numbers. Most are the real op on each of the two parts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ... import ops
from ...dtypes import BOOL
from ...ir import Value
from ..common import complex as algebra
from ..common.complex import Complex
from ..translate.builder import GraphBuilder
from .table import CONVERTERS, Call, converts, name_of, only

_MOVES = """view reshape _unsafe_view permute expand repeat slice select unsqueeze squeeze flip roll split_with_sizes
index _unsafe_index index_select gather embedding clone alias detach lift_fresh_copy _to_copy scalar_tensor cat
neg sum mean cumsum"""
_BY_PARTS: dict[str, tuple[int, ...]] = dict.fromkeys(_MOVES.split(), (0,))
"""The positions of the arguments that hold the numbers."""
_BY_PARTS |= dict.fromkeys(("add", "sub", "copy", "fill", "full_like", "slice_scatter", "select_scatter"), (0, 1))
_BY_PARTS |= {"full": (1,), "where": (1, 2), "index_put": (0, 2), "empty": (), "empty_strided": ()}
_OWN = ("view_as_complex", "view_as_real", "complex", "polar", "_conj", "_conj_physical", "py.getitem")


def for_complex(node: fx.Node, convert: Callable[..., Any]) -> Callable[..., Any]:
    """The node's converter, which is another one if it takes or gives complex numbers."""
    fakes = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    name = name_of(node.target)
    if name in _OWN or not any(isinstance(fake, torch.Tensor) and fake.is_complex() for fake in fakes):
        return convert
    only(name in _BY_PARTS or name in _WHOLE, "for complex numbers it")
    return _WHOLE.get(name) or functools.partial(_by_parts, convert, _BY_PARTS[name])


def parts_of(c: Call, operand: Any) -> Complex:
    """Of a tensor or a number, which may be real."""
    if isinstance(operand, Complex | complex):
        return Complex(c.tensor(operand.real), c.tensor(operand.imag))
    return Complex(real := c.tensor(operand), c.g.full(0, real.dtype, *real.shape))


def _by_parts(convert: Callable[..., Any], positions: tuple[int, ...], c: Call, *args: Any, **kwargs: Any) -> Any:
    def part(operand: Any, which: str) -> Any:
        return (
            [part(each, which) for each in operand]
            if isinstance(operand, list)
            else getattr(parts_of(c, operand), which)
        )

    others = [*kwargs.values(), *(arg for at, arg in enumerate(args) if at not in positions)]
    only(c.dtype is not BOOL and not any(isinstance(arg, complex | Complex) for arg in others), "in this form it")
    real, imag = (
        convert(c, *(part(arg, which) if at in positions else arg for at, arg in enumerate(args)), **kwargs)
        for which in ("real", "imag")
    )
    if isinstance(real, tuple):
        return tuple(map(Complex, real, imag))
    return Complex(real, imag) if c.node.meta["val"].is_complex() else real


def _mul(c: Call, a: Any, b: Any) -> Complex:
    for z, factor in ((a, b), (b, a)):
        if not isinstance(factor, Complex | complex):
            return _by_parts(CONVERTERS["mul"], (0,), c, z, factor)  # type: ignore[no-any-return]
    return algebra.product(c.g, parts_of(c, a), parts_of(c, b))


def _div(c: Call, a: Any, b: Any) -> Complex:
    if not isinstance(b, Complex | complex):
        return _by_parts(CONVERTERS["div"], (0,), c, a, b)  # type: ignore[no-any-return]
    return algebra.quotient(c.g, parts_of(c, a), parts_of(c, b))


def _matmul(c: Call, a: Complex, b: Complex) -> Complex:
    return algebra.product(c.g, a, b, functools.partial(c.g, ops.Matmul()))


_WHOLE: dict[str, Callable[..., Any]] = {
    "mul": _mul,
    "div": _div,
    "reciprocal": lambda c, z: _div(c, 1, z),
    "exp": lambda c, z: algebra.exp(c.g, z),
    "sym_size": lambda c, z, axis: z.real.shape[axis],
    "sym_numel": lambda c, z: z.real.type.numel,
    "abs": lambda c, z: algebra.magnitude(c.g, z),
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), _matmul),
}


def from_pairs(g: GraphBuilder, x: Value) -> Complex:
    return Complex(*(g.squeeze(part, -1) for part in g.apply(ops.Split(axis=-1, sizes=(1, 1)), x)))


def as_pairs(g: GraphBuilder, z: Complex) -> Value:
    return g(ops.Concat(axis=-1), g.unsqueeze(z.real, -1), g.unsqueeze(z.imag, -1))


CONVERTERS["view_as_complex"] = lambda c, x: from_pairs(c.g, x)
CONVERTERS["view_as_real"] = lambda c, z: as_pairs(c.g, z)


@converts("complex")
def _complex(c: Call, real: Value, imag: Value) -> Complex:
    shape = c.g(ops.Add(), real, imag).shape
    return Complex(c.g.expand(real, *shape), c.g.expand(imag, *shape))


@converts("polar")
def _polar(c: Call, length: Value, angle: Value) -> Complex:
    return algebra.polar(c.g, length, angle)


@converts("_conj", "_conj_physical")
def _conjugate(c: Call, z: Any) -> Any:
    return algebra.conjugate(c.g, z) if isinstance(z, Complex) else z


@converts("_neg_view")
def _negated(c: Call, x: Value) -> Value:
    """How torch writes the imaginary part of a conjugate."""
    return c.g(ops.Neg(), x)
