"""Branches, loops and sequences whose course is known at import. A sequence is a Python list of values."""

from __future__ import annotations

from typing import Any

from ....dtypes import BOOL, I64
from ....errors import GraphcError
from ....ir import Value
from ....ops.contract.checks import fixed, normal_axis
from ..builder import OnnxBuilder, Subgraph
from .movement import cut, joined, sizes_in
from .recurrent import MOST_ITERATIONS
from .table import converts, require


def _holds(g: OnnxBuilder, condition: Value) -> bool:
    return bool(g.integer(_tensor(condition), "its condition"))


def _tensor(given: Any) -> Value:
    if not isinstance(given, Value):
        raise GraphcError("it takes a tensor, and is given a sequence")
    return given


def _items(sequence: Any) -> list[Value]:
    require(isinstance(sequence, list), "it takes a sequence, and is given a tensor")
    return list(sequence)


@converts("If", 1, 25)
def branch(g: OnnxBuilder, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    return tuple(then_branch() if _holds(g, condition) else else_branch())


@converts("Loop", 1, 25)
def loop(
    g: OnnxBuilder, limit: Value | None = None, going: Value | None = None, *state: Any, body: Subgraph
) -> tuple[Any, ...]:
    count = None if limit is None else g.integer(limit, "its trip count")
    again = going or g.constant(True, BOOL)
    iterations: list[list[Value]] = []
    while (count is None or len(iterations) < count) and _holds(g, again):
        require(len(iterations) < MOST_ITERATIONS, f"graphc unrolls at most {MOST_ITERATIONS} iterations of a loop")
        again, *results = body(g.constant(len(iterations), I64), again, *state)
        state = tuple(results[: len(state)])
        iterations.append(list(map(_tensor, results[len(state) :])))
    require(
        going or len(iterations) >= (count or 0),
        "the loop has no condition input, and ONNX runtimes disagree on whether its body can then stop it early",
    )
    return *state, *(
        concat_from_sequence(g, list(parts), axis=0, new_axis=1) for parts in zip(*iterations, strict=True)
    )


@converts("SequenceEmpty", 11, 11)
def sequence_empty(g: OnnxBuilder, *, dtype: int = 1) -> list[Value]:
    return []


@converts("SequenceConstruct", 11, 11)
def sequence_construct(g: OnnxBuilder, *items: Value) -> list[Value]:
    return list(items)


@converts("SequenceInsert", 11, 11)
def sequence_insert(g: OnnxBuilder, sequence: Any, item: Value, position: Value | None = None) -> list[Value]:
    items = _items(sequence)
    place = len(items) if position is None else g.integer(position, "position")
    require(abs(place) <= len(items), f"position {place} is out of range for a sequence of {len(items)}")
    items.insert(place, item)
    return items


@converts("SequenceAt", 11, 11)
def sequence_at(g: OnnxBuilder, sequence: Any, position: Value) -> Value:
    return _items(sequence)[g.integer(position, "position")]


@converts("SequenceLength", 11, 11)
def sequence_length(g: OnnxBuilder, sequence: Any) -> Value:
    return g.constant(len(_items(sequence)), I64)


@converts("SplitToSequence", 11, 24)
def split_to_sequence(
    g: OnnxBuilder, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Value]:
    axis = normal_axis(axis, x.type)
    if split is not None and split.rank:
        return list(cut(g, x, axis, sizes_in(g, split, "split")))
    size, part = fixed(x.shape[axis], "input", "the axis"), 1 if split is None else g.integer(split, "split")
    parts = cut(g, x, axis, [min(part, size - start) for start in range(0, size, part)])
    return [each if keepdims or split else g.squeeze(each, axis) for each in parts]


@converts("ConcatFromSequence", 11, 11)
def concat_from_sequence(g: OnnxBuilder, sequence: Any, *, axis: int, new_axis: int = 0) -> Value:
    require(_items(sequence), "its sequence is empty")
    return joined(g, [g.unsqueeze(item, axis) if new_axis else item for item in sequence], axis)
