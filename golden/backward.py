"""The golden's backward pass: autograd through one op's `compute` at a time, so that only its operands are held."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..compiler.ir import Node, Value
from . import blocks
from .cache import Cache
from .interpreter import Held, evaluate, prepare


def pull_back(
    node: Node,
    operands: Sequence[Held],
    slopes: Mapping[str, Tensor],
    wanted: Collection[str],
    sizes: Mapping[str, int],
    precision: torch.dtype,
    instead: Callable[..., Any] | None = None,
) -> Iterator[tuple[Value, Tensor]]:
    """What the node adds to the gradient of each wanted operand, given those of its outputs by name."""
    leaves, traced = {}, list(operands)
    for position, (value, operand) in enumerate(zip(node.inputs, operands, strict=True)):
        if value.name in wanted and (values := floats_of(operand)) is not None:
            leaves[position] = leaf = values.detach().to(precision).requires_grad_()
            traced[position] = replace(operand, rows=leaf) if isinstance(operand, Cache) else leaf
    if not leaves:
        return
    totals: dict[int, Tensor] = {}
    with torch.enable_grad():
        for columns, given in blocks.pieces(node, prepare(node, traced, precision)):
            results = evaluate(node, given, sizes, precision, instead)
            outputs = {value.name: floats_of(result) for value, result in zip(node.outputs, results, strict=True)}
            traces = {name: y for name, y in outputs.items() if name in slopes and y is not None and y.requires_grad}
            if not traces:
                return
            seeds = [(slopes[n][..., columns] if columns else slopes[n]).to(y.dtype) for n, y in traces.items()]
            found = torch.autograd.grad(list(traces.values()), list(leaves.values()), seeds, allow_unused=True)
            for place, slope in zip(leaves, found, strict=True):
                if slope is not None:
                    totals[place] = totals[place] + slope if place in totals else slope
    yield from ((node.inputs[place], slope) for place, slope in totals.items())


def floats_of(held: Held) -> Tensor | None:
    """Of a cache, the rows that were written."""
    found = held.rows if isinstance(held, Cache) else held
    return found if found is not None and found.is_floating_point() else None
