"""Describes a wrong tensor by where it is wrong, or by how it relates to the right one."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .criterion import norm

_MOST_LISTED = 4


def pattern(truth: Tensor, actual: Tensor, wrong: Tensor, allowed: float, weights: Tensor) -> tuple[str, str] | None:
    """A kind and a sentence, or None. Two tensors count as equal within the weighted L2 distance `allowed`."""

    def equals(other: Tensor, gain: float = 1.0) -> bool:
        return other.shape == actual.shape and norm(off(other)) <= min(allowed * gain, norm(off(truth)) / 2)

    def off(other: Tensor) -> Tensor:
        return (actual - other).where(actual != other, 0) * weights

    def fit(shape: Tensor) -> float:
        """The multiple of `shape` that is nearest to the error."""
        shape = (shape * weights).where(truth.isfinite(), 0)
        return float((off(truth) * shape).sum() / shape.square().sum())

    if not actual.any():
        return "unwritten", "the tensor is all zeros"
    if place := _place(wrong, norm(off(truth).nan_to_num(0, 0, 0).where(~wrong, 0)) <= 2 * allowed, actual):
        return place
    if truth.numel() < 4:
        return None
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal(actual.to(dtype).double(), actual) and equals(truth.to(dtype).double(), math.inf):
            name = str(dtype).removeprefix("torch.")
            return "precision", f"the tensor is the golden rounded to {name}, as if the node ran in half precision"
    factor = 1 + fit(truth)
    if equals(truth * factor, max(1.0, abs(factor))):
        return "factor", f"the tensor is the golden times {factor:.4g}"
    if equals(truth + (offset := fit(torch.ones_like(truth))), 2):
        return "offset", f"the tensor is the golden plus {offset:.4g}"
    if truth.ndim > 1 and equals(truth.mT.reshape(truth.shape)):
        return "layout", "the tensor is the golden with its last two axes transposed"
    for axis in range(truth.ndim):
        for shift in (1, -1):
            if equals(truth.roll(shift, axis), 2):
                return "offset", f"the tensor is the golden shifted by {shift} along axis {axis}"
    return None


def _place(wrong: Tensor, rest_is_right: bool, actual: Tensor) -> tuple[str, str] | None:
    """The narrowest band along one axis that holds every wrong element."""
    count = int(wrong.sum())
    if not count or wrong.numel() == 1:
        return None
    if count == 1 and rest_is_right:
        return "element", f"only one element is wrong, at {wrong.nonzero()[0].tolist()}"
    bands = [(axis, wrong.movedim(axis, 0).reshape(size, -1).any(1)) for axis, size in enumerate(wrong.shape)]
    axis, band = min(bands, key=lambda item: float(item[1].double().mean()))
    places = band.nonzero()[:, 0].tolist()
    inside = wrong.index_select(axis, torch.tensor(places))
    if len(places) == len(band) or not rest_is_right or inside.double().mean() < 0.3:
        return None
    noun = "element" if wrong.ndim == 1 else {0: "row", wrong.ndim - 1: "column"}.get(axis, f"axis-{axis} slice")
    many, (first, *_, last) = len(places) > 1, (places[0], *places)
    counted = f"{len(places)} {noun}s are" if many else f"{noun} is"
    zeros = "" if actual[wrong].any() else " (all zeros)"
    if last - first + 1 == len(places):
        if last == len(band) - 1:
            return "tail", f"only the last {counted} wrong{zeros}"
        if first == 0:
            return "band", f"only the first {counted} wrong{zeros}"
        return "band", f"only {f'{noun}s {first} to {last} are' if many else f'{noun} {first} is'} wrong{zeros}"
    if len(places) <= _MOST_LISTED:
        return "band", f"only {noun}s {', '.join(map(str, places))} are wrong{zeros}"
    return None
