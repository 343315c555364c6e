"""Collects what model.py declares, and closes it into an IRModule.

The module's `main` takes the inputs, the weights, the constants and the state that it reads. It returns a tuple: the
outputs, the writes to state, and one flag for each check. A write is a tensor's whole new value, or for a cache the
new rows and then their slots, since Relay cannot write in place and a cache is large.
"""

from __future__ import annotations

import copy
import re
from typing import Any

import bfloat16
import tvm
from tvm import relay
from tvm.relay import Expr


class State:
    """A tensor that lasts from call to call. `value` is its latest version."""

    def __init__(self, start: Expr) -> None:
        self.start = self.value = start


class Scope:
    """Names are relative to the call that a scope stands for."""

    def __init__(self, longest: int | None = None) -> None:
        self.prefix, self.longest = "", longest
        self.variables: dict[str, dict[str, Expr]] = {"inputs": {}, "weights": {}, "constants": {}, "state": {}}
        self.states: dict[str, State] = {}
        self.row_writes: dict[Expr, tuple[Expr, Expr, Expr]] = {}
        """For each result of `cache_write`: the cache before, the slots and the new rows."""
        self.flags: list[tuple[Expr, str]] = []
        self._taken: set[str] = set()

    def inside(self, *path: str | int) -> Scope:
        inner = copy.copy(self)
        inner.prefix += "".join(f"{part}." for part in path)
        return inner

    def input(self, name: str, shape: list[int], dtype: str) -> Expr:
        return self._declare("inputs", name, shape, dtype)

    def weight(self, name: str, shape: list[int], dtype: str) -> Expr:
        return self._declare("weights", name, shape, dtype)

    def constant(self, name: str, shape: list[int], dtype: str) -> Expr:
        """A tensor of constants.safetensors."""
        return self._declare("constants", name, shape, dtype)

    def state(self, name: str, shape: list[int], dtype: str) -> State:
        return self.states.setdefault(self.prefix + name, State(self._declare("state", name, shape, dtype)))

    def checks(self, op: str, name: str) -> Checks:
        return Checks(self, f"{op} '{self.prefix}{name}'")

    def close(self, outputs: dict[str, Expr]) -> tuple[tvm.IRModule, dict[str, Any]]:
        """The module, and its signature: the name in Relay of each argument, and what each result is."""
        writes = [(name, parts) for name, state in self.states.items() for parts in self._writes(state)]
        written = [part for _, parts in writes for part in parts]
        results = relay.Tuple([*outputs.values(), *written, *(flag for flag, _ in self.flags)])
        read = set(relay.analysis.free_vars(results))
        variables = {**self.variables, "state": {name: v for name, v in self.variables["state"].items() if v in read}}
        arguments = [variable for group in variables.values() for variable in group.values()]
        module = relay.transform.InferType()(tvm.IRModule.from_expr(relay.Function(arguments, results)))
        return module, {
            **{kind: {name: v.name_hint for name, v in group.items()} for kind, group in variables.items()},
            "outputs": list(outputs),
            "writes": [{"state": name, "by_slots": len(parts) == 2} for name, parts in writes],
            "checks": [message for _, message in self.flags],
        }

    def _writes(self, state: State) -> list[list[Expr]]:
        value, writes = state.value, []
        while value in self.row_writes:
            value, slots, rows = self.row_writes[value]
            writes.append([rows, slots])
        return ([] if value is state.start else [[value]]) + writes[::-1]

    def _declare(self, kind: str, name: str, shape: list[int], dtype: str) -> Expr:
        # Relay's parser takes no dots, and relay.build calls its own constants p0, p1 and so on.
        plain = re.sub(r"[^A-Za-z0-9]", "_", self.prefix + name)
        plain = plain if plain[:1].isalpha() else f"t{plain}"
        while plain in self._taken or re.fullmatch(r"p\d+", plain):
            plain += "_"
        self._taken.add(plain)
        dtype = bfloat16.STORAGE if dtype == "bfloat16" else dtype
        return self.variables[kind].setdefault(self.prefix + name, relay.var(plain, shape=shape, dtype=dtype))


class Checks:
    """One node's conditions on its integer operands. A kernel cannot raise, so the module returns a flag for each."""

    def __init__(self, scope: Scope, node: str) -> None:
        self._scope, self._node = scope, node

    def require(self, condition: Expr, message: str) -> None:
        self._scope.flags.append((relay.all(relay.reshape(condition, [-1])), f"{self._node}: {message}"))

    def within(self, numbers: Expr, low: int | None, high: int, what: str, where: Expr | None = None) -> None:
        numbers = relay.cast(numbers, "int64")
        fits = relay.less_equal(numbers, relay.const(high, "int64"))
        if low is not None:
            fits = relay.logical_and(fits, relay.greater_equal(numbers, relay.const(low, "int64")))
        limits = f"at most {high}" if low is None else f"from {low} to {high}"
        if where is not None:
            fits = relay.logical_or(fits, relay.logical_not(where))
        self.require(fits, f"{what} must be {limits}")

    def longest(self, lengths: Expr, tokens: int) -> int | None:
        """The most that a length may be, if the module is for short sequences and these lengths are an input."""
        longest, inputs = self._scope.longest, self._scope.variables["inputs"].values()
        if longest is None or 2 * longest > tokens or not any(lengths.same_as(each) for each in inputs):
            return None
        self.within(lengths, 1, longest, "a length")
        return longest

    def adds_up(self, numbers: Expr, total: int, what: str) -> None:
        summed = relay.sum(relay.cast(numbers, "int64"))
        self.require(relay.equal(summed, relay.const(total, "int64")), f"{what} must add up to {total}")
