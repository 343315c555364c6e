"""The RMS test: over the whole tensor, and over each group of elements whose yardsticks are alike.

Masked elements and outliers fall in groups of their own. So their number does not thin out the errors of the others.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

RMS_LIMIT = 3.0
GROUP_BITS = 2
"""The yardsticks of a group share their exponent but for this many bits, so they are within a factor of 16."""
SQUARABLE = 1e15
"""In float32, the squares of numbers within this factor of 1 can be summed."""
_FEWEST_DRAWS = 4
_BLOCK, _FEW_GROUPS = 1 << 18, 8


class Rms(NamedTuple):
    figure: float
    """In yardsticks. That of a group which passes is less the slack that it gets for being small."""
    elements: int
    """How many elements the figure is of."""
    failed: bool
    allowed: float
    """The L2 norm of the errors that would just pass, if they were in proportion to the yardsticks in each group."""


def rms_error(ratios: Tensor, yardsticks: Tensor, drawn: Iterable[Tensor], shown: Tensor) -> Rms:
    """`ratios` holds each error over its yardstick. `drawn` gives the same for honest runs, and is seldom read.

    `shown` is the yardsticks that count in `allowed`, with zeros for the others.
    """
    counts, squares, shown_squares = _tally(yardsticks, ratios, shown)
    figures = (squares / counts.clamp(min=1)).sqrt()
    scores = figures / _slack(counts)
    mean_squares = (_tally(yardsticks, x)[1] / counts.clamp(min=1) for x in drawn)
    if scores.max() > RMS_LIMIT and len(honest := list(mean_squares)) >= _FEWEST_DRAWS:
        # Elements that err together count as few. The mean square of n independent ones has a variance of 2 / n.
        variance, mean = torch.var_mean(torch.stack(honest), 0)
        scores = figures / _slack(torch.fmin(counts, 2 * mean.square() / variance).clamp(min=1))
    allowed = RMS_LIMIT * float((shown_squares * _slack(counts) ** 2)[1:].sum().sqrt())
    worst = 0 if scores[0] > RMS_LIMIT else int(scores.argmax())
    if scores[worst] > RMS_LIMIT:
        return Rms(float(figures[worst]), int(counts[worst]), True, allowed)
    return Rms(max(float(figures[0]), float(scores[worst])), ratios.numel(), False, allowed)


def _groups(yardsticks: Tensor) -> Tensor:
    bits, fraction = (torch.int64, 52) if yardsticks.dtype == torch.float64 else (torch.int32, 23)
    return yardsticks.reshape(-1).view(bits) >> (fraction + GROUP_BITS)


def _tally(yardsticks: Tensor, *values: Tensor) -> Tensor:
    """A row with the number of elements, and one with each tensor's sum of squares: in all, and then in each group."""
    if (sums := _by_masks(yardsticks, values)) is None:
        groups = _groups(yardsticks)
        squares = (torch.bincount(groups, x.reshape(-1).double().square()) for x in values)
        sums = torch.stack([torch.bincount(groups).double(), *squares])
    return torch.cat([sums.sum(1, keepdim=True), sums], 1)


def _by_masks(yardsticks: Tensor, values: Sequence[Tensor]) -> Tensor | None:
    """For a large tensor with few groups, a product with each group's mask is several times faster than `bincount`."""
    if yardsticks.numel() < _BLOCK or any(x.dtype != torch.float32 for x in (yardsticks, *values)):
        return None
    extremes = torch.stack(yardsticks.aminmax())
    first, last = _groups(extremes).tolist()
    if last - first >= _FEW_GROUPS or not 1 / SQUARABLE < extremes[0] <= extremes[1] < SQUARABLE:
        return None
    sums = torch.zeros(1 + len(values), last + 1, dtype=torch.float64)
    for own, *blocks in zip(*(torch.split(x.reshape(-1), _BLOCK) for x in (yardsticks, *values)), strict=True):
        groups, squares, mask = _groups(own).float(), [block * block for block in blocks], torch.empty_like(own)
        for group in range(first, last + 1):
            torch.eq(groups, group, out=mask)
            sums[:, group] += torch.stack([mask.sum(), *(mask @ each for each in squares)])
    return sums if sums.isfinite().all() else None


def _slack(counts: Tensor) -> Tensor:
    """An RMS of few elements varies more from one honest kernel to the next."""
    return 1 + 2 / counts.clamp(min=1).sqrt()
