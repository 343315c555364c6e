"""How ranks find each other: by a rank table, or else through one host's shared memory."""

import fcntl
import functools
import hashlib
import os
import tempfile
from collections.abc import Sequence

from .errors import AtbUncheckedError, require, require_unchecked, warn

SUFFIX_VARIABLE = "ATB_SHARE_MEMORY_NAME_SUFFIX"
TABLE = "a rank table"


def own_place(size: int, rank_table: str) -> str:
    """Where this rank looks for the others. It is checked before any rank waits."""
    if rank_table:
        require(os.path.isfile(rank_table), f"the rank table {rank_table!r} does not exist")
        return TABLE
    here = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    require_unchecked(
        here >= size,
        f"this host has {here} of the {size} ranks, and without a rank table they wait for the others for ever",
    )
    return f"shared memory with the suffix {os.environ.get(SUFFIX_VARIABLE, '')!r}"


def claim(place: str) -> bool:
    """Hold the place for as long as this process lives. False if another simulated job on this host holds it."""
    byte = int.from_bytes(hashlib.sha256(os.fsencode(place)).digest()[:7], "big")
    try:
        fcntl.lockf(_claims(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    return True


def check_meeting(places: Sequence[str], is_free: bool) -> None:
    """`places` has each rank's `own_place`."""
    found = "; ".join(f"rank {rank} uses {place}" for rank, place in enumerate(places))
    require_unchecked(len(set(places)) == 1, f"the ranks would wait for each other for ever: {found}")
    if not is_free:
        raise AtbUncheckedError(f"another job on this host uses {places[0]}; give each job its own {SUFFIX_VARIABLE}")
    if places[0].endswith("''"):
        warn(f"{SUFFIX_VARIABLE} is not set, so this job would collide with another job on the same host")


@functools.cache
def _claims() -> int:
    """An empty file. Each place is a lock on one byte, which the system releases when the process ends."""
    path = os.path.join(tempfile.gettempdir(), f"graphc-simulated-atb-{os.getuid()}.lock")
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
