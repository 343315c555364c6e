"""Nodes that round many floats to whole numbers, as a quantiser does. Some of those lie near a tie.

One element that is rounded the other way changes every later tensor of its row by far more than a float's rounding.
Where such flips are common, the draws make their own. This module adds those that they would miss.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ...compiler.ir import Node
from ...compiler.ops.contract.op import Op
from ...compiler.ops.contract.tensors import as_argument, per_output
from ...golden.interpreter import Held

_FEW = 4
"""In a row with no more near ties than this, chance alone may flip none of them in any draw."""
_TURNS = 3
"""A likely flip is made in one of this many draws."""


def flip_near_ties(
    node: Node,
    op: Op,
    operands: Sequence[Held],
    margins: Sequence[Tensor],
    truths: list[Held],
    draws: list[list[Held]],
    generator: torch.Generator,
) -> list[Tensor]:
    """Change the draws' whole numbers, and return the margins with the kernel's own drift.

    The last draw flips every near tie. The draws between it and the first share the likely flips: those that the
    kernel's drift can make alone, and those of a row that has few.
    """

    def rival(given: Sequence[Tensor]) -> Tensor:
        found: Tensor = per_output(op.close_call(torch, as_argument(truths), given, *operands), len(truths))[0]
        return found

    drift, truth = op.drift(torch, node.inputs[0].dtype, *operands), truths[0]
    assert isinstance(truth, Tensor)
    whole = [margins[0] + drift, *margins[1:]]
    other = rival(whole)
    near = other != truth
    likely = near & (near.sum(-1, keepdim=True) <= _FEW)
    likely |= rival([drift, *(margin.new_zeros(()) for margin in margins[1:])]) != truth
    turns = torch.randint(_TURNS, truth.shape, generator=generator, dtype=torch.int8)
    for index, (own, *rest) in enumerate(draws):
        assert isinstance(own, Tensor)
        if index == len(draws) - 1:
            draws[index] = [other.where(own == truth, own), *rest]
        elif index:
            draws[index] = [other.where(likely & (turns == index % _TURNS) & (own == truth), own), *rest]
    return whole
