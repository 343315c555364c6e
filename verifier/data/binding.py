"""Fits a user's tensors to a graph: finds each weight in a checkpoint, checks shapes, and rounds to the dtypes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compiler.dims import concrete
from ...compiler.errors import GraphcError, listing, suggest
from ...compiler.ir import Declaration, Graph
from ...compiler.manifest import Manifest, SignatureError, needs_scale, scale_keys
from ...compiler.signature import describe
from ...golden import blocks
from ...golden.interpreter import torch_dtype
from ...runtimes.files.lazy import Lazy
from ...runtimes.files.tensor_files import BEFORE
from ...runtimes.tensors import as_tensor, conform

_WRAPPER_PREFIXES = ("", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module.")
_BASE = "model."
_MOST_DESCRIBED = 20
"""Further weights that do not fit are only named."""


class Place(NamedTuple):
    """Where a weight is stored."""

    keys: Sequence[str]
    transposed: bool
    stacked: bool
    """The keys are those of each entry of axis 0 in turn."""

    def groups(self, shape: Sequence[int]) -> list[Sequence[str]]:
        """The keys that are joined to one another."""
        step = len(self.keys) // shape[0] if self.stacked else len(self.keys)
        return [self.keys[start : start + step] for start in range(0, len(self.keys), step)]


class Checkpoint(Mapping[str, Tensor]):
    """The graph's weights by full name, each read from the source when it is asked for.

    Every missing or misshapen weight is reported at once, on construction.
    """

    def __init__(self, graph: Graph, source: Mapping[str, Any], only: Mapping[str, Declaration] | None = None) -> None:
        self._weights = graph.weights if only is None else only
        self._source, self._keys = source, _stored_keys(graph, source)
        self._used = set(self._keys.values())
        self._aliases: dict[str, list[str]] = {}
        for name, weight in graph.weights.items():
            self._aliases.setdefault(weight.tied_to or name, []).append(name)
        if problems := {n: found for n, w in self._weights.items() if not w.tied_to and (found := self._problem(n))}:
            raise GraphcError(self._refusal(problems))

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __getitem__(self, name: str) -> Tensor:
        weight = self._weights[self._weights[name].tied_to or name]
        keys, transposed, stacked = self.place(weight.value.name)
        if stacked or ((transposed or len(keys) > 1) and blocks.elements(weight.value) > blocks.LARGE):
            return blocks.joined(self.blocks(name), concrete(weight.type.shape, {}))
        return self._joined(keys, transposed, torch_dtype(weight.type.dtype)).contiguous()

    def _joined(self, keys: Sequence[str], transposed: bool, dtype: torch.dtype) -> Tensor:
        parts = [conform(self._source[key], dtype, f"the weight '{key}'") for key in keys]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        return joined.mT if transposed else joined

    def blocks(self, name: str) -> Iterator[Tensor]:
        """A weight's rows, in order."""
        weight = self._weights[self._weights[name].tied_to or name]
        keys, transposed, stacked = place = self.place(weight.value.name)
        dtype, shape = torch_dtype(weight.type.dtype), concrete(weight.type.shape, {})
        if stacked:
            return (self._joined(group, transposed, dtype)[None] for group in place.groups(shape))
        step, axis = blocks.rows_at_once(shape), int(transposed and weight.type.rank == 2)

        def split(key: str) -> Iterator[Tensor]:
            return (conform(part, dtype, f"the weight '{key}'") for part in torch.split(self._stored(key), step, axis))

        if axis:
            return (torch.cat(columns).T for columns in zip(*map(split, keys), strict=True))
        return (block.mT if transposed else block for key in keys for block in split(key))

    def _own_keys(self, name: str) -> list[str]:
        return [key for alias in self._aliases[name] if (key := self._keys.get(alias))]

    def place(self, name: str) -> Place:
        weight = self._weights[name]
        for key in self._own_keys(name)[:1]:
            if weight.sources != (name,) or (weight.transpose and self._stored(key).shape == weight.type.shape):
                return Place([key], False, False)
        keys = [self._keys.get(key, key) for key in weight.stored_keys() or (name,)]
        return Place(keys, weight.transpose, weight.stack)

    def _stored(self, key: str) -> Tensor:
        return as_tensor(self._source[key], f"the weight '{key}'")

    def unread(self) -> list[str]:
        """The keys of the source that no weight is read from."""
        return [key for key in self._source if key not in self._used]

    def _refusal(self, problems: Mapping[str, str]) -> str:
        """A near name is one that no other weight reads."""
        spare, names, lines = self.unread(), list(problems), []
        for name in names[:_MOST_DESCRIBED]:
            missing = [key for key in self.place(name).keys if key not in self._source]
            lines.append(problems[name] + (suggest(missing[0], spare) if missing else ""))
        if rest := names[_MOST_DESCRIBED:]:
            lines.append(f"and {len(rest)} more: {', '.join(rest)}")
        return "the weights do not fit the spec:\n  " + "\n  ".join(lines)

    def _problem(self, name: str) -> str | None:
        keys, transposed, stacked = place = self.place(name)
        if missing := [key for key in keys if key not in self._source]:
            if stacked:
                return f"'{name}' lacks {len(missing):,} of its {len(keys):,} keys: {listing(map(repr, missing), 3)}"
            looked = "" if missing == [name] else ": there is no " + " and no ".join(f"'{key}'" for key in missing)
            return f"'{name}' is missing{looked}"
        for key in keys:
            scales = [scale for scale in scale_keys(key) if scale in self._source]
            unread = scales and self._used.isdisjoint(scales)
            if unread and needs_scale(str(self._stored(key).dtype), self._weights[name].type.dtype.value):
                advice = "run graphc import on the quantised folder to get a spec that reads it"
                return f"'{key}' is quantised, and the spec does not read its scale '{scales[0]}'; {advice}"
        wanted = list(concrete(self._weights[name].type.shape, {}))
        stored = [*wanted[:-2], *wanted[-2:][::-1]] if transposed else wanted
        for group in place.groups(wanted):
            if found := self._misfit(group, stored[stacked:]):
                what = f"each entry of '{name}'" if stacked else f"'{name}'"
                return f"{what} must be {stored[stacked:]}{' before its transpose' if transposed else ''}, but {found}"
        own = self._own_keys(name)
        copies = [as_tensor(self._source[key], key) for key in own if len(own) > 1]
        if any(not torch.equal(copies[0], other) for other in copies[1:]):
            return f"{' and '.join(own)} have the same `from`, so they share storage, but their given values differ"
        return None

    def _misfit(self, keys: Sequence[str], stored: list[int]) -> str | None:
        """What the keys hold, unless they join to that shape."""
        shapes = [list(self._stored(key).shape) for key in keys]
        joins = all(shape and shape[1:] == stored[1:] for shape in shapes) and [sum(s[0] for s in shapes)] == stored[:1]
        if shapes == [stored] or joins:
            return None
        found = " and ".join(f"'{key}' is {shape}" for key, shape in zip(keys, shapes, strict=True))
        return found + ("; is it transposed?" if len(stored) == 2 and shapes == [stored[::-1]] else "")


