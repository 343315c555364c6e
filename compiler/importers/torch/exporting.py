"""Gets an exported program, with the names of its inputs, its outputs and its free dims."""

from __future__ import annotations

import inspect
import logging
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ...errors import GraphcError, listing, suggest
from ..base import Original, Request
from ..to_spec.naming import Names
from ..translate.builder import Intent
from .casts import with_marks
from .modules import blamed, for_inference
from .tracing import Replacements, as_exported, for_export, padded_encoders

_SAMPLE_SIZES = (2, 16, 24, 32)
"""For a free dim that has none, by the axis that it is first met on. torch fixes a dim whose sample size is 1."""


@dataclass(frozen=True)
class Traced:
    name: str
    program: torch.export.ExportedProgram
    outputs: Sequence[str]
    dim_names: Mapping[tuple[str, int], str]
    """By input and axis, where the user named them."""
    examples: Mapping[str, Any]
    """By name, for each of the program's inputs, flat."""
    original: Original
    updates: Mapping[str, str]
    """For an input that the module may change, the name of the output that then holds its new value."""
    notes: Sequence[str] = ()
    intents: Sequence[Intent] | None = None
    """What each mark of a cast in the program means. None if it was exported without marks."""


def quietly() -> ExitStack:
    """torch warns and logs about its own insides while it exports."""
    stack = ExitStack()
    stack.enter_context(warnings.catch_warnings())
    warnings.simplefilter("ignore")
    stack.callback(logging.disable, logging.root.manager.disable)
    logging.disable(logging.CRITICAL)
    return stack


def loaded(path: Path) -> torch.export.ExportedProgram:
    plain_tensors = mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1")
    with blamed(f"cannot read {path} as a file of torch.export.save"), quietly(), plain_tensors:
        return torch.export.load(path)


