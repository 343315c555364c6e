"""The ways in which TensorFlow and Keras spell out what is one op in a spec.

An idiom is found at its last node. The nodes before it have been translated too, and are dropped if nothing reads them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ... import ops
from ...ir import Value
from .call import Call
from .graph import Port
from .matching import Found, Matcher, Pattern, number
from .movement import gathered
from .spatial import NCHW, batch_norm
from .tensors import Stored, Tensor, stored

_ANY = Pattern()
_X, _GAIN, _BIAS = Pattern(name="x"), Pattern(name="gain"), Pattern(name="bias")
_MEAN, _VARIANCE, _EPS = Pattern(name="mean"), Pattern(name="variance"), Pattern(name="eps")
_RSQRT, _SQUARE, _RELU6 = Pattern("Rsqrt"), Pattern("Square"), Pattern("Relu6")


@dataclass(frozen=True)
class _Match:
    c: Call
    matcher: Matcher
    found: Found

    def __getitem__(self, name: str) -> Tensor:
        return self.matcher.tensors[self.found[name]]

    def get(self, name: str) -> Tensor | None:
        return self[name] if name in self.found else None

    def averages_the_last(self, count: int) -> bool:
        """Every mean in the idiom is over that many trailing axes, which it keeps."""
        x, graph = self["x"], self.matcher.graph
        for node in (graph.nodes[port.node] for name, port in self.found.items() if name.startswith("average")):
            axes = self.c.ints(self.matcher.tensors[graph.operands(node)[1]], "the axes")
            if not Call(self.c.g, node)["keep_dims"] or {*map(x.axis, axes)} != {*range(x.rank - count, x.rank)}:
                return False
        return True


def _average(pattern: Pattern, name: str) -> Pattern:
    return Pattern("Mean")(pattern, _ANY).named(f"average {name}")


def _normalised(mean: Pattern, variance: Pattern) -> Pattern:
    inverse = _RSQRT(variance + _EPS)
    scale = (inverse * _GAIN | inverse).named("scale")
    shift = _BIAS - mean * scale | -mean * scale + _BIAS | -mean * scale
    scaled = (_X - mean) * inverse * _GAIN | (_X - mean) * scale
    return _X * scale + shift | scaled + _BIAS | scaled


def _batch_norm(m: _Match) -> Tensor | None:
    x, variance, eps = m["x"], m["variance"], number(m["eps"])
    parts = [m.get(name) for name in ("gain", "bias", "mean", "variance")]
    if not eps or eps < 0 or isinstance(x, Stored) or not isinstance(variance, Stored) or variance.rank > x.rank:
        return None
    if not all(part is None or (isinstance(part, Stored) and part.shape == variance.shape) for part in parts):
        return None
    shape = variance.with_rank(x.rank).shape
    axis, *others = [axis for axis, size in enumerate(shape) if size != 1] or [x.rank - 1]
    if others or axis == 0 or x.shape[axis] != shape[axis]:
        return None
    gain, bias = (stored(m.c.g, np.full(shape[axis], fill, variance.array.dtype), x.dtype) for fill in (1, 0))
    return batch_norm(m.c, x, axis, eps, parts[0] or gain, parts[1] or bias, m["mean"], variance)


def _trailing_norm(kind: Callable[..., ops.Op]) -> Callable[[_Match], Tensor | None]:
    def fuse(m: _Match) -> Tensor | None:
        x, gain, bias, eps = m["x"], m.get("gain"), m.get("bias"), number(m["eps"])
        if not isinstance(gain, Stored) or gain.rank > x.rank or not eps or eps < 0:
            return None
        shape = gain.shape[next((axis for axis, size in enumerate(gain.shape) if size != 1), -1) :]
        if x.shape[-len(shape) :] != shape or not m.averages_the_last(len(shape)):
            return None
        if bias and not (isinstance(bias, Stored) and bias.shape == gain.shape):
            return None
        roles = ((gain, "weight"), (bias, "bias"))
        parts: list[Value] = [part.reshaped(*shape).laid(range(len(shape)), role) for part, role in roles if part]
        return m.c.held(m.c.g(kind(eps=eps), x.plain, *parts))

    return fuse


def _activation(op: ops.Op) -> Callable[[_Match], Tensor]:
    return lambda m: m.c.each(op, m["x"])


def _embedding(m: _Match) -> Tensor | None:
    """Keras makes a negative index count from the end, as `gather` does."""
    table, axis = m["table"], m.c.one(m["axis"], "the axis")
    wraps = m.c["batch_dims"] == 0 and number(m["count"]) == table.shape[table.axis(axis)]
    return gathered(m.c, table, m["x"], axis) if wraps else None


def _repeated(pattern: Pattern, name: str) -> Pattern:
    apart = Pattern("ExpandDims")(pattern, _ANY).named(f"{name} apart")
    return Pattern("Reshape")(Pattern("Tile")(apart, _ANY).named(f"{name} tiled"), Pattern(name=f"{name} shape"))


def _upsampled(m: _Match) -> Tensor | None:
    """Keras repeats the rows, and then the columns."""
    if m["x"].rank != 4 or not m["x"].dtype.is_float:
        return None
    (n, h, w, depth), down, across = m["x"].shape, m["rows tiled"].shape[2], m["columns tiled"].shape[-2]
    shapes = {"rows apart": (n, h, 1, w, depth), "rows tiled": (n, h, down, w, depth)}
    shapes |= {"columns apart": (n, h * down, w, 1, depth), "columns tiled": (n, h * down, w, across, depth)}
    if any(m[name].shape != shape for name, shape in shapes.items()):
        return None
    if m.c.sizes(m["columns shape"], "the shape") != [n, h * down, w * across, depth]:
        return None
    return m.c.held(m.c.g(ops.Resize(size=(h * down, w * across), mode="nearest"), m["x"].laid(NCHW)), NCHW)


def _halved(gate: Pattern) -> Pattern:
    return _X * 0.5 * gate | _X * (gate * 0.5)


def _sixth(pattern: Pattern) -> Pattern:
    return pattern / 6 | pattern * (1 / 6)


_OWN_MEAN = _average(_X, "x")
_CENTRED = _X - _OWN_MEAN
_SPREAD = _average(_SQUARE(_CENTRED) | Pattern("SquaredDifference")(_X, _OWN_MEAN), "square")
_CORRECTED = _SPREAD - _SQUARE(_average(_CENTRED, "centred")) | _average(_SQUARE(_X), "square") - _SQUARE(_OWN_MEAN)
_OWN_VARIANCE = _SPREAD | _CORRECTED | Pattern("Maximum")(_CORRECTED, 0)
_ROOT_HALF = math.sqrt(0.5)
_ERF = Pattern("Erfc")(-_X * _ROOT_HALF) | Pattern("Erf")(_X / math.sqrt(2) | _X * _ROOT_HALF) + 1
_TANH = Pattern("Tanh")((_X + Pattern("Pow")(_X, 3) * 0.044715) * math.sqrt(2 / math.pi)) + 1
_WRAPPED = Pattern("SelectV2")(Pattern("Less")(_X, 0), _X + Pattern(name="count"), _X)

_IDIOMS: list[tuple[Pattern, Callable[[_Match], Tensor | None]]] = [
    (_normalised(_MEAN, _VARIANCE), _batch_norm),
    (_normalised(_OWN_MEAN, _OWN_VARIANCE), _trailing_norm(ops.LayerNorm)),
    (_X * _RSQRT(_average(_SQUARE(_X), "square") + _EPS) * _GAIN, _trailing_norm(ops.RmsNorm)),
    (_halved(_ERF), _activation(ops.Gelu())),
    (_halved(_TANH), _activation(ops.Gelu(approximate="tanh"))),
    (_X * Pattern("Sigmoid")(_X | _X * 1), _activation(ops.Silu())),
    (_X * _sixth(_RELU6(_X + 3)) | _sixth(_X * _RELU6(_X + 3)), _activation(ops.Hardswish())),
    (_sixth(_RELU6(_X + 3)), _activation(ops.Hardsigmoid())),
    (Pattern("GatherV2")(Pattern(name="table"), _WRAPPED, Pattern(name="axis")), _embedding),
    (_repeated(_repeated(_X, "rows"), "columns"), _upsampled),
]


def fused(c: Call, matcher: Matcher) -> Tensor | None:
    """The result of the idiom that ends at this node, if one does."""
    for pattern, fuse in _IDIOMS:
        for found in matcher.matches(pattern, Port(c.node.name), {}):
            if result := fuse(_Match(c, matcher, found)):
                return result
    return None
