"""Loads a spec: finds it, applies the overrides, and turns it into a typed Graph."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import dims
from ..dtypes import parse_dtype
from ..errors import GraphcError, suggest
from ..expressions import describe
from ..ir import Graph
from ..precision import Precision, with_precision
from .body import Body, Model, current
from .calls import read_body
from .expansion_check import check_expansion
from .schema import SpecForm, check_form
from .scope import Scope
from .text import source as sources

SpecLike = str | os.PathLike[str] | Mapping[str, Any]


def shipped_specs() -> dict[str, Path]:
    from ... import specs

    return {path.stem: path for path in sorted(Path(specs.__file__).parent.glob("*.yaml"))}


def load(
    spec: SpecLike, params: Mapping[str, Any] | None = None, dtype: object = None, precision: Precision | None = None
) -> Graph:
    """Read and check a spec: a path, the name of a shipped spec, or a dict.

    `params` overrides params and the sample sizes of dims. `dtype` replaces the spec's default dtype.
    `precision` runs some nodes in another dtype, as in `{"layers.*.mlp_out": "bfloat16"}`.
    """
    source = sources.from_mapping(spec) if isinstance(spec, Mapping) else sources.read(_locate(spec))
    return _load(source, params, dtype, precision)


def load_hidden(spec: Mapping[str, Any], model: str, params: Mapping[str, Any], dtype: object) -> Graph:
    """Load a spec that graphc made for a checkpoint. Messages name the model, and not a place in the spec."""
    return _load(replace(sources.from_mapping(spec), label=model, hidden=True), params, dtype, None)


def _load(
    source: sources.Source, params: Mapping[str, Any] | None, dtype: object, precision: Precision | None
) -> Graph:
    file = check_form(source)
    with source.at(("dtype",)):
        default = parse_dtype(file.dtype)
    if dtype is not None:
        default = parse_dtype(dtype)
    overrides = _overrides(file, params or {})
    scope = Scope(source, (), file, default, {name: overrides[name] for name in overrides if name in file.params})
    scope.check()
    model = Model({name: _sample_size(scope, name, overrides.get(name, size)) for name, size in file.dims.items()})
    model.dtypes_may_change = bool(precision)
    scope.dims = {name: dims.symbol(name) for name in file.dims}
    if source.path is not None:
        model.files[source.path.resolve()] = source, file

    body = Body(model, file, file, scope)
    body.declare("inputs")
    shapes = [size for declaration in model.inputs.values() for size in declaration.type.shape]
    found = {name for _, name, _, _ in dims.solving_order(shapes)}
    for name in set(dims.symbols(*shapes)) - found:
        message = f"the size of '{name}' cannot be found from the inputs; give one input an axis of that size"
        raise source.error(message, ("dims", name), name=True)
    scope.dims = {name: size for name, size in scope.dims.items() if name in found}
    check_expansion(body)
    outputs = read_body(body)

    first: dict[str, int] = {}
    for index, name in enumerate(file.outputs):
        if first.setdefault(name, index) != index:
            raise source.error(f"the output '{name}' is named twice", ("outputs", index))
    updates = {name: cell.value for name, cell in model.cells.items() if cell.value.name != name}
    if not outputs and not updates:
        raise source.error("the graph has no output and writes no state", ("outputs",))
    called_files = [other.data for other, _ in model.files.values() if other is not source]
    content = [source.data, called_files, overrides, default]
    graph = Graph(
        name=file.name or source.stem,
        dtype=default,
        dims={name: size for name, size in model.sizes.items() if name in found},
        inputs=model.inputs,
        weights=model.weights,
        state=model.state,
        nodes=tuple(model.nodes),
        outputs={name: current(output) for name, output in zip(file.outputs, outputs, strict=True)},
        updates=updates,
        guards=tuple(model.guards.values()),
        spec_hash=hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest(),
    )
    return with_precision(graph, precision)


def _locate(spec: object) -> Path:
    if not isinstance(spec, str | os.PathLike):
        raise GraphcError(f"a spec is a path, the name of a shipped spec or a dict, and not {type(spec).__name__}")
    path = Path(spec)
    if os.path.exists(path) and not path.is_dir():
        return path
    shipped = shipped_specs()
    if str(spec) in shipped:
        return shipped[str(spec)]
    if ".py:" in str(spec):
        raise GraphcError(f"{spec} names a Python model, and not a spec; `graphc import` converts it to a spec")
    nearby = [str(other) for other in path.parent.glob("*")] if os.path.isdir(path.parent) else []
    hint = suggest(spec, [*shipped, *(name for name in nearby if os.path.isfile(name))]) or suggest(path.stem, shipped)
    raise GraphcError(f"there is no spec '{spec}'" + (hint or f"; the shipped specs are {', '.join(shipped)}"))


def _overrides(file: SpecForm, params: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(params, Mapping):
        raise GraphcError(f'params map names to values, as in {{"batch": 8}}, and this is {describe(params)}')
    overrides = {}
    for name, given in sorted(params.items(), key=lambda pair: str(pair[0])):
        if name not in file.params and name not in file.dims:
            hint = suggest(name, [*file.params, *file.dims], list_up_to=30)
            raise GraphcError(f"the spec has no param or dim '{name}'{hint}")
        value = given.tolist() if hasattr(type(given), "tolist") else given
        if isinstance(value, Mapping) and set(value) == {"text"}:
            value = dict(value)
        elif isinstance(file.params.get(name), dict):
            value = {"text": str(value)}
        elif not isinstance(value, bool | int | float | str):
            raise GraphcError(f"the value given for '{name}' must be a number, a boolean or an expression")
        overrides[name] = value
    return overrides


def _sample_size(scope: Scope, name: str, source: object) -> int:
    if (size := scope.count(source, ("dims", name))) < 1:
        raise scope.source.error(f"the size of '{name}' must be at least 1, and is {size}", ("dims", name))
    return size
