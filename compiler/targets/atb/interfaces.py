"""ATB's two Python interfaces, and the kernels that each of them reaches. Rules ask through `Lowering.has`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ...errors import GraphcError, suggest


@dataclass(frozen=True)
class Interface:
    name: str
    lacks: Collection[str]
    """Of what the rules use: each kind of kernel that it does not have, and each `Kind.key` that it does not take."""
    binds: bool
    """One input can be on the device and have a copy on the host. Otherwise each side needs an input of its own."""


LIBATB_TORCH = Interface("libatb_torch", {"Linear.quantMode"}, binds=True)
TORCH_ATB = Interface(
    "torch_atb",
    {
        *("Sort", "Reduce", "PagedAttention.mlaVHeadSize"),
        *("MoeTopkSoftmax", "MoeInitRouting", "GroupedMatmul", "MoeTokenUnpermute"),
        *("DynamicQuant", "W8A8MatMul", "W8A16MatMul", "W4A16MatMul"),
    },
    binds=False,
)
_INTERFACES = {interface.name: interface for interface in (LIBATB_TORCH, TORCH_ATB)}


def interface_of(settings: Mapping[str, object]) -> Interface:
    name = str(settings.get("atb_api", LIBATB_TORCH.name))
    if name not in _INTERFACES:
        raise GraphcError(f"ATB has no interface '{name}'" + suggest(name, _INTERFACES, list_up_to=len(_INTERFACES)))
    return _INTERFACES[name]
