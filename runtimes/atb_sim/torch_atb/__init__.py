"""The members of the simulated `torch_atb` module. Its operations and graphs are those behind `_libatb_torch`."""

from typing import NoReturn

from ..errors import NotSimulatedError
from .builders import Builder, GraphBuilder, Node
from .operation import Operation
from .params import ENUMS, PARAMS
from .structs import whole

_OTHER_OPERATIONS = (
    *("AllToAll", "Broadcast", "Cumsum", "DynamicNTK", "FaUpdate", "Gating", "LinearSparse", "Multinomial"),
    *("RazorFusionAttention", "ReduceScatter", "ReduceScatterV", "RelayAttention", "TopkToppSampling"),
)


class _Absent(type):
    """A class that ATB has. Any use of it says that it is not simulated."""

    def __call__(cls, *args: object, **keywords: object) -> NoReturn:
        raise NotSimulatedError(f"torch_atb.{cls.__name__}")

    def __getattr__(cls, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else NotSimulatedError(f"torch_atb.{cls.__name__}")


def set_buffer_size(bytes: int) -> None:
    """The simulator needs no workspace."""
    whole(bytes, "bytes")


MEMBERS: dict[str, object] = {
    **{member.__name__: member for member in (Operation, GraphBuilder, Builder, Node, *PARAMS, *ENUMS)},
    **{name: member for enum in ENUMS for name, member in enum.__members__.items()},
    **{name: _Absent(name, (), {}) for name in ("Prof", *(f"{kind}Param" for kind in _OTHER_OPERATIONS))},
    "set_buffer_size": set_buffer_size,
}
