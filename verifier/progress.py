"""How a long run tells where it is."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count

Progress = Callable[[str, int, int | None], None]
"""Gets the current step, how much of it is done, and its total if that is known."""
Announce = Callable[[str], None]
"""Gets a verdict that is settled, while the work on its report goes on."""


def silent(step: str, done: int, total: int | None) -> None:
    pass


def unheard(verdict: str) -> None:
    pass


def ticker(progress: Progress, step: str, total: int) -> Callable[[], None]:
    done = count(1)
    progress(step, 0, total)
    return lambda: progress(step, next(done), total)