def _key(name: str, source: Mapping[str, Any]) -> str | None:
    return next((prefix + name for prefix in _WRAPPER_PREFIXES if prefix + name in source), None)


def _stored_keys(graph: Graph, source: Mapping[str, Any]) -> dict[str, str]:
    """The source's key for each name and `from` of a weight that it has.

    As in the transformers library, a checkpoint may lack `model.` before its keys, or have it where the spec does not.
    Only one of the two may use that prefix, or two weights could be taken for each other.
    """
    names = {key for name, weight in graph.weights.items() for key in (name, *weight.stored_keys())}
    keys = {name: key for name in names if (key := _key(name, source))}
    prefixes = tuple(wrapper + _BASE for wrapper in _WRAPPER_PREFIXES)
    if any(name.startswith(_BASE) for name in names) != any(key.startswith(prefixes) for key in source):
        others = {name: name.removeprefix(_BASE) if name.startswith(_BASE) else _BASE + name for name in names}
        found = {name: key for name, other in others.items() if other not in names and (key := _key(other, source))}
        keys = found | keys
    return keys


def weight_keys(graph: Graph, source: Mapping[str, Any]) -> set[str]:
    """Where the source holds weights of the graph."""
    names = [name for name in graph.weights if name not in graph.outputs]
    names += [key for weight in graph.weights.values() for key in weight.stored_keys()]
    return {key for name in names if (key := _key(name, source))}


def bind_inputs(graph: Graph, source: Mapping[str, Any]) -> tuple[dict[str, Tensor], Mapping[str, Tensor]]:
    """The inputs and the starting state that the source holds. A dump of the same graph may serve as the source."""
    declared = {**graph.inputs, **graph.state}
    is_dump = any(value.name in source for value in graph.computed())
    for name in () if is_dump else source:
        if name not in graph.declarations():
            raise GraphcError(f"'{name}' is not an input of {graph.name}" + suggest(name, declared, list_up_to=12))
    keys = {name: name + BEFORE if name + BEFORE in source else name for name in declared}
    found = {name: partial(_conformed, source, key, declared[name]) for name, key in keys.items() if key in source}
    if not found:
        raise GraphcError(f"the inputs hold none of {', '.join(graph.inputs)}")
    state = Lazy({name: found[name] for name in graph.state if name in found})
    for name, tensor in state.items():
        if tensor.shape != graph.state[name].type.shape:
            raise GraphcError(f"the state '{name}' is {graph.state[name].type}, but is given as {list(tensor.shape)}")
    return {name: found[name]() for name in graph.inputs if name in found}, state


def given_sizes(graph: Graph, source: Mapping[str, Any] | None) -> Mapping[str, int]:
    """The free dims of the inputs that the source holds. If they do not fit, binding them will say why."""
    keys = {name: key for name in graph.inputs for key in (name, name + BEFORE) if key in (source or ())}
    if source is None or not keys:
        return graph.dims
    try:
        return Manifest(describe(graph)).sizes({n: as_tensor(source[key], f"'{n}'").shape for n, key in keys.items()})
    except SignatureError:
        return graph.dims


def _conformed(source: Mapping[str, Any], key: str, declaration: Declaration) -> Tensor:
    return conform(source[key], torch_dtype(declaration.type.dtype), f"'{declaration.value.name}'")
