"""The checks that quantised ops make of their integers and scales."""

from __future__ import annotations

from ...dtypes import F32, DType
from ...values import TensorType
from ..contract.checks import expect


def expect_dtype(dtype: DType, **operands: TensorType | None) -> None:
    for name, type in operands.items():
        if type is not None:
            expect(type.dtype is dtype, name, f"{name} must be {dtype}, and is {type.dtype}")


def expect_scale(scale: TensorType, beside: DType) -> None:
    """A scale is float32, or has the dtype of the floats beside it."""
    allowed = " or ".join(dict.fromkeys((F32.value, beside.value)))
    expect(scale.dtype in (F32, beside), "scale", f"scale must be {allowed}, and is {scale.dtype}")


def expect_float_result(dtype: DType) -> None:
    expect(dtype.is_float, "dtype", f"dtype must be a float dtype, and is {dtype}")
