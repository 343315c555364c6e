"""Finds the graph that a call names, and gives its params their values."""

from __future__ import annotations

import os
from collections import ChainMap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..errors import GraphcError, suggest
from ..expressions import as_number, evaluate
from ..ir import Frame
from ..ops import OPS
from .body import Body
from .limits import MAX_CALL_DEPTH, MAX_REPEAT
from .schema import GraphForm, NodeForm, SpecForm, check_form
from .scope import Scope
from .text import source as sources
from .text.source import Key, Source

SPEC_SUFFIXES = (".yaml", ".yml", ".json")


@dataclass
class Callee:
    name: str
    source: Source
    file: SpecForm
    form: GraphForm

    @property
    def is_file(self) -> bool:
        return self.form is self.file

    def body(self, caller: Body, scope: Scope, frame: Frame, output_names: dict[str, str]) -> Body:
        frames, callers = (*caller.frames, frame), (*caller.callers, caller.form)
        return Body(caller.model, self.file, self.form, scope, frames, callers, output_names)


def find_callee(body: Body, name: str, key: Key) -> Callee:
    if name in body.file.graphs:
        callee = Callee(name, body.source, body.file, body.file.graphs[name])
    elif name.lower().endswith(SPEC_SUFFIXES):
        path = (body.source.path.parent if body.source.path else Path()) / name
        with body.source.at(key):
            if not os.path.isfile(path):
                beside = path.parent.glob("*") if os.path.isdir(path.parent) else ()
                nearby = (other.name for other in beside if other.suffix.lower() in SPEC_SUFFIXES)
                raise GraphcError(f"there is no file {path}" + suggest(path.name, nearby))
            if path.resolve() not in body.model.files:
                source = sources.read(path)
                body.model.files[path.resolve()] = source, check_form(source)
        source, file = body.model.files[path.resolve()]
        callee = Callee(file.name or source.stem, source, file, file)
    else:
        hint = "; to use that op, write op" if name in OPS else suggest(name, body.file.graphs)
        raise body.source.error(f"'{name}' is neither an entry of graphs nor a .yaml or .json file{hint}", key)
    if any(callee.form is form for form in (*body.callers, body.form)):
        route = " -> ".join([*(frame.callee for frame in body.frames), callee.name])
        raise body.source.error(f"graphs call each other in a cycle: {route}", key)
    if len(body.frames) >= MAX_CALL_DEPTH:
        raise body.source.error(f"calls are nested more than {MAX_CALL_DEPTH} deep", key)
    return callee


def count_iterations(body: Body, form: NodeForm, key: Key) -> int:
    count = 1 if form.repeat is None else body.scope.count(form.repeat, (*key, "repeat"))
    if not 0 <= count <= MAX_REPEAT:
        raise body.source.error(f"repeat must be from 0 to {MAX_REPEAT:,}, and is {count}", (*key, "repeat"))
    return count


def length_of_iteration(body: Body, callee: Callee, form: NodeForm) -> int:
    """The characters that are read again in each iteration."""
    lengths = body.model.lengths
    if id(form) not in lengths:
        parts = [form, *([callee.file.params] if form.params and not callee.is_file else [])]
        lengths[id(form)] = _length(parts)
    if id(callee.form) not in lengths:
        graph = callee.form
        lengths[id(graph)] = _length([getattr(graph, key) for key in GraphForm.model_fields if key != "description"])
    return lengths[id(form)] + lengths[id(callee.form)]


def _length(value: Any) -> int:
    if isinstance(value, BaseModel):
        value = {key: item for key, item in value if key in value.model_fields_set}
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return 1 + (sum(map(_length, value)) if isinstance(value, list) else len(str(value)))


def callee_scope(body: Body, callee: Callee, form: NodeForm, iteration: int | None, key: Key) -> Scope:
    caller, dtype = body.scope, body.scope.dtype
    if iteration is not None:
        caller = Scope(body.source, key, _NO_PARAMS, dtype, {"i": iteration}, parent=caller)
        caller.dims = body.scope.dims
    own: dict[str, Any] = {"i": caller.lookup("i")} if caller.has_param("i") else {}
    of_file: dict[str, Any] = {}
    definitions = ChainMap(callee.form.params, callee.file.params)
    for name, given in form.params.items():
        place = (*key, "params", name)
        if name not in definitions:
            message = f"'{callee.name}' has no param '{name}'" + suggest(name, definitions, list_up_to=12)
            raise body.source.error(message, place, name=True)
        with body.source.at(place):
            (own if name in callee.form.params else of_file)[name] = _param_value(caller, given, definitions[name])
    if callee.is_file:
        scope = Scope(callee.source, (), callee.form, dtype, own)
    else:
        outer = body.scope.parent or body.scope
        if of_file:
            outer = Scope(callee.source, (), callee.file, dtype, {**outer.overrides, **of_file})
        scope = Scope(callee.source, ("graphs", callee.name), callee.form, dtype, own, parent=outer)
    scope.check()
    return scope


_NO_PARAMS = GraphForm.model_construct(nodes=[], outputs=[])


def _param_value(caller: Scope, given: Any, replaces: Any) -> Any:
    if isinstance(given, dict):
        return given
    if isinstance(replaces, dict) and isinstance(given, str) and given.isidentifier():
        return {"text": caller.word(given)}
    value = evaluate(given, caller)
    return {"text": value} if isinstance(value, str) else as_number(value)
