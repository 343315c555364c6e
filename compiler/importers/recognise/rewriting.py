"""Rewrites a draft by rules until none applies, and merges nodes that compute the same."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from ...ir import Node, Value
from ..translate.draft import Draft

Rule = Callable[[Draft, Node], Value | None]
"""Given a node whose operands are in the draft, it may add nodes, and give what stands for the node's one output."""
_MOST_ROUNDS = 16


def rewritten(draft: Draft, rules: Sequence[Rule]) -> Draft:
    for _ in range(_MOST_ROUNDS):
        draft, changed = _once(draft, rules)
        if not changed:
            break
    return draft


def _once(old: Draft, rules: Sequence[Rule]) -> tuple[Draft, bool]:
    draft, nodes, changed = old.emptied(), old.live_nodes(), False
    reads = Counter(value.name for values in (old.outputs.values(), *(n.inputs for n in nodes)) for value in values)
    new: dict[str, Value] = {}
    seen: dict[Hashable, tuple[Value, ...]] = {}

    def current(value: Value) -> Value:
        if value.is_constant and not value.is_literal and value.name not in new:
            new[value.name] = seen.setdefault((value.type, value.data.tobytes()), (value,))[0]
        return new.get(value.name, value)

    for node in nodes:
        node, draft.path = replace(node, inputs=tuple(map(current, node.inputs))), node.name
        key = repr(node.op), tuple(value.name for value in node.inputs)
        changed |= key in seen
        if key not in seen:
            result = next((found for rule in rules if (found := rule(draft, node)) is not None), None)
            assert result is None or (result.type,) == tuple(value.type for value in node.outputs), node.op
            changed |= result is not None
            seen[key] = draft.apply(node.op, *node.inputs) if result is None else (result,)
        for before, after in zip(node.outputs, seen[key], strict=True):
            new[before.name] = after
            draft.readers[after.name] += reads[before.name]
    draft.outputs = {name: current(value) for name, value in old.outputs.items()}
    return draft, changed
