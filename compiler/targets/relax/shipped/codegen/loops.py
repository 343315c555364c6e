"""The generic CPU schedule: any formula as a parallel loop nest whose innermost loop LLVM vectorises."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from tvm import tirx

from ..formulas import scalars
from ..formulas.dtypes import is_float
from ..formulas.formula import Operand, Reduction, Scope
from ..formulas.shapes import Expr, Index, Shape, ceil_div, is_known, is_multiple, product, ravel, replaced, smaller
from .arrays import Array
from .program import Program

ROW_PIECE = 2048
"""A longer row is cut into pieces, so that even a single row keeps all cores busy."""
SHORT_ROW = 4
PARTIAL_SUMS = 32
TRANSPOSED_BLOCK = 64

_Piece = tuple[Expr, Callable[[Expr], Index]]
"""The length of a piece of a row, and the index of each step along it."""


def identity(reduction: Reduction) -> Expr:
    dtype = reduction.dtype
    if reduction.kind == "sum":
        return tirx.const(0, dtype)
    if is_float(dtype):
        return tirx.const(-math.inf if reduction.kind == "max" else math.inf, dtype)
    return tirx.min_value(dtype) if reduction.kind == "max" else tirx.max_value(dtype)


def combine(scope: Scope, reduction: Reduction, total: Expr, term: Expr) -> Expr:
    name = {"sum": "add", "max": "maximum", "min": "minimum"}[reduction.kind]
    return scalars.FUNCTIONS[name](scope, total, term)


def evaluate(program: Program, tensor: Operand, out: Array) -> None:
    """Write every element of `tensor` to `out`."""
    definition = tensor.formula.definition if tensor.formula else None
    cycles = product(tensor.shape) * (1 + tensor.cost // 2)
    if _is_transposition(program, tensor):
        _transpose_by_squares(program, tensor, out, cycles)
    elif not isinstance(definition, Reduction):
        # Last axes too short to be a row, such as an image's three colours, go inside the loop along the row.
        lead = tensor.rank
        while lead > 1 and is_known(*tensor.shape[lead - 1 :]) and product(tensor.shape[lead - 1 :]) <= SHORT_ROW:
            lead -= 1
        with (
            _row_pieces(program, tensor.shape[:lead], ROW_PIECE, cycles) as (length, index_at),
            program.loop(length) as step,
            _nest(program, tensor.shape[lead:]) as rest,
        ):
            index = [*index_at(step), *rest]
            out.store(ravel(index, tensor.shape), program.read(tensor, index))
    else:
        reduce = _reduce_along_rows if definition.contiguous and definition.extents else _reduce_across_rows
        reduce(program, definition, tensor.shape, out, cycles * product(definition.extents) // 2)


def _is_transposition(program: Program, tensor: Operand) -> bool:
    if tensor.memory_axis == tensor.rank - 1 or not program.machine.is_tiled(tensor.dtype):
        return False
    sizes = (tensor.shape[tensor.memory_axis], tensor.shape[-1])
    return all(is_known(size) and size >= program.lanes for size in sizes)


def _transpose_by_squares(program: Program, tensor: Operand, out: Array, cycles: Expr) -> None:
    """A block is read along the memory axis, and written along the last. Each last block overlaps the one before."""
    axis, lanes, shape = tensor.memory_axis, program.lanes, tensor.shape
    length, width = min(shape[axis], TRANSPOSED_BLOCK), min(shape[-1], TRANSPOSED_BLOCK)
    grid = replaced(shape[:-1], axis, ceil_div(shape[axis], length))

    def overlapping(total: int, size: int, number: Expr) -> Expr:
        return program.let(smaller(number * size, total - size))

    with program.tasks(product(grid), cycles) as task, program.loop(ceil_div(shape[-1], width), "block") as part:
        index = program.unravel(task, grid)
        top, left = overlapping(shape[axis], length, index[axis]), overlapping(shape[-1], width, part)
        block = program.scratch("block", length * width)
        with program.loop(width, "column") as column, program.loop(length) as step:
            value = program.read(tensor, [*replaced(index, axis, top + step), left + column])
            block.store(column * length + step, value)
        with program.loop(ceil_div(length, lanes)) as down, program.loop(ceil_div(width, lanes)) as across:
            y, x = overlapping(length, lanes, down), overlapping(width, lanes, across)
            square = [block.load((x + column) * length + y, lanes) for column in range(lanes)]
            for row, vector in enumerate(program.transposed(square)):
                out.store(ravel([*replaced(index, axis, top + y + row), left + x], shape), vector)


@contextmanager
def _row_pieces(program: Program, shape: Shape, piece: int, cycles: Expr) -> Iterator[_Piece]:
    *outer, width = shape or (1,)
    if is_known(width):
        piece = max(1, min(piece, width))
    grid = (*outer, ceil_div(width, piece))
    with program.tasks(product(grid), cycles) as task:
        *row, part = program.unravel(task, grid)
        start = program.let(part * piece)
        length = piece if is_multiple(width, piece) else program.let(smaller(piece, width - start))
        yield length, lambda step: [*row, start + step] if shape else []


@contextmanager
def _nest(program: Program, extents: Shape) -> Iterator[list[Expr]]:
    with ExitStack() as stack:
        yield [stack.enter_context(program.loop(extent, "step")) for extent in extents]


def _reduce_along_rows(program: Program, reduction: Reduction, shape: Shape, out: Array, cycles: Expr) -> None:
    """One result at a time, from interleaved partial results, which both vectorises and halves the rounding error."""
    *outer, length = reduction.extents
    width = 1 if is_known(length) and length < PARTIAL_SUMS else PARTIAL_SUMS
    with program.tasks(product(shape), cycles) as task:
        index = program.unravel(task, shape)
        partial = program.scratch("partial", width, reduction.dtype)
        with program.loop(width) as lane:
            partial.store(lane, identity(reduction))

        def absorb(steps: Index, start: Expr, count: Expr) -> None:
            with program.loop(count) as lane:
                term = reduction.term(program, index, [*steps, start + lane])
                partial.store(lane, combine(program, reduction, partial.load(lane), term))

        with _nest(program, tuple(outer)) as steps:
            with program.loop(length // width, "piece") as piece:
                absorb(steps, piece * width, width)
            if not is_multiple(length, width):
                absorb(steps, length // width * width, length % width)
        while width := width // 2:
            with program.loop(width) as lane:
                partial.store(lane, combine(program, reduction, partial.load(lane), partial.load(lane + width)))
        out.store(task, reduction.finish(program, index, program.let(partial.load(0))))


def _reduce_across_rows(program: Program, reduction: Reduction, shape: Shape, out: Array, cycles: Expr) -> None:
    """A piece of a row of results at a time, each in its own lane."""
    piece = 256
    with _row_pieces(program, shape, piece, cycles) as (length, index_at):
        totals = program.scratch("totals", piece, reduction.dtype)
        with program.loop(length) as lane:
            totals.store(lane, identity(reduction))
        with _nest(program, reduction.extents) as steps, program.loop(length) as lane:
            term = reduction.term(program, index_at(lane), steps)
            totals.store(lane, combine(program, reduction, totals.load(lane), term))
        with program.loop(length) as lane:
            index = index_at(lane)
            out.store(ravel(index, shape), reduction.finish(program, index, program.let(totals.load(lane))))
