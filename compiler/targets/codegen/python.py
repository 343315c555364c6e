"""Pieces of Python source. Text from a spec reaches generated code only through `quote` and `Namer`."""

from __future__ import annotations

import builtins
import keyword
import math
import re
import struct
import textwrap
import unicodedata
from collections.abc import Callable, Iterable, Iterator

from ... import dims
from ...dtypes import F32, DType, Scalar

WIDTH = 120


def quote(text: str) -> str:
    """A string literal, which is also safe inside a comment."""
    written = repr(text)
    return f'"{written[1:-1]}"' if written[0] == "'" and '"' not in text else written


def number(value: Scalar, dtype: DType | None = None) -> str:
    """A literal for the value. A float32 gets the fewest digits that give it back."""
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if dtype is F32 and abs(value) < 1e38:
        short = (float(f"{value:.{digits}g}") for digits in range(1, 10))
        return repr(next(x for x in short if struct.pack("f", x) == struct.pack("f", value)))
    return repr(value)


def listed(items: Iterable[object]) -> str:
    return "[" + ", ".join(map(str, items)) + "]"


def nested(value: object) -> str:
    """A number, or nested tuples of them, as a literal."""
    if isinstance(value, tuple):
        return listed(map(nested, value))
    assert isinstance(value, bool | int | float)
    return number(value)


class CallSource(str):
    """The source of a call. It keeps its parts, so that a long call can be wrapped."""

    function: str
    arguments: list[str]
    options: list[str]


def call(function: str, *arguments: object, **options: object) -> str:
    """Options that are None are left out."""
    positional = [each if isinstance(each, str) else str(each) for each in arguments]
    named = [f"{key}={value}" for key, value in options.items() if value is not None]
    source = CallSource(f"{function}({', '.join(positional + named)})")
    source.function, source.arguments, source.options = function, positional, named
    return source


def range_source(iterations: range) -> str:
    return call("range", iterations.start, iterations.stop) if iterations.start else call("range", iterations.stop)


def wrapped(head: str, items: Iterable[str], tail: str, indent: int = 8) -> list[str]:
    """`head`, the items and `tail` on one line if they fit at that indent, else with the items on lines between."""
    items = list(items)
    if len(line := head + ", ".join(items) + tail) <= WIDTH - indent:
        return [line]
    lines = [""]
    for item in items:
        if lines[-1] and len(lines[-1]) + len(item) + 1 > WIDTH - indent - 4:
            lines.append("")
        lines[-1] += f"{item}, "
    return [head, *indented(line.rstrip() for line in lines), tail]


def indented(lines: Iterable[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]


def class_name(name: str) -> str:
    return "".join(word[:1].upper() + word[1:] for word in re.split(r"[\W_]+", name)) or "Graph"


_ALWAYS_RESERVED = frozenset((*keyword.kwlist, "self", "__debug__"))
BUILTINS = frozenset(dir(builtins))


class Namer:
    """Gives each name one legal identifier that no other name has."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = {*_ALWAYS_RESERVED, *reserved}
        self._given: dict[str, str] = {}
        self.dims: dict[str, str] = {}
        """The identifier of each free dim that was asked for, in that order."""

    def __call__(self, name: str) -> str:
        if name not in self._given:
            self._given[name] = self.fresh(name)
        return self._given[name]

    def fresh(self, hint: str) -> str:
        """A new identifier, which `hint` will not give again."""
        letters = (c if f"x{c}".isidentifier() else "_" for c in unicodedata.normalize("NFKC", hint))
        base = re.sub("_+", "_", "".join(letters)).strip("_")
        base = base if base.isidentifier() else f"t{base}"
        identifier, count = base, 1
        while identifier in self._taken:
            count += 1
            identifier = f"{base}_{count}"
        self._taken.add(identifier)
        return identifier

    def dim(self, name: str) -> str:
        """The identifier of a free dim, which a callee's tensor may share its name with."""
        if name not in self.dims:
            self.dims[name] = self.fresh(name)
        return self.dims[name]

    def size(self, size: dims.Size) -> str:
        return dims.render(size, self.dim)

    def shape(self, shape: dims.Shape) -> str:
        return listed(map(self.size, shape))

    def solve(self, shapes: Iterable[tuple[str, dims.Shape]], wanted: Iterable[str]) -> list[str]:
        """Statements that set the wanted dims, given an expression for each input's shape and its declared shape."""
        needed = set(wanted)
        lines: list[str] = []
        for name, source, uses in reversed(list(dim_sources(shapes, self.dim))):
            if name in needed:
                needed.update(uses)
                lines.insert(0, f"{self.dim(name)} = {source}")
        return lines


def dim_sources(
    shapes: Iterable[tuple[str, dims.Shape]], spell: Callable[[str], str]
) -> Iterator[tuple[str, str, tuple[str, ...]]]:
    """Each dim in solving order, an expression for it, and the earlier dims that this uses."""
    axes = [(f"{actual}[{axis}]", size) for actual, shape in shapes for axis, size in enumerate(shape)]
    for index, name, factor, offset in dims.solving_order([size for _, size in axes]):
        uses = dims.symbols(factor, offset)
        words = {"?": axes[index][0], **{dim: spell(dim) for dim in uses}}
        yield name, dims.render((dims.symbol("?") - offset) // factor, words.__getitem__), uses
