"""LSTM, GRU and RNN, unrolled over a fixed length."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .... import ops
from ....dtypes import I64
from ....ir import Value
from ....ops.contract.checks import fixed
from ..builder import OnnxBuilder
from .elementwise import added
from .movement import cut, joined
from .table import choose, converts, require

MOST_ITERATIONS = 512
_ACTIVATIONS: dict[str, ops.Op] = {"Sigmoid": ops.Sigmoid(), "Tanh": ops.Tanh(), "Relu": ops.Relu()}


@dataclass(frozen=True)
class _Cell:
    """One direction's part of the node."""

    g: OnnxBuilder
    weight: Value
    bias: Value | None
    peepholes: Value | None
    activations: Sequence[ops.Op]
    clip: float | None
    linear_before_reset: int

    def activate(self, which: int, x: Value) -> Value:
        x = x if self.clip is None else self.g(ops.Clip(min=-self.clip, max=self.clip), x)
        return self.g(self.activations[which], x)

    def recur(self, hidden: Value, start: int = 0, stop: int | None = None) -> Value:
        """The hidden state's share of the gates in that range of rows."""
        parts = (self.g.slice(each, 0, start, stop) for each in (self.weight, self.bias) if each is not None)
        return self.g(ops.Linear(), hidden, *parts)


_Step = Callable[[_Cell, Value, Sequence[Value]], list[Value]]


def _rnn(cell: _Cell, given: Value, state: Sequence[Value]) -> list[Value]:
    return [cell.activate(0, added(cell.g, given, cell.recur(state[0])))]


def _lstm(cell: _Cell, given: Value, state: Sequence[Value]) -> list[Value]:
    g, (hidden, memory), size = cell.g, state, state[0].shape[1]
    enter, leave, forget, fresh = cut(g, added(g, given, cell.recur(hidden)), 1, [size] * 4)
    peepholes = cut(g, cell.peepholes, 0, [size] * 3) if cell.peepholes else ()

    def gated(gate: Value, which: int, memory: Value, x: Value) -> Value:
        gate = added(g, gate, g(ops.Mul(), peepholes[which], memory)) if peepholes else gate
        return g(ops.Mul(), cell.activate(0, gate), x)

    memory = added(g, gated(forget, 2, memory, memory), gated(enter, 0, memory, cell.activate(1, fresh)))
    return [gated(leave, 1, memory, g(cell.activations[2], memory)), memory]


def _gru(cell: _Cell, given: Value, state: Sequence[Value]) -> list[Value]:
    g, (hidden,), size = cell.g, state, fixed(state[0].shape[1], "R", "the hidden size")
    gates, fresh = cut(g, given, 1, [2 * size, size])
    keep, reset = cut(g, cell.activate(0, added(g, gates, cell.recur(hidden, 0, 2 * size))), 1, [size] * 2)
    if cell.linear_before_reset:
        recalled = g(ops.Mul(), reset, cell.recur(hidden, 2 * size))
    else:
        recalled = cell.recur(g(ops.Mul(), reset, hidden), 2 * size)
    fresh = g(ops.Mul(), g(ops.Sub(), 1, keep), cell.activate(1, added(g, fresh, recalled)))
    return [added(g, fresh, g(ops.Mul(), keep, hidden))]


def _unroll(
    cell: _Cell, step: _Step, given: Value, state: list[Value], lengths: Value | None, backward: bool
) -> list[Value]:
    """Every step's hidden state as `[T, B, H]`, and then the last state. Past its length a sequence gives zeros."""
    g, count = cell.g, fixed(given.shape[0], "X", "the sequence length (graphc unrolls the steps)")
    require(count <= MOST_ITERATIONS, f"it has {count} steps, and at most {MOST_ITERATIONS} are unrolled")
    steps = list(cut(g, given, 0, [1] * count))
    for time in range(count)[:: -1 if backward else 1]:
        new = step(cell, g.squeeze(steps[time], 0), state)
        shown = new[0]
        if lengths is not None:
            live = g(ops.Greater(), g.unsqueeze(g.cast(lengths, I64), 1), time)
            shown = g(ops.Where(), live, shown, 0)
            new = [g(ops.Where(), live, *pair) for pair in zip(new, state, strict=True)]
        state, steps[time] = new, g.unsqueeze(shown, 0)
    if lengths is not None:  # as in onnxruntime, a sequence without a step does not keep its first state
        state = [g(ops.Where(), g(ops.Greater(), g.unsqueeze(lengths, 1), 0), each, 0) for each in state]
    return [joined(g, steps, 0), *state]


def _recurrent(op: str, usual: Sequence[str], states: int, step: _Step) -> None:
    @converts(op, 7, 22)
    def convert(
        g: OnnxBuilder,
        x: Value,
        weight: Value,
        recurrence: Value,
        *optional: Value | None,
        activations: Sequence[str] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> tuple[Value, ...]:
        bias, lengths, *starts, peepholes = (*optional, *[None] * 5)[:5]
        ways = choose("direction", direction, {"forward": [False], "reverse": [True], "bidirectional": [False, True]})
        names, size = activations or [*usual] * len(ways), recurrence.shape[2]
        require(not input_forget, "input_forget is not implemented")
        require(hidden_size in (None, size) and weight.shape[0] == len(ways), "its weights do not fit its attributes")
        if layout:
            x, *starts = (each and g.swap(each, 0, 1) for each in (x, *starts))  # type: ignore[assignment]
        results = []
        for way, backward in enumerate(ways):
            w, r, b, p, *state = (
                each and g.squeeze(g.slice(each, 0, way, way + 1), 0)
                for each in (weight, recurrence, bias, peepholes, *starts[:states])
            )
            assert w is not None and r is not None
            biases = cut(g, b, 0, [w.shape[0]] * 2) if b else ()
            chosen = [choose("the activation", name, _ACTIVATIONS) for name in names[way * len(usual) :][: len(usual)]]
            cell = _Cell(g, r, biases[1] if biases else None, p, chosen, clip, linear_before_reset)
            first = [each or g.full(0, x.dtype, x.shape[1], size) for each in state]
            given = g(ops.Linear(), x, w, *biases[:1])
            results.append(_unroll(cell, step, given, first, lengths, backward))
        every, *last = (
            joined(g, [g.unsqueeze(part, part.rank - 2) for part in parts], parts[0].rank - 2)
            for parts in zip(*results, strict=True)
        )
        return (g.transpose(every, 2, 0, 1, 3), *(g.swap(each, 0, 1) for each in last)) if layout else (every, *last)


_recurrent("RNN", ["Tanh"], 1, _rnn)
_recurrent("GRU", ["Sigmoid", "Tanh"], 1, _gru)
_recurrent("LSTM", ["Sigmoid", "Tanh", "Tanh"], 2, _lstm)
