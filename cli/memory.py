"""Tunes the C allocator for the commands that make and free large tensors all the time."""

from __future__ import annotations

import ctypes
import os
import platform
from collections.abc import Sequence

_KEPT_FOR_SPEED, _KEPT_FOR_ROOM = 1 << 29, 1 << 20
_PARAMETERS = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3}
"""glibc's variables, which workers inherit, and the numbers that `mallopt` knows them by."""


def tune_allocator(arguments: Sequence[str]) -> None:
    """Sets the size from which a freed block goes back to the kernel, which must clear it again for the next tensor.

    Keeping large blocks is faster, but the holes between them add up with depth, and judging a dump must not grow.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    judges_a_dump = any(argument.partition("=")[0] == "--against" for argument in arguments)
    kept = _KEPT_FOR_ROOM if judges_a_dump else _KEPT_FOR_SPEED
    for variable, number in _PARAMETERS.items():
        if variable not in os.environ:
            os.environ[variable] = str(kept)
            ctypes.CDLL(None).mallopt(number, kept)
