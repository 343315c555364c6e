"""The least and the most that each rounded number may be, followed through the ops that only move it.

So an int8 cache is held to the same test as the quantiser that made its rows, where only the cache can be seen.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...compiler.ir import Node
from ...golden.interpreter import Held, evaluate, prepare
from .spread import Track

Bounds = tuple[Held, Held]


def moved_by(nodes: Sequence[Node]) -> set[str]:
    """The tensors whose bounds a node could pass on."""
    return {node.inputs[place].name for node in nodes for place in _moved(node)}


def _moved(node: Node) -> set[int]:
    if not node.op.exact or node.op.decides or not all(value.dtype.is_integer for value in node.outputs):
        return set()
    return {place for output in range(len(node.outputs)) for place in node.op.carried(output, len(node.inputs))}


def of_rounding(node: Node, operands: Sequence[Held], margins: Sequence[Tensor]) -> list[Bounds | None]:
    return [node.op.extremes(torch, margins, *operands), *[None] * (len(node.outputs) - 1)]


def passed_on(node: Node, tracks: Sequence[Track], sizes: Mapping[str, int]) -> list[Bounds | None]:
    """None for each output, unless every operand that is in doubt has bounds and is only moved."""
    doubtful = {place for place, track in enumerate(tracks) if track.draws or track.bounds}
    if not doubtful or not all(tracks[place].bounds for place in doubtful) or doubtful - _moved(node):
        return [None] * len(node.outputs)
    sides = ([track.bounds[side] if track.bounds else track.truth for track in tracks] for side in (0, 1))
    low, high = (evaluate(node, prepare(node, side, torch.float64), sizes, torch.float64) for side in sides)
    return list(zip(low, high, strict=True))
