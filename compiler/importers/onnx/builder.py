"""The builder of ONNX's converters. It knows the node at hand, and narrows the inputs where sizes must agree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from ... import dims
from ...dims import Dim, Size
from ...dtypes import I64
from ...errors import GraphcError
from ...ir import Value
from ..translate.builder import SMALL
from ..translate.fitting import FittingBuilder
from .inputs import Inputs
from .tensors import Store

Subgraph = Callable[..., list[Any]]
"""A graph attribute, as a function from its inputs to its outputs."""


class OnnxBuilder(FittingBuilder):
    def __init__(self, name: str, inputs: Inputs, store: Store) -> None:
        super().__init__(name)
        self.free, self._store = inputs, store
        self.version = 0
        """The opset in which the node's op last changed."""
        self.results: Sequence[str] = ()
        """The names of the node's outputs. One that is left out is empty."""
        self._extents: set[Dim] = set()

    def measured(self, sizes: Sequence[Size]) -> Value:
        """Sizes of a tensor, as a value. They are not negative, which `height - 4` does not show by itself."""
        self._extents.update(size for size in sizes if isinstance(size, Dim) and dims.bounds(size)[0] < 0)
        return self.constant(np.array(sizes, object), I64)

    def bounds(self, size: Size) -> tuple[float, float]:
        return self._least(size), -self._least(-size)

    def _least(self, size: Size) -> float:
        least = dims.bounds(size)[0]
        if least >= 0 or isinstance(size, int):
            return least
        for extent in self._extents:
            least = max(least, dims.bounds(size - extent)[0])
            for rest in (0, 1):  # to compare a size with -1 is to look at one more than it
                factor = dims.exact_quotient(size - rest, extent)
                if least < rest and factor is not None and self._least(factor) >= 0:
                    least = rest
        return least

    def wants(self, output: int) -> bool:
        return any(self.results[output : output + 1])

    def tensor(self, tensor: TensorProto, label: str, *, initializer: bool) -> Value:
        """A few floats in a node are part of the arithmetic. Any others may have been learned."""
        array, dtype = self._store.read(tensor)
        return self.stored(label, array, dtype) if initializer or array.size > SMALL else self.constant(array, dtype)

    def numbers(self, value: Value, what: str) -> list[Any]:
        if self.is_fixed(value) and self.known(value) is None:
            raise GraphcError(f"{what} depends on the free dims in a way that a spec cannot express")
        return super().numbers(value, what)

    def number(self, value: Value, what: str) -> Any:
        numbers = self.numbers(value, what)
        if len(numbers) != 1:
            raise GraphcError(f"{what} must be one number, and is {value.type}")
        return numbers[0]

    def integer(self, value: Value, what: str) -> int:
        self.number(value, what)
        return self.ints(value, what)[0]

    def fit(self, x: Value, axis: int, size: Size) -> Value:
        self.free.equate(x.shape[axis], size)
        return super().fit(x, axis, size)

    def common(self, sizes: Sequence[Size]) -> Size:
        """A dim that is 1 in the example, beside one that is not, is there to broadcast."""
        others = [size for size in sizes if size != 1]
        if any(self.free.sample(size) != 1 for size in others):
            for size in others:
                if self.free.sample(size) == 1:
                    self.free.equate(size, 1)
        return super().common(sizes)
