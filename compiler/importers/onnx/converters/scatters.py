"""Writes into a tensor."""

from __future__ import annotations

from .... import ops
from ....dims import Shape
from ....dtypes import I64
from ....ir import Value
from ....ops.contract.checks import normal_axis
from ...common import writes
from ..builder import OnnxBuilder
from .table import choose, converts, require

_REDUCTIONS = {"none": "", "add": "add", "mul": "mul", "max": "max", "min": "min"}


def _fitted(g: OnnxBuilder, updates: Value, shape: Shape) -> Value:
    require(updates.rank == len(shape), f"updates must be {list(shape)}, and is {updates.type}")
    for axis, size in enumerate(shape):
        updates = g.fit(updates, axis, size)
    require(updates.shape == shape, f"updates must be {list(shape)}, and is {updates.type}")
    return updates


@converts("ScatterND", 11, 18)
def scatter_nd(g: OnnxBuilder, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    updates = _fitted(g, updates, (*indices.shape[:-1], *x.shape[len(writes.columns_of(g, indices, x)) :]))
    return writes.scattered_nd(g, x, indices, updates, choose("reduction", reduction, _REDUCTIONS))


@converts("Scatter", 9, 11)
@converts("ScatterElements", 11, 18)
def scatter_elements(
    g: OnnxBuilder, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    require(indices.rank == x.rank and indices.dtype.is_integer, f"{indices.type} does not index {x.type}")
    updates, reduce = _fitted(g, updates, indices.shape), choose("reduction", reduction, _REDUCTIONS)
    return writes.scattered_along(g, x, normal_axis(axis, x.type), indices, updates, reduce)


@converts("TensorScatter", 24, 24)
def tensor_scatter(
    g: OnnxBuilder, cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    """Each entry of the batch is written from its own start on."""
    axis = normal_axis(axis, cache.type)
    require(axis and update.rank == cache.rank, f"{update.type} cannot be written into {cache.type} on axis {axis}")
    update = _fitted(g, update, cache.type.with_axis(axis, update.shape[axis]).shape)
    places = g.positions(update.shape[axis], cache.rank - 1 - axis)
    if starts is not None:
        places = g(ops.Add(), g.reshape(g.fit(starts, 0, cache.shape[0]), -1, *[1] * (cache.rank - 1)), places)
    if choose("mode", mode, {"linear": False, "circular": True}):
        places = g(ops.Mod(rounding="floor"), places, g.constant(cache.shape[axis], I64))
    return writes.scattered_along(g, cache, axis, places, update)
