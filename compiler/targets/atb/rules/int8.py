"""Between int8 and floats. CAST has no int8, so these are the quantising kernels with a scale of 1."""

from __future__ import annotations

from ....dtypes import F16, I8, DType
from ....ir import TensorType, Value
from ..lowering import Lowering


def _per_channel(b: Lowering, kind: str, dtype: DType, x: Value, scale: Value, offset: Value | None) -> Value:
    operands = [x, scale, offset or b.full(scale.shape, 0, I8, "no_offset")]
    params = {"elewiseType": f"ELEWISE_{kind}_PER_CHANNEL"}
    return b.kernel("Elewise", params, operands, TensorType(dtype, x.shape), label=kind.lower())


def to_int8(b: Lowering, x: Value, scale: Value | None = None, offset: Value | None = None) -> Value:
    """`x / scale + offset`, rounded and saturated. `x` and the scale have one half-precision dtype."""
    return _per_channel(b, "QUANT", I8, x, scale or b.full((1,), 1, x.dtype, "unit"), offset)


def from_int8(b: Lowering, q: Value, dtype: DType, scale: Value | None = None, offset: Value | None = None) -> Value:
    """`(q - offset) * scale`, by way of float16, which is the scale's dtype. Without a scale it is exact."""
    scale = scale or b.full(offset.shape if offset else (1,), 1, F16, "unit")
    return b.cast(_per_channel(b, "DEQUANT", F16, q, scale, offset), dtype)
