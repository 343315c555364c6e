"""The criterion that decides whether one tensor passes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...compiler.dtypes import F64
from ...compiler.errors import GraphcError
from ...compiler.ops.contract.tensors import Accepted, Candidate
from ...golden.cache import Cache
from ...golden.interpreter import Held, dense, torch_dtype
from ..report.verification import Finding
from .yardstick import Expectation, smoothed, underflow

RMS_LIMIT = 3.0
WORST_LIMIT = 10.0
PEAK = 2.0
"""The worst error of a rounding is about twice its RMS, so one element's yardstick is that much larger."""
_ELEMENTS_AT_ONCE = 1 << 22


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
    node, truth = expected.node, expected.track.truth
    finding = Finding.about(expected.value, node, expected.track.bridged)
    if actual.shape != truth.shape:
        return finding.failed(f"its shape is {list(actual.shape)}, and should be {list(truth.shape)}")
    if isinstance(truth, Cache):
        return _judge_cache(finding, expected, truth, actual, tolerance)
    actual = dense(actual, expected.value.dtype) if isinstance(actual, Cache) else actual
    if not expected.value.dtype.is_float:
        return _judge_whole_numbers(finding, expected, truth, actual)
    return _judge_floats(finding, expected, truth, actual, expected.error, tolerance)


def _judge_cache(
    finding: Finding, expected: Expectation, truth: Cache, actual: Held, tolerance: Tolerance | None
) -> Finding:
    """The written rows as usual, apart from those that slots race for. Every other row must be as it was."""
    if isinstance(actual, Tensor):
        if (slot := _first_stray_row(truth, actual, torch_dtype(expected.value.dtype))) is not None:
            return finding.failed(f"row {slot} of the cache changed, though no slot names it")
        actual = Cache(actual)
    else:
        extra = actual.slots[~torch.isin(actual.slots, truth.slots)]
        if len(stray := extra[_differ(actual.read(extra), truth.read(extra)).flatten(1).any(1)]):
            return finding.failed(f"row {int(stray[0])} of the cache changed, though no slot names it")
    settled = ~torch.isin(truth.slots, truth.raced)
    slots, error = truth.slots[settled], None if expected.error is None else expected.error[settled]
    if len(truth.raced):
        finding = replace(finding, left_out=len(truth.raced) * truth.shape[2:].numel())
    if not len(slots):
        return finding
    finding = _judge_floats(finding, expected, truth.read(slots), actual.read(slots), error, tolerance)
    if finding.at is None:
        return finding
    return replace(finding, at=(*divmod(int(slots[finding.at[0]]), truth.shape[1]), *finding.at[1:]))


