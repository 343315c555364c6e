"""A first pass in float32, for the nodes of a large graph that round to half precision.

Float32 has at least 13 more bits than such a node keeps, so its error is a small part of a yardstick. A verdict with
room to spare is therefore that of float64 too. Every other verdict is made again in float64.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...compiler import dims
from ...compiler.dtypes import F16
from ...compiler.ir import Node
from ...golden import blocks
from ...golden.interpreter import Held, evaluate, precision_of, prepare

NOTE = (
    "To save time, the golden first ran the half-precision nodes in float32. "
    "Every failure and every pass near a limit was judged again in float64."
)
_SMALLEST, _LARGEST = 1e-16, 1e8
"""Float32 has room for the products of such numbers, and for their squares."""
_MOST_TERMS = 1 << 14
"""In a longer sum whose terms cancel, float32's errors can add up to many yardsticks."""


def attempt(node: Node, given: Sequence[Held], sizes: Mapping[str, int]) -> tuple[list[Held], list[Held]] | None:
    """The node's prepared operands and its results in float32. None if the node needs float64.

    An infinity or a NaN may come from float32's range alone. A kernel with the same fault would then agree with it.
    """
    if not suits(node, given, sizes):
        return None
    operands = prepare(node, given, torch.float32)
    results = evaluate(node, operands, sizes, torch.float32)
    is_sound = node.op.exact or all(isinstance(y, Tensor) and y.sum().isfinite() for y in results)
    return (operands, results) if is_sound else None


def suits(node: Node, operands: Sequence[Held], sizes: Mapping[str, int]) -> bool:
    op = node.op
    if not all(value.dtype.is_half for value in node.outputs) or precision_of(node) != torch.float32 or op.decides:
        return False
    if op.exact:
        return True
    if op.caches or not all(map(_is_moderate, operands)):
        return False
    if product := op.as_product(*node.input_types):  # terms that underflow are too small to count in its result
        return int(dims.substitute(product.terms, sizes)) <= _MOST_TERMS
    wide = (
        p for p, value in enumerate(node.inputs) if value.dtype is not F16 and not blocks.is_left_as_stored(node, p)
    )
    return not any(_has_tiny_numbers(operands[position]) for position in wide)


def _has_tiny_numbers(x: Held) -> bool:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return False
    x = x.float() if x.itemsize < 4 else x
    return not torch.equal(x.hardshrink(_SMALLEST), x)


def _is_moderate(x: Held) -> bool:
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.dtype == torch.float16 or not x.numel():
        return True
    return all(abs(float(bound)) < _LARGEST for bound in (x.min(), x.max()))
