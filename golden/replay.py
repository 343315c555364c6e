"""Runs nodes as an honest port would, or with one mistake planted: in float32, each result rounded to its dtype."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..compiler import dims
from ..compiler.ir import Node
from ..compiler.ops.contract.mistakes import Mistake
from . import blocks
from .cache import Cache
from .interpreter import Held, evaluate, precision_of, prepare, rounded, walk
from .partial_sums import DividedProduct

_WORK_OF_A_NODE = 5_000_000
_WORK_OF_AN_ELEMENT = 50


def mistakes_of(node: Node, sizes: Mapping[str, int]) -> list[Mistake]:
    op = node.op.at(sizes)
    return [*(DividedProduct.of(node, op).mistakes() if node.divided else ()), *op.mistakes(*node.input_types)]


def needs_whole_matrix(node: Node, mistake: Mistake) -> bool:
    """A wrong layout mixes the blocks in which a large matrix is otherwise taken."""
    return (mistake.kind == "layout" or mistake.mixes_columns) and blocks.blocked_operand(node) is not None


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
        given = prepare(node, operands, precision)
        matrix = blocks.whole(given[place := blocks.matrix_operand(node)])
        given[place] = matrix.to(precision) if matrix.is_floating_point() else matrix
        results = [mistake.compute(torch, *given).to(precision)]
    else:
        instead = mistake.compute if mistake else None
        results = evaluate(node, prepare(node, operands, precision), sizes, precision, instead)
    return results if exact else rounded(node, results)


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
    if product := node.op.as_product(*node.input_types):
        terms = int(dims.substitute(product.terms, sizes))
        return _WORK_OF_A_NODE + counts[0] * terms + _WORK_OF_AN_ELEMENT * sum(counts) // 2
    return _WORK_OF_A_NODE + _WORK_OF_AN_ELEMENT * sum(counts[:1]) * node.op.cost


def plain_pair(truth: Held, other: Held) -> tuple[Tensor, Tensor]:
    """Two versions of a tensor in float64. Of caches, only the rows that either wrote."""
    if isinstance(truth, Cache):
        other = other if isinstance(other, Cache) else Cache(other)
        slots = torch.unique(torch.cat([truth.slots, other.slots]))
        return truth.read(slots), other.read(slots)
    return truth.double(), other.dense(torch.float64) if isinstance(other, Cache) else other.double()
