"""How much memory and scratch disk this process may still take."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


@dataclass(frozen=True, order=True)
class Room:
    size: int
    bound: str
    """What sets the size, to follow `is left`."""


def memory() -> Room | None:
    """For this process and its workers together. Cached files count as free, since the kernel drops them."""
    machine = _numbers(PROC / "meminfo")
    swap, rooms = machine.get("SwapFree", 0), []
    if "MemAvailable" in machine:
        rooms.append(Room(machine["MemAvailable"] + swap, "on this machine"))
    else:
        with contextlib.suppress(AttributeError, ValueError, OSError):
            rooms.append(Room(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "on this machine at most"))
    return min([*rooms, *_cgroups(swap)], default=None)


def address_space() -> Room | None:
    """For each process by itself. Mapped files count against it."""
    if sys.platform == "win32":
        return None
    import resource

    used, rooms = _numbers(PROC / "self" / "status"), []
    for kind, key, flag in ((resource.RLIMIT_AS, "VmSize", "-v"), (resource.RLIMIT_DATA, "VmData", "-d")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms.append(Room(max(0, limit - used.get(key, 0)), f"under `ulimit {flag}`"))
    return min(rooms, default=None)


def scratch() -> Room:
    folder = tempfile.gettempdir()
    return Room(shutil.disk_usage(folder).free, f"in {folder}")


def scratch_is_memory() -> bool:
    folder = Path(tempfile.gettempdir()).resolve()
    mounts = [line.split() for line in _text(PROC / "mounts").splitlines()]
    kinds = {place: kind for _, place, kind, *_ in mounts if folder.is_relative_to(place)}
    return bool(kinds) and kinds[max(kinds, key=len)] in ("tmpfs", "ramfs")


def _cgroups(swap: int) -> Iterator[Room]:
    """A limit on any group above this one holds too. A container may see its own group as the root."""
    for line in _text(PROC / "self" / "cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, group = CGROUPS / "memory" if controllers else CGROUPS, Path(name.lstrip("/"))
        for folder in (root / each for each in (group, *group.parents)):
            if controllers:
                left = _left(folder / "memory.limit_in_bytes", folder / "memory.usage_in_bytes")
                both = _left(folder / "memory.memsw.limit_in_bytes", folder / "memory.memsw.usage_in_bytes")
                may_swap = None if both is None or left is None else both - left
            else:
                left = _left(folder / "memory.max", folder / "memory.current")
                may_swap = _left(folder / "memory.swap.max", folder / "memory.swap.current")
            if left is not None:
                stat, prefix = _numbers(folder / "memory.stat"), "total_" if controllers else ""
                cached = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
                spare = swap if may_swap is None else min(swap, may_swap)
                yield Room(max(0, left + cached + spare), "under the cgroup's limit")


def _left(limit: Path, usage: Path) -> int | None:
    most, used = _text(limit).strip(), _text(usage).strip()
    return int(most) - int(used) if most.isdecimal() and used.isdecimal() else None


def _numbers(path: Path) -> dict[str, int]:
    """The lines of a kernel's table, in bytes."""
    rows = re.findall(r"^(\w+):?\s+(\d+)( kB)?$", _text(path), re.MULTILINE)
    return {name: int(number) * (1024 if unit else 1) for name, number, unit in rows}


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
