"""Python source for the data in a lowered graph: sizes, parameters, the shapes of hooks, and host tables."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ... import ops
from ...dims import Dim, render
from ...ir import Node, TensorType, Value
from ...ops.movement import Movement
from ...parallel.ops import OwnSlice
from ..codegen.context import Context
from ..codegen.python import Namer, listed, number, quote
from ..torch import rules as torch_rules
from .hooks import Hook
from .ops import AtRunTime, Host, Param


def dim_source(name: str) -> str:
    return f'sizes["{name}"]'


def value_source(value: Param) -> str:
    match value:
        case Dim():
            return render(value, dim_source)
        case int() | float():
            return number(value)
        case str():
            return quote(value)
        case AtRunTime.PROCESS_GROUP:
            return "process_group()"
        case Mapping():
            return "{" + ", ".join(entries_source(value)) + "}"
    return listed(map(value_source, value))


def entries_source(params: Mapping[str, Param]) -> list[str]:
    """The entries of a dict, in the pieces between which a line may break."""
    pieces = []
    for key, value in params.items():
        if isinstance(value, Mapping) and value:
            inner = entries_source(value)
            inner[0] = f"{quote(key)}: {{{inner[0]}"
            pieces += [*inner[:-1], inner[-1] + "}"]
        else:
            pieces.append(f"{quote(key)}: {value_source(value)}")
    return pieces


_GEOMETRY = "image={image}, out={out}, kernel={kernel}, stride={stride}, padding={padding}, dilation={dilation}"
_PAGING = "block_size={block_size}, window={window}"
_NORM_SCALE = "{0}.double() / ({3}.double() + {eps}).sqrt()"
_RESIZE_TAP = "resize_tap({size}, {count}, {tap}, {mode}, {align_corners})"


def _dealing(start: str) -> Callable[[Mapping[str, object]], str]:
    """A call whose last arguments say how an axis is dealt to the ranks."""
    return lambda given: start + (", {parts}, {copies})" if given["copies"] else ", {parts})")


TABLES: dict[str, str | Callable[[Mapping[str, Any]], str]] = {
    "tensor": "torch.tensor({values}, dtype={dtype})",
    "full": "torch.full({shape}, {fill}, dtype={dtype})",
    "copy": "{0}",
    "host_copy": "{0}.contiguous()",
    "cast": "{0}.to({dtype})",
    "negated": "-{0}.to({dtype}).reshape({shape})",
    "float_bits": "{0}.contiguous().view(torch.int32).reshape({shape}).long() & 0xFFFFFFFF",
    "identity": "torch.eye({size}).to({dtype})",
    "taken": "{0}[{1}.long()]",
    "lengths": "{0}.int().reshape(-1)",
    "integer_range": "({start} + {step} * torch.arange({count})).to({dtype})",
    "float_range": "({start} + {step} * torch.arange({count}, dtype=torch.float64)).to({dtype})",
    "positions": lambda given: "torch.arange({start}, {stop}" + ", {step}" * (given["step"] != 1) + ", dtype={dtype})",
    "clamped_positions": "torch.arange({count}, dtype={dtype}).clamp(max={last})",
    "binary_digits": "(torch.arange({size}) >> torch.arange({count})[:, None] & 1).to({dtype})",
    "earlier_places": "torch.ones({size}, {size}).tril(-1).bool()",
    "signs": "torch.tensor([1, -1], dtype={dtype}).repeat_interleave({count})",
    "line_starts": lambda given: (
        "torch.arange({count}, dtype={dtype}).view({whole})" + listed(f":{value_source(n)}" for n in given["lines"])
    ),
    "causal_tile": "torch.ones({size}, {size}).triu(1).to({dtype})",
    "zeros_then": "torch.tensor([0.0] * {count} + {values}, dtype={dtype}).expand({shape})",
    "positions_repeated": "torch.arange({count}, dtype={dtype}).repeat({times})",
    "sink_columns": "{0}.float().clamp(min={lowest}).to({dtype})[:, None].expand({shape})",
    "band_limits": "band_limits({operands}, window={window}, sink={sink})",
    "sink_tokens": "sink_tokens({operands})",
    "token_contexts": "token_contexts({operands})",
    "seen_blocks": "seen_blocks({operands}, " + _PAGING + ")",
    "copied_blocks": "copied_blocks({operands}, " + _PAGING + ", sink={sink})",
    "query_tiles": "query_tiles({operands}, " + _PAGING + ", causal={causal}, sink={sink})",
    "future_mask": 'torch.full({shape}, float("-inf")).triu(1).to({dtype})',
    "norm_scale": "(" + _NORM_SCALE + ").to({dtype})",
    "norm_shift": "({1} - {2} * " + _NORM_SCALE + ").to({dtype})",
    "share_row": "torch.full({shape}, share({terms}), dtype={dtype})",
    "mean_divisor": "torch.tensor([{terms}], dtype={dtype}) * share({terms})",
    "windows": "windows({channels}, " + _GEOMETRY + ")",
    "clamped_windows": "clamped_windows(" + _GEOMETRY + ")",
    "window_divisors": "window_sizes({count_padding}, " + _GEOMETRY + ") * share({terms})",
    "adaptive_windows": "adaptive_places({image}, {out})",
    "adaptive_divisors": "(adaptive_places({image}, {out}) < {area}).sum(1).float() * share({terms})",
    "nearest_places": "nearest_places({size}, {count}, {offset})",
    "tap_places": _RESIZE_TAP + "[0]",
    "tap_divisors": "1 / " + _RESIZE_TAP + "[1]",
    "own_slice": _dealing("ranks.own_slice({0}, {axis}"),
    "own_positions": _dealing("ranks.own_slice(torch.arange({size}).int(), 0"),
    "own_places": "ranks.places({parts})",
    "joined_order": _dealing("ranks.joined(torch.arange({size}).int().chunk(ranks.COUNT), 0"),
}
"""How torch makes each kind of host table: a format string, or a function that picks one for the params.

