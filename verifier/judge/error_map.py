"""Shrinks a tensor's errors to a small picture, for the HTML report."""

from __future__ import annotations

import torch
from torch import Tensor

from ...golden.interpreter import Held
from .criterion import Tolerance, share_of_limit
from .yardstick import Expectation

ROWS, COLUMNS = 16, 32
LEVELS = (0.0, 0.025, 0.05, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)
"""A cell's digit counts how many of these its worst element exceeds, as a share of its limit. From 6 on it fails."""


def error_map(expected: Expectation, actual: Held, tolerance: Tolerance | None) -> tuple[str, ...] | None:
    """The last axis runs across, and the others down."""
    truth = expected.track.truth
    if not isinstance(truth, Tensor) or not isinstance(actual, Tensor) or actual.shape != truth.shape:
        return None
    shares = share_of_limit(expected, actual, tolerance).float()
    image = shares.reshape(1, -1, shares.shape[-1] if shares.ndim else 1)
    cells = torch.nn.functional.adaptive_max_pool2d(image, (min(ROWS, image.shape[1]), min(COLUMNS, image.shape[2])))
    return tuple("".join(map(str, row)) for row in torch.bucketize(cells[0], torch.tensor(LEVELS)).tolist())
