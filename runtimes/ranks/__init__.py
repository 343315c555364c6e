"""Runs an artifact on several ranks of one machine.

A worker starts them with torch's launcher and watches them: see `launcher`. They are in its process
group, so they end with it, however the parent ends. `rank` is their side, and `session` that of `graphc.compile`.
"""

from __future__ import annotations

from ...compiler.errors import TargetError
from ..backends.base import Runtime, require_runtime
from ..devices import index_of, kind_of

SPARE_SECONDS = 60
"""What a worker gets beyond the ranks' timeout, so that it is the one to say which rank hangs."""


def require_devices(target: str, device: str, ranks: int) -> Runtime:
    """Each rank takes a device of its own, from the one that is named on. The CPU serves any number."""
    if ranks == 1 or kind_of(device) == "cpu":
        return require_runtime(target, device)
    try:
        return require_runtime(target, f"{kind_of(device)}:{index_of(device) + ranks - 1}")
    except TargetError as error:
        raise TargetError(f"{ranks} ranks need {ranks} devices, one each, and {error.message}") from None
