"""The filters that images are resized with."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from ... import ops
from ...dtypes import F64
from ...ops.spatial.resampling import CUBIC
from ..recognise.indices import concrete
from .formula import Operand, Term


@dataclass(frozen=True)
class Filter:
    weight: Callable[[Term], Term]
    """Of an element at that distance."""
    radius: float
    mode: str = ""
    """What a spec's `resize` calls it, if that has it."""
    blurs: bool = False
    """It changes an axis even where that keeps its size."""


def cubic(slope: float, *, nested: bool = False, fused: bool = False) -> Filter:
    """Keys' filter, with that slope at a distance of 1.

    Its terms cancel, so it matters how a source brackets the outer part, and whether it fuses a product with a sum.
    """

    def weight(distance: Term) -> Term:
        def step(factor: Operand, addend: float) -> Term:
            if not fused or concrete(distance.g, distance.value) is None:
                return distance * factor + addend
            wide = ops.Cast(to=F64)
            exact = distance.through(wide) * (factor.through(wide) if isinstance(factor, Term) else factor) + addend
            return exact.through(ops.Cast(to=distance.value.dtype))

        near = step(step(slope + 2, -slope - 3) * distance, 1)
        if nested:
            far = step(step(distance - 5, 8), -4) * slope
        else:
            far = step(step(step(slope, -5 * slope), 8 * slope), -4 * slope)
        return near.where(distance < 1, far.where(distance < 2, 0))

    return Filter(weight, 2, "bicubic" if slope == CUBIC else "")


def lanczos(radius: int) -> Filter:
    def weight(distance: Term) -> Term:
        angle = distance.at_least(1e-4) * math.pi
        lobes = angle.through(ops.Sin()) * radius * (angle / radius).through(ops.Sin()) / (angle * angle)
        return lobes.where(distance < radius, 0)

    return Filter(weight, radius)


def _mitchell(distance: Term) -> Term:
    near = (distance * (7 / 6) - 2) * distance * distance + 8 / 9
    far = ((distance * (-7 / 18) + 2) * distance - 10 / 3) * distance + 16 / 9
    return near.where(distance < 1, far.where(distance < 2, 0))


LINEAR = Filter(lambda distance: (1 - distance).at_least(0), 1, "bilinear")
MITCHELL = Filter(_mitchell, 2, blurs=True)
GAUSSIAN = Filter(lambda d: (d * d * -2).through(ops.Exp()).where(d < 1.5, 0), 1.5, blurs=True)
BOX = Filter(lambda distance: ((0.5 - distance).through(ops.Sign()) + 1) * 0.5, 1)