The fields are the numbers of the operands, `operands` for them all, the names of the params, and the `shape` and
`dtype` of the result. A string may call the functions of shipped/helpers.py.
"""


def _form(op: Host) -> str:
    form = TABLES[op.kind]
    return form(op.params) if callable(form) else form


_IN_HALF = (Movement, ops.Cast, ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Neg, ops.Where, OwnSlice)
"""An old torch has these for half precision on a CPU. Other ops are computed in float32."""


class _Sizes(Namer):
    def dim(self, name: str) -> str:
        return dim_source(name)


def _as_in_torch(op: Host, values: Sequence[Value], operands: Sequence[str]) -> str:
    """The torch target's expression for the op, on the host."""
    inner, dtype = op.params["op"], op.results[0].dtype
    is_widened = not isinstance(inner, _IN_HALF) and any(value.dtype.is_half for value in values)
    if is_widened:
        operands = [text + ".float()" * value.dtype.is_half for text, value in zip(operands, values, strict=True)]
        values = [replace(value, type=TensorType(value.dtype.wide, value.shape)) for value in values]
    context = Context(Node("", inner, tuple(values), ()), _Sizes(), {}, set())
    places = [f"{{{place}}}" for place in range(len(operands))]
    form = torch_rules.RULES[type(inner)](context, inner, *places).replace(f", device={torch_rules.DEVICE}", "")
    source = form.format(*operands)
    if "output" in op.params:
        source = (f"({source})" if isinstance(inner, ops.Rope) else source) + f"[{op.params['output']}]"
    return f"({source}).to(torch.{dtype})" if is_widened and dtype.is_half else source


def functions_called(op: Host, values: Sequence[Value]) -> list[str]:
    form = _as_in_torch(op, values, ["x"] * len(values)) if op.kind == "op" else _form(op)
    return re.findall(r"([\w.]+)\(", form)


def table_source(op: Host, values: Sequence[Value], operands: Sequence[str]) -> str:
    """`operands` has an expression for each of the values."""
    if op.kind == "op":
        return _as_in_torch(op, values, operands)
    result = op.results[0]
    fields = {"operands": ", ".join(operands), **{key: value_source(value) for key, value in op.params.items()}}
    if isinstance(fill := op.params.get("fill"), int | float):
        fields["fill"] = number(fill, result.dtype)
    return _form(op).format(*operands, shape=value_source(result.shape), dtype=f"torch.{result.dtype}", **fields)


def hook_source(hook: Hook) -> str:
    def spell(name: str) -> str:
        return f"shape[{hook.axes[name]}]" if name in hook.axes else dim_source(name)

    return f"lambda shape: {listed(render(size, spell) for size in hook.shape)}"
