"""What a graph is made of once it is lowered for ATB: kernels, views (plain `reshape`) and host-made tensors.

A bool tensor is int8 to ATB, and one of rank 0 has shape [1].
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

from pydantic import InstanceOf

from ...dims import Shape, Size
from ...dtypes import I64
from ...ir import TensorType
from ...ops import Op

MAX_RANK = 8


class AtRunTime(Enum):
    """Stands in a kernel's parameters for what only the running program knows."""

    PROCESS_GROUP = "process group"

    def __repr__(self) -> str:
        return f"<{self.value}>"


Param = Size | float | str | AtRunTime | Sequence["Param"] | Mapping[str, "Param"]
Params = Mapping[str, Param]


class _Lowered(Op):
    operands = ("x...",)
    kind: str
    params: Mapping[str, Any] = {}
    results: tuple[InstanceOf[TensorType], ...]
    label: str
    """The word in the names of its results."""

    @property
    def hint(self) -> str:
        return self.label

    def infer(self, *_: TensorType) -> tuple[TensorType, ...]:
        return self.results

    def __eq__(self, other: object) -> bool:
        """The params must also read alike, since 0.0 == -0.0."""
        return isinstance(other, _Lowered) and vars(self) == vars(other) and repr(self.params) == repr(other.params)

    def __hash__(self) -> int:
        return hash(self.label)


class Kernel(_Lowered):
    """One of ATB's native operations. `kind` and `params` are as in ATB's JSON, and no param is a `Dim`."""

    name = "kernel"
    bound: tuple[int, ...] = ()
    """The operands that need a copy on the host."""
    overwrites: tuple[int, ...] = ()
    """For each output, the operand whose storage it takes."""
    unread: int = 0
    """The number of trailing operands that ATB is not given as inputs: what it only overwrites, and witnesses."""
    shared: bool = False
    """Two of these on the same operands may be merged."""


class Host(_Lowered):
    """A table, mask or number that torch makes on the host. `spelling.TABLES` says what each `kind` is.

    The kind `op` is the result of the ordinary op in its params.
    """

    name = "host"
    each_call: bool = False
    """It is made on each call, and not once at load."""


def passed_shape(type: TensorType) -> Shape:
    """The shape in which torch hands a tensor over. ATB has no rank 0, and may take rank 5 for a tiled layout."""
    return type.shape if 1 <= type.rank <= 4 else (type.numel,)


def copy_of(x: TensorType, label: str = "copy") -> Kernel:
    """ATB has no identity. A whole Slice is one, or for int64 a Transpose that moves nothing."""
    if x.dtype is I64:
        return Kernel(kind="Transpose", params={"perm": [*range(x.rank)]}, results=(x,), label=label)
    params = {"offsets": [0] * x.rank, "size": [-1] * x.rank}
    return Kernel(kind="Slice", params=params, results=(x,), label=label)
