"""Runs the graph as written, before any pass, with each op's own `compute`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler.dtypes import DType
from ..compiler.errors import GraphcError
from ..compiler.ir import Graph, Node, Value
from ..compiler.ops import Gather, Slice
from . import blocks
from .cache import Cache

Held = Tensor | Cache


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.value)
    return found


def literal_tensor(value: Value) -> Tensor:
    return torch.tensor(value.data, dtype=torch_dtype(value.dtype))


def dense(held: Held, dtype: DType) -> Tensor:
    """A plain tensor, rounded to the dtype."""
    return held.dense(torch_dtype(dtype)) if isinstance(held, Cache) else held.to(torch_dtype(dtype))


def prepare(node: Node, operands: Sequence[Held], precision: torch.dtype) -> list[Held]:
    """The operands as `compute` takes them: floats in `precision`, and paged caches as Cache.

    A large matrix is left as it is, for `evaluate` to widen a block at a time.
    """
    # An op that picks from one tensor needs no wider copy of it, which matters for an embedding table.
    picks = isinstance(node.op, Gather | Slice)
    prepared: list[Held] = []
    for position, operand in enumerate(operands):
        if position in node.op.caches:
            operand = operand if isinstance(operand, Cache) else Cache(operand)
        elif isinstance(operand, Cache):
            operand = operand.dense(precision)
        elif not picks and not blocks.is_blocked(node, position) and operand.is_floating_point():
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
    results = result if isinstance(result, tuple) else (result,)
    return [r.to(precision) if isinstance(r, Tensor) and r.is_floating_point() else r for r in results]


def last_reads(nodes: Sequence[Node]) -> dict[str, Node]:
    return {value.name: node for node in nodes for value in node.inputs}


def run(graph: Graph, tensors: Mapping[str, Tensor], sizes: Mapping[str, int]) -> Iterator[tuple[Value, Held]]:
    """Every computed tensor in turn: each node in float64, rounded once to its dtype.

    `tensors` holds the inputs, the weights and the starting state.
    """
    live: dict[str, Held] = {}
    last = last_reads(graph.nodes)
    for node in graph.nodes:
        given = [
            literal_tensor(v) if v.is_literal else live[v.name] if v.name in live else tensors[v.name]
            for v in node.inputs
        ]
        results = evaluate(node, prepare(node, given, torch.float64), sizes, torch.float64)
        for value in node.inputs:
            if last[value.name] is node:
                live.pop(value.name, None)
        for value, result in zip(node.outputs, results, strict=True):
            rounded = result if isinstance(result, Cache) else dense(result, value.dtype)
            if value.name in last:
                live[value.name] = rounded
            yield value, rounded
