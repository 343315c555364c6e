"""A first pass in float32, for the nodes of a large graph that round to half precision.

Float32 has at least 13 more bits than such a node keeps, so its error is a small part of a yardstick. A verdict with
room to spare is therefore that of float64 too. Every other verdict is made again in float64.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ...compiler.ir import Node
from ...golden.interpreter import Held, precision_of

_LARGEST = 1e8
"""Float32 has room for the products of such numbers, and for their squares."""


def suits(node: Node, operands: Sequence[Held]) -> bool:
    op = node.op
    if not all(value.dtype.is_half for value in node.outputs) or precision_of(node) != torch.float32 or op.decides:
        return False
    return op.exact or (not op.caches and all(map(_is_moderate, operands)))


def _is_moderate(x: Held) -> bool:
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.dtype == torch.float16 or not x.numel():
        return True
    return all(abs(float(bound)) < _LARGEST for bound in (x.min(), x.max()))
