"""Writes the layers of several kinds as one graph, in which `when` picks each kind's lines by the layer's number."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from typing import Any, TypeVar

_Line = TypeVar("_Line")


def merged(kinds: Sequence[Sequence[int]], lines: Sequence[Sequence[_Line]]) -> list[tuple[_Line, str]]:
    """The lines of all kinds, each kind's in its order. With each goes its condition, which is empty for all layers."""
    rows: list[tuple[_Line, list[int]]] = []
    for layers, own in zip(kinds, lines, strict=True):
        matcher = difflib.SequenceMatcher(None, [repr(line) for line, _ in rows], list(map(repr, own)), autojunk=False)
        grown = []
        for verdict, start, stop, first, last in matcher.get_opcodes():
            if verdict == "equal":
                grown += [(line, [*others, *layers]) for line, others in rows[start:stop]]
            else:
                grown += rows[start:stop] + [(line, list(layers)) for line in own[first:last]]
        rows = grown
    depth = sum(map(len, kinds))
    return [(line, condition(set(layers), depth)) for line, layers in rows]


def merged_declarations(kinds: Sequence[Sequence[int]], sections: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """A name has one declaration in all the kinds that have it."""
    found, depth = {}, sum(map(len, kinds))
    for name, form in (item for section in sections for item in section.items()):
        layers = {layer for kind, section in zip(kinds, sections, strict=True) if name in section for layer in kind}
        when = condition(layers, depth)
        found[name] = (form if isinstance(form, dict) else {"shape": form}) | {"when": when} if when else form
    return found


def condition(layers: set[int], depth: int) -> str:
    """An expression in `i` that is true for these layers, and false for the others."""
    everyone, low, high = set(range(depth)), min(layers), max(layers)
    if layers == everyone:
        return ""
    if len(layers) == high - low + 1:
        return f"i < {high + 1}" if low == 0 else f"i >= {low}" if high == depth - 1 else _between(low, high)
    for period in range(2, depth):
        for rest in range(period):
            if layers == (turn := set(range(rest, depth, period))):
                return f"i % {period} == {rest}"
            if layers == everyone - turn:
                return f"i % {period} != {rest}"
    starts, ends = (sorted(layer for layer in layers if layer + step not in layers) for step in (-1, 1))
    return " or ".join(map(_between, starts, ends))


def _between(low: int, high: int) -> str:
    return f"i == {low}" if low == high else f"(i >= {low} and i <= {high})"
