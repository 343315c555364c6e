"""The largest elements along an axis, found in one sweep of each row with a heap of the best so far.

Most elements of a long row cost one comparison. One that enters the heap costs about log2(k) more.
"""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from ..building.module import Tensor
from ..codegen.arrays import Array
from ..codegen.program import Program
from ..formulas.dtypes import compute_type, is_float, number_like, reinterpret
from ..formulas.formula import Scope
from ..formulas.shapes import Expr, as_index, product, smaller
from .elementwise import broadcast
from .images import transpose
from .movement import take_along

LEVEL_CYCLES = 50
"""For each of the k results and each level of the heap, about how long keeping the heap takes."""


def topk(x: Tensor, k: int, axis: int) -> tuple[Tensor, Tensor]:
    """The values, largest first, and their positions. NaN is the largest, and of equal values the first wins."""
    module, axis, last = x.module, axis % x.rank, x.rank - 1
    swap = [{axis: last, last: axis}.get(each, each) for each in range(x.rank)]
    keys = _keys(module.store(x))
    positions = _best_of_rows(keys, k) if axis == last else transpose(_best_of_rows(transpose(keys, swap), k), swap)
    return take_along(x, positions, axis), positions


def _keys(x: Tensor) -> Tensor:
    """Integers in the same order as the elements. Every NaN gets the largest, and both zeros get the same."""
    if not is_float(x.dtype):
        return x
    dtype = compute_type(x.dtype).replace("float", "int")

    def key(scope: Scope, value: Expr) -> Expr:
        bits, largest = scope.let(reinterpret(value, dtype)), tirx.max_value(dtype)
        zero = number_like(0, bits)
        return tirx.Select(tirx.isnan(value), largest, tirx.Select(bits < zero, zero - (bits & largest), bits))

    return broadcast("topk_keys", [x], dtype, key)


def _best_of_rows(keys: Tensor, k: int) -> Tensor:
    module, (*outer, length) = keys.module, keys.shape

    def body(program: Program, out: Array) -> None:
        with program.tasks(product(outer), product(outer) * (length + k * k.bit_length() * LEVEL_CYCLES)) as row:
            _Heap(program, program.arrays[keys], program.let(row * length), out, program.let(row * k), k).select(length)

    return module.launch("topk", [module.store(keys)], module.tensor((*outer, k), "int64"), body)


@dataclass
class _Heap:
    """A binary heap of `k` positions in one row of keys, with the worst at its root.

    The heap lies in the row of the result, so a GPU thread needs no memory of its own.
    """

    program: Program
    keys: Array
    first_key: Expr
    slots: Array
    first_slot: Expr
    k: int

    def select(self, length: Expr) -> None:
        """Start with the first k positions, let each better one replace the worst, and then sort the heap."""
        program, k = self.program, self.k
        with program.loop(k, "slot") as step:
            self._sink(k - 1 - step, k - 1 - step, k)
        worst = program.variable(self._key(self._held(0)))
        with program.loop(length - k, "position") as step, program.when(self._key(k + step) > worst.value):
            self._sink(k + step, 0, k)
            worst.value = self._key(self._held(0))
        with program.loop(k - 1, "slot") as step:
            last = k - 1 - step
            position = self._held(last)
            self.slots.store(self.first_slot + last, self._held(0))
            self._sink(position, 0, last)

    def _held(self, slot: Expr) -> Expr:
        return self.program.let(self.slots.load(self.first_slot + slot))

    def _key(self, position: Expr) -> Expr:
        return self.program.let(self.keys.load(self.first_key + position))

    def _is_worse(self, position: Expr, other: Expr) -> Expr:
        key, other_key = self._key(position), self._key(other)
        return self.program.let(tirx.Or(key < other_key, tirx.And(tirx.EQ(key, other_key), position > other)))

    def _sink(self, position: Expr, slot: Expr, size: Expr) -> None:
        """Put a position in an empty slot of a heap of this size, or further down while a child is worse."""
        program, position = self.program, as_index(position)
        hole = program.variable(as_index(slot))
        with program.loop(self.k.bit_length() - 1, "level"), program.when(2 * hole.value + 1 < size):
            left = program.let(2 * hole.value + 1)
            right = program.let(smaller(left + 1, size - 1))
            child = program.let(tirx.Select(self._is_worse(self._held(right), self._held(left)), right, left))
            with program.when(self._is_worse(self._held(child), position)):
                self.slots.store(self.first_slot + hole.value, self._held(child))
                hole.value = child
        self.slots.store(self.first_slot + hole.value, position)