def exported(module: nn.Module, request: Request) -> Traced:
    name, given = type(module).__name__, _examples(request)
    if given is None:
        raise GraphcError(
            f"tracing {name} needs example inputs: give --input NAME=SHAPE[:DTYPE] or --inputs FILE "
            "(in Python, example_inputs)"
        )
    parameters = inspect.signature(module.forward).parameters
    positional = [p.name for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    keywords = {p.name for p in parameters.values() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    by_name = isinstance(given, Mapping) and (
        keywords.issuperset(given) or (len(given) > 1 and any(p.kind is p.VAR_KEYWORD for p in parameters.values()))
    )
    if isinstance(given, Mapping) and not by_name and len(given) > 1 and not keywords.isdisjoint(given):
        wrong = next(key for key in given if key not in keywords)
        raise GraphcError(f"{name}.forward has no argument '{wrong}'" + suggest(wrong, keywords, list_up_to=12))
    args = () if by_name else tuple(given.values() if isinstance(given, Mapping) else given)
    kwargs, free = dict(given) if by_name else {}, request.dynamic_shapes
    if _returns_a_cache(module, keywords, {*positional[: len(args)], *kwargs}):
        kwargs["use_cache"] = False
        if isinstance(free, dict | tuple | list):
            free = {**free, "use_cache": None} if isinstance(free, dict) else (*free, None)

    def entries(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        names = _input_names(args, kwargs, list(given) if isinstance(given, Mapping) else positional)
        return dict(zip(names, pytree.tree_leaves((args, kwargs)), strict=True))

    examples, structure = entries(args, kwargs), pytree.tree_structure((args, kwargs))
    dim_names = _named_dims(request, examples)
    if dim_names and free is not None:
        raise GraphcError("give the free dims in the inputs' shapes or in dynamic_shapes, and not both")
    if dim_names:
        free = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
        for input in dict.fromkeys(input for input, _ in dim_names):
            free[examples[input]] = {axis: torch.export.Dim.DYNAMIC for each, axis in dim_names if each == input}
    replacements, notes = Replacements(entries), list[str]()
    with (
        blamed(f"torch.export cannot trace {name}"),
        quietly(),
        for_inference(module),
        for_export(),
        replacements.watching(module),
        padded_encoders(module, notes),
    ):
        program, intents = with_marks(module, args, kwargs, free)
    dim_names = dim_names or _names_in(free, examples)

    def call(*args: Any, **kwargs: Any) -> Any:
        with for_inference(module), replacements.watching(module):
            return module(*args, **kwargs)

    real = request.example_inputs is not None
    traced = _traced(name, program, structure, examples, dim_names, call, replacements, given_values=real)
    return replace(traced, notes=notes, intents=intents)


def _returns_a_cache(module: nn.Module, keywords: set[str], passed: set[str]) -> bool:
    """As the decoders of the transformers library do unasked. torch.export cannot return that object."""
    by_default = getattr(getattr(module, "config", None), "use_cache", False) is True
    return by_default and "use_cache" in keywords and passed.isdisjoint(("use_cache", "past_key_values"))


def of_program(program: torch.export.ExportedProgram, name: str, request: Request) -> Traced:
    structure = program.call_spec.in_spec
    args, kwargs = pytree.tree_unflatten(range(structure.num_leaves), structure)
    signature = program.module_call_graph[0].signature
    names = _input_names(args, kwargs, (signature and signature.forward_arg_names) or [])
    nodes = {node.name: node for node in program.graph.nodes}
    taken = [each.arg for each in program.graph_signature.input_specs if each.kind.name == "USER_INPUT"]
    examples = {n: getattr(arg, "value", nodes[arg.name].meta.get("val")) for n, arg in zip(names, taken, strict=True)}
    if program.example_inputs is not None:
        examples = dict(zip(names, pytree.tree_leaves(program.example_inputs), strict=True))
    given = _examples(request, examples)
    if isinstance(given, tuple) and len(given) > len(names):
        raise GraphcError(f"{name} takes {listing(names)}, and there are {len(given)} example inputs")
    given = dict(given if isinstance(given, Mapping) else zip(names, given or (), strict=False))
    for wrong in given.keys() - examples.keys():
        raise GraphcError(f"{name} has no input '{wrong}'" + suggest(wrong, examples, list_up_to=12))
    examples |= given

    def call(*args: Any, **kwargs: Any) -> Any:
        with quietly():
            return program.module()(*args, **kwargs)

    stored = program.example_inputs is not None and not request.input_forms
    dim_names, real = _named_dims(request, examples), stored or request.example_inputs is not None
    return _traced(name, program, structure, examples, dim_names, call, None, given_values=real)


def _traced(
    name: str,
    program: torch.export.ExportedProgram,
    structure: pytree.TreeSpec,
    examples: dict[str, Any],
    dim_names: Mapping[tuple[str, int], str],
    call: Callable[..., Any],
    replacements: Replacements | None,
    *,
    given_values: bool,
) -> Traced:
    replaced = replacements.names if replacements else []
    outputs = _output_names((replacements and replacements.own_results) or program.call_spec.out_spec, examples)
    tensors = {key: value for key, value in examples.items() if isinstance(value, Tensor)}
    changing = list(dict.fromkeys([*replaced, *tensors]))
    updates = dict(zip(changing, _distinct([f"{key}_out" for key in changing], [*examples, *outputs]), strict=True))
    outputs += [updates[key] for key in replaced]

    def run(inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        leaves = [_copy_like(inputs[key], value) if key in tensors else value for key, value in examples.items()]
        args, kwargs = pytree.tree_unflatten(leaves, structure)
        with as_exported():
            results = dict(zip(outputs, pytree.tree_leaves(call(*args, **kwargs)), strict=True))
        passed = {updates[key]: leaf for key, leaf in zip(examples, leaves, strict=True) if key in tensors}
        return {key: _for_spec(value) for key, value in (passed | results).items() if isinstance(value, Tensor)}

    original = Original("PyTorch", run, {k: _for_spec(v) for k, v in tensors.items()} if given_values else None)
    return Traced(name, program, outputs, dim_names, examples, original, updates)


def _for_spec(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).cpu()


def _copy_like(given: Tensor, example: Tensor) -> Tensor:
    copy = given.to(example.device, copy=True)
    return torch.view_as_complex(copy.contiguous()) if example.is_complex() else copy


def _examples(request: Request, known: Mapping[str, Any] | None = None) -> Any:
    """Tensors by name or in order. Each is a copy, since torch takes one that is passed twice for one input."""
    given = request.example_inputs
    if given is not None and not isinstance(given, Mapping | tuple | list):
        given = (given,)
    if given is not None:
        with blamed("the example inputs are not tensors"):
            given = pytree.tree_map_only(
                (np.ndarray, Tensor),
                lambda each: torch.as_tensor(each.copy()) if isinstance(each, np.ndarray) else each.detach().clone(),
                dict(given) if isinstance(given, Mapping) else tuple(given),
            )
    if not request.input_forms or isinstance(given, tuple):
        return given
    sizes, made = dict(request.sample_sizes), {}
    for name, form in request.input_forms.items():
        like = (known or {}).get(name)
        dtype = getattr(torch, form.dtype.value) if form.dtype else getattr(like, "dtype", torch.float32)
        shape = [
            sizes.setdefault(size, _SAMPLE_SIZES[min(axis, 3)]) if isinstance(size, str) else size
            for axis, size in enumerate(form.shape)
        ]
        with blamed(f"cannot make an example of shape {shape} for '{name}'"):
            made[name] = torch.ones(shape, dtype=dtype)
    return made | (given or {})


def _named_dims(request: Request, examples: Mapping[str, Any]) -> dict[tuple[str, int], str]:
    named = {}
    for name, form in request.input_forms.items():
        if not isinstance(example := examples.get(name), Tensor) or example.ndim != len(form.shape):
            raise GraphcError(
                f"--input {name} has {len(form.shape)} axes, "
                "but the example inputs have no tensor with that name and number of axes"
            )
        for axis, size in enumerate(form.shape):
            if isinstance(size, str):
                named[name, axis] = size
            if example.shape[axis] == 1 if isinstance(size, str) else example.shape[axis] != size:
                why = (
                    "and torch.export treats a dim of size 1 as fixed; use an example of size 2 or more"
                    if isinstance(size, str)
                    else f"but --input says {size}"
                )
                raise GraphcError(f"axis {axis} of the example for '{name}' is {example.shape[axis]}, {why}")
    return named


def _names_in(dynamic_shapes: Any, examples: Mapping[str, Any]) -> dict[tuple[str, int], str]:
    """The names of the `torch.export.Dim`s, where the inputs are plain tensors."""
    by_order = isinstance(dynamic_shapes, tuple | list)
    inputs = dict(zip(examples, dynamic_shapes, strict=False)) if by_order else dynamic_shapes
    return {
        (name, axis % examples[name].ndim): dim.__name__
        for name, axes in (inputs.items() if isinstance(inputs, dict) else ())
        if isinstance(examples.get(name), Tensor) and axes
        for axis, dim in (axes.items() if isinstance(axes, dict) else enumerate(axes))
        if getattr(dim, "__name__", "").isidentifier()
    }


def _input_names(args: tuple[Any, ...], kwargs: dict[str, Any], positional: Sequence[str]) -> list[str]:
    names = [*positional[: len(args)], *(f"input_{index}" for index in range(len(positional), len(args)))]
    return _distinct(_leaf_names(dict(zip(names, args, strict=True)) | kwargs), ())


def _output_names(structure: pytree.TreeSpec, inputs: Mapping[str, Any]) -> list[str]:
    if structure.is_leaf():
        names = ["output"]
    else:
        names = _leaf_names(pytree.tree_unflatten([torch.zeros(1) for _ in range(structure.num_leaves)], structure))
    names = [f"output_{name}" if name[:1].isdigit() else name or "output" for name in names]
    return _distinct([f"{name}_out" if name in inputs else name for name in names], inputs)


def _distinct(names: Sequence[str], taken: Iterable[str]) -> list[str]:
    """The paths of two leaves can read the same, as those of `{"a.b": x, "a": {"b": y}}` do."""
    fresh, seen, distinct = Names([*taken, *names]), set(taken), []
    for name in names:
        distinct.append(fresh(name) if name in seen else name)
        seen.add(name)
    return distinct


def _leaf_names(tree: Any) -> list[str]:
    def word(key: Any) -> str:
        return str(next(getattr(key, field) for field in ("key", "name", "idx") if hasattr(key, field)))

    return [".".join(map(word, path)) for path, _ in pytree.tree_flatten_with_path(tree)[0]]
