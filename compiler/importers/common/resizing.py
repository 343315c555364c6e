"""Every format's resizing: a spec's `resize` where that means the same, and else a weighted gather along each axis.

Frameworks work out in float32 where each element of the result lies, and their rounding there outweighs that of the
sum. So the same steps are taken here, in the same order. For fixed sizes they become constants.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from ... import dims, ops
from ...dims import Size
from ...dtypes import F32, F64, I64, DType
from ...errors import GraphcError
from ...ir import Value
from ...ops.contract.tensors import Array
from ..translate.builder import GraphBuilder
from .filters import Filter
from .formula import Term

CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
COORDINATES = (*CENTRED, "align_corners", "asymmetric", "tf_half_pixel_for_nn")
"""How a place in the result maps to one in the input, by ONNX's names."""
ROUNDINGS: dict[str, Callable[[Term], Term]] = {
    "round_prefer_floor": lambda place: (place - 0.5).through(ops.Ceil()),
    "round_prefer_ceil": lambda place: (place + 0.5).through(ops.Floor()),
    "floor": lambda place: place.through(ops.Floor()),
    "ceil": lambda place: place.through(ops.Ceil()),
}
_LONGEST_AXIS = 1 << 15


@dataclass(frozen=True)
class Axis:
    axis: int
    old: Size
    new: Size
    scale: float | None = None
    """None where it is the ratio of the sizes."""
    between_corners: bool = False
    """That ratio is of the distances from the first element to the last, whatever the coordinates are."""

    @property
    def is_free(self) -> bool:
        return bool(dims.symbols(self.old, self.new))

    def step(self, align_corners: bool) -> tuple[Size, Size]:
        """As a fraction, how far apart two neighbours in the result lie in the input."""
        if align_corners or self.between_corners:
            return (self.old - 1) * dims.minimum(self.new - 1, 1), dims.maximum(self.new - 1, 1)
        if self.scale is None:
            return self.old, self.new
        ratio = Fraction(self.scale).limit_denominator(1 << 20)
        return ratio.denominator, ratio.numerator


@dataclass(frozen=True)
class Method:
    coordinates: str
    filter: Filter | None = None
    """None takes the nearest element, by `rounding`."""
    rounding: str = "floor"
    antialias: bool = False
    """A filter is stretched by as much as the axis shrinks."""
    exclude_outside: bool = False
    """A filter's weights beyond the edge are dropped, and not given to the edge."""
    arithmetic: str = "divide"
    """How the source applies the scale. It may `divide` by it, multiply by its rounded `inverse`, `multiply` by
    `old / new`, or do that `fused` with the next step, in the dtype of the image."""
    grid: int = 0
    """If not 0, a place is rounded to one of so many steps from one element to the next."""
    from_first: bool = False
    """Of two neighbours, the source takes the first and adds a share of their difference."""
    on_rows: Callable[[Array, Axis], Array] | None = None
    """The source's own kernel, along the rows of a float32 matrix. For fixed sizes it is asked for its weights."""

    def as_op(self, axes: Sequence[Axis]) -> dict[str, object] | None:
        """The attributes of the spec's op that does the same."""
        uneven = any(each.scale is not None for each in axes) and self.coordinates != "align_corners"
        if uneven or self.antialias or self.exclude_outside or self.grid:
            return None
        if self.coordinates == "pytorch_half_pixel" and any(each.new == 1 != each.old for each in axes):
            return None
        centred = self.coordinates in CENTRED
        if self.filter is not None:
            known = self.filter.mode and (centred or self.coordinates == "align_corners")
            return {"mode": self.filter.mode, "align_corners": not centred} if known else None
        if (self.coordinates, self.rounding) == ("asymmetric", "floor"):
            return {"mode": "nearest"}
        if (self.coordinates, self.rounding, self.arithmetic == "divide") == ("tf_half_pixel_for_nn", "floor", False):
            return {"mode": "nearest_exact"}
        whole = all(each.new % each.old == 0 for each in axes)
        rounds = self.rounding == "round_prefer_ceil" or (whole and self.rounding == "round_prefer_floor")
        return {"mode": "nearest_exact"} if centred and rounds else None


