"""Walks an exported program's nodes into a builder."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from ...dims import Size
from ...errors import GraphcError, UnsupportedError, listing
from ...ir import Node, Value
from ..common.complex import Complex
from ..translate.builder import GraphBuilder, Intent, dtype_named
from ..translate.casts import keep_formula_wide
from ..translate.fitting import FittingBuilder
from ..translate.steps import Step, translate
from . import arithmetic, images, indexing, layers, movement, reductions  # noqa: F401 - they fill the table
from .assumptions import assumptions
from .casts import marks_in
from .complex import as_pairs, for_complex, from_pairs
from .exporting import Traced, quietly
from .modules import blamed
from .table import CONVERTERS, Call, name_of

_OF_NO_MEANING = ("layout", "device", "pin_memory", "memory_format", "non_blocking", "dtype", "implicit", "sparse_grad")
_TAKE_POSITIONS = ("slice", "select", "slice_scatter", "select_scatter", "roll")
_IN_PAIRS = (
    "'{}' is complex. The spec stores it as a real tensor with a last axis of size 2, as torch.view_as_real does."
)
_MUTATIONS = ("BUFFER_MUTATION", "PARAMETER_MUTATION")
_AXES = {2: ("batch", "sequence"), 3: ("batch", "sequence", "features"), 4: ("batch", "channels", "height", "width")}


def built(traced: Traced, more: Mapping[str, Callable[..., Any]] = {}, saved: Collection[str] = ()) -> GraphBuilder:
    """`more` are converters for ops of our own. The tensors that `saved` names are weights, whatever they hold."""
    marks = marks_in(traced.program) if traced.intents is None else contextlib.nullcontext()
    with blamed(f"torch.export cannot simplify {traced.name}"), quietly(), marks:
        table = torch.export.default_decompositions()
        program = traced.program.run_decompositions({op: table[op] for op in table if name_of(op) not in CONVERTERS})
    signature, builder = program.graph_signature, FittingBuilder(traced.name, checkpoint_keys=program.state_dict)
    if changed := [str(each.target) for each in signature.output_specs if each.kind.name in _MUTATIONS]:
        raise UnsupportedError(
            f"{traced.name} changes {listing(changed)} as it runs; "
            "graphc cannot import a module that changes its buffers or parameters"
        )
    nodes = {node.name: node for node in program.graph.nodes}
    values: dict[Any, Any] = {}
    names, symbols, stored = iter(traced.examples), {}, {}  # type: ignore[var-annotated]
    for each in signature.input_specs:
        node = nodes[each.arg.name]
        if each.kind.name == "USER_INPUT":
            values[node] = _input(builder, traced, next(names), node.meta.get("val"), symbols)
        elif node.users:
            tensor = program.state_dict.get(str(each.target), program.constants.get(str(each.target)))
            if not isinstance(tensor, Tensor) or tensor.is_meta:
                raise UnsupportedError(f"'{each.target}' of {traced.name} is not a tensor with values")
            place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype  # tied weights have one
            values[node] = stored[place] = stored.get(place) or _stored(builder, each, tensor, each.target in saved)

    def mark(c: Call, x: Value, call: int) -> Value:
        return builder.marked(x, Intent.UNKNOWN if traced.intents is None else traced.intents[call])

    converters, added = CONVERTERS | {"graphc.mark": mark, **more}, dict[fx.Node, list[Node]]()
    steps = [_step(builder, node, values, converters, added) for node in nodes.values() if node.op == "call_function"]
    returned = _results(traced, program)
    outputs = {name: n for name, n in returned.items() if isinstance(n, fx.Node) and isinstance(n.meta["val"], Tensor)}
    translate(builder, steps, values, list(outputs.values()))
    for origin, parts in itertools.groupby(added, _origin):
        if origin and len(group := list(parts)) > 1:
            keep_formula_wide(builder, [node for part in group for node in added[part]])
    for name, node in outputs.items():
        if node.meta["val"].dtype == torch.uint8:
            raise UnsupportedError(f"the output '{name}' is uint8, which a spec does not have")
        if isinstance(result := values[node], Complex):
            builder.note(_IN_PAIRS.format(name))
        builder.output(name, as_pairs(builder, result) if isinstance(result, Complex) else result)
    if dropped := [name for name, node in returned.items() if node is not None and name not in outputs]:
        builder.notes.append(f"Results that are not tensors are left out: {listing(dropped)}.")
    for name, output in traced.updates.items():
        if output in outputs:
            builder.note(f"The module changes its input '{name}'. The output '{output}' holds the new value.")
    builder.notes += traced.notes
    inputs = {name: values[node] for name, node in nodes.items() if values.get(node) in builder.inputs.values()}
    builder.notes += assumptions(traced.program, symbols, inputs, builder.dims)
    return builder


def _results(traced: Traced, program: torch.export.ExportedProgram) -> dict[str, Any]:
    """What the module returns, and then the inputs that it changes in place, by the names of the spec's outputs."""
    signature = program.graph_signature
    results = list(zip(signature.output_specs, program.graph.output_node().args[0], strict=True))
    returned = dict(zip(traced.outputs, (n for each, n in results if each.kind.name == "USER_OUTPUT"), strict=True))
    taken = [each.arg.name for each in signature.input_specs if each.kind.name == "USER_INPUT"]
    names = dict(zip(taken, traced.examples, strict=True))
    for each, node in results:
        if each.kind.name == "USER_INPUT_MUTATION":
            returned.setdefault(traced.updates[names[str(each.target)]], node)
    return returned


