"""The one timer. Contenders take turns in blocks of calls, and are compared turn by turn."""

from __future__ import annotations

import math
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

Key = TypeVar("Key")

PAUSE = 0.06
"""Seconds before a block, for the last contender's thread pool to stop spinning."""
RESOLUTION = 0.01
"""No ratio is claimed to be known more closely than this."""
_STUDENT_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def block(call: Callable[[], object], duration: float) -> list[float]:
    """The seconds of each call, of as many as fill the duration after a warm-up. With 0, of a single call."""

    def fill(duration: float) -> list[float]:
        end, times = time.perf_counter() + duration, [seconds(call)]
        while time.perf_counter() < end:
            times.append(seconds(call))
        return times

    if duration:
        fill(duration / 5)
    return fill(duration)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


@dataclass
class Timing:
    """One contender's blocks, in each of the processes that ran it."""

    processes: list[list[list[float]]] = field(default_factory=list)

    @property
    def blocks(self) -> list[list[float]]:
        return [times for blocks in self.processes for times in blocks]

    def medians(self) -> list[list[float]]:
        return [[statistics.median(times) for times in blocks] for blocks in self.processes]

    @property
    def median(self) -> Estimate:
        return _estimate(self.medians(), 0)

    def percentile(self, share: float) -> float:
        calls = sorted(call for times in self.blocks for call in times)
        return calls[math.ceil(share * len(calls)) - 1]

    def over(self, baseline: Timing) -> Estimate:
        """Its time over the baseline's. Each block is compared with the baseline's block of the same turn."""
        pairs = zip(self.medians(), baseline.medians(), strict=False)
        return _estimate([[a / b for a, b in zip(*pair, strict=False)] for pair in pairs], RESOLUTION)


def _estimate(processes: Sequence[Sequence[float]], least_width: float) -> Estimate:
    """The median, in an interval that covers the noise between turns and that between processes, whichever is more.

    The first is the 99% interval of a median, from the order of the turns. The second is Student's 95% interval over
    the processes: one process can be faster than another for its whole life, through where its memory lies.
    """
    logs = sorted(math.log(value) for values in processes for value in values)
    middle, skipped, tail = statistics.median(logs), 0, 1
    while (tail := tail + math.comb(len(logs), skipped + 1)) <= 0.005 * 2 ** len(logs):
        skipped += 1
    width = least_width
    if len(processes) > 1:
        spread = statistics.stdev(math.log(statistics.median(values)) for values in processes)
        width = max(width, _STUDENT_95[: len(processes) - 1][-1] * spread / math.sqrt(len(processes)))
    return Estimate(
        *map(math.exp, (middle, min(logs[skipped], middle - width), max(logs[-1 - skipped], middle + width)))
    )


def take_turns(blocks: Mapping[Key, Callable[[], list[float]]], turns: int) -> dict[Key, list[list[float]]]:
    """Each contender's blocks. The order is reversed from turn to turn, so that no one always follows another."""
    times: dict[Key, list[list[float]]] = {key: [] for key in blocks}
    for number in range(turns):
        for key in list(blocks)[:: -1 if number % 2 else 1]:
            time.sleep(PAUSE)
            times[key].append(blocks[key]())
    return times


def interleaved(calls: Mapping[Key, Callable[[], object]], turns: int, duration: float = 0.0) -> dict[Key, Timing]:
    """Times calls of this process."""
    times = take_turns({key: partial(block, call, duration) for key, call in calls.items()}, turns)
    return {key: Timing([blocks]) for key, blocks in times.items()}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def load() -> float | None:
    """How many processes wanted a core, on average over the last minute."""
    return os.getloadavg()[0] if hasattr(os, "getloadavg") else None


def processor() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    return names[0].partition(":")[2].strip() if names else platform.processor() or platform.machine()


def machine() -> str:
    busy = "" if (now := load()) is None else f", load {now:.2f}"
    return f"{processor()}, {usable_cores()} cores{busy}, Python {platform.python_version()}"
