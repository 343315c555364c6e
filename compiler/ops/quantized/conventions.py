"""What the quantised ops share: their sample data, the rounding of a scale, and ways to misread one."""

from __future__ import annotations

from ..contract.roles import Codes
from ..contract.tensors import Noise, Tensor

BYTES = Codes(-128, 127)
OFFSETS = Codes(-20, 20)
STEPS = 45.0
"""The RMS of an activation in steps, at which about one value in 200 saturates."""


def scale_error(noise: Noise, scale: Tensor) -> Tensor:
    """The relative error of a scale that a kernel holds in the dtype of its result, where it may be subnormal."""
    return (noise.smallest / scale.abs()).nan_to_num_(1, 1).clamp_(min=1) * noise.store


def along_the_terms(scale: Tensor, terms: int) -> Tensor:
    """The scales of a weight's rows, as a kernel reads them that counts the weight's columns."""
    return scale.flatten().repeat(-(-terms // scale.numel()))[:terms]


def first_for_all(scale: Tensor) -> Tensor:
    return scale.flatten()[0].expand(scale.shape)
