"""Rewrites the trace of one sequence so that each tensor has a row for each token, whatever sequence that is from.

That is right only if no node but attention and the recurrent ops reads two tokens, so any other such node is refused.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

from .... import dims, ops
from ....dims import Size
from ....errors import UnsupportedError
from ....ir import Node, Value
from ....ops.elementwise.arithmetic import Elementwise
from ....ops.norms import TrailingNorm
from ....ops.reductions import AlongAxis, Reduction
from ...recognise.indices import uniform
from ...translate.builder import GraphBuilder
from .across import ACROSS_TOKENS
from .tracing import TOKENS

_ALONG_ONE_AXIS = (ops.Slice, ops.Split, ops.Concat, ops.TopK, ops.TakeAlong, AlongAxis)
_IN_ROWS_ALREADY = (*ACROSS_TOKENS, ops.ExpertLinear, ops.ExpertSum)
_T = dims.symbol(TOKENS)


def in_rows(old: GraphBuilder, most_positions: int | None) -> GraphBuilder:
    """With `most_positions`, a later position is an error at run time."""
    rows = _Rows(old, most_positions)
    for node in old.live_nodes():
        rows.add(node)
    rows.g.path = ""
    rows.g.outputs = {name: rows.plain(value) for name, value in old.outputs.items()}
    return rows.g


def _axis(value: Value) -> int | None:
    """The axis that holds the tokens."""
    return next((axis for axis, size in enumerate(value.shape) if not isinstance(size, int)), None)


def _row(value: Value, rank: int = 0) -> tuple[int, ...]:
    """The shape at one token, with leading axes up to that rank."""
    return (1,) * (rank - value.rank) + dims.concrete(value.shape, {TOKENS: 1})


class _Rows:
    """A token's row in a new tensor holds what the old tensor would hold for a sequence of one token."""

    def __init__(self, old: GraphBuilder, most_positions: int | None) -> None:
        self._old = old
        self.g = g = old.emptied()
        self._new: dict[str, Value] = {}
        self._outer: dict[str, int] = {}
        """Where the tokens are merged with other axes: the size of those outside them. The default is 1."""
        g.inputs = {}
        for name, value in old.inputs.items():
            self._new[value.name] = g.input(name, value.dtype, (_T, *(size for size in _row(value) if size != 1)))
        self._positions = g.inputs["position_ids"]
        if most_positions is not None:
            g.path = "positions"
            self._positions = g(ops.Gather(), g.unfolded(ops.Arange(stop=most_positions)), self._positions)
            self._new[old.inputs["position_ids"].name] = self._positions

    def plain(self, value: Value) -> Value:
        return self._shaped(value, [size for size in _row(value) if size != 1])

    def _shaped(self, value: Value, row: Sequence[Size]) -> Value:
        if value.name in self._new:
            return self.g.reshape(self._new[value.name], _T, *row)
        while row and row[0] == 1:  # it broadcasts
            row = row[1:]
        return value if value.is_literal else self.g.reshape(value, *row)

    def add(self, node: Node) -> None:
        g, values = self.g, (*node.inputs, *node.outputs)
        g.path, start = node.name, len(g.nodes)
        if all(_axis(value) is None for value in values) and not node.op.free_dims():
            g.add(node)
            return
        for value in node.outputs:
            free = [size for size in value.shape if not isinstance(size, int)]
            if len(free) != 1 or not isinstance(dims.exact_quotient(free[0], _T), int):
                _refuse(node)
        outer = self._outer_of(node)
        results = self._rewritten(node)
        for value, result in zip(node.outputs, [results] if isinstance(results, Value) else results, strict=True):
            self._new[value.name], self._outer[value.name] = result, outer
        g.keep_wide(g.nodes[start:] if node.outputs[0].name in g.wide else ())

    def _outer_of(self, node: Node) -> int:
        found = {self._outer.get(value.name, 1) for value in node.inputs if value.name in self._new} or {1}
        if len(found) > 1:
            _refuse(node)
        if not isinstance(node.op, ops.Reshape | ops.Flatten):
            return found.pop()
        x, y = node.inputs[0], node.outputs[0]
        before = found.pop() * math.prod(_row(x)[: _axis(x)])
        outer, rest = divmod(before, math.prod(_row(y)[: _axis(y)]))
        if rest or _row(y)[_axis(y) or 0] % outer:
            _refuse(node)
        return outer

    def _rewritten(self, node: Node) -> Value | Sequence[Value]:
        g, op, y = self.g, node.op, node.outputs[0]
        if isinstance(op, ops.Arange):
            return g.cast(self._counted(node, op.start, op.step), y.dtype)
        x = node.inputs[0]
        if isinstance(op, ops.Cumsum) and op == ops.Cumsum(axis=_axis(x) or 0) and uniform(self._old, x) == 1:
            return g.cast(self._counted(node, 1, 1), y.dtype)
        if isinstance(op, ops.Reshape | ops.Flatten | ops.Identity):
            return self._new[x.name]
        if isinstance(op, ops.Transpose):
            kept = [axis for axis, size in enumerate(_row(x)) if size != 1]
            return g.transpose(self.plain(x), 0, *(1 + kept.index(axis) for axis in op.perm if axis in kept))
        if isinstance(op, ops.Slice) and x.name not in self._new and y.shape[op.axis] == _T:
            return self._looked_up(x, op.axis, self._counted(node, op.start, op.step))
        if isinstance(op, ops.Gather) and x.name not in self._new:
            return self._looked_up(x, op.axis, self.plain(node.inputs[1]))
        if isinstance(op, _IN_ROWS_ALREADY):
            if any(value.shape[0] != _T for value in node.inputs if value.name in self._new):
                _refuse(node)
            return g.apply(op, *(self._shaped(v, v.shape[1:]) if v.name in self._new else v for v in node.inputs))
        if isinstance(op, ops.Matmul) and x.shape[-1] != 1:
            return self._product(node)
        if isinstance(op, ops.Matmul) and min(x.rank, node.inputs[1].rank) > 1:
            return self._aligned(replace(node, op=ops.Mul()), [])
        if isinstance(op, ops.Linear | TrailingNorm | ops.Gather):
            return self._on_first_operand(node)
        if isinstance(op, Elementwise | ops.Expand):
            return self._aligned(node, [])
        if not isinstance(op, (*_ALONG_ONE_AXIS, Reduction)):
            _refuse(node)
        return self._aligned(node, list(op.reduced) if isinstance(op, Reduction) else [dict(op)["axis"]])

    def _counted(self, node: Node, start: object, step: object) -> Value:
        """What the node counts along the sequence is each token's position."""
        is_plain = isinstance(node.op, ops.Slice) or node.outputs[0].type.numel == _T
        if not isinstance(start, int) or step != 1 or not is_plain:
            _refuse(node)
        return self.g(ops.Add(), self._positions, start) if start else self._positions

    def _looked_up(self, table: Value, axis: int, indices: Value) -> Value:
        found = self.g(ops.Gather(axis=axis), table, indices)
        return self.g.transpose(found, axis, *(other for other in range(found.rank) if other != axis))

    def _product(self, node: Node) -> Value:
        (a, b), rank = node.inputs, node.outputs[0].rank
        places = {place - x.rank for x in (a, b) if (place := _axis(x)) is not None}
        if min(a.rank, b.rank) < 2 or not isinstance(a.shape[-1], int) or len(places) > 1:
            _refuse(node)
        if b.rank == 2 and b.name not in self._new:
            return self.g(node.op, self._shaped(a, [*(size for size in _row(a)[:-1] if size != 1), a.shape[-1]]), b)
        return self.g(node.op, *(self._shaped(x, _row(x, rank)) if x.name in self._new else x for x in (a, b)))

    def _on_first_operand(self, node: Node) -> Value:
        op, (x, *rest) = node.op, node.inputs
        count = rest[0].rank if isinstance(op, TrailingNorm) else 1
        own = [op.axis] if isinstance(op, ops.Gather) else range(x.rank - count, x.rank)
        if _axis(x) in own or any(value.name in self._new for value in rest):
            _refuse(node)
        kept = [axis for axis, size in enumerate(_row(x)) if size != 1 or axis in own]
        op = op.replace(axis=1 + kept.index(op.axis)) if isinstance(op, ops.Gather) else op
        return self.g(op, self._shaped(x, [_row(x)[axis] for axis in kept]), *rest)

    def _aligned(self, node: Node, own: list[int]) -> Sequence[Value]:
        """An op whose operands line up axis by axis. `own` are the axes that it works along."""
        g, op, values = self.g, node.op, (*node.inputs, *node.outputs)
        rank = max(value.rank for value in values)
        whole = [value for value in values if not isinstance(op, Reduction | AlongAxis) or value in node.inputs]
        places = {place + rank - x.rank for x in whole if (place := _axis(x)) is not None}
        needs_rows = bool(own) and any(value.name not in self._new for value in node.inputs)
        if len(places) > 1 or places & set(own) or needs_rows:
            _refuse(node)
        kept = [axis for axis in range(rank) if axis in own or any(_row(x, rank)[axis] != 1 for x in whole)]
        changed: dict[str, Any] = {}
        if isinstance(op, ops.Expand):
            changed = {"shape": (_T, *(_row(node.outputs[0])[axis] for axis in kept))}
        elif isinstance(op, Reduction):
            changed = {"axes": tuple(1 + kept.index(axis) for axis in own)}
        elif own:
            changed = {"axis": 1 + kept.index(own[0])}
        if not isinstance(op, ops.Expand) and op.free_dims():
            _refuse(node)
        operands = [self._shaped(x, [_row(x, rank)[axis] for axis in kept]) for x in node.inputs]
        return g.apply(op.replace(**changed), *operands)


def _refuse(node: Node) -> NoReturn:
    place = f"the {node.op.name} in {node.name}" if node.name else f"its {node.op.name}"
    raise UnsupportedError(
        f"{place} depends on other tokens or on the number of tokens, and graphc has no cache for that op"
    )
