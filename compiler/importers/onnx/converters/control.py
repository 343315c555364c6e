"""Branches, loops and sequences whose course is known at import. A sequence is a Python list of values."""

from __future__ import annotations

from typing import Any

from ....dtypes import BOOL, I64
from ....errors import GraphcError
from ....ir import Value
from ....ops.contract.op import fixed, normal_axis
from ..draft import OnnxDraft, Subgraph
from .movement import cut, joined, sizes_in
from .recurrent import MOST_ROUNDS
from .table import require, rule


def _holds(d: OnnxDraft, condition: Value) -> bool:
    return bool(d.integer(_tensor(condition), "its condition"))


def _tensor(given: Any) -> Value:
    if not isinstance(given, Value):
        raise GraphcError("it takes a tensor, and is given a sequence")
    return given


def _items(sequence: Any) -> list[Value]:
    require(isinstance(sequence, list), "it takes a sequence, and is given a tensor")
    return list(sequence)


@rule("If", 1, 25)
def branch(d: OnnxDraft, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    return tuple(then_branch() if _holds(d, condition) else else_branch())


@rule("Loop", 1, 25)
def loop(
    d: OnnxDraft, limit: Value | None = None, going: Value | None = None, *state: Any, body: Subgraph
) -> tuple[Any, ...]:
    count = None if limit is None else d.integer(limit, "its trip count")
    again = going or d.constant(True, BOOL)
    rounds: list[list[Value]] = []
    while (count is None or len(rounds) < count) and _holds(d, again):
        require(len(rounds) < MOST_ROUNDS, f"at most {MOST_ROUNDS} rounds are unrolled")
        again, *results = body(d.constant(len(rounds), I64), again, *state)
        state = tuple(results[: len(state)])
        rounds.append(list(map(_tensor, results[len(state) :])))
    require(going or len(rounds) >= (count or 0), "runtimes disagree on whether a body ends a loop without a condition")
    return *state, *(concat_from_sequence(d, list(parts), axis=0, new_axis=1) for parts in zip(*rounds, strict=True))


@rule("SequenceEmpty", 11, 11)
def sequence_empty(d: OnnxDraft, *, dtype: int = 1) -> list[Value]:
    return []


@rule("SequenceConstruct", 11, 11)
def sequence_construct(d: OnnxDraft, *items: Value) -> list[Value]:
    return list(items)


@rule("SequenceInsert", 11, 11)
def sequence_insert(d: OnnxDraft, sequence: Any, item: Value, position: Value | None = None) -> list[Value]:
    items = _items(sequence)
    place = len(items) if position is None else d.integer(position, "position")
    require(abs(place) <= len(items), f"position {place} is out of range for a sequence of {len(items)}")
    items.insert(place, item)
    return items


@rule("SequenceAt", 11, 11)
def sequence_at(d: OnnxDraft, sequence: Any, position: Value) -> Value:
    return _items(sequence)[d.integer(position, "position")]


@rule("SequenceLength", 11, 11)
def sequence_length(d: OnnxDraft, sequence: Any) -> Value:
    return d.constant(len(_items(sequence)), I64)


@rule("SplitToSequence", 11, 24)
def split_to_sequence(
    d: OnnxDraft, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Value]:
    axis = normal_axis(axis, x.type)
    if split is not None and split.rank:
        return list(cut(d, x, axis, sizes_in(d, split, "split")))
    size, part = fixed(x.shape[axis], "input", "the axis"), 1 if split is None else d.integer(split, "split")
    parts = cut(d, x, axis, [min(part, size - start) for start in range(0, size, part)])
    return [each if keepdims or split else d.squeeze(each, axis) for each in parts]


@rule("ConcatFromSequence", 11, 11)
def concat_from_sequence(d: OnnxDraft, sequence: Any, *, axis: int, new_axis: int = 0) -> Value:
    require(_items(sequence), "its sequence is empty")
    return joined(d, [d.unsqueeze(item, axis) if new_axis else item for item in sequence], axis)
