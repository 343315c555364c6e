"""Python source for the data in a lowered graph: sizes, parameters, the shapes of hooks, and host tables."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...dims import Dim, render
from ..codegen.python import listed, number, quote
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


class Table(NamedTuple):
    """How torch makes a host table."""

    form: str | Callable[[Mapping[str, Any]], str]
    """A format string, or a function that picks one for the params. Its fields are the numbers of the operands, the
    names of the params, and the `shape` and `dtype` of the result."""
    helpers: tuple[str, ...] = ()
    """The functions of shipped/helpers.py that it needs."""


_GEOMETRY = "image={image}, out={out}, kernel={kernel}, stride={stride}, padding={padding}, dilation={dilation}"
_NORM_SCALE = "{0}.double() / ({3}.double() + {eps}).sqrt()"
_RESIZE_TAP = "resize_tap({size}, {count}, {tap}, {mode}, {align_corners})"
_SHARE = " * share({terms})"

TABLES = {
    "tensor": Table("torch.tensor({values}, dtype={dtype})"),
    "full": Table("torch.full({shape}, {fill}, dtype={dtype})"),
    "copy": Table("{0}"),
    "cast": Table("{0}.to({dtype})"),
    "lengths": Table("{0}.int().reshape(-1)"),
    "integer_range": Table("({start} + {step} * torch.arange({count})).to({dtype})"),
    "float_range": Table("({start} + {step} * torch.arange({count}, dtype=torch.float64)).to({dtype})"),
    "positions": Table(
        lambda given: "torch.arange({start}, {stop}" + ", {step}" * (given["step"] != 1) + ", dtype={dtype})"
    ),
    "positions_twice": Table("torch.arange({count}, dtype={dtype}).repeat(2)"),
    "line_starts": Table(
        lambda given: (
            "torch.arange({count}, dtype={dtype}).view({whole})"
            + listed(f":{value_source(size)}" for size in given["lines"])
        )
    ),
    "causal_tile": Table("torch.ones({size}, {size}).triu(1).to({dtype})"),
    "future_mask": Table('torch.full({shape}, float("-inf")).triu(1).to({dtype})'),
    "norm_scale": Table("(" + _NORM_SCALE + ").to({dtype})"),
    "norm_shift": Table("({1} - {2} * " + _NORM_SCALE + ").to({dtype})"),
    "share_row": Table("torch.full({shape}, share({terms}), dtype={dtype})", ("share",)),
    "mean_divisor": Table("torch.tensor([{terms}], dtype={dtype})" + _SHARE, ("share",)),
    "windows": Table("windows({channels}, " + _GEOMETRY + ")", ("taps", "windows")),
    "clamped_windows": Table("clamped_windows(" + _GEOMETRY + ")", ("taps", "clamped_windows")),
    "window_divisors": Table(
        "window_sizes({count_padding}, " + _GEOMETRY + ")" + _SHARE, ("taps", "window_sizes", "share")
    ),
    "adaptive_windows": Table("adaptive_places({image}, {out})", ("adaptive_places",)),
    "adaptive_divisors": Table(
        "(adaptive_places({image}, {out}) < {area}).sum(1).float()" + _SHARE, ("adaptive_places", "share")
    ),
    "nearest_places": Table("nearest_places({size}, {count}, {offset})", ("nearest_places",)),
    "tap_places": Table(_RESIZE_TAP + "[0]", ("resize_tap",)),
    "tap_divisors": Table("1 / " + _RESIZE_TAP + "[1]", ("resize_tap",)),
    "own_slice": Table("ranks.own_slice({0}, {axis}, {parts})"),
    "own_positions": Table("ranks.own_slice(torch.arange({size}).int(), 0, {parts})"),
    "own_places": Table("ranks.places({parts})"),
    "joined_order": Table("ranks.joined(torch.arange({size}).int().chunk(ranks.COUNT), 0, {parts})"),
}


def table_source(op: Host, operands: Sequence[str]) -> str:
    form, (result,) = TABLES[op.kind].form, op.results
    fields = {key: value_source(value) for key, value in op.params.items()}
    if isinstance(fill := op.params.get("fill"), int | float):
        fields["fill"] = number(fill, result.dtype)
    form = form(op.params) if callable(form) else form
    return form.format(*operands, shape=value_source(result.shape), dtype=f"torch.{result.dtype}", **fields)


def hook_source(hook: Hook) -> str:
    def spell(name: str) -> str:
        return f"shape[{hook.axes[name]}]" if name in hook.axes else dim_source(name)

    return f"lambda shape: {listed(render(size, spell) for size in hook.shape)}"
