"""The table of converters.

A converter takes the builder, then the node's inputs, then its attributes by keyword, and returns a value or a tuple
of them. So its signature says what it implements: a node with any other attribute is refused. Only an input that it
declares as `Any` may be a sequence.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ....errors import GraphcError

MICROSOFT = "com.microsoft"
Ints = Sequence[int]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Choice = TypeVar("_Choice")


class UseBodyError(Exception):
    """The converter leaves this node to the body that the onnx library defines its op by. Its text says why."""


@dataclass(frozen=True)
class Converter:
    convert: Callable[..., Any]
    versions: range
    attributes: frozenset[str]
    foreign: bool
    """onnxruntime has the op, as version 1, where the onnx library has no schema for it."""


CONVERTERS: dict[tuple[str, str], Converter] = {}


def converts(
    op: str, first: int, last: int, *, domain: str = "", foreign: bool = False
) -> Callable[[_Function], _Function]:
    """`first` and `last` are the oldest and newest version of the op whose meaning the converter was written for."""

    def enter(function: _Function) -> _Function:
        parameters = inspect.signature(function).parameters.values()
        attributes = frozenset(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)
        CONVERTERS[domain, op] = Converter(function, range(first, last + 1), attributes, foreign or bool(domain))
        return function

    return enter


def with_attributes_of(other: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """For a converter that hands its `**attributes` to `other`: its signature gains the keywords of that."""

    def extend(function: _Function) -> _Function:
        own = [each for each in inspect.signature(function).parameters.values() if each.kind is not each.VAR_KEYWORD]
        more = [each for each in inspect.signature(other).parameters.values() if each.kind is each.KEYWORD_ONLY]
        vars(function)["__signature__"] = inspect.Signature([*own, *more])
        return function

    return extend


def require(condition: object, message: str) -> None:
    if not condition:
        raise GraphcError(message)


def choose(attribute: str, given: object, choices: Mapping[Any, _Choice]) -> _Choice:
    require(given in choices, f"{attribute} {given} is not implemented")
    return choices[given]
