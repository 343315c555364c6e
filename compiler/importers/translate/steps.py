"""Translates a source graph step by step, and goes on past what it cannot, to list it all in one message."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import ValidationError

from ...errors import GraphcError, UnsupportedError, listing
from .builder import GraphBuilder

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Converters(dict[str, Callable[..., Any]]):
    """The converters of one format, by the name of the source's op."""

    def converts(self, *names: str) -> Callable[[_Function], _Function]:
        def enter(converter: _Function) -> _Function:
            self.update(dict.fromkeys(names, converter))
            return converter

        return enter


@dataclass(frozen=True)
class Step:
    """One node of the source."""

    kind: str
    """Its op, as the source spells it."""
    place: str
    """Where a person would find it."""
    path: str
    """The dotted module path that its tensors are named after."""
    reads: Sequence[Hashable]
    writes: Sequence[Hashable]
    convert: Callable[[], Sequence[Any]] | None
    """Adds its nodes and returns what it writes, of which the last may be left out. None for an unknown op."""


def needed(steps: Sequence[Step], wanted: Iterable[Hashable], given: Iterable[Hashable] = ()) -> list[Step]:
    """Of steps in running order, those that lead from what is given to what is wanted."""
    cut = set(given)
    missing, kept = set(wanted) - cut, []
    for step in reversed(steps):
        if not missing.isdisjoint(step.writes):
            kept.append(step)
            missing.update(key for key in step.reads if key not in cut)
    return kept[::-1]


def translate(
    builder: GraphBuilder, steps: Sequence[Step], values: dict[Any, Any], wanted: Sequence[Hashable], way_out: str = ""
) -> None:
    """Run the steps that `wanted` needs. `values` starts with what is given, and gains what each step writes."""
    problems: dict[tuple[str, str], list[str]] = {}
    steps = needed(steps, wanted, values)
    read = {*wanted, *(key for step in steps for key in step.reads)}
    for step in steps:
        reason = "" if step.convert is None else None
        if step.convert is not None and all(key in values for key in step.reads):
            builder.path, builder.widened, start = step.path, False, len(builder.nodes)
            try:
                results = step.convert()
            except (GraphcError, ValidationError) as error:
                reason = _complaint(error)
            else:
                builder.keep_wide(builder.nodes[start:] if builder.widened else ())
                for key, result in zip(step.writes, results, strict=False):
                    values.setdefault(key, result)
                if unmade := [index for index, key in enumerate(step.writes) if key in read and key not in values]:
                    reason = f"its output {unmade[0]} is not implemented"
        if reason is not None:
            problems.setdefault((step.kind, reason), []).append(step.place)
    if problems:
        raise UnsupportedError(_message(builder.name, problems, way_out))
    if absent := [key for key in read if key not in values and not any(key in step.writes for step in steps)]:
        raise GraphcError(
            f"{builder.name} is not a complete graph: no node produces {listing(sorted(map(repr, absent)))}"
        )


def _complaint(error: GraphcError | ValidationError) -> str:
    """Why an op does not take its operands or its attributes."""
    if isinstance(error, GraphcError):
        return error.message
    problem = error.errors()[0]
    return f"{problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}"


def _message(name: str, problems: dict[tuple[str, str], list[str]], way_out: str) -> str:
    count = sum(map(len, problems.values()))
    lines = [f"{name} has {count} node{'s' * (count > 1)} that a spec cannot express:"]
    for (kind, reason), places in sorted(problems.items(), key=lambda item: (-len(item[1]), item[0])):
        why = f": {reason}" if reason else ""
        lines.append(
            f"  {kind} ({len(places)} node{'s' * (len(places) > 1)}, at {listing(dict.fromkeys(places), 4)}){why}"
        )
    return "\n".join([*lines, *filter(None, [way_out])])