def _input(builder: GraphBuilder, traced: Traced, name: str, fake: Any, symbols: dict[Any, Size]) -> Any:
    example = traced.examples[name]
    if not isinstance(fake, Tensor):
        return example
    shape: list[Size] = []
    for axis, size in enumerate(fake.shape):
        named, expression = traced.dim_names.get((name, axis)), getattr(getattr(size, "node", None), "expr", None)
        if expression is None or expression.is_number:
            if named or int(size) != example.shape[axis]:
                raise GraphcError(f"axis {axis} of '{name}' was fixed at {size} when {traced.name} was exported")
            shape.append(int(size))
            continue
        (symbol,) = expression.free_symbols if len(expression.free_symbols) == 1 else (expression,)
        slope, offset = int(expression.coeff(symbol)), int(expression.subs(symbol, 0))
        if slope * symbol + offset != expression:
            symbol, slope, offset = expression, 1, 0
        if named or symbol not in symbols:
            usual = _AXES[fake.ndim][axis] if fake.ndim in _AXES else f"{name}_{axis}" if axis else "batch"
            label = named or (f"{name}_{usual}" if usual in builder.dims else usual)
            sample = getattr(getattr(example.shape[axis], "node", None), "hint", example.shape[axis])
            dim = builder.dim(label, ((sample or 2 * slope + offset) - offset) // slope)
            symbols.setdefault(symbol, dim)
        shape.append(symbols[symbol] * slope + offset if not named else dim * slope + offset)
    try:
        if fake.is_complex():
            builder.note(_IN_PAIRS.format(name))
            return from_pairs(builder, builder.input(name, dtype_named(fake.dtype.to_real()), (*shape, 2)))
        return builder.input(name, dtype_named(fake.dtype), shape)
    except GraphcError as error:
        raise UnsupportedError(f"the input '{name}': {error.message}") from None


def _stored(builder: GraphBuilder, spec: Any, tensor: Tensor, is_weight: bool = False) -> Any:
    """Parameters and saved statistics are weights. Masks, positions and unsaved buffers are constants."""
    if tensor.is_complex():
        pairs = torch.view_as_real(tensor.detach().resolve_conj())
        return from_pairs(builder, _stored(builder, replace(spec, target=f"{spec.target}_pairs"), pairs))
    if tensor.dtype == torch.uint8:  # see `Call.dtype`
        tensor = tensor.int()
    try:
        dtype = dtype_named(tensor.dtype)
    except GraphcError as error:
        raise UnsupportedError(f"'{spec.target}' of {builder.name}: {error.message}") from None
    array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
    saved = spec.kind.name == "BUFFER" and spec.persistent and dtype.is_float
    if is_weight or spec.kind.name == "PARAMETER" or (saved and not _looks_like_a_mask(tensor)):
        return builder.weight(spec.target, array, dtype)
    return builder.constant(array, dtype, "" if "lifted_tensor" in spec.target else spec.target)


def _looks_like_a_mask(tensor: Tensor) -> bool:
    square = tensor.ndim >= 2 and tensor.shape[-1] == tensor.shape[-2] > 1
    return square and bool((tensor == 0).any()) and len(torch.unique(tensor)) == 2


def _origin(node: fx.Node) -> object:
    """The op that torch decomposed into this node and others. In a block under `no_grad` or `autocast`, None."""
    sources = [getattr(source, "name", source) for source in node.meta.get("from_node", ())]
    in_block = str(node.meta.get("torch_fn", ("",))[0]).startswith("wrap_with")
    return None if in_block else sources


def _step(
    builder: GraphBuilder,
    node: fx.Node,
    values: dict[Any, Any],
    converters: dict[str, Callable[..., Any]],
    added: dict[fx.Node, list[Node]],
) -> Step:
    """`added` gains the nodes that the step adds."""
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    path = modules[-1][0] if modules else ""
    lines = re.findall(r'File "(.*?)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [f"{file.rpartition('/')[2]}:{line}" for file, line in lines if "/torch/" not in file]
    place = f"{path} ({own[-1]})" if path and own else path or (own or [node.name])[-1]
    convert = converters.get(name_of(node.target))

    def run() -> list[Any]:
        start, results = len(builder.nodes), _convert(builder, node, values, converters[name_of(node.target)])
        added[node] = builder.nodes[start:]
        return results

    kind = str(getattr(node.target, "overloadpacket", name_of(node.target)))
    return Step(kind, place, path, node.all_input_nodes, [node], run if convert else None)


def _refuse_computed_sizes(node: fx.Node, integers: list[Any], values: dict[Any, Any]) -> None:
    numbers = [values[each] for each in pytree.tree_leaves(integers) if isinstance(each, fx.Node)]
    if name_of(node.target) not in _TAKE_POSITIONS and any(isinstance(number, Value) for number in numbers):
        raise GraphcError("a size that is taken from a tensor's values is not implemented")


def _convert(builder: GraphBuilder, node: fx.Node, values: dict[Any, Any], convert: Callable[..., Any]) -> list[Any]:
    args, kwargs = list(node.args), dict(node.kwargs)
    if schema := getattr(node.target, "_schema", None):
        given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        kept = [each for each in schema.arguments if each.name not in _OF_NO_MEANING]
        _refuse_computed_sizes(node, [given.get(each.name) for each in kept if "int" in str(each.type)], values)
        args = [given.get(each.name, each.default_value) for each in kept if not each.kwarg_only]
        kwargs = {each.name: given[each.name] for each in kept if each.kwarg_only and each.name in given}
    call = Call(builder, node)
    args, kwargs = fx.map_arg((args, kwargs), values.__getitem__)
    try:
        inspect.signature(convert).bind(call, *args, **kwargs)
    except TypeError:
        raise GraphcError(f"the overload {node.target} is not implemented") from None
    result, fake = for_complex(node, convert)(call, *args, **kwargs), node.meta.get("val")
    if isinstance(result, Value) and isinstance(fake, Tensor):
        result = call.tensor(result)
        pairs = zip(result.shape, fake.shape, strict=False)
        if result.rank != fake.ndim or any(a != b for a, b in pairs if isinstance(a, int) and isinstance(b, int)):
            raise GraphcError(
                f"with these arguments torch gives the shape {list(fake.shape)}, "
                f"but the spec's op gives {list(result.shape)}"
            )
    if isinstance(result, Value) and isinstance(fake, tuple | list):
        result = (result,)
    return [result]
