"""The expressions that stand for numbers in a spec. They are parsed and walked, never passed to `eval`."""

from __future__ import annotations

import ast
import functools
import math
import operator
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from . import dims
from .dims import Dim
from .errors import GraphcError

MAX_LENGTH = 1000
MAX_INTEGER_BITS = 256

Result = bool | int | float | str | Dim


class Names(Protocol):
    """What the names in an expression mean."""

    def lookup(self, name: str) -> Result: ...


def evaluate(source: object, names: Names) -> Result:
    """The value of a number, a boolean or the text of an expression."""
    if isinstance(source, int) and source.bit_length() > MAX_INTEGER_BITS:
        raise GraphcError(f"a whole number may have {MAX_INTEGER_BITS} bits")
    if isinstance(source, bool | int | float | Dim):
        return source
    if not isinstance(source, str):
        raise GraphcError(f"expected a number or an expression, found {describe(source)}")
    try:
        return _walk(_parse(source), names)
    except ZeroDivisionError:
        raise GraphcError(f"'{source}' divides by zero") from None
    except OverflowError:
        raise GraphcError(f"'{source}' is too large") from None
    except RecursionError:
        raise GraphcError("the expression, or the chain of params behind it, is nested too deeply") from None


def as_size(value: Result) -> dims.Size:
    """A whole number or a size over the dims. `hidden / 2` counts when it comes out whole."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, bool | float | str):
        raise GraphcError(f"expected a whole number, found {describe(value)}")
    return value


def as_number(value: Result) -> bool | int | float:
    if isinstance(value, Dim):
        raise GraphcError(f"{value} is free at run time, so it can stand only in a shape or a bound; use a param")
    if isinstance(value, str):
        raise GraphcError(f"expected a number, found {describe(value)}")
    return value


def describe(value: object) -> str:
    """A value from a spec, as a message names it."""
    if isinstance(value, dict | list | tuple):
        return "a mapping" if isinstance(value, dict) else "a list"
    if isinstance(value, bool):
        return str(value).lower()
    return "nothing" if value is None else f"the text '{value[:200]}'" if isinstance(value, str) else str(value)


@functools.lru_cache(maxsize=4096)
def _parse(source: str) -> ast.expr:
    if len(source) > MAX_LENGTH:
        raise GraphcError(f"an expression may have {MAX_LENGTH} characters, and this one has {len(source)}")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source.strip(), mode="eval").body
    except (SyntaxError, ValueError, MemoryError):
        cut = source.count("(") != source.count(")")
        hint = "; inside [...] or {...}, quote an expression that holds a comma" if cut else ""
        raise GraphcError(f"cannot read '{source}' as an expression{hint}") from None


_WORDS: dict[str, Result] = {"inf": math.inf, "true": True, "false": False}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "abs": abs,
    "sqrt": math.sqrt,
    "log": math.log,
    "floor": math.floor,
    "ceil": math.ceil,
}
RESERVED = frozenset(_WORDS)
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def _walk(node: ast.expr, names: Names) -> Result:
    match node:
        case ast.Constant(value=str() as text):
            return text.encode(errors="replace").decode()  # an escape may spell half a surrogate pair
        case ast.Constant(value=bool() | int() | float() as value):
            return _bounded(value)
        case ast.Name(id=name):
            return _WORDS[name] if name in _WORDS else names.lookup(name)
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return not as_number(_walk(operand, names))
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return _apply(_OPERATORS[type(op)], [_walk(operand, names)])
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _apply(_OPERATORS[type(op)], [_walk(left, names), _walk(right, names)])
        case ast.BoolOp(op=op, values=operands):
            for operand in operands[:-1]:
                if bool(first := as_number(_walk(operand, names))) == isinstance(op, ast.Or):
                    return first
            return _walk(operands[-1], names)
        case ast.Compare(left=left, ops=ops, comparators=rest) if all(type(op) in _OPERATORS for op in ops):
            values = [_walk(operand, names) for operand in (left, *rest)]
            return all(_compare(op, a, b) for op, a, b in zip(ops, values, values[1:], strict=False))
        case ast.IfExp(test=test, body=body, orelse=orelse):
            return _walk(body if as_number(_walk(test, names)) else orelse, names)
        case ast.Call(func=ast.Name(id=name), args=[_, *_] as arguments, keywords=[]) if name in _FUNCTIONS:
            return _apply(_FUNCTIONS[name], [_walk(argument, names) for argument in arguments])
    hint = "; a power is written **" if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitXor) else ""
    raise GraphcError(
        f"'{ast.unparse(node)}' is not allowed: an expression holds arithmetic, comparisons, and, or, not, "
        f"if-else and {', '.join(_FUNCTIONS)}{hint}"
    )


def _compare(op: ast.cmpop, a: Result, b: Result) -> bool:
    if not (isinstance(a, str) and isinstance(b, str)):
        a, b = as_number(a), as_number(b)
    return bool(_OPERATORS[type(op)](a, b))


def _apply(function: Callable[..., Any], arguments: list[Result]) -> Result:
    if any(isinstance(argument, Dim) for argument in arguments):
        return _bounded(_apply_to_sizes(function, map(as_size, arguments)))
    numbers = [as_number(argument) for argument in arguments]
    if function is operator.pow and abs(numbers[0]) > 1 and abs(numbers[1]) > 1100:
        raise OverflowError
    try:
        result = function(*numbers)
    except (TypeError, ValueError):
        result = None
    if not isinstance(result, int | float):
        raise GraphcError(f"{function.__name__} of {', '.join(map(str, numbers))} is not a real number")
    return _bounded(result)


def _bounded(value: Result) -> Result:
    numbers = [factor for _, factor in value.terms] if isinstance(value, Dim) else [value]
    if any(isinstance(number, int) and number.bit_length() > MAX_INTEGER_BITS for number in numbers):
        raise OverflowError
    return value


def _apply_to_sizes(function: Callable[..., Any], arguments: Iterable[dims.Size]) -> dims.Size:
    first, *rest = arguments
    if function in (min, max):
        return functools.reduce(dims.minimum if function is min else dims.maximum, rest, first)
    if function in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.neg):
        return as_size(function(first, *rest))
    if function is operator.pow and isinstance(rest[0], int) and 0 <= rest[0] <= 8:
        return dims.product([first] * rest[0])
    if function is operator.truediv:
        if rest[0] == 0:
            raise ZeroDivisionError
        if (quotient := dims.exact_quotient(first, rest[0])) is not None:
            return quotient
        raise GraphcError(f"{first} / {rest[0]} need not be a whole number; write //")
    raise GraphcError(f"a free dim takes + - * // % min and max, and not {function.__name__}")