def _first_stray_row(truth: Cache, actual: Tensor, dtype: torch.dtype) -> int | None:
    before, after = truth.base.reshape(truth.capacity, -1), actual.reshape(truth.capacity, -1)
    untouched = torch.ones(truth.capacity, dtype=torch.bool).index_fill_(0, truth.slots, False)
    step = max(1, _ELEMENTS_AT_ONCE // before.shape[1])
    for start in range(0, truth.capacity, step):
        a, b = (rows[start : start + step].to(dtype).contiguous() for rows in (before, after))
        if a.shape[1] * a.itemsize % 8 == 0 and not (a.data_ptr() | b.data_ptr()) % 8:  # compare eight bytes at a time
            differs = (a.view(torch.int64) != b.view(torch.int64)).any(1)
        else:
            differs = (a != b).any(1)
        rows = (differs & untouched[start : start + step]).nonzero()[:, 0]
        if len(stray := rows[_differ(a[rows], b[rows]).any(1)]):
            return start + int(stray[0])
    return None


def _differ(a: Tensor, b: Tensor) -> Tensor:
    return (a != b) & ~(a.isnan() & b.isnan())


def _accepted(expected: Expectation, actual: Tensor) -> Accepted | None:
    if not (node := expected.node) or not expected.margins or expected.value.dtype.is_float:
        return None
    candidate = Candidate(node.outputs.index(expected.value), actual, list(expected.margins))
    return node.op.accepts(torch, candidate, *expected.operands)


def _judge_whole_numbers(finding: Finding, expected: Expectation, truth: Tensor, actual: Tensor) -> Finding:
    wrong = actual != truth
    if (accepted := _accepted(expected, actual)) is None:
        undecided = torch.zeros_like(wrong)
        for draw in expected.track.draws:
            undecided |= draw != truth
        hopeless = bool(undecided.all())
    else:
        undecided, hopeless = wrong & accepted.where, accepted.anything
    finding = replace(finding, left_out=int(undecided.sum()))
    if (wrong := wrong & ~undecided).any():
        return _mismatch(finding, wrong, truth, actual, "differ, where it must be exact")
    return finding.inconclusive("rounding could decide every element either way") if hopeless else finding


def _judge_floats(
    finding: Finding,
    expected: Expectation,
    truth: Tensor,
    actual: Tensor,
    allowed: Tensor | None,
    tolerance: Tolerance | None,
) -> Finding:
    dtype = expected.value.dtype
    stored = torch_dtype(dtype)
    if allowed is None and tolerance is None:
        truth, actual = truth.to(stored), actual.to(stored)
        if torch.equal(truth, actual) or not (wrong := _differ(truth, actual)).any():
            return finding
        return _mismatch(finding, wrong, truth, actual, "differ, where it must be exact")

    error = actual.to(torch.float64, copy=True).sub_(truth)
    if not error.sum().isfinite():
        odd = ~truth.isfinite()
        if (wrong := ~odd & ~actual.isfinite()).any():
            overflow = bool((truth[wrong].abs() > dtype.largest).all())
            return _mismatch(finding, wrong, truth, actual, f"overflow {dtype}" if overflow else "are NaN or infinite")
        if (wrong := odd & (actual.isfinite() | (actual == -truth))).any():
            return _mismatch(finding, wrong, truth, actual, "differ where the golden is NaN or infinite")
        finding = replace(finding, left_out=finding.left_out + int(truth.isnan().sum()))
        if truth.isnan().all():
            return finding.inconclusive("the golden is NaN everywhere")
        error, truth = error.masked_fill_(odd, 0), truth.masked_fill(odd, 0)

    along = float(error.flatten() @ truth.flatten().double())
    signal, error_norm = norm(truth), norm(error.abs_())
    finding = replace(finding, max_error=float(error.max()), relative_error=error_norm / signal if signal else None)
    if (squares := signal**2 * (signal**2 + 2 * along + error_norm**2)) > 0:
        finding = replace(finding, cosine=min(1.0, (signal**2 + along) / math.sqrt(squares)))
    if tolerance is not None:
        wrong = error > (each := tolerance.limit(truth))
        finding = replace(finding, allowed_error=norm(each) / signal if signal else None)
        limits = f"are outside rtol {tolerance.rtol:g} and atol {tolerance.atol:g}"
        return _mismatch(finding, wrong, truth, actual, limits) if wrong.any() else finding

    assert allowed is not None
    if not math.isfinite(yardstick := norm(allowed)):
        return finding.inconclusive(f"honest kernels overflow {dtype} on the way here")
    floor = underflow(dtype)
    ratios = (error if dtype is F64 else error.float()).div_(_each_yardstick(expected, allowed))
    rms = error_norm / (unit := max(yardstick, floor * math.sqrt(error.numel())))
    finding = replace(finding, allowed_error=RMS_LIMIT * unit / signal if signal else None)
    finding = replace(finding, rms_yardsticks=rms, worst_yardsticks=float(ratios.max()) / PEAK)
    assert finding.worst_yardsticks is not None
    if rms > RMS_LIMIT and rms > RMS_LIMIT * (1 + 2 / math.sqrt(_sample_size(allowed))):
        reason = f"its RMS error is {rms:.3g} yardsticks, and {RMS_LIMIT:g} are allowed"
    elif finding.worst_yardsticks > WORST_LIMIT:
        count = int((ratios > PEAK * WORST_LIMIT).sum())
        reason = f"{count} of {error.numel()} elements are off by up to {finding.worst_yardsticks:.3g} yardsticks"
        reason += f", and {WORST_LIMIT:g} are allowed"
    elif RMS_LIMIT * yardstick >= signal > 0:
        return finding.inconclusive("honest rounding errors are as large as the values")
    else:
        return finding
    return _located(finding.failed(reason), ratios, truth, actual)


def _each_yardstick(expected: Expectation, allowed: Tensor) -> Tensor:
    if expected.track.draws:
        local = smoothed(allowed)
    else:  # a kernel may mix the errors of a row, or have had its operands unrounded
        local = torch.maximum(allowed, allowed.mean(-1, keepdim=True) if allowed.ndim else allowed)
    return local.clamp_(min=underflow(expected.value.dtype))


def share_of_limit(expected: Expectation, actual: Tensor, tolerance: Tolerance | None) -> Tensor:
    """Each element's error over the largest that it may have alone. One that must be exact has 0 or infinity."""
    truth, dtype = expected.track.truth, expected.value.dtype
    assert isinstance(truth, Tensor)
    if expected.node and expected.node.op.open_ties and (accepted := _accepted(expected, actual)):
        return torch.where(accepted.where | (truth == actual), 0.0, math.inf)
    if not dtype.is_float or (expected.error is None and tolerance is None):
        return torch.where(_differ(truth.to(torch_dtype(dtype)), actual.to(torch_dtype(dtype))), math.inf, 0.0)
    if tolerance is not None:
        limit = tolerance.limit(truth)
    else:
        assert expected.error is not None
        limit = _each_yardstick(expected, expected.error) * (PEAK * WORST_LIMIT)
    return ((actual - truth).abs() / limit).nan_to_num_(math.inf).where(_differ(truth, actual), 0)


def norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.float64))


def _sample_size(allowed: Tensor) -> float:
    """How many elements the RMS really averages over. With few, it varies more from one honest kernel to the next."""
    squares = (allowed.double() / allowed.max()).square()
    return float((squares.sum().square() / squares.square().sum()).nan_to_num(1))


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
