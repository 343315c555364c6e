"""The arithmetic that the quantised operations share."""

import os
from collections.abc import Iterator

import torch

from ...descriptors import F32, I8, I32, I64

_EXACT_TERMS = 1024
"""That many products of two int8 add up to at most 2 ** 24, which a float32 holds exactly."""
_PANEL_ELEMENTS = 1 << 20


def saturated(halves: torch.Tensor) -> torch.Tensor:
    """float16 values as int8. Ties go to the even integer."""
    lowest = -127 if os.environ.get("ASDOPS_QUANT_MIN_NEG_127") == "1" else -128
    return halves.float().clamp_(lowest, 127).round_().nan_to_num_(0).to(I8)


def scale_values(scale: torch.Tensor) -> torch.Tensor:
    """As float32. An int64 scale holds the bits of one in its low half."""
    return scale.to(I32).view(F32) if scale.dtype == I64 else scale.float()


def nibbles(packed: torch.Tensor) -> torch.Tensor:
    """Two signed values from each byte of the last axis, the low half first."""
    return torch.stack([((packed & 15) ^ 8) - 8, packed >> 4], -1).flatten(-2)


def panels(columns: int, depth: int) -> Iterator[slice]:
    """Runs of output columns, of even length, so that no wide copy of a whole weight exists."""
    step = max(128, _PANEL_ELEMENTS // depth // 2) * 2
    return (slice(start, start + step) for start in range(0, columns, step))


def integer_product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The exact int32 product of int8 `[..., m, k]` and `[..., k, n]`."""
    depth, columns = weight.shape[-2:]
    rows, total = x.float(), torch.zeros((*x.shape[:-1], columns), dtype=I32)
    for panel in panels(columns, depth):
        for start in range(0, depth, _EXACT_TERMS):
            terms = slice(start, start + _EXACT_TERMS)
            total[..., panel] += (rows[..., terms] @ weight[..., terms, panel].float()).to(I32)
    return total


def dequantised_product(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    offset: torch.Tensor,
    group_size: int,
    transposed: bool,
    packed: bool,
) -> torch.Tensor:
    """`x @ ((weight + offset) * scale)` in float32, with the bracket rounded to x's dtype.

    The scale and the offset are `[G, n]`. A group size of 0 is one group, and the last group may be short.
    """
    (groups, columns), depth = scale.shape, x.shape[-1]
    size = group_size or depth
    rows, total = x.float(), torch.empty((*x.shape[:-1], columns), dtype=F32)
    for panel in panels(columns, depth):
        stored = weight[panel] if transposed else weight[:, panel.start >> packed : panel.stop >> packed]
        values = nibbles(stored) if packed else stored
        values = torch.nn.functional.pad(values if transposed else values.T, (0, groups * size - depth))
        grouped = values.float().reshape(-1, groups, size)
        grouped.add_(offset[:, panel].T[..., None].float()).mul_(scale[:, panel].T[..., None].float())
        total[..., panel] = rows @ grouped.to(x.dtype).float().flatten(1)[:, :depth].T
    return total