def resized(g: GraphBuilder, x: Value, axes: Sequence[Axis], method: Method) -> Value:
    moves = method.coordinates == "tf_half_pixel_for_nn" and (method.filter or method.rounding != "floor")
    blurs = method.filter is not None and method.filter.blurs
    changed = [each for each in axes if each.new != each.old or each.scale is not None or moves or blurs]
    if not changed:
        return x
    if x.rank in (3, 4) and x.dtype.is_float and min(each.axis for each in changed) >= 2:
        sizes = {each.axis: each.new for each in changed}
        if (attributes := method.as_op(changed)) is not None:
            size = [1, *(sizes.get(axis, x.shape[axis]) for axis in range(2, x.rank))][-2:]
            y = g(ops.Resize.model_validate({**attributes, "size": size}), x if x.rank == 4 else g.unsqueeze(x, 2))
            return y if x.rank == 4 else g.squeeze(y, 2)
    y = x if method.filter is None else _widened(g, x)
    for each in changed:
        if each.is_free and x.dtype.is_float and (attributes := method.as_op([each])) is not None:
            before, after = y.shape[: each.axis], y.shape[each.axis + 1 :]
            image = g.reshape(y, 1, dims.product(before), each.old, dims.product(after))
            image = g(ops.Resize.model_validate({**attributes, "size": (each.new, image.shape[3])}), image)
            y = g.reshape(image, *before, each.new, *after)
        elif method.filter is None:
            y = _read(y, each, _nearest(g, each, method))
        else:
            dtype = F64 if x.dtype is F64 and method.arithmetic == "fused" else F32
            y = _filtered(y, each, _places(g, each, method, dtype), method, method.filter)
    return g.cast(y, x.dtype)


