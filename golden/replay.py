"""Runs nodes as an honest port would, or with one mistake planted: in float32, each result rounded to its dtype."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ..compiler import dims
from ..compiler.dtypes import F64
from ..compiler.ir import Node
from ..compiler.ops.contract.mistakes import Mistake
from ..compiler.ops.contract.roles import Factor
from . import blocks
from .cache import Cache
from .interpreter import Held, dense, evaluate, last_reads, literal_tensor, prepare

_WORK_OF_A_NODE = 5_000_000
_WORK_OF_AN_ELEMENT = 50


def mistakes_of(node: Node, sizes: Mapping[str, int]) -> list[Mistake]:
    return list(node.op.at(sizes).mistakes(*node.input_types))


def operands_of(node: Node, known: Mapping[str, Held]) -> list[Held]:
    return [literal_tensor(value) if value.is_literal else known[value.name] for value in node.inputs]


def precision_of(node: Node) -> torch.dtype:
    return torch.float64 if any(v.dtype is F64 for v in (*node.inputs, *node.outputs)) else torch.float32


def needs_whole_matrix(node: Node, mistake: Mistake) -> bool:
    """A wrong layout mixes the blocks in which a large matrix is otherwise taken."""
    return mistake.kind == "layout" and blocks.is_blocked(node, 1)


def apply(
    node: Node,
    operands: Sequence[Held],
    sizes: Mapping[str, int],
    mistake: Mistake | None = None,
    *,
    exact: bool = False,
) -> list[Held]:
    """The node's results. With `exact` they are computed in float64 and left unrounded."""
    precision = torch.float64 if exact else precision_of(node)
    if mistake and needs_whole_matrix(node, mistake):
        operands = [operands[0], blocks.whole(operands[1]).to(precision), *operands[2:]]
    results = evaluate(node, prepare(node, operands, precision), sizes, precision, mistake.compute if mistake else None)
    return results if exact else rounded(node, results)


def rounded(node: Node, results: Sequence[Held]) -> list[Held]:
    return [
        r if isinstance(r, Cache) else dense(r, value.dtype) for r, value in zip(results, node.outputs, strict=True)
    ]


def walk(
    nodes: Sequence[Node], given: Mapping[str, Held], sizes: Mapping[str, int]
) -> Iterator[tuple[Node, Mapping[str, Held], list[Held]]]:
    """Each node with the tensors known before it, and its results. A result lasts while it is needed."""
    live: dict[str, Held] = {}
    known = ChainMap(live, given)  # type: ignore[arg-type]
    last = last_reads(nodes)
    for node in nodes:
        results = apply(node, operands_of(node, known), sizes)
        yield node, known, results
        for value in node.inputs:
            if last[value.name] is node:
                live.pop(value.name, None)
        live.update((v.name, r) for v, r in zip(node.outputs, results, strict=True) if v.name in last)


def finish(
    nodes: Sequence[Node], given: Mapping[str, Held], sizes: Mapping[str, int], wanted: frozenset[str]
) -> dict[str, Held]:
    """Those of the wanted tensors that the nodes write."""
    found: dict[str, Held] = {}
    for node, _, results in walk(nodes, given, sizes):
        found.update((v.name, r) for v, r in zip(node.outputs, results, strict=True) if v.name in wanted)
    return found


def work(node: Node, sizes: Mapping[str, int]) -> int:
    """Roughly what the node costs, in multiply-adds. Limits on work give the same result on every machine."""
    counts = [int(dims.substitute(v.type.numel, sizes)) for v in (*node.outputs, *node.inputs) if not v.state]
    role = node.op.roles(*node.input_types).get(0)
    if isinstance(role, Factor):
        return (
            _WORK_OF_A_NODE
            + counts[0] * int(dims.substitute(role.terms, sizes))
            + _WORK_OF_AN_ELEMENT * sum(counts) // 2
        )
    return _WORK_OF_A_NODE + _WORK_OF_AN_ELEMENT * sum(counts[:1]) * (20 if node.op.dial == "scale" else 1)


def plain_pair(truth: Held, other: Held) -> tuple[Tensor, Tensor]:
    """Two versions of a tensor in float64. Of caches, only the rows that either wrote."""
    if isinstance(truth, Cache):
        other = other if isinstance(other, Cache) else Cache(other)
        slots = torch.unique(torch.cat([truth.slots, other.slots]))
        return truth.read(slots), other.read(slots)
    return truth.double(), other.dense(torch.float64) if isinstance(other, Cache) else other.double()
