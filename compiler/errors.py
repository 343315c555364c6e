"""The errors that a user can cause, and the places in a spec that they point at."""

from __future__ import annotations

import difflib
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

_SHOWN_COLUMNS = 140
_MOST_COMPARED = 5000


@dataclass(frozen=True, slots=True)
class Span:
    """A place in a spec. Lines and columns count from 1; a spec given as a dict has a key path and no line."""

    file: str
    line: int = 0
    column: int = 0
    width: int = 1
    text: str = ""
    key: tuple[str | int, ...] = ()
    """Tells apart the nodes of a spec that the user never sees, whose `file` is only the model's name."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}" if self.line else self.file

    def excerpt(self) -> str:
        """The line itself, with the place underlined."""
        start = max(0, self.column - _SHOWN_COLUMNS // 2) if len(self.text) > _SHOWN_COLUMNS else 0
        shown = printable(self.text[start : start + _SHOWN_COLUMNS])
        offset = self.column - 1 - start
        marks = "^" * max(1, _columns(shown[offset : offset + self.width]))
        return f"{self.line:5} | {shown}\n      | {' ' * _columns(shown[:offset].ljust(offset))}{marks}"


def printable(text: str) -> str:
    """A terminal obeys a control character."""
    return "".join(each if each.isprintable() else " " if each.isspace() else "?" for each in text)


def _columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "FW" else 1 for character in text)


class GraphcError(Exception):
    """The spec, a file or an option is wrong."""

    exit_status = 2

    def __init__(self, message: str, span: Span | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.span = span

    def __str__(self) -> str:
        head = self.message if self.span is None else f"{self.span}: {self.message}"
        head = "\n".join(map(printable, head.split("\n")))
        return f"{head}\n{self.span.excerpt()}" if self.span and self.span.line else head


class UnsupportedError(GraphcError):
    """The target cannot express the graph."""


class TargetError(GraphcError):
    """A target or a device is missing, or it crashed."""

    exit_status = 3


def suggest(word: object, choices: Iterable[str], *, list_up_to: int = 0) -> str:
    """A clause to append to a message: the nearest choice, else all of them if they are few."""
    options = list(choices)
    lowered = {option.lower(): option for option in options[-_MOST_COMPARED:]}
    if near := difflib.get_close_matches(str(word)[:1000].lower(), lowered, n=1):
        return f"; did you mean '{lowered[near[0]]}'?"
    return f"; the choices are {', '.join(options)}" if 0 < len(options) <= list_up_to else ""


def listing(items: Iterable[str], limit: int = 8) -> str:
    """Items joined by commas, with a count in place of those past the limit."""
    every = list(items)
    return ", ".join(every[:limit]) + (f" and {len(every) - limit} more" if len(every) > limit else "")
