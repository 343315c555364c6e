"""For each op, the axes along which every rank can run it on its own slices."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import dims, ops
from ..dims import Shape, Size
from ..dtypes import BOOL
from ..ir import Node, Value
from ..ops.elementwise.arithmetic import Binary
from ..ops.elementwise.unary import Unary
from ..ops.reductions import AlongAxis, Reduction
from .fused_parts import Window, windows_of

Axes = tuple[int | None, ...]
TakenApart = Callable[[Value, int], bool]
"""Whether that axis of a tensor only tells fused tensors apart, such as the 3 of `[tokens, 3, heads, size]`."""
MAX_REPEATS = 256
"""A reshape that scatters a rank's slice into more runs than this takes the whole tensor."""


@dataclass(frozen=True)
class Channel:
    """One way to divide a node's work: the sharded axis of each operand and each output, or None for a whole one."""

    inputs: Axes
    outputs: Axes
    summed: bool = False
    """Each rank gets a partial sum of the whole output."""
    units: Mapping[str, Size] = field(default_factory=dict)
    """Other counts that must divide among the ranks."""
    windows: Mapping[int, Sequence[Window]] = field(default_factory=dict)
    """The tensors whose axis is only these runs of the others', by position among the operands and then the outputs."""


def channel_of(node: Node, position: int, axis: int, taken_apart: TakenApart) -> Channel | None:
    """How the node runs with that axis of that operand sharded, if it can."""
    if isinstance(node.op, ops.Reshape | ops.Flatten):
        return _reshaped(node, axis, taken_apart)
    rule = _RULES.get(node.op.name) or next((rule for kind, rule in _FAMILIES if isinstance(node.op, kind)), None)
    found = rule(node.op, *node.inputs) if rule else ()
    return next((channel for channel in found if channel.inputs[position] == axis), None)


def needs_heads(node: Node) -> bool:
    """Gathering for such a node would silently repeat a layer's attention, and its cache, on every rank."""
    return isinstance(node.op, ops.Attention | ops.Sdpa | ops.PagedAttention | ops.CacheWrite | ops.Rope)


def _aligned(shape: Shape, from_end: int) -> int | None:
    """The axis of a broadcast operand."""
    return len(shape) - from_end if from_end <= len(shape) and shape[-from_end] != 1 else None


def _elementwise(op: ops.Op, *operands: Value) -> Iterator[Channel]:
    rank = max(x.rank for x in operands)
    for axis in reversed(range(rank)):
        yield Channel(tuple(_aligned(x.shape, rank - axis) for x in operands), (axis,))


def _first_only(axes: Sequence[int], operands: int, outputs: int = 1) -> Iterator[Channel]:
    """These axes of the first operand stay where they are."""
    return (Channel((axis, *[None] * (operands - 1)), (axis,) * outputs) for axis in axes)


def _other_axes(x: Value, axis: int) -> list[int]:
    return [other for other in range(x.rank) if other != axis]


def _reduction(op: Reduction, x: Value) -> Iterator[Channel]:
    kept = [axis for axis in range(x.rank) if axis not in op.reduced]
    return (Channel((axis,), (axis if op.keepdims else place,)) for place, axis in enumerate(kept))


def _along_axis(op: AlongAxis, x: Value) -> Iterator[Channel]:
    drops = op.name in ("argmax", "argmin")
    return (Channel((axis,), (axis - (drops and axis > op.axis),)) for axis in _other_axes(x, op.axis))


def _trailing_norm(op: ops.Op, x: Value, weight: Value, *bias: Value) -> Iterator[Channel]:
    return _first_only(range(x.rank - weight.rank), 2 + len(bias))


def _batch_norm(op: ops.Op, x: Value, *statistics: Value) -> Iterator[Channel]:
    yield Channel((1, 0, 0, 0, 0), (1,))
    yield from _first_only(_other_axes(x, 1), 5)


def _linear(op: ops.Op, x: Value, *weights: Value) -> Iterator[Channel]:
    count, last = 1 + len(weights), x.rank - 1
    yield Channel((None, 0, 0)[:count], (last,))
    yield Channel((last, 1, None)[:count], (None,), summed=True)
    yield from _first_only(range(last), count)