def scaled_size(size: Size, factor: float, dtype: DType = F64, *, up: bool = False) -> Size:
    """`size * factor`, rounded to that dtype and then down or up: 0.7 is a little less, yet 10 become 7."""
    number, sign = np.dtype(dtype.value).type, -1 if up else 1
    if isinstance(size, int):
        return sign * math.floor(float(number(sign * size) * number(factor)))
    ratio, tried = Fraction(factor).limit_denominator(4096), sign * np.arange(1, _LONGEST_AXIS)
    wrong = tried[np.floor(tried.astype(number) * number(factor)) != tried * ratio.numerator // ratio.denominator]
    if wrong.size:
        raise GraphcError(
            f"a spec cannot express how the size {size} times {factor:g} is rounded: "
            f"floating-point rounding first differs from exact arithmetic at size {abs(wrong[0])}; "
            "give that dim a size with --input"
        )
    return sign * (sign * size * ratio.numerator // ratio.denominator)


def scaled_axis(x: Value, axis: int, factor: float, new: Size) -> Axis:
    ratio, old = Fraction(factor), x.shape[axis]
    return Axis(axis, old, new, None if new * ratio.denominator == old * ratio.numerator else factor)


def adaptive_pool(g: GraphBuilder, x: Value, axes: Sequence[Axis], *, largest: bool) -> Value:
    """The mean or the largest of each window. Window i spans `floor(i * old / new)` to `ceil((i + 1) * old / new)`."""
    y = x if largest else _widened(g, x)
    for each in (each for each in axes if each.new != each.old):
        steps = Term(g, g.positions(each.new, 1))
        start, stop = steps * each.old // each.new, (steps * each.old + (each.old + each.new - 1)) // each.new
        taps = start + Term(g, g.positions(_most_covered(each)))
        picked = _read(y, each, taps.at_most(stop - 1))
        if largest:
            y = g(ops.Max(axes=(each.axis + 1,)), picked)
        else:
            inside, count = (term.through(ops.Cast(to=y.dtype)) for term in (taps < stop, stop - start))
            y = _summed(picked, each, inside / count)
    return g.cast(y, x.dtype)


def by_area(g: GraphBuilder, x: Value, axes: Sequence[Axis], *, align_corners: bool) -> Value:
    """The mean over the stretch that each new element covers, in which an old one counts as far as it lies inside."""
    y = _widened(g, x)
    for each in (each for each in axes if each.new != each.old):
        lost = dims.minimum(each.new - 1, 1) if align_corners else 0
        span = Axis(each.axis, each.old - lost, each.new - lost)
        step, steps = _number(g, span.old) / span.new, _steps(g, each.new, F32, 1)
        start, stop = steps * step, (steps + 1) * step
        first = Term(g, g.positions(each.new, 1)) * span.old // span.new if each.is_free else _floor(start)
        taps = first + Term(g, g.positions(_most_covered(span) + 1))
        edges = taps.through(ops.Cast(to=F32))
        shares = ((edges + 1).at_most(stop) - edges.at_least(start)).at_least(0) / step
        if not each.is_free:  # inside one element TensorFlow takes the step itself, and not a rounded difference
            shares = _number(g, 1).where(edges < start, shares).where(stop < edges + 1, shares)
        y = _summed(_read(y, each, taps), each, shares)
    return g.cast(y, x.dtype)


def _most_covered(each: Axis) -> Size:
    whole = dims.exact_quotient(each.old, each.new)
    return each.old // each.new + 2 if whole is None else whole


def _widened(g: GraphBuilder, x: Value) -> Value:
    if not x.dtype.is_float:
        raise GraphcError(f"interpolating {x.dtype} is not implemented")
    return g.widen(x)


def _number(g: GraphBuilder, number: Size | float, dtype: DType = F32) -> Term:
    return Term(g, g.constant(number, dtype))


def _steps(g: GraphBuilder, count: Size, dtype: DType, trailing: int = 0) -> Term:
    return Term(g, g.cast(g.positions(count, trailing), dtype))


def _scale(g: GraphBuilder, each: Axis, dtype: DType) -> Term:
    return _number(g, each.new, dtype) / each.old if each.scale is None else _number(g, each.scale, dtype)


def _step(g: GraphBuilder, each: Axis, method: Method, dtype: DType) -> Term:
    """How far apart two neighbours in the result lie in the input."""
    if method.arithmetic == "inverse":
        return _number(g, 1, dtype) / _scale(g, each, dtype)
    if each.scale is not None and method.coordinates != "align_corners":
        return _number(g, 1 / each.scale, dtype)
    top, bottom = each.step(method.coordinates == "align_corners")
    return _number(g, top, dtype) / bottom


def _floor(places: Term) -> Term:
    return places.through(ops.Floor()).through(ops.Cast(to=I64))


def _exact_places(g: GraphBuilder, each: Axis, kind: str) -> tuple[Term, Size]:
    """`_places` as whole numbers over a divisor. On free sizes, an index must not hang on how a target rounds."""
    (top, bottom), twice = each.step(kind == "align_corners"), Term(g, g.positions(each.new)) * 2
    if kind == "half_pixel_symmetric":
        return (twice + (1 - each.new)) * top + (each.old - 1) * bottom, 2 * bottom
    places = twice * top + (top - bottom if kind in CENTRED else top if kind == "tf_half_pixel_for_nn" else 0)
    return places * dims.minimum(each.new - 1, 1) if kind == "pytorch_half_pixel" else places, 2 * bottom


def _nearest(g: GraphBuilder, each: Axis, method: Method) -> Term:
    """Under a fixed scale the elements that are taken are the same at every size, so one long axis shows them."""

    def in_floats(each: Axis) -> Term:
        return ROUNDINGS[method.rounding](_places(g, each, method, F32)).through(ops.Cast(to=I64))

    def exactly(each: Axis) -> Term:
        places, divisor = _exact_places(g, each, method.coordinates)
        half = 0 if method.rounding == "floor" else divisor if method.rounding == "ceil" else divisor // 2
        return (places + (half - (method.rounding in ("ceil", "round_prefer_floor")))) // divisor

    if not each.is_free or each.scale is None or method.coordinates in ("align_corners", "half_pixel_symmetric"):
        return in_floats(each)
    long = replace(each, old=_LONGEST_AXIS, new=_LONGEST_AXIS)
    table, formula = (g.numbers(how(long).value, "a place") for how in (in_floats, exactly))
    if table == formula:
        return exactly(each)
    g.note(
        f"A nearest resize by {each.scale:g} reads its source indices from a table, "
        f"which limits the resized axis to {len(table):,} elements."
    )
    return Term(g, g.slice(g.constant(table, I64), 0, 0, each.new))


def _places(g: GraphBuilder, each: Axis, method: Method, dtype: DType) -> Term:
    """Where in the input each element of the result lies."""
    kind, steps = method.coordinates, _steps(g, each.new, dtype)
    if kind == "align_corners" and method.arithmetic == "divide":
        return steps * (each.old - 1) / dims.maximum(each.new - 1, 1)
    steps = steps if kind in ("align_corners", "asymmetric") else steps + 0.5
    factor = _scale(g, each, dtype) if method.arithmetic == "divide" else _step(g, each, method, dtype)
    once = kind == "half_pixel_symmetric" or (method.arithmetic == "fused" and kind in CENTRED and not method.antialias)
    wide = ops.Cast(to=F64 if once and not each.is_free else dtype)
    steps, factor = steps.through(wide), factor.through(wide)
    places = steps / factor if method.arithmetic == "divide" else steps * factor
    if kind == "half_pixel_symmetric":
        unused = 1 - _number(g, each.new) / (_scale(g, each, dtype) * each.old)
        places = (_number(g, each.old) * 0.5 * unused).through(wide) + places
    places = (places - 0.5 if kind in CENTRED else places).through(ops.Cast(to=dtype))
    return places * dims.minimum(each.new - 1, 1) if kind == "pytorch_half_pixel" else places


def _filtered(x: Value, each: Axis, places: Term, method: Method, filter: Filter) -> Value:
    g, dtype = places.g, places.value.dtype
    if each.is_free:
        exact, divisor = _exact_places(g, each, method.coordinates)
        below = exact // divisor
    else:
        below = _floor(places)
    reach = _reach(each, method, filter)
    whole = Term(g, g.unsqueeze(below.value, 1)) + Term(g, g(ops.Arange(start=1 - reach, stop=1 + reach)))
    if method.from_first:
        first, second = (Term(g, _read(x, each, below + step)) for step in (0, 1))
        share = (places - below.through(ops.Cast(to=dtype))).value
        laid = g.reshape(share, each.new, *[1] * (x.rank - 1 - each.axis))
        return (first + (second - first) * Term(g, g.cast(laid, x.dtype))).value
    if method.on_rows and not each.is_free and dtype is F32:
        return _summed(_read(x, each, whole), each, _measured(whole, each, method.on_rows))
    places = Term(g, g.unsqueeze(places.value, 1))
    if method.grid:  # the source's table was made in float64
        dtype = dtype if each.is_free else F64
        places = (places * method.grid).through(ops.Round()).through(ops.Cast(to=dtype)) / method.grid
    taps = whole.through(ops.Cast(to=dtype))
    if not method.antialias:
        weights = filter.weight(abs(taps - places))
    elif method.arithmetic == "divide":
        weights = filter.weight(abs((taps - (places + 0.5) + 0.5) * _scale(g, each, dtype).at_most(1)))
    else:
        squeeze = _number(g, 1, dtype) / _step(g, each, method, dtype).at_least(1)
        weights = filter.weight(abs((taps - places) * squeeze))
    if method.exclude_outside:
        weights = weights.where(whole < each.old, 0).where(_number(g, -1, I64) < whole, 0)
    if method.exclude_outside or method.antialias:
        weights = weights / weights.through(ops.Sum(axes=(1,), keepdims=True))
    return _summed(_read(x, each, whole), each, weights)


def _measured(taps: Term, each: Axis, on_rows: Callable[[Array, Axis], Array]) -> Term:
    """The weight of each tap, from combs of which only one tooth is in reach. An edge has that of all beyond it."""
    g, (old, count) = taps.g, dims.concrete((each.old, taps.value.shape[1]), {})
    places = np.reshape(g.ints(taps.value, "the places"), (-1, count))
    combs = np.arange(old) % count == np.arange(count)[:, None]
    weights = np.take_along_axis(on_rows(combs.astype(np.float32), each).T, places % count, 1)
    return Term(g, g.constant(np.where((places >= 0) & (places < old), weights, 0), F32))


def _reach(each: Axis, method: Method, filter: Filter) -> Size:
    """How many elements on each side of a place may have a weight."""
    radius = math.ceil(filter.radius)
    if not method.antialias:
        return radius
    top, bottom = each.step(align_corners=False)
    return dims.maximum((top * radius + bottom - 1) // bottom, radius)


def _read(x: Value, each: Axis, places: Term) -> Value:
    """`x` at whole places. An edge stands for what lies beyond it."""
    places = places.at_least(0).at_most(each.old - 1)
    return places.g(ops.Gather(axis=each.axis), x, places.value)


def _summed(picked: Value, each: Axis, weights: Term) -> Value:
    g = weights.g
    laid = g.reshape(weights.value, *weights.value.shape, *[1] * (picked.rank - 2 - each.axis))
    return g(ops.Sum(axes=(each.axis + 1,)), g(ops.Mul(), picked, g.cast(laid, picked.dtype)))
