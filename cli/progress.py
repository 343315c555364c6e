"""Shows on standard error where a long run is: a bar on a terminal, and a line now and then in a log."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator

from rich import progress as bars
from rich.console import Console

from ..verifier.progress import Progress

_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def showing_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield _log_lines()
        return
    columns = (bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.TimeElapsedColumn())
    console = Console(stderr=True)
    with bars.Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        current: dict[str, bars.TaskID] = {}

        def update(step: str, done: int, total: int | None) -> None:
            if step not in current:
                if current:
                    bar.remove_task(current.popitem()[1])
                current[step] = bar.add_task(step, total=total)
            bar.update(current[step], completed=done)

        yield update


def _log_lines() -> Progress:
    start = last = time.monotonic()

    def update(step: str, done: int, total: int | None) -> None:
        nonlocal last
        if (now := time.monotonic()) - last >= _SECONDS_BETWEEN_LINES:
            last = now
            print(f"[{now - start:.0f} s] {step}" + (f": {done}/{total}" if total else ""), file=sys.stderr, flush=True)

    return update