def _matmul(op: ops.Matmul, a: Value, b: Value) -> Iterator[Channel]:
    batch = max(a.rank, b.rank, 2) - 2
    yield Channel((a.rank - 1, max(b.rank - 2, 0)), (None,), summed=True)
    if a.rank > 1:
        yield Channel((a.rank - 2, None), (batch,))
    if b.rank > 1:
        yield Channel((None, b.rank - 1), (batch + (a.rank > 1),))
    for axis in range(batch):
        yield Channel(tuple(_aligned(x.shape[:-2], batch - axis) for x in (a, b)), (axis,))


def _convolution(op: Any, *operands: Value) -> Iterator[Channel]:
    count = len(operands)
    if op.groups > 1:
        yield Channel((1, 0, 0)[:count], (1,), units={"groups": op.groups})
    else:
        yield Channel((None, 0, 0)[:count], (1,))
        yield Channel((1, 1, None)[:count], (None,), summed=True)
    yield from _first_only([0], count)


def _group_norm(op: Any, *operands: Value) -> Iterator[Channel]:
    if op.groups > 1:
        yield Channel((1, 0, 0)[: len(operands)], (1,), units={"groups": op.groups})


def _planes(op: ops.Op, x: Value) -> Iterator[Channel]:
    return _first_only([0, 1], 1)


def _transpose(op: ops.Transpose, x: Value) -> Iterator[Channel]:
    return (Channel((axis,), (place,)) for place, axis in enumerate(op.perm))


def _expand(op: ops.Expand, x: Value) -> Iterator[Channel]:
    return (Channel((axis,), (axis + len(op.shape) - x.rank,)) for axis in range(x.rank))


def _split(op: ops.Split, x: Value) -> Iterator[Channel]:
    count = len(op.sizes or ())
    if runs := windows_of(op.sizes or ()):
        yield Channel((op.axis,), (op.axis,) * count, windows={1 + i: [run] for i, run in enumerate(runs)})
    yield from _first_only(_other_axes(x, op.axis), 1, count)


def _slice(op: ops.Slice, x: Value) -> Iterator[Channel]:
    start, stop = op.span
    if op.step == 1 and (runs := windows_of([start, stop - start, x.shape[op.axis] - stop])):
        yield Channel((op.axis,), (op.axis,), windows={1: [runs[1]]})
    yield from _first_only(_other_axes(x, op.axis), 1)


def _concat(op: ops.Concat, *parts: Value) -> Iterator[Channel]:
    if runs := windows_of([part.shape[op.axis] for part in parts]):
        yield Channel((op.axis,) * len(parts), (op.axis,), windows={i: [run] for i, run in enumerate(runs)})
    yield from (Channel((axis,) * len(parts), (axis,)) for axis in _other_axes(parts[0], op.axis))


def _gather(op: ops.Gather, table: Value, indices: Value) -> Iterator[Channel]:
    if table.dtype is not BOOL and isinstance(table.shape[op.axis], int):
        yield Channel((op.axis, None), (None,), summed=True)
    for axis in _other_axes(table, op.axis):
        yield Channel((axis, None), (axis if axis < op.axis else axis + indices.rank - 1,))
    yield from (Channel((None, axis), (op.axis + axis,)) for axis in range(indices.rank))


def _pad(op: ops.Pad, x: Value) -> Iterator[Channel]:
    plain = [axis for axis, pair in enumerate(op.pads) if pair == (0, 0)]
    return _first_only(plain, 1)


def _heads(x: Value, axis: int, size: Size = 1) -> int | None:
    """A single key head serves every query head, so each rank has it whole."""
    return None if x.shape[axis] == size else axis


