"""Runs the graph as written, before any pass, with each op's own `compute`."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..compiler.dtypes import F64, DType
from ..compiler.errors import GraphcError
from ..compiler.ir import Graph, Node, Value
from ..compiler.ops.contract.tensors import per_output
from . import blocks
from .cache import Cache

Held = Tensor | Cache
T = TypeVar("T")


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.value)
    return found


def literal_tensor(value: Value) -> Tensor:
    return torch.tensor(value.data, dtype=torch_dtype(value.dtype.wide if value.is_wide_number else value.dtype))


def dense(held: Held, dtype: DType) -> Tensor:
    """A plain tensor, rounded to the dtype."""
    return held.dense(torch_dtype(dtype)) if isinstance(held, Cache) else held.to(torch_dtype(dtype))


def prepare(node: Node, operands: Sequence[Held], precision: torch.dtype) -> list[Held]:
    """The operands as `compute` takes them: floats in `precision`, and paged caches as Cache.

    A large matrix is left as it is, for `evaluate` to widen a block at a time.
    """
    # An op that picks from one tensor needs no wider copy of it, which matters for an embedding table.
    picks = node.op.picks_along is not None
    prepared: list[Held] = []
    for position, operand in enumerate(operands):
        if position in node.op.caches:
            operand = operand if isinstance(operand, Cache) else Cache(operand)
        elif isinstance(operand, Cache):
            operand = operand.dense(precision if operand.base.is_floating_point() else operand.base.dtype)
        elif not picks and not blocks.is_left_as_stored(node, position) and operand.is_floating_point():
            operand = operand.to(precision)
        prepared.append(operand)
    return prepared


def evaluate(
    node: Node,
    operands: Sequence[Held],
    sizes: Mapping[str, int],
    precision: torch.dtype,
    instead: Callable[..., Any] | None = None,
) -> list[Held]:
    """The node's outputs from prepared operands, with floats in `precision` and not yet rounded.

    `instead` stands in for the op's own `compute`.
    """
    try:
        result = blocks.apply(node, operands, instead or node.op.at(sizes).compute)
    except GraphcError as error:
        raise GraphcError(f"{node}: {error.message}", node.span) from None
    results = per_output(result, len(node.outputs))
    return [r.to(precision) if isinstance(r, Tensor) and r.is_floating_point() else r for r in results]


class Live(dict[str, T]):
    """Holds something for each tensor by name, until the last of these nodes that reads the tensor has run."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.last_reader = {value.name: node for node in nodes for value in node.inputs}

    def keep(self, name: str, item: T) -> None:
        if name in self.last_reader:
            self[name] = item

    def release(self, node: Node) -> None:
        for value in node.inputs:
            if self.last_reader[value.name] is node:
                self.pop(value.name, None)


def operands_of(node: Node, known: Mapping[str, Held]) -> list[Held]:
    return [literal_tensor(value) if value.is_literal else known[value.name] for value in node.inputs]


def precision_of(node: Node) -> torch.dtype:
    """What an honest kernel computes the node in."""
    return torch.float64 if any(v.dtype is F64 for v in (*node.inputs, *node.outputs)) else torch.float32


def rounded(node: Node, results: Sequence[Held]) -> list[Held]:
    pairs = zip(results, node.outputs, strict=True)
    return [r.rounded(torch_dtype(v.dtype)) if isinstance(r, Cache) else dense(r, v.dtype) for r, v in pairs]


def walk(
    nodes: Sequence[Node], given: Mapping[str, Held], sizes: Mapping[str, int], precision: torch.dtype | None = None
) -> Iterator[tuple[Node, Mapping[str, Held], list[Held]]]:
    """Each node with the tensors known before it, and its results, rounded once. A result lasts while it is needed.

    Without a `precision`, the nodes run as an honest port would run them.
    """
    live = Live[Held](nodes)
    known = ChainMap(live, given)  # type: ignore[arg-type]
    for node in nodes:
        wide = precision or precision_of(node)
        results = rounded(node, evaluate(node, prepare(node, operands_of(node, known), wide), sizes, wide))
        yield node, known, results
        live.release(node)
        for value, result in zip(node.outputs, results, strict=True):
            live.keep(value.name, result)


def run(graph: Graph, tensors: Mapping[str, Tensor], sizes: Mapping[str, int]) -> Iterator[tuple[Value, Held]]:
    """Every computed tensor in turn, from float64. `tensors` holds the inputs, the weights and the starting state."""
    for node, _, results in walk(graph.nodes, tensors, sizes, torch.float64):
        yield from zip(node.outputs, results, strict=True)
