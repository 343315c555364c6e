"""The RMS test: over the whole tensor, and over each group of elements whose yardsticks are alike.

Masked elements and outliers fall in groups of their own. So their number does not thin out the errors of the others.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

RMS_LIMIT = 3.0
GROUP_BITS = 2
"""The yardsticks of a group share their exponent but for this many bits, so they are within a factor of 16."""
_FEWEST_DRAWS = 4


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
    groups = _groups(yardsticks)
    counts = _with_total(torch.bincount(groups)).double()
    figures = _mean_squares(ratios, groups, counts).sqrt()
    scores = figures / _slack(counts)
    if scores.max() > RMS_LIMIT and len(honest := [_mean_squares(x, groups, counts) for x in drawn]) >= _FEWEST_DRAWS:
        # Elements that err together count as few. The mean square of n independent ones has a variance of 2 / n.
        variance, mean = torch.var_mean(torch.stack(honest), 0)
        scores = figures / _slack(torch.fmin(counts, 2 * mean.square() / variance).clamp(min=1))
    allowed = RMS_LIMIT * float((_mean_squares(shown, groups, counts) * counts * _slack(counts) ** 2)[1:].sum().sqrt())
    worst = 0 if scores[0] > RMS_LIMIT else int(scores.argmax())
    if scores[worst] > RMS_LIMIT:
        return Rms(float(figures[worst]), int(counts[worst]), True, allowed)
    return Rms(max(float(figures[0]), float(scores[worst])), ratios.numel(), False, allowed)


def _groups(yardsticks: Tensor) -> Tensor:
    bits, fraction = (torch.int64, 52) if yardsticks.dtype == torch.float64 else (torch.int32, 23)
    return yardsticks.reshape(-1).view(bits) >> (fraction + GROUP_BITS)


def _with_total(sums: Tensor) -> Tensor:
    return torch.cat([sums.sum()[None], sums])


def _mean_squares(ratios: Tensor, groups: Tensor, counts: Tensor) -> Tensor:
    """Of the whole tensor, and then of each group."""
    return _with_total(torch.bincount(groups, ratios.reshape(-1).double().square())) / counts.clamp(min=1)


def _slack(counts: Tensor) -> Tensor:
    """An RMS of few elements varies more from one honest kernel to the next."""
    return 1 + 2 / counts.clamp(min=1).sqrt()