def _rope(op: ops.Rope, q: Value, k: Value, cos: Value, sin: Value) -> Iterator[Channel]:
    widths = [cos.shape[1] if x.rank == 2 else 1 for x in (q, k)]
    axes = (1, _heads(k, 1, widths[1]))
    counts = {"query heads": q.shape[1] // widths[0], "key heads": k.shape[1] // widths[1]}
    yield Channel((*axes, None, None), axes, units=dict(list(counts.items())[: 1 if axes[1] is None else 2]))


def _attention(op: ops.Op, q: Value, k: Value, v: Value, seq_len: Value) -> Iterator[Channel]:
    yield Channel((1, _heads(k, 1), _heads(v, 1), None), (1,))


def _sdpa(op: ops.Op, q: Value, k: Value, v: Value, *mask: Value) -> Iterator[Channel]:
    yield Channel((1, _heads(k, 1), _heads(v, 1), *(_aligned(x.shape, 3) for x in mask)), (1,))
    yield Channel((0, 0, 0, *(_aligned(x.shape, 4) for x in mask)), (0,))


def _cache_write(op: ops.Op, *operands: Value) -> Iterator[Channel]:
    yield Channel((1, 1, 2, 2, None), (2, 2))


def _paged_attention(op: ops.Op, q: Value, k_cache: Value, v_cache: Value, *tables: Value) -> Iterator[Channel]:
    yield Channel((1, _heads(k_cache, 2), _heads(v_cache, 2), None, None), (1,))


def _reshaped(node: Node, axis: int, taken_apart: TakenApart) -> Channel | None:
    """The sharding moves to the outermost axis that shares elements with the old one, and is not taken apart.

    In the flat tensor, an axis starts over every `period` elements and moves on every `step`. Where the two periods
    differ, the longer axis holds the pattern of the shorter one several times over.
    """
    (x,), (y,) = node.inputs, node.outputs
    period, step = dims.product(x.shape[axis:]), dims.product(x.shape[axis + 1 :])
    for place, size in enumerate(y.shape):
        inner = dims.product(y.shape[place + 1 :])
        if size == 1 or dims.exact_quotient(inner, period) is not None:
            continue  # it lies outside the old axis
        if dims.exact_quotient(step, size * inner) is not None:
            break  # it lies inside
        if taken_apart(y, place) and dims.exact_quotient(step, inner) is None:
            continue
        if (own := size * inner) == period:
            return Channel((axis,), (place,))
        for piece, repeats in enumerate((dims.exact_quotient(own, period), dims.exact_quotient(period, own))):
            if isinstance(repeats, int) and repeats <= MAX_REPEATS:
                return Channel((axis,), (place,), windows={piece: windows_of([1] * repeats) or ()})
        break
    return None


def is_picked_from(tensor: Value, place: int, readers: Mapping[str, Sequence[Node]]) -> bool:
    """A reader picks single entries of that axis, perhaps after transposes."""
    views = [(tensor, place)]
    for x, axis in views:  # the list grows
        for node in readers.get(x.name, ()):
            op = node.op
            if isinstance(op, ops.Transpose | ops.Identity):
                views.append((node.outputs[0], op.perm.index(axis) if isinstance(op, ops.Transpose) else axis))
            picks = isinstance(op, ops.Split | ops.Slice | ops.Gather) and op.axis == axis and node.inputs[0] is x
            if picks and all(y.type.numel * x.shape[axis] == x.type.numel for y in node.outputs):
                return True
    return False


Rule = Callable[..., Iterator[Channel]]
_POOLS = ("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "adaptive_max_pool2d", "resize")
_RULES: dict[str, Rule] = {
    **dict.fromkeys(("identity", "where", "clip", "cast", "logical_not"), _elementwise),
    **dict.fromkeys(("rms_norm", "layer_norm"), _trailing_norm),
    **dict.fromkeys(("conv1d", "conv2d"), _convolution),
    **dict.fromkeys(_POOLS, _planes),
    "batch_norm": _batch_norm,
    "group_norm": _group_norm,
    "linear": _linear,
    "matmul": _matmul,
    "transpose": _transpose,
    "expand": _expand,
    "split": _split,
    "slice": _slice,
    "concat": _concat,
    "gather": _gather,
    "pad": _pad,
    "rope": _rope,
    "attention": _attention,
    "sdpa": _sdpa,
    "cache_write": _cache_write,
    "paged_attention": _paged_attention,
}
_FAMILIES: Sequence[tuple[type[ops.Op], Rule]] = (
    (Binary, _elementwise),
    (Unary, _elementwise),
    (Reduction, _reduction),
    (AlongAxis, _along_axis),
)
