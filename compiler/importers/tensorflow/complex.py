"""Converters for ops on complex numbers. Most are the real op on each of the two parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ... import ops
from ...errors import GraphcError
from ..common import complex as algebra
from ..common.complex import Complex
from ..translate.builder import dtype_named
from .call import CONVERTERS, Call, converts
from .graph import library
from .tensors import Tensor, stored

_BY_PARTS = """Reshape Transpose ExpandDims Squeeze ConcatV2 Pack Unpack Split SplitV Slice StridedSlice Tile GatherV2
GatherNd BroadcastTo ReverseV2 Fill ZerosLike Add AddV2 AddN Sub Neg Sum Mean Cumsum Select SelectV2"""


def is_complex(number: int) -> bool:
    return number in (library().complex64.as_datatype_enum, library().complex128.as_datatype_enum)


def constant(c: Call, array: Any) -> Complex:
    return Complex(*(stored(c.g, np.array(part), dtype_named(part.dtype)) for part in (array.real, array.imag)))


def converted(c: Call, operands: Sequence[Any]) -> Any:
    """For a node that takes complex numbers."""
    if c.node.op in _WHOLE:
        return _WHOLE[c.node.op](c, *operands)
    if c.node.op not in (*_BY_PARTS.split(), "Shape", "Size", "Rank"):
        raise GraphcError("for complex numbers it is not implemented")
    real, imag = (
        CONVERTERS[c.node.op](c, *(getattr(x, part) if isinstance(x, Complex) else x for x in operands))
        for part in ("real", "imag")
    )
    if c.node.op in ("Shape", "Size", "Rank"):
        return real
    return Complex(real, imag) if isinstance(real, Tensor) else list(map(Complex, real, imag))


def cast(c: Call, x: Any) -> Any:
    """To or from complex numbers. A real number takes the real part."""
    target = library().as_dtype(c["DstT"])
    if target.is_bool:
        raise GraphcError("for complex numbers it is not implemented")
    z = x if isinstance(x, Complex) else Complex(x, CONVERTERS["ZerosLike"](c, x))
    real, imag = (c.each(ops.Cast(to=dtype_named(target.real_dtype.name)), part) for part in (z.real, z.imag))
    return Complex(real, imag) if target.is_complex else real


@converts("Complex")
def _complex(c: Call, real: Tensor, imag: Tensor) -> Complex:
    shape = c.each(ops.Add(), real, imag).shape
    return Complex(*(x if x.shape == shape else c.held(c.g.expand(x.plain, *shape)) for x in (real, imag)))


_ONLY_COMPLEX: dict[str, Callable[..., Any]] = {
    "Real": lambda c, z: z.real,
    "Imag": lambda c, z: z.imag,
    "Conj": lambda c, z: algebra.conjugate(c.each, z),
    "ComplexAbs": lambda c, z: algebra.magnitude(c.each, z),
}
CONVERTERS.update(_ONLY_COMPLEX)
_WHOLE: dict[str, Callable[..., Any]] = _ONLY_COMPLEX | {
    "Mul": lambda c, a, b: algebra.product(c.each, a, b),
    "RealDiv": lambda c, a, b: algebra.quotient(c.each, a, b),
    "Exp": lambda c, z: algebra.exp(c.each, z),
    "Cast": cast,
}
