"""The criterion that decides whether one tensor passes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...compiler.dtypes import F16, F64, DType
from ...compiler.errors import GraphcError
from ...compiler.ops.contract.tensors import Accepted, Candidate
from ...golden.cache import Cache
from ...golden.interpreter import Held, dense, torch_dtype
from ...runtimes.files.changes import differing_rows
from ..report.verification import Finding
from .rms import RMS_LIMIT, SQUARABLE, rms_error
from .spread import Track
from .yardstick import Expectation, at_lowest, underflow

WORST_LIMIT = 10.0
PEAK = 2.0
"""The worst error of a rounding is about twice its RMS, so one element's yardstick is that much larger."""
_ELEMENTS_AT_ONCE = 1 << 22
_LARGEST_RATIO = 1e30
_SHORTEST_ROW = 16
_WHOLE_BYTE = 255


@dataclass(frozen=True)
class Tolerance:
    """`|error| <= atol + rtol * |truth|` for every float element, in place of the yardstick."""

    rtol: float
    atol: float

    @classmethod
    def given(cls, rtol: float | None, atol: float | None) -> Tolerance | None:
        for name, number in (("rtol", rtol), ("atol", atol)):
            if number is not None and not 0 <= number < math.inf:
                raise GraphcError(f"{name} must be finite and not negative, and is {number}")
        return None if rtol is None and atol is None else cls(rtol or 0.0, atol or 0.0)

    def limit(self, truth: Tensor) -> Tensor:
        return self.atol + self.rtol * truth.abs()


def judge(expected: Expectation, actual: Held, tolerance: Tolerance | None) -> Finding:
    finding, truth = _judge(expected.in_order_of(actual), actual, tolerance), expected.track.truth
    count = len(truth.slots) * truth.shape[2:].numel() if isinstance(truth, Cache) else truth.shape.numel()
    return replace(finding, left_out_share=min(1.0, finding.left_out / count)) if finding.left_out else finding


def _judge(expected: Expectation, actual: Held, tolerance: Tolerance | None) -> Finding:
    node, truth = expected.node, expected.track.truth
    finding = Finding.about(expected.value, node, expected.track.bridged)
    if actual.shape != truth.shape:
        return finding.failed(f"its shape is {list(actual.shape)}, and should be {list(truth.shape)}")
    if isinstance(truth, Cache):
        return _judge_cache(finding, expected, truth, actual, tolerance)
    actual = dense(actual, expected.value.dtype) if isinstance(actual, Cache) else actual
    if not expected.value.dtype.is_float:
        return _judge_whole_numbers(finding, expected, truth, actual)
    return _judge_floats(finding, expected, lambda tensor: tensor, actual, expected.error, tolerance)


def _judge_cache(
    finding: Finding, expected: Expectation, truth: Cache, actual: Held, tolerance: Tolerance | None
) -> Finding:
    """The written rows as usual, apart from those that slots race for. Every other row must be as it was."""
    if isinstance(actual, Tensor):
        if (slot := _first_stray_row(truth, actual, torch_dtype(expected.value.dtype))) is not None:
            return finding.failed(f"row {slot} of the cache changed, although no slot points to it")
        actual = Cache(actual)
    else:
        extra = actual.slots[~torch.isin(actual.slots, truth.slots)]
        if len(stray := extra[_differ(actual.read(extra), truth.read(extra)).flatten(1).any(1)]):
            return finding.failed(f"row {int(stray[0])} of the cache changed, although no slot points to it")
    settled = ~torch.isin(truth.slots, truth.raced)
    slots, error = truth.slots[settled], None if expected.error is None else expected.error[settled]
    if len(truth.raced):
        finding = replace(finding, left_out=len(truth.raced) * truth.shape[2:].numel())
    if not len(slots):
        return finding
    if expected.value.dtype.is_float:
        finding = _judge_floats(finding, expected, lambda held: held.read(slots), actual, error, tolerance)
    else:
        rows = replace(expected, track=_in_rows(expected.track, slots))
        finding = _judge_whole_numbers(finding, rows, truth.read(slots).long(), actual.read(slots))
    if finding.at is None:
        return finding
    return replace(finding, at=(*divmod(int(slots[finding.at[0]]), truth.shape[1]), *finding.at[1:]))


def _in_rows(track: Track, slots: Tensor) -> Track:
    """What is known of these rows of a cache of whole numbers."""

    def rows(held: Held) -> Tensor:
        assert isinstance(held, Cache)
        return held.read(slots).long()

    bounds = track.bounds and (rows(track.bounds[0]), rows(track.bounds[1]))
    return Track(rows(track.truth), [*map(rows, track.draws)], track.bridged, bounds=bounds)


