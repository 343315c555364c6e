"""What a worker holds while it is timed."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import timing


class Contender:
    """Its methods take and give plain values, since another process calls them."""

    call: Callable[[], object]
    """One unit of the timed work. It returns when the device is done."""

    def prepare(self, *arguments: Any, **named: Any) -> Any:
        """Take the data of one size, and run on it once."""
        raise NotImplementedError

    def block(self, duration: float) -> list[float]:
        return timing.block(self.call, duration)

    def profile(self) -> dict[str, float] | None:
        """Seconds a call, by the backend's own names for its steps. None if it cannot tell."""
        return None

    def outcome(self) -> dict[str, Any]:
        """What was measured since `prepare`, apart from the time."""
        return {"peak_memory": _peak_memory()}

    def forget_peak_memory(self) -> None:
        for process in _processes():
            with contextlib.suppress(OSError):
                (process / "clear_refs").write_text("5")


def _processes() -> list[Path]:
    """This process and its children, where there is a /proc."""
    lists = Path("/proc/self/task").glob("*/children")
    return [Path("/proc/self"), *(Path("/proc", child) for path in lists for child in path.read_text().split())]


def _peak_memory() -> int | None:
    with contextlib.suppress(OSError):
        peaks = (re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text()) for process in _processes())
        return 1024 * sum(int(peak[1]) for peak in peaks if peak)
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None
