"""Symbolic sizes: integer polynomials over the free dims, kept in one canonical form so that `==` decides."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .errors import GraphcError

_MAX_TERMS = 64
_MAX_TEXT = 4000


@dataclass(frozen=True, order=True)
class _Atom:
    """A free dim, or a `//`, `min` or `max` that does not simplify. Its text identifies it."""

    text: str
    function: str = field(default="", compare=False)
    arguments: tuple[Size, ...] = field(default=(), compare=False)


_Monomial = tuple[_Atom, ...]
_Terms = dict[_Monomial, int]


@dataclass(frozen=True, repr=False)
class Dim:
    """A size that depends on free dims. Arithmetic gives a plain int wherever they cancel."""

    terms: tuple[tuple[_Monomial, int], ...]

    def __add__(self, other: Size) -> Size:
        total = dict(self.terms)
        for monomial, factor in _terms(other).items():
            total[monomial] = total.get(monomial, 0) + factor
        return _size(total)

    def __mul__(self, other: Size) -> Size:
        total: _Terms = {}
        for left, a in self.terms:
            for right, b in _terms(other).items():
                monomial = tuple(sorted(left + right))
                total[monomial] = total.get(monomial, 0) + a * b
        return _size(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * (self // other)

    def __rmod__(self, other: int) -> Size:
        return other - self * (other // self)

    def __repr__(self) -> str:
        return render(self)


Size = int | Dim
Shape = tuple[Size, ...]


def symbol(name: str) -> Dim:
    """The free dim of that name. Every free dim is at least 1."""
    return Dim((((_Atom(name),), 1),))


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def minimum(a: Size, b: Size) -> Size:
    low, high = bounds(a - b)
    return a if high <= 0 else b if low >= 0 else _opaque("min", *sorted((a, b), key=str))


def maximum(a: Size, b: Size) -> Size:
    low, high = bounds(a - b)
    return b if high <= 0 else a if low >= 0 else _opaque("max", *sorted((a, b), key=str))


@functools.lru_cache(4096, typed=True)
def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """`dividend / divisor` if it is a whole number for all values of the dims."""
    lead, lead_factor = max(_terms(divisor).items(), key=_degree)
    quotient: Size = 0
    while dividend != 0:
        monomial, factor = max(_terms(dividend).items(), key=_degree)
        if Counter(lead) - Counter(monomial) or factor % lead_factor:
            return None
        step = _size({tuple(sorted((Counter(monomial) - Counter(lead)).elements())): factor // lead_factor})
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def symbols(*sizes: Size) -> tuple[str, ...]:
    """The names of the free dims in the sizes, in order of appearance."""
    atoms = (atom for size in sizes if isinstance(size, Dim) for monomial, _ in size.terms for atom in monomial)
    names = (name for atom in atoms for name in (symbols(*atom.arguments) if atom.function else (atom.text,)))
    return tuple(dict.fromkeys(names))


def is_polynomial(size: Size) -> bool:
    """False if a `//`, `min` or `max` remains: two such sizes may be equal without looking alike."""
    return not any(atom.function for monomial in _terms(size) for atom in monomial)


def _linear_in(size: Size, name: str) -> tuple[Size, Size] | None:
    """`(a, b)` such that the size is `a * name + b`, if it has that form."""
    offset = _size({m: f for m, f in _terms(size).items() if _Atom(name) not in m})
    slope = exact_quotient(size - offset, symbol(name))
    return None if slope is None or slope == 0 or name in symbols(slope, offset) else (slope, offset)


def solving_order(sizes: Sequence[Size]) -> list[tuple[int, str, Size, Size]]:
    """How to find the dims once the sizes are known: `(i, name, a, b)` says that `sizes[i]` is `a * name + b`.

    Each step needs only the dims of earlier steps. A dim that cannot be found has no step.
    """
    steps: dict[str, tuple[int, str, Size, Size]] = {}
    simplest_first = sorted(enumerate(sizes), key=lambda pair: " " in render(pair[1]))
    known = -1
    while known < len(steps):
        known = len(steps)
        for index, size in simplest_first:
            unknown = [name for name in symbols(size) if name not in steps]
            if len(unknown) == 1 and (form := _linear_in(size, unknown[0])):
                steps[unknown[0]] = index, unknown[0], *form
    return list(steps.values())


def substitute(
    size: Size,
    values: Mapping[str, Any],
    smaller: Callable[[Any, Any], Any] = minimum,
    larger: Callable[[Any, Any], Any] = maximum,
) -> Any:
    """The size with every dim replaced: by a number, another size, or anything with `+`, `*` and `//`."""
    if isinstance(size, int):
        return size
    total = 0
    for monomial, term in size.terms:
        for atom in monomial:
            if atom.function:
                a, b = (substitute(argument, values, smaller, larger) for argument in atom.arguments)
                term = term * {"//": operator.floordiv, "min": smaller, "max": larger}[atom.function](a, b)
            else:
                term = term * values[atom.text]
        total = total + term
    return total


def concrete(shape: Shape, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(substitute(size, sizes) for size in shape)


def bounds(size: Size) -> tuple[float, float]:
    """Limits that the size stays within for all values of the dims. They need not be tight."""
    if isinstance(size, int):
        return size, size
    low = high = 0.0
    for monomial, factor in size.terms:
        span: tuple[float, float] = (factor, factor)
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in span for b in _atom_bounds(atom)]
            span = min(corners), max(corners)
        low, high = low + span[0], high + span[1]
    return low, high


def render(size: Size, spell: Callable[[str], str] = str) -> str:
    """The size as a Python expression, with each dim written as `spell` gives it."""
    if isinstance(size, int):
        return str(size)
    text = ""
    for monomial, factor in size.terms:
        parts = [str(abs(factor))] if abs(factor) != 1 or not monomial else []
        crowded = len(monomial) + len(parts) > 1 or (factor < 0 and not text)
        for atom in monomial:
            part = _render_call(atom.function, atom.arguments, spell) if atom.function else spell(atom.text)
            parts.append(f"({part})" if crowded and atom.function == "//" else part)
        sign = (" - " if factor < 0 else " + ") if text else ("-" if factor < 0 else "")
        text += sign + " * ".join(parts)
    return text


def _render_call(function: str, arguments: tuple[Size, ...], spell: Callable[[str], str]) -> str:
    a, b = (render(argument, spell) for argument in arguments)
    if function != "//":
        return f"{function}({a}, {b})"
    return " // ".join(f"({text})" if " " in text else text for text in (a, b))


def _atom_bounds(atom: _Atom) -> tuple[float, float]:
    if not atom.function:
        return 1, math.inf
    (a_low, a_high), (b_low, b_high) = map(bounds, atom.arguments)
    if atom.function != "//":
        pick = min if atom.function == "min" else max
        return pick(a_low, b_low), pick(a_high, b_high)
    if a_low < 0 or b_low < 1:
        return -math.inf, math.inf
    return a_low // b_high, (a_high if math.isinf(a_high) else a_high // b_low)


@functools.lru_cache(4096, typed=True)
def _floor_divide(dividend: Size, divisor: Size) -> Size:
    if divisor == 0:
        raise ZeroDivisionError
    if (quotient := exact_quotient(dividend, divisor)) is not None:
        return quotient
    if isinstance(divisor, Dim):
        return _opaque("//", dividend, divisor)
    if divisor < 0:
        return _floor_divide(-dividend, -divisor)
    whole = _size({m: f // divisor for m, f in _terms(dividend).items() if not m or f % divisor == 0})
    rest = dividend - whole * divisor
    if isinstance(rest, int):
        return whole
    ((first, *others), factor), offset = rest.terms[0], _terms(rest).get((), 0)
    if first.function == "//" and factor == 1 and not others and len(rest.terms) == 1 + bool(offset):
        inner, step = first.arguments
        if isinstance(step, int):  # one form for `n // 5 // 2` and `n // 10`, which strided layers reach alike
            return whole + _floor_divide(inner + offset * step, step * divisor)
    return whole + _opaque("//", rest, divisor)


def _opaque(function: str, *arguments: Size) -> Dim:
    text = _render_call(function, arguments, str)
    if len(text) > _MAX_TEXT:
        raise GraphcError("this size is too intricate an expression of the free dims")
    return Dim((((_Atom(text, function, arguments),), 1),))


def _degree(term: tuple[_Monomial, int]) -> tuple[int, _Monomial]:
    return len(term[0]), term[0]


def _terms(size: Size) -> _Terms:
    return dict(size.terms) if isinstance(size, Dim) else {(): size}


def _size(terms: _Terms) -> Size:
    kept = sorted((term for term in terms.items() if term[1]), key=lambda term: (-len(term[0]), term[0]))
    if not kept or not kept[0][0]:
        return kept[0][1] if kept else 0
    if max(len(kept), len(kept[0][0])) > _MAX_TERMS:
        raise GraphcError("this size is too intricate an expression of the free dims")
    return Dim(tuple(kept))
