"""Inputs, weights and state: their types, their `init` and their keys in a checkpoint."""

from __future__ import annotations

import math
import re
from typing import Any

from ..dims import Dim
from ..dtypes import BOOL, parse_dtype
from ..errors import GraphcError, suggest
from ..expressions import as_number, describe, evaluate
from ..ir import Declaration, Init, TensorType, Value
from ..manifest import ENTRY
from ..ops.contract.attributes import nested_shape
from ..ops.contract.checks import normal_axis
from .schema import INIT_KINDS, StateForm, TensorForm, WeightForm
from .scope import Scope
from .text.source import Key


def declared_type(scope: Scope, form: TensorForm, key: Key, *, free: bool) -> TensorType:
    with scope.source.at((*key, "dtype")):
        dtype = parse_dtype(scope.word(form.dtype), scope.dtype)
    shape = []
    for axis, source in enumerate(form.shape):
        is_bare_list = (*key, axis) in scope.source.nodes
        place = (*key, axis) if is_bare_list else (*key, "shape", axis)
        size = scope.size(source, place)
        if isinstance(size, Dim) and not free:
            message = f"weights and state have fixed sizes, and {size} is free at run time; make it a param"
            raise scope.source.error(message, place)
        if isinstance(size, int) and size < 1:
            hint = "; a size that varies is a name under dims" if source == -1 else ""
            raise scope.source.error(f"a size must be at least 1, and this is {size}{hint}", place)
        shape.append(size)
    return TensorType(dtype, tuple(shape))


def declare(scope: Scope, section: str, name: str, full_name: str, form: TensorForm) -> Declaration:
    key = (*scope.key, section, name)
    type = declared_type(scope, form, key, free=section == "inputs")
    value = Value(full_name, type, state=full_name if section == "state" else None)
    init, span = read_init(scope, form, type, key), scope.source.span(key, name=True)
    shard = _shard_axis(scope, form, type, (*key, "shard")) if isinstance(form, StateForm) else None
    if not isinstance(form, WeightForm):
        return Declaration(value, init, span=span, shard=shard)
    stack, transpose = scope.truth(form.stack, (*key, "stack")), scope.truth(form.transpose, (*key, "transpose"))
    if stack and (problem := _cannot_stack(scope, form, type, transpose)):
        raise scope.source.error(problem, (*key, "stack"))
    sources = tuple(_source(scope, text, stack, (*key, "from", index)) for index, text in enumerate(form.sources))
    if transpose and type.rank < 2:
        raise scope.source.error("transpose swaps the last two axes, and this weight has fewer", (*key, "transpose"))
    if transpose and sources == (full_name,) and type.shape[-1] == type.shape[-2] != 1:
        message = (
            f"a file would not show whether the square '{full_name}' is already transposed; "
            "give the weight a name that differs from its `from`"
        )
        raise scope.source.error(message, (*key, "transpose"))
    return Declaration(value, init, sources, transpose, span=span, shard=shard, stack=stack)


def _cannot_stack(scope: Scope, form: WeightForm, type: TensorType, transpose: bool) -> str | None:
    if not form.sources:
        return f"stack needs a `from` that names each entry, as in 'experts.{ENTRY}.weight'"
    if type.rank < 2 + transpose:
        needs = "a stack that is transposed needs three axes" if transpose else "a stack needs two axes"
        return f"{needs} or more, and this weight has {type.rank}"
    if scope.has("e"):
        return f"a stack numbers its entries with {ENTRY}, so no param or dim may be named e"
    return None


def _source(scope: Scope, text: str, stack: bool, key: Key) -> str:
    """A key in a checkpoint. That of a stack keeps its `{e}`."""
    for expression in () if scope.has("e") else re.findall(r"\{([^{}]*\be\b[^{}]*)\}", text):
        if not stack:
            raise scope.source.error(f"unknown param or dim 'e'; {ENTRY} numbers the entries of `stack: true`", key)
        if expression.strip() != "e":
            raise scope.source.error(f"e must stand alone in its braces, and this has {{{expression}}}", key)
    filled = scope.fill(text, key, "e" if stack else None)
    if stack and ENTRY not in filled:
        raise scope.source.error(f"each key of a stack needs {ENTRY}, the number of the entry", key)
    return filled


def _shard_axis(scope: Scope, form: StateForm, type: TensorType, key: Key) -> int | None:
    if form.shard is False:
        return None
    with scope.source.at(key):
        axis = evaluate(form.shard, scope)
        if axis is False:
            return None
        if axis is True or not isinstance(axis, int):
            raise GraphcError(f"shard is the number of an axis, or false for none, and this is {describe(axis)}")
        return normal_axis(axis, type)


def read_init(scope: Scope, form: TensorForm, type: TensorType, key: Key) -> Init | None:
    if form.init is None:
        return None
    key = (*key, "init")
    if len(form.init) != 1:
        raise scope.source.error(f"init has one key, of {', '.join(INIT_KINDS)}", key)
    ((kind, given),) = form.init.items()
    if kind not in INIT_KINDS:
        raise scope.source.error(f"unknown init '{kind}'" + suggest(kind, INIT_KINDS, list_up_to=9), (*key, kind))
    key = (*key, kind)
    with scope.source.at(key):
        return Init(kind, _arguments(scope, kind, given, type, key))


def _arguments(scope: Scope, kind: str, given: Any, type: TensorType, key: Key) -> Any:
    if kind == "values":
        values = _values(scope, given, type)
        shape = nested_shape(values)
        if shape and shape != type.shape[-len(shape) :]:
            raise GraphcError(f"the values have shape {list(shape)}, and the tensor {list(type.shape)}")
        return values
    if kind == "padding_mask":
        if not type.rank or not scope.truth(given, key):
            raise GraphcError("write {padding_mask: true}, on a tensor with at least one axis")
        return None
    if kind == "lengths":
        if not type.dtype.is_integer:
            raise GraphcError(f"lengths are integers, and this tensor is {type.dtype}")
        return scope.size(given, key)
    if not isinstance(given, list) or len(given) != 2:
        raise GraphcError(f"{kind} takes [{'mean, deviation' if kind == 'normal' else 'low, high'}]")
    if kind == "integers":
        return tuple(scope.size(bound, key) for bound in given)
    first, second = (as_number(evaluate(number, scope)) for number in given)
    if not type.dtype.is_float:
        raise GraphcError(f"{kind} makes floats, and this tensor is {type.dtype}; use integers")
    if not math.isfinite(first + second) or second < (0 if kind == "normal" else first):
        raise GraphcError(f"[{first}, {second}] is not a finite {'spread' if kind == 'normal' else 'range'}")
    return first, second


def _values(scope: Scope, given: Any, type: TensorType) -> Any:
    if isinstance(given, list):
        return tuple(_values(scope, item, type) for item in given)
    number = as_number(evaluate(given, scope))
    return bool(number) if type.dtype is BOOL else type.dtype.round(number)
