"""A small builder of loop-level TIR, in which the CPU kernels are written."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from operator import add
from typing import Any

import tvm
from tvm import tirx

from ..formulas.dtypes import lanes_of, pick, spread, type_of
from ..formulas.formula import Operand, Reduction
from ..formulas.shapes import Expr, Index, Shape, as_index, equals, is_known, is_multiple, ravel, unravel
from . import maths
from .arrays import Array, Memory
from .machine import Machine

PARALLEL_WORK = 60_000
"""Below about this many cycles, waking the other cores costs more than they save."""
INVALID_OPERAND = "invalid operand: "


class Program(Memory):
    """The body of one kernel. Each method appends statements to the innermost open block."""

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine = machine
        self.lanes = machine.lanes
        self.arrays: dict[Operand, Array] = {}

    def body(self) -> Any:
        return tirx.stmt_seq(*self._statements or [as_index(0)])

    @contextmanager
    def _block(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        outer, self._statements = self._statements, []
        yield
        body = self.body()
        self._statements = outer
        self.emit(wrap(body))

    @contextmanager
    def loop(self, count: Expr, name: str = "i") -> Iterator[Expr]:
        if equals(count, 1):
            yield 0
            return
        variable = tirx.Var(name, "int64")
        with self._block(lambda body: tirx.For(variable, as_index(0), as_index(count), tirx.ForKind.SERIAL, body)):
            yield variable

    @contextmanager
    def tasks(self, count: Expr, cycles: Expr | None = None) -> Iterator[Expr]:
        """A loop shared among the cores, unless all of it takes too few `cycles` to be worth that."""
        task = tirx.Var("task", "int64")

        def wrap(body: Any) -> Any:
            if self.machine.is_gpu:
                return _over_gpu_threads(task, as_index(count), body)
            serial, parallel = (
                tirx.For(task, as_index(0), as_index(count), kind, body)
                for kind in (tirx.ForKind.SERIAL, tirx.ForKind.PARALLEL)
            )
            if equals(count, 1):
                return serial
            if cycles is None:
                return parallel
            if is_known(cycles):
                return serial if cycles < PARALLEL_WORK else parallel
            return tirx.IfThenElse(cycles < PARALLEL_WORK, serial, parallel)

        with self._block(wrap):
            yield task

    def threads(self) -> Expr:
        """How many threads to divide work among. A library may run on more than it was built for."""
        running = tirx.call_intrin("int32", "tirx.tvm_call_packed", "runtime.NumThreads")
        return self.let(tirx.max(self.let(running).astype("int64"), as_index(self.machine.threads)))

    def unravel(self, offset: Expr, shape: Shape) -> list[Expr]:
        """The index at an offset in a row-major array, with each position computed once."""
        return [self.let(position) for position in unravel(offset, shape)]

    def when(self, condition: Expr) -> AbstractContextManager[None]:
        return self._block(lambda body: tirx.IfThenElse(condition, body, None))

    def _otherwise(self) -> AbstractContextManager[None]:
        """The other branch of the `when` just closed."""
        branch = self._statements.pop()
        return self._block(lambda body: tirx.IfThenElse(branch.condition, branch.then_case, body))

    def either(self, condition: Expr, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
        """Write both branches, or if the condition is already known, only the one that it takes."""
        if isinstance(condition, bool):
            (then if condition else otherwise)()
            return
        with self.when(condition):
            then()
        with self._otherwise():
            otherwise()

    def each_vector(self, count: Expr, visit: Callable[[Expr, int], None], whole: Expr | None = None) -> None:
        """Call `visit(offset, lanes)` to cover `count` elements with vectors, then with what is left over.

        Where `count` is the length of a piece of a known `whole`, cut at multiples of the vector width, only the
        last piece has a remainder, and its length is known.
        """
        whole = count if whole is None else whole
        vectors = self.let(count // self.lanes)
        if not equals(vectors, 0):
            with self.loop(vectors, "vector") as vector:
                visit(vector * self.lanes, self.lanes)
        if is_multiple(whole, self.lanes):
            return
        if is_known(whole):
            with self.when(count % self.lanes > 0):
                visit(vectors * self.lanes, whole % self.lanes)
        else:
            with self.loop(count % self.lanes, "rest") as rest:
                visit(vectors * self.lanes + rest, 1)

    def copy(self, to: Array, to_start: Expr, source: Array, start: Expr, count: Expr, whole: Expr = None) -> None:
        self.each_vector(count, lambda at, lanes: to.store(to_start + at, source.load(start + at, lanes)), whole)

    def fill(self, array: Array, start: Expr, count: Expr, number: float, whole: Expr = None) -> None:
        self.each_vector(count, lambda at, lanes: array.store(start + at, self.constant(number, lanes)), whole)

    def constant(self, number: float, lanes: int) -> Expr:
        return spread(tirx.const(number, "float32"), lanes)

    def read(self, tensor: Operand, index: Index) -> Expr:
        if tensor.formula is None:
            return self.let(self.arrays[tensor].load(ravel(index, tensor.shape)))
        assert not isinstance(tensor.formula.definition, Reduction), "a reduction is stored as soon as it is made"
        return self.let(tensor.formula.definition(self, [self.let(position) for position in index]))

    def choose(self, condition: Expr, then: Callable[[], Expr], otherwise: Callable[[], Expr]) -> Expr:
        outer = self._statements
        with self.when(condition):
            value = then()
            # Only now is the type known, so the register is declared back in the enclosing block.
            branch, self._statements = self._statements, outer
            result = self.scratch("chosen", 1, type_of(value))
            self._statements = branch
            result.value = value
        with self._otherwise():
            result.value = otherwise()
        return result.value

    def require(self, condition: Expr, message: str) -> None:
        if not self.machine.is_gpu:
            kind, text = tvm.ir.StringImm("ValueError"), tvm.ir.StringImm(INVALID_OPERAND + message)
            self.emit(tirx.AssertStmt(tvm.runtime.convert(condition), kind, [text]))

    def call(self, function: str, *arguments: Expr) -> Expr:
        return maths.call(self, function, *map(self.let, arguments))

    def fold_lanes(self, vector: Expr, combine: Callable[[Expr, Expr], Expr], until: int = 1) -> Expr:
        """Combine the halves of a vector, again and again, until that many lanes are left."""
        while (lanes := lanes_of(vector)) > until:
            vector = self.let(vector)
            vector = combine(pick(range(lanes // 2), vector), pick(range(lanes // 2, lanes), vector))
        return self.let(vector)

    def each_sum(self, totals: Sequence[Array]) -> Expr:
        """A vector with the sum of each register's lanes. The number of registers is a power of two."""
        return reduce(add, self.transposed([self.fold_lanes(total.value, add, len(totals)) for total in totals]))

    def transposed(self, rows: Sequence[Expr]) -> list[Expr]:
        """The columns of a square of vectors, by swapping ever smaller blocks across the diagonal."""
        rows, size = [self.let(row) for row in rows], len(rows)
        distance = size
        while distance := distance // 2:
            low = [size + lane - distance if lane & distance else lane for lane in range(size)]
            high = [lane + distance for lane in low]
            for first in (row for row in range(size) if not row & distance):
                pair = rows[first], rows[first + distance]
                rows[first], rows[first + distance] = self.let(pick(low, *pair)), self.let(pick(high, *pair))
        return rows


def joined(*vectors: Expr) -> Expr:
    return pick(range(sum(map(lanes_of, vectors))), *vectors)


def _over_gpu_threads(task: Expr, count: Expr, body: Any, block_size: int = 256) -> Any:
    block, thread = tirx.Var("block", "int64"), tirx.Var("thread", "int64")
    body = tirx.SeqStmt([tirx.Bind(task, block * block_size + thread), tirx.IfThenElse(task < count, body, None)])
    blocks = (count + (block_size - 1)) // block_size
    for variable, extent, tag in ((thread, as_index(block_size), "threadIdx.x"), (block, blocks, "blockIdx.x")):
        binding = tirx.IterVar(None, tirx.Var(tag, "int64"), tirx.IterVar.ThreadIndex, tag)
        body = tirx.For(variable, as_index(0), extent, tirx.ForKind.THREAD_BINDING, body, binding)
    return body
