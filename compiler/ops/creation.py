"""Tensors made from attributes alone."""

from __future__ import annotations

import math

from pydantic import Field

from ..dims import Dim, Size
from ..dtypes import BOOL, I64
from ..values import TensorType
from .contract.attributes import Dtype, Nested, Number, NumberOrSize, map_nested, nested_shape
from .contract.cases import Case, Rejects
from .contract.checks import expect
from .contract.op import Op
from .contract.tensors import Array, Numpy, Tensor, Torch


class Constant(Op):
    """A tensor that holds `value`, which is a number or a nested list."""

    name, operands, exact = "constant", (), True
    value: Nested
    dtype: Dtype = Field(default="default", validate_default=True)
    cases = (
        Case(value=0.1),
        Case(value=[[1, 2.5], ["-inf", "2 ** -3"]]),
        Case(value=[3, -4], dtype="int64"),
        Case(value=[True, False], dtype="bool"),
        Rejects(value=[[1], [2, 3]], error="one length"),
        Rejects(value=1e6, dtype="float16", error="overflows float16"),
    )

    def resolve(self) -> Op:
        return self.replace(value=map_nested(self.dtype.round, self.value))

    def infer(self) -> TensorType:
        return TensorType(self.dtype, nested_shape(self.value))

    def compute(self, torch: Torch) -> Tensor:
        return torch.tensor(self.value, dtype=getattr(torch, self.dtype.value))

    def fold(self, np: Numpy) -> Array:
        return np.array(self.value)


class Arange(Op):
    """The numbers `start`, `start + step` and so on. `stop` is excluded. The bounds can contain free dims."""

    name, operands = "arange", ()
    start: NumberOrSize = 0
    stop: NumberOrSize
    step: Number = 1
    dtype: Dtype = I64
    cases = (
        Case(stop=5),
        Case(start=9, stop=-2, step=-3, dtype="int32"),
        Case(start=0.5, stop=3, step=0.25, dtype="default"),
        Case(stop=300, dtype="default"),
        Rejects(stop=0, error="empty"),
        Rejects(stop=4, step=0.5, error="whole numbers"),
    )

    @property
    def count(self) -> Size:
        start, stop, step = self.start, self.stop, self.step
        if not (isinstance(start, float) or isinstance(stop, float) or isinstance(step, float)):
            return (stop - start + step - (1 if step > 0 else -1)) // step
        assert not isinstance(start, Dim) and not isinstance(stop, Dim)
        return math.ceil((stop - start) / step)

    def resolve(self) -> Op:
        expect(self.step != 0, "step", "step must not be 0")
        expect(self.dtype is not BOOL, "dtype", "dtype must not be bool")
        whole = {}
        for key in ("start", "stop", "step"):
            if isinstance(number := getattr(self, key), float):
                expect(math.isfinite(number), key, f"{key} must be finite")
                if number.is_integer():
                    whole[key] = int(number)
                else:
                    allowed = self.dtype.is_float and not self.free_dims()
                    expect(allowed, key, "with an integer dtype or a free dim, start, stop and step are whole numbers")
        return self.replace(**whole)

    def infer(self) -> TensorType:
        return TensorType(self.dtype, (self.count,))

    def compute(self, torch: Torch) -> Tensor:
        if self.dtype.is_float:
            return self.start + self.step * torch.arange(self.count, dtype=torch.float64)
        return torch.arange(self.start, self.stop, self.step).to(getattr(torch, self.dtype.value))

    def fold(self, np: Numpy) -> Array:
        return self.start + np.arange(self.count) * self.step
