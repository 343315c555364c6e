"""What ATB knows about a tensor before it launches anything, and the limits on every tensor."""

import math
from dataclasses import dataclass, field

import torch

from .errors import AtbRefusalError, require

Shape = tuple[int, ...]

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
I8, I32, I64 = torch.int8, torch.int32, torch.int64
HALVES = (F16, BF16)
FLOATS = (F16, BF16, F32)

MAX_RANK = 8
_MAX_BYTES = 256 << 30
_CONVERTIBLE = (torch.bool, torch.uint8, I8, F16, BF16, F32, I32, I64)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Descriptor:
    """A shape and a dtype. `host` holds the values of the host copy, where one is bound."""

    shape: Shape
    dtype: torch.dtype
    host: torch.Tensor | None = field(default=None, compare=False)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Descriptor":
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} {list(self.shape)}"

    def check(self, role: str) -> None:
        """Refuse a tensor that no ATB operation takes."""
        if self.dtype not in _CONVERTIBLE:
            raise AtbRefusalError(
                f"{role} is {self}; the dtype must be one of {', '.join(map(dtype_name, _CONVERTIBLE))}"
            )
        require(1 <= self.rank <= MAX_RANK, f"{role} is {self}; a tensor has rank 1 to 8, and a scalar has shape [1]")
        require(min(self.shape) > 0, f"{role} is {self}; every dimension must be above 0")
        require(self.count * self.dtype.itemsize <= _MAX_BYTES, f"{role} is {self}; a tensor holds at most 256 GiB")
