"""Linear layers and matmul: chooses among the blocked product, the few-rows product and plain dot products."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..building.module import Tensor
from ..codegen.arrays import Array
from ..codegen.program import Program
from ..formulas.dtypes import compute_type, scalar
from ..formulas.formula import Reduction, Scope
from ..formulas.scalars import Activation
from ..formulas.shapes import (
    Expr,
    Index,
    broadcast_index,
    broadcast_shape,
    equals,
    is_known,
    product,
    ravel,
    round_up,
    simplify,
    unravel,
)
from ..ops.elementwise import apply
from ..ops.images import transpose
from . import gemm, gemv
from .blocking import prepared
from .epilogue import Epilogue, ProjectingWriter, Writer
from .panels import CACHED_ELEMENTS, Panels, pack

NARROW = 4
"""With this few outputs, vectors run along the inputs instead."""
STREAMED_WEIGHTS = 1 << 16
"""With at least this many weights and few rows, reading the weights is what takes the time."""
UNPACKED_ROWS = 3
"""With this few rows, packing a right-hand side that changes from call to call costs more than it saves."""


@dataclass(frozen=True)
class Head:
    """A second linear layer, applied to the result of the first."""

    weight: Tensor
    bias: Tensor | None = None


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    activation: Activation | None = None,
    head: Head | None = None,
) -> Tensor:
    """head(activation(x @ weight.T + bias + residual))."""
    epilogue = Epilogue(bias=bias, residual=residual, activation=activation)
    columns, depth = weight.shape
    if head is not None and not _can_project(x, weight, head):
        return linear(linear(x, weight, bias, residual=residual, activation=activation), head.weight, head.bias)
    if not _is_tiled(x, columns) or not _repays_packing(_row_count(x), weight):
        return epilogue.as_ops(_dot_products(x, weight), x.dtype)

    def element(scope: Scope, batch: Expr, step: Expr, column: Expr) -> Expr:
        return scope.read(weight, [column, step])

    width = _panel_width(x, columns)
    panels = pack("pack", [weight], (1, depth, columns), width, element, compact=_is_streamed(x, weight))
    return _multiply(x, panels, columns, epilogue, head)


def gated_linear(x: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """activation(x @ gate.T) * (x @ up.T), as in SwiGLU. Each panel is half `gate` and half `up`."""
    columns, depth = gate.shape
    if not _is_tiled(x, columns) or not is_known(columns):
        return apply("mul", linear(x, gate, activation=activation), linear(x, up))
    lanes = x.module.machine.lanes
    half = max(lanes, _panel_width(x, 2 * columns) // 2 // lanes * lanes)

    def element(scope: Scope, batch: Expr, step: Expr, column: Expr) -> Expr:
        index = [scope.let(column // (2 * half) * half + column % half), step]
        return scope.choose(
            index[0] < columns,
            lambda: scope.choose(
                column % (2 * half) < half, lambda: scope.read(gate, index), lambda: scope.read(up, index)
            ),
            lambda: scalar(0, x.dtype),
        )

    sizes = (1, depth, 2 * round_up(columns, half))
    panels = pack("pack_gated", [gate, up], sizes, 2 * half, element, compact=_is_streamed(x, gate))
    return _multiply(x, panels, columns, Epilogue(activation=activation, is_gated=True))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    module = a.module
    if b.rank == 1:
        result = linear(a, module.view(b, (1, *b.shape)))
        return module.view(result, result.shape[:-1])
    if b.rank == 2:
        return linear(a, transpose(b, (1, 0)))
    if a.rank == 1:
        result = matmul(module.view(a, (1, *a.shape)), b)
        return module.view(result, (*result.shape[:-2], result.shape[-1]))
    if not _is_tiled(a, b.shape[-1]) or not _repays_packing(a.shape[-2], b):
        return _batched_dot_products(a, b)
    outer = broadcast_shape(a.shape[:-2], b.shape[:-2])
    rows, (depth, columns) = a.shape[-2], b.shape[-2:]

    def element(scope: Scope, batch: Expr, step: Expr, column: Expr) -> Expr:
        return scope.read(b, [*unravel(batch, b.shape[:-2]), step, column])

    panels = pack("pack_batches", [b], (product(b.shape[:-2]), depth, columns), _panel_width(a, columns), element)

    def own_batch(tensor: Tensor, batch: Expr) -> Expr:
        return ravel(broadcast_index(unravel(batch, outer), tensor.shape[:-2]), tensor.shape[:-2])

    def body(program: Program, out: Array) -> None:
        left = _stored_rows(program, a, rows, lambda batch: own_batch(a, batch))
        writer = Writer(program, Epilogue(), out, rows, columns)
        gemm.multiply(program, left, panels, writer, product(outer), lambda batch: own_batch(b, batch))

    result = module.tensor((*outer, rows, columns), a.dtype)
    return module.launch("matmul", [module.store(a), *panels.operands], result, body, str(b.shape))


def _row_count(x: Tensor) -> Expr:
    return simplify(product(x.shape[:-1]))


def _is_tiled(x: Tensor, columns: Expr) -> bool:
    return x.module.machine.is_tiled(x.dtype) and not (is_known(columns) and columns <= NARROW)


def _repays_packing(rows: Expr, right: Tensor) -> bool:
    return right.is_constant or not is_known(rows) or rows > UNPACKED_ROWS


def _panel_width(x: Tensor, columns: Expr) -> int:
    return x.module.machine.tile_vectors(x.module.typical(columns)) * x.module.machine.lanes


def _is_streamed(x: Tensor, weight: Tensor) -> bool:
    has_few_rows = x.module.typical(_row_count(x)) <= gemv.FEW_ROWS
    return weight.is_constant and has_few_rows and product(weight.shape) >= STREAMED_WEIGHTS


def _can_project(x: Tensor, weight: Tensor, head: Head) -> bool:
    outputs = head.weight.shape[0]
    if not (_is_tiled(x, weight.shape[0]) and is_known(outputs, *weight.shape) and 0 < outputs <= NARROW):
        return False
    is_small = product(weight.shape) <= 2 * CACHED_ELEMENTS * x.module.machine.lanes
    return is_small and x.module.typical(_row_count(x)) > gemv.FEW_ROWS


def _stored_rows(program: Program, x: Tensor, rows: Expr, own_batch: Callable[[Expr], Expr]) -> gemm.Rows:
    def copy(scratch: Array, offset: Expr, batch: Expr, row: Expr, first: Expr, length: Expr) -> None:
        start = program.let((own_batch(batch) * rows + row) * x.shape[-1] + first)
        program.copy(scratch, offset, program.arrays[x], start, length, x.shape[-1])

    def locate(batch: Expr, row: Expr) -> tuple[Array, Expr]:
        return program.arrays[x], (own_batch(batch) * rows + row) * x.shape[-1]

    return gemm.Rows(rows, copy, locate=locate)


def _multiply(x: Tensor, panels: Panels, columns: Expr, epilogue: Epilogue, head: Head | None = None) -> Tensor:
    module, rows, depth = x.module, _row_count(x), x.shape[-1]
    panels = prepared(panels, rows)
    extras = [module.store(tensor) for tensor in ((head.weight, head.bias) if head else ()) if tensor]

    def body(program: Program, out: Array) -> None:
        left = _stored_rows(program, x, rows, lambda batch: 0)
        writer = Writer(program, epilogue, out, rows, columns)
        if head is not None:
            writer = ProjectingWriter(writer, head.weight, head.bias)
        program.either(
            head is None and is_known(depth) and rows <= gemv.FEW_ROWS,
            lambda: gemv.multiply(program, program.arrays[x], rows, panels, writer),
            lambda: gemm.multiply(program, left, panels, writer, whole_rows=head is not None),
        )

    result = module.tensor((*x.shape[:-1], head.weight.shape[0] if head else columns), x.dtype)
    operands = [module.store(x), *panels.operands, *epilogue.operands(), *extras]
    return module.launch("linear", operands, result, body, (epilogue.settings, len(extras), str(columns)))


def _dot_products(x: Tensor, weight: Tensor) -> Tensor:
    def term(scope: Scope, index: Index, steps: Index) -> Expr:
        return scope.read(x, [*index[:-1], *steps]) * scope.read(weight, [index[-1], *steps])

    module, wide = x.module, compute_type(x.dtype)
    if weight.cost > 1 or not _is_tiled(x, weight.shape[0]):
        module.store(weight)
    operands, is_along_depth = [module.store(x), weight], weight.memory_axis == 1
    reduction = Reduction("sum", wide, x.shape[-1:], term, contiguous=is_along_depth)
    return module.compute("dot", operands, (*x.shape[:-1], weight.shape[0]), wide, reduction, reads_once=True)


def _batched_dot_products(a: Tensor, b: Tensor) -> Tensor:
    def term(scope: Scope, index: Index, steps: Index) -> Expr:
        *batch, row, column = index
        left = scope.read(a, [*broadcast_index(batch, a.shape[:-2]), row, *steps])
        return left * scope.read(b, [*broadcast_index(batch, b.shape[:-2]), *steps, column])

    shape = (*broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if b.cost > 1:
        b.module.store(b)
    is_along_depth = equals(b.shape[-1], 1) or b.memory_axis == b.rank - 2
    reduction = Reduction("sum", compute_type(a.dtype), a.shape[-1:], term, contiguous=is_along_depth)
    operands = [a.module.store(a), b]
    return a.module.compute("batched_dot", operands, shape, a.dtype, reduction, reads_once=True)
