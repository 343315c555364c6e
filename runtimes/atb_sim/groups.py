"""Process groups. Each rank is a process with a simulated NPU of its own, and gloo carries what HCCL would."""

import datetime
import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from . import meeting
from .descriptors import Descriptor
from .errors import NotSimulatedError, require, require_unchecked

BACKENDS = ("hccl", "lccl", "lcoc")
_PATIENCE = datetime.timedelta(minutes=5)


@dataclass(frozen=True)
class Group:
    """All the ranks."""

    backend: str
    size: int
    buffer_size: int = 0

    def exchange(self, operation: str, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Every rank's tensor, in the order of the ranks."""
        if self.size == 1:
            return [tensor]
        call = f"{operation} of {Descriptor.of(tensor)}"
        calls = [bytes(text.tolist()).decode().strip() for text in _gather(_bytes_of(call))]
        found = "; ".join(f"rank {rank} is at {text}" for rank, text in enumerate(calls))
        require_unchecked(len(set(calls)) == 1, f"every rank must make the same collective call: {found}")
        data = _gather(tensor.contiguous().view(-1).view(torch.uint8))
        return [each.view(tensor.dtype).view(tensor.shape) for each in data]


def _gather(own: torch.Tensor) -> list[torch.Tensor]:
    found = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(found, own)
    return found


def _bytes_of(text: str) -> torch.Tensor:
    return torch.tensor(list(text.encode().ljust(160)[:160]), dtype=torch.uint8)


@dataclass
class _World:
    size: int = 0
    rank: int = 0
    has_met: bool = False


_WORLD = _World()
_GROUPS: dict[str, Group] = {}


def init_process_group(backend: str, world_size: int, rank: int, rank_table_file: str, /) -> None:
    _check_types(backend=(backend, str), world_size=(world_size, int), rank=(rank, int), file=(rank_table_file, str))
    require_unchecked(not _WORLD.size, "init_process_group is called once in a process")
    _check_backend(backend)
    connect(rank, world_size, rank_table_file)
    _WORLD.size, _WORLD.rank = world_size, rank


def connect(rank: int, size: int, rank_table: str = "") -> None:
    """Meet the other ranks as torchrun arranged, unless the program has done so itself."""
    require_unchecked(0 <= rank < size, f"rank {rank} is not one of {size} ranks")
    place = meeting.own_place(size, rank_table)
    if size > 1 and not dist.is_initialized():
        if "MASTER_ADDR" not in os.environ:
            raise NotSimulatedError("ranks that torchrun did not start; run: torchrun ... -m graphc simulate SCRIPT")
        dist.init_process_group("gloo", timeout=_PATIENCE)
    if size > 1:
        require_unchecked(
            (rank, size) == (dist.get_rank(), dist.get_world_size()),
            f"this process is rank {dist.get_rank()} of {dist.get_world_size()}, and says it is rank {rank} of {size}",
        )
    if size > 1 and not _WORLD.has_met:
        is_free = rank > 0 or place == meeting.TABLE or meeting.claim(place)
        told = [bytes(text.tolist()).decode(errors="replace") for text in _gather(_bytes_of(f"{is_free:d}{place}"))]
        meeting.check_meeting([text[1:].strip() for text in told], told[0].startswith("1"))
        _WORLD.has_met = True


def new_group(rank_ids: Sequence[int], rank: int, backend: str, buffer_size: int, /) -> str:
    _check_types(rank_ids=(rank_ids, Sequence), rank=(rank, int), backend=(backend, str), size=(buffer_size, int))
    require(_WORLD.size, "init_process_group must be called before new_group")
    _check_backend(backend)
    require_unchecked(
        len(set(rank_ids)) == len(rank_ids) and set(rank_ids) <= set(range(_WORLD.size)),
        f"a group lists distinct ranks below {_WORLD.size}; got {list(rank_ids)}",
    )
    if list(rank_ids) != list(range(_WORLD.size)):
        raise NotSimulatedError("a group that is not all the ranks, in order")
    require_unchecked(rank == _WORLD.rank, f"this process is rank {_WORLD.rank}, and joins the group as rank {rank}")
    return name_of(Group(backend, _WORLD.size, buffer_size))


def name_of(group: Group) -> str:
    """The name under which `find_group` gives it."""
    name = next((name for name, other in _GROUPS.items() if other == group), str(len(_GROUPS)))
    _GROUPS[name] = group
    return name


def find_group(name: str) -> Group:
    if name not in _GROUPS:
        raise IndexError(f"ATB refuses this: there is no process group {name!r}; new_group makes one")
    return _GROUPS[name]


def get_backend(group: str, /) -> str:
    _check_types(group=(group, str))
    return find_group(group).backend


def is_process_group_initialized() -> bool:
    return bool(_WORLD.size)


def _check_backend(backend: str) -> None:
    require_unchecked(backend in BACKENDS, f"the backend must be one of {', '.join(BACKENDS)}; got {backend!r}")


def _check_types(**arguments: tuple[object, type]) -> None:
    for name, (value, kind) in arguments.items():
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
