"""Large matrices, a block at a time: in float64 a vocabulary's head alone would take more than a whole layer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compiler.ir import Graph, Node, Value
from ..compiler.ops.contract.roles import Index

LARGE = 1 << 24
"""A matrix of more elements is never widened whole."""
HUGE = 1 << 27
"""A weight of more elements is not even held whole, though it must then be read or sampled again for each use."""
AT_ONCE = 1 << 21


@dataclass(frozen=True)
class Streamed:
    """Stands in for a weight whose readers need only its rows, in order."""

    blocks: Callable[[], Iterator[Tensor]]
    shape: Sequence[int]


def rows_at_once(shape: Sequence[int]) -> int:
    """A multiple of 16, at which torch draws the same normal numbers in blocks as at once."""
    return max(1, AT_ONCE // math.prod(shape[1:]) // 16) * 16


def joined(blocks: Iterable[Tensor], shape: Sequence[int]) -> Tensor:
    """As `torch.cat`, with one block held at a time."""
    result, start = None, 0
    for block in blocks:
        result = block.new_empty(shape) if result is None else result
        result[start : (start := start + len(block))] = block
    assert result is not None
    return result


def whole(matrix: Any) -> Tensor:
    return joined(matrix.blocks(), matrix.shape) if isinstance(matrix, Streamed) else matrix


def elements(value: Value) -> int:
    """0 for a tensor with a free dim."""
    return count if isinstance(count := value.type.numel, int) else 0


def is_blocked(node: Node, position: int) -> bool:
    """Whether the operand is a large matrix, each block of which gives its own columns of the result."""
    is_large = 0 < position < len(node.inputs) and elements(node.inputs[position]) > LARGE
    return is_large and position == matrix_operand(node) and _column_axis(node) is not None


def matrix_operand(node: Node) -> int:
    """The position of a product's second factor."""
    product = node.op.as_product(*node.input_types)
    return product.second_operand if product else 1


def blocked_operand(node: Node) -> int | None:
    return next((position for position in range(len(node.inputs)) if is_blocked(node, position)), None)


def is_left_as_stored(node: Node, position: int) -> bool:
    """Whether only parts of the operand are widened, one at a time."""
    return position in node.op.read_in_part or is_blocked(node, position)


def _column_axis(node: Node) -> int | None:
    product = node.op.as_product(*node.input_types)
    return product.column_axis if product else None


def is_lookup(node: Node) -> bool:
    """Whether the second operand holds positions in the first."""
    return isinstance(node.op.roles(*node.input_types).get(1), Index)


def streamable(graph: Graph) -> set[str]:
    """The weights that a Streamed may stand in for."""
    names = {name for name, w in graph.weights.items() if w.type.rank == 2 and elements(w.value) > HUGE}
    for node in graph.nodes if names else ():
        by_rows = 0 if node.op.picks_along == 0 and is_lookup(node) else None
        by_rows = matrix_operand(node) if _column_axis(node) == 0 else by_rows
        names -= {value.name for position, value in enumerate(node.inputs) if position != by_rows}
    return names - {value.name for value in graph.outputs.values()}


def pieces(node: Node, operands: Sequence[Any]) -> Iterator[tuple[slice | None, list[Any]]]:
    """The prepared operands for each range of the result's columns. For most nodes, all of them and None."""
    place = blocked_operand(node)
    is_float = place is not None and node.inputs[place].dtype.is_float
    if place is None or (is_float and getattr(operands[place], "dtype", None) == operands[0].dtype):
        yield None, list(operands)
        return
    rows, matrix, by_column = operands[:place], operands[place], operands[place + 1 :]
    axis, start = _column_axis(node) or 0, 0
    if isinstance(matrix, Streamed):
        blocks = matrix.blocks()
    else:
        blocks = matrix.split(rows_at_once(matrix.transpose(0, axis).shape), axis)
    for block in blocks:
        columns = slice(start, start := start + block.shape[axis])
        block = block.to(rows[0].dtype) if is_float else block  # an op widens whole numbers itself
        yield columns, [*rows, block, *(each[columns] for each in by_column)]


def apply(node: Node, operands: Sequence[Any], function: Callable[..., Any], *like_result: Any) -> Any:
    """`function(torch, *like_result, *operands)`, which is an op's `compute` or its `kernel_error`."""
    if operands and isinstance(table := operands[0], Streamed):
        return _rows(table, function(torch, torch.arange(table.shape[0]), *operands[1:]))
    result = None
    for columns, given in pieces(node, operands):
        if columns is None:
            return function(torch, *like_result, *given)
        part = function(torch, *(each[..., columns] for each in like_result), *given)
        result = part.new_empty((*part.shape[:-1], node.outputs[0].shape[-1])) if result is None else result
        result[..., columns] = part
    return result


def _rows(table: Streamed, numbers: Tensor) -> Tensor:
    found, start = None, 0
    for block in table.blocks():
        found = block.new_empty((*numbers.shape, block.shape[1])) if found is None else found
        here = (numbers >= start) & (numbers < start + len(block))
        found[here] = block[numbers[here] - start]
        start += len(block)
    assert found is not None
    return found
