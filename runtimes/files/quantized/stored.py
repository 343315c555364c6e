"""A checkpoint's tensors as they are stored: forms are checked at once, and values when they are read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from ....compiler.errors import GraphcError
from ..lazy import Lazy

Read = Callable[[], Tensor]
Shape = tuple[int, ...]

FLOATS = ("float32", "float16", "bfloat16", "float64")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_NUMBERS = ("int8", "int16", "int32", "int64", *FLOATS)
_SCALES = (*FLOATS, "float8_e8m0fnu")
ONE_VALUE: tuple[Shape, ...] = ((1,), (), (1, 1))


class Stored:
    def __init__(self, folder: Path, tensors: Mapping[str, Any]) -> None:
        self.folder, self.tensors = folder, tensors
        self._headers = dict(tensors.headers) if isinstance(tensors, Lazy) else {}
        self.taken: set[str] = set()
        """The keys that a format has used, and that therefore are not handed on."""

    def __contains__(self, key: str) -> bool:
        return key in self.tensors

    def prefixes(self, suffix: str) -> list[str]:
        return [key[: -len(suffix)] for key in self.tensors if key.endswith(suffix)]

    def need(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._header(key)

    def dtype(self, key: str) -> str:
        return self._header(key)[0]

    def shape(self, key: str) -> Shape:
        return self._header(key)[1]

    def matrix(self, key: str) -> tuple[int, int]:
        if len(shape := self.shape(key)) != 2 or 0 in shape:
            self.fail(key, f"must be a matrix, and has the shape {list(shape)}")
        return shape[0], shape[1]

    def take(self, key: str, dtypes: Sequence[str], *shapes: Shape) -> Read:
        """A reader of a tensor that must have one of the shapes. It gives the first of them that is as large."""
        dtype, shape = self._header(key)
        if shape not in shapes:
            self.fail(key, f"must have the shape {list(shapes[0])}, and has {list(shape)}")
        if dtype not in dtypes:
            self.fail(key, f"must be {dtypes[0]}, and is {dtype}")
        self.taken.add(key)
        return partial(self._read, key, shapes)

    def scale(self, key: str, *shapes: Shape, divides: bool = False) -> Read:
        """As float32. If it `divides` the activations, it must not be 0."""
        read = self.take(key, _SCALES, *shapes)
        return lambda: self.finite(key, read().float(), divides)

    def zero(self, key: str, *shapes: Shape, bits: int = 8, rounded: bool = False) -> Read:
        """As int8, from integers or floats."""
        return partial(self._whole, key, self.take(key, _NUMBERS, *shapes), bits, rounded)

    def without_zeros(self, key: str, scales: Read, reason: str) -> Read:
        """The scales of a symmetric scheme. Some writers save its zero points too, and those must be 0."""
        if key not in self:
            return scales
        zeros = self.take(key, _NUMBERS, self.shape(key))

        def checked() -> Tensor:
            self.require(key, found := zeros(), found == 0, reason)
            return scales()

        return checked

    def finite(self, key: str, scale: Tensor, divides: bool = False) -> Tensor:
        self.require(key, scale, scale.isfinite(), "a scale must be finite")
        if divides:
            self.require(key, scale, scale != 0, "this scale must not be 0, because the activations are divided by it")
        return scale

    def require(self, key: str, values: Tensor, good: Tensor, rule: str) -> None:
        if not good.all():
            place = (~good).nonzero()[0].tolist()
            self.fail(key, f"holds {values[tuple(place)].item():g} at {place}, and {rule}")

    def drop(self, prefix: str, *names: str) -> None:
        self.taken.update(f"{prefix}.{name}" for name in names)

    def fail(self, key: str, problem: str) -> NoReturn:
        raise GraphcError(f"'{key}' in {self.folder} {problem}")

    def _header(self, key: str) -> tuple[str, Shape]:
        if key not in self._headers:
            if key not in self.tensors:
                raise GraphcError(f"the quantised checkpoint {self.folder} lacks '{key}'")
            tensor = self.tensors[key]
            dtype = str(getattr(tensor, "dtype", type(tensor).__name__)).removeprefix("torch.")
            self._headers[key] = dtype, tuple(getattr(tensor, "shape", ()))
        return self._headers[key]

    def _read(self, key: str, shapes: Sequence[Shape]) -> Tensor:
        tensor = torch.as_tensor(self.tensors[key])
        if (header := self._headers[key])[1] != tensor.shape:
            self.fail(key, f"had the shape {list(header[1])}, but the file changed while graphc was reading it")
        return tensor.reshape(next(shape for shape in shapes if torch.Size(shape).numel() == tensor.numel()))

    def _whole(self, key: str, read: Read, bits: int, rounded: bool) -> Tensor:
        values, limit = read().double(), 1 << (bits - 1)
        whole = values.round()
        good = (whole >= -limit) & (whole < limit) & ((whole == values) | rounded)
        self.require(key, values, good, f"it must be a whole number from {-limit} to {limit - 1}")
        return whole.to(torch.int8)