def _first_stray_row(truth: Cache, actual: Tensor, dtype: torch.dtype) -> int | None:
    before, after = truth.base.reshape(truth.capacity, -1), actual.reshape(truth.capacity, -1)
    untouched = torch.ones(truth.capacity, dtype=torch.bool).index_fill_(0, truth.slots, False)
    step = max(1, _ELEMENTS_AT_ONCE // before.shape[1])
    for start in range(0, truth.capacity, step):
        a, b = (rows[start : start + step].to(dtype).contiguous() for rows in (before, after))
        rows = differing_rows(a, b)
        rows = rows[untouched[start + rows]]
        if len(stray := rows[_differ(a[rows], b[rows]).any(1)]):
            return start + int(stray[0])
    return None


def _differ(a: Tensor, b: Tensor) -> Tensor:
    return (a != b) & ~(a.isnan() & b.isnan())


def _accepted(expected: Expectation, actual: Tensor) -> Accepted | None:
    if expected.leeway:
        return Accepted(expected.leeway.allows(actual)[..., None], expected.leeway.anything)
    if expected.track.bounds and not expected.margins:
        low, high = (dense(side, expected.value.dtype) for side in expected.track.bounds)
        return Accepted((low <= actual) & (actual <= high), bool((high.int() - low == _WHOLE_BYTE).all()))
    if not (node := expected.node) or not expected.margins or expected.value.dtype.is_float:
        return None
    candidate = Candidate(node.outputs.index(expected.value), actual, list(expected.margins))
    return node.op.accepts(torch, candidate, *expected.operands)


def _as_whole_numbers(actual: Tensor) -> tuple[Tensor, Tensor]:
    """The values in int64, whatever holds them, and where they are not whole numbers."""
    if not actual.is_floating_point():
        return actual.long(), torch.zeros((), dtype=torch.bool)
    actual = actual.double()
    whole = (actual == actual.round()) & (actual >= -(2.0**63)) & (actual < 2.0**63)
    return actual.where(whole, 0).long(), ~whole


def _judge_whole_numbers(finding: Finding, expected: Expectation, truth: Tensor, given: Tensor) -> Finding:
    actual, broken = _as_whole_numbers(given)
    if broken.any():
        return _mismatch(finding, broken, truth, given, "are not whole numbers")
    wrong = actual != truth
    if (accepted := _accepted(expected, actual)) is None:
        undecided = torch.zeros_like(wrong)
        for draw in expected.track.draws:
            undecided |= draw != truth
        hopeless = bool(undecided.all())
    else:
        undecided, hopeless = wrong & accepted.where, accepted.anything
    finding = replace(finding, left_out=finding.left_out + int(undecided.sum()))
    if (wrong := wrong & ~undecided).any():
        how = (
            "are different choices, and no near tie explains them"
            if expected.leeway
            else "differ, but the tensor must be exact"
        )
        if expected.track.bounds or (expected.node and expected.node.op.rounds):
            how = "differ, and no near tie in rounding explains it"
        if given.is_floating_point() and torch.equal(truth[wrong].to(given.dtype), given[wrong]):
            how += f"; {str(given.dtype).removeprefix('torch.')} cannot hold them, so store the tensor as integers"
        return _mismatch(finding, wrong, truth, actual, how)
    return finding.inconclusive("rounding errors alone could change every element") if hopeless else finding


def _judge_floats(
    finding: Finding,
    expected: Expectation,
    elements: Callable[[Any], Tensor],
    given: Held,
    allowed: Tensor | None,
    tolerance: Tolerance | None,
) -> Finding:
    """`elements` gives those of a tensor or a cache that are judged."""
    dtype, truth, actual = expected.value.dtype, elements(expected.track.truth), elements(given)
    if expected.track.leaky is not None:
        leaked = actual.isnan() & ~elements(expected.track.leaky).isfinite() & truth.isfinite()
        if leaked.all():
            return finding.inconclusive("a NaN or an infinity in masked keys or values has reached every element")
        finding = replace(finding, left_out=finding.left_out + int(leaked.sum()))
        actual = truth.where(leaked, actual)
    if allowed is None and tolerance is None:
        truth, actual = truth.to(torch_dtype(dtype)), actual.to(torch_dtype(dtype))
        if not truth.numel() or not len(differing_rows(truth.reshape(1, -1), actual.reshape(1, -1))):
            return finding
        wrong = _differ(truth, actual) & ~_flushed(truth, actual, dtype)
        return (
            _mismatch(finding, wrong, truth, actual, "differ, but the tensor must be exact") if wrong.any() else finding
        )

    # A float32 truth is that of the first pass, whose differences from half-precision values float32 can hold.
    is_narrow = truth.dtype == torch.float32 and dtype.is_half and actual.itemsize <= truth.itemsize
    error = actual.to(torch.float32 if is_narrow else torch.float64, copy=True)
    zeros = _zeros(error)
    if not math.isfinite(error_norm := norm(_row_norms(error.sub_(truth)))):
        below = at_lowest(truth, dtype) & (truth < -dtype.largest)
        truth = truth.masked_fill(below & (actual == -math.inf), -math.inf)
        odd = ~truth.isfinite()
        if (wrong := ~odd & ~actual.isfinite()).any():
            overflow = bool((truth[wrong].abs() > dtype.largest).all())
            return _mismatch(finding, wrong, truth, actual, f"overflow {dtype}" if overflow else "are NaN or infinite")
        if (wrong := odd & _differ(truth, actual)).any():
            return _mismatch(finding, wrong, truth, actual, "differ where the golden is NaN or infinite")
        finding = replace(finding, left_out=finding.left_out + int(truth.isnan().sum()))
        if truth.isnan().all():
            return finding.inconclusive("the golden is NaN everywhere")
        error, truth = error.masked_fill_(odd, 0), truth.masked_fill(odd, 0)
        error_norm = norm(error)

    along = _dot(error, truth)
    signal, largest = norm(sizes := _row_norms(truth)), float(error.abs_().max())
    finding = replace(finding, max_error=largest, relative_error=error_norm / signal if signal else None)
    if (squares := signal**2 * (signal**2 + 2 * along + error_norm**2)) > 0:
        finding = replace(finding, cosine=min(1.0, (signal**2 + along) / math.sqrt(squares)))
    if tolerance is not None:
        wrong = error > (each := tolerance.limit(truth))
        finding = replace(finding, allowed_error=norm(each) / signal if signal else None)
        limits = f"are outside rtol {tolerance.rtol:g} and atol {tolerance.atol:g}"
        return _mismatch(finding, wrong, truth, actual, limits) if wrong.any() else finding

    assert allowed is not None
    units = allowed.clamp(min=underflow(dtype))
    ratios = _in_yardsticks(expected, error, units, actual, zeros)
    drawn = (((elements(draw) - truth) / units).nan_to_num_(0, 0, 0) for draw in expected.track.draws[1:])
    rows = _rows(noise := _row_norms(allowed), sizes, truth.shape)
    lost = int(rows.lost.sum()) * truth.shape[-1:].numel()
    rms = rms_error(ratios, units, drawn, units.where(~rows.lost, 0) if lost else units)
    worst, as_zero = float(ratios.max()) / PEAK, truth.take(zeros)
    finding = replace(finding, rms_yardsticks=rms.figure, worst_yardsticks=worst)
    overflows, zeroed = not math.isfinite(norm(noise)), norm(as_zero[as_zero.abs() < dtype.smallest_normal])
    if signal and not overflows:
        whole = math.hypot(rms.allowed, zeroed) / rows.signal
        finding = replace(finding, allowed_error=max(whole, RMS_LIMIT * rows.median), left_out=finding.left_out + lost)
    if rms.failed:
        reason = f"its RMS error is {rms.figure:.3g} yardsticks"
        reason += f" in {rms.elements} of its {error.numel()} elements" * (rms.elements < error.numel())
        reason += f", and the limit is {RMS_LIMIT:g}"
    elif worst > WORST_LIMIT:
        count = int((ratios > PEAK * WORST_LIMIT).sum())
        reason = f"{count} of {error.numel()} elements are off by up to {worst:.3g} yardsticks"
        reason += f", and the limit is {WORST_LIMIT:g}"
    elif overflows:
        return finding.inconclusive(f"even correct kernels overflow {dtype} before this tensor")
    elif signal and RMS_LIMIT * max(rows.whole, rows.median) >= 1:
        return finding.inconclusive("even correct kernels make rounding errors as large as the values")
    elif zeroed > signal / 2 and truth.to(torch_dtype(dtype)).any():
        return finding.inconclusive(f"most of it is zero, as on a device that flushes the subnormal numbers of {dtype}")
    else:
        return finding
    return _located(finding.failed(reason), ratios, truth, actual)


def _flushed(truth: Tensor, actual: Tensor, dtype: DType) -> Tensor:
    """Where a result that is too small for a normal number of the dtype is zero."""
    return (actual == 0) & (truth.abs() < dtype.smallest_normal)


def _zeros(x: Tensor) -> Tensor:
    """Where a float32 or float64 tensor is zero, as `take` counts. numpy compares several times faster."""
    return torch.from_numpy(np.flatnonzero(x.detach().numpy() == 0))


def _in_yardsticks(expected: Expectation, error: Tensor, units: Tensor, actual: Tensor, zeros: Tensor) -> Tensor:
    """The errors over their yardsticks, without what flushing subnormal numbers to zero explains."""
    dtype = expected.value.dtype
    if isinstance(expected.flushed, Tensor):
        error = torch.fmin(error, (actual - expected.flushed).abs_())
    ratios = error.to(torch.float64 if dtype is F64 else torch.float32, copy=True)
    if dtype is F16 and len(zeros):
        ratios.put_(zeros, (error.take(zeros) - dtype.smallest_normal).clamp_(min=0).float())
    return (ratios.div_(units) if ratios.dtype == units.dtype else ratios / units).clamp_(max=_LARGEST_RATIO)


class _Rows(NamedTuple):
    """Honest errors over the values, in the L2 norm."""

    median: float
    """Of the median row. It is 0 if the rows are too short to say."""
    lost: Tensor
    """The rows whose limit is as large as their values, such as those that are wholly masked, if they are few."""
    whole: float
    signal: float
    """The norm of the values. Like `whole`, it is without the lost rows."""


def _dot(a: Tensor, b: Tensor) -> float:
    if (
        a.dtype == b.dtype == torch.float32
        and 1 / SQUARABLE < abs(found := float(a.flatten() @ b.flatten())) < math.inf
    ):
        return found
    return float(a.flatten().double() @ b.flatten().double())


def _row_norms(x: Tensor) -> Tensor:
    """In float64. A float32 tensor is widened first only if its squares may leave its range."""
    if x.dtype == torch.float32 and x.numel():
        norms: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        if 1 / SQUARABLE < float(norms.min()) <= float(norms.max()) < SQUARABLE:
            return norms.double()
    wide: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float64)
    return wide


def _rows(noise: Tensor, size: Tensor, shape: torch.Size) -> _Rows:
    """From each row's norm of honest errors and of values."""
    median, lost = 0.0, torch.zeros((), dtype=torch.bool)
    if len(shape) > 1 and shape[-1] >= _SHORTEST_ROW and size.any():
        median = float((noise / size)[size > 0].median())
        lost = (RMS_LIMIT * noise >= size) & (size > 0) & (RMS_LIMIT * median < 1)
    signal = norm(size.where(~lost, 0))
    return _Rows(median, lost, norm(noise.where(~lost, 0)) / signal if signal else 0.0, signal)


def share_of_limit(expected: Expectation, actual: Tensor, tolerance: Tolerance | None) -> Tensor:
    """Each element's error over the largest that it may have alone. One that must be exact has 0 or infinity."""
    truth, dtype = expected.in_order_of(actual).track.truth, expected.value.dtype
    assert isinstance(truth, Tensor)
    if not dtype.is_float:
        actual, wrong = _as_whole_numbers(actual)
        has_ties = expected.leeway or expected.track.bounds or (expected.node and expected.node.op.open_ties)
        accepted = _accepted(expected, actual) if has_ties else None
        return torch.where(wrong | (truth != actual) & (~accepted.where if accepted else True), math.inf, 0.0)
    if expected.error is None and tolerance is None:
        truth, actual = truth.to(torch_dtype(dtype)), actual.to(torch_dtype(dtype))
        return torch.where(_differ(truth, actual) & ~_flushed(truth, actual, dtype), math.inf, 0.0)
    error = (actual.double() - truth).abs_()
    if tolerance is not None:
        shares = error / tolerance.limit(truth)
    else:
        assert expected.error is not None
        units = expected.error.clamp(min=underflow(dtype))
        shares = _in_yardsticks(expected, error, units, actual, _zeros(actual.double())) / (PEAK * WORST_LIMIT)
    return shares.nan_to_num_(math.inf).where(_differ(truth, actual), 0)


def norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.float64))


def _mismatch(finding: Finding, wrong: Tensor, truth: Tensor, actual: Tensor, how: str) -> Finding:
    return _located(
        finding.failed(f"{int(wrong.sum())} of {wrong.numel()} elements {how}"), wrong.byte(), truth, actual
    )


def _located(finding: Finding, badness: Tensor, truth: Tensor, actual: Tensor) -> Finding:
    flat = int(badness.argmax())
    place: list[int] = []
    for size in reversed(badness.shape):
        flat, index = divmod(flat, size)
        place.insert(0, index)
    at = tuple(place)
    return replace(finding, at=at, expected=truth[at].item(), actual=actual[at].item())
