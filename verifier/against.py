"""Verifies tensors from elsewhere: a dump from a device's host, or from a hand-written program."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..compiler.dims import concrete
from ..compiler.errors import GraphcError, listing
from ..compiler.ir import Graph, Node, TensorType, Value
from ..compiler.parallel import on_ranks
from ..golden.interpreter import torch_dtype
from ..runtimes.files.dumps import Dump
from ..runtimes.files.lazy import Lazy, merged, picked
from ..runtimes.files.tensor_files import BEFORE, TensorSource, is_simulated, ranks_of, read_tensors
from ..runtimes.process.worker import DEFAULT_TIMEOUT
from ..runtimes.tensors import as_tensor, conform, name_of
from .data.binding import given_sizes, weight_keys
from .data.dump import at_the_sizes_of, readable
from .data.part import Part, chosen_nodes, part_of, with_sources
from .data.renaming import renamed
from .data.variants import Data
from .execute import footprint
from .header import describe, new_report, scope_of
from .judge import choices
from .judge.ranks import divided
from .judge.tensors import EndToEnd, NodeByNode
from .matching import mapping_file, match, named
from .matching.verdict import add_matching, keep_verdict_of_names
from .progress import ticker, unheard
from .report.verification import Report, Result
from .settings import Settings

Tensors = Mapping[str, Any]
ADVICE_BYTES = 32 << 20
"""For the activations that the advice on precision holds at once."""


def verify_given(
    graph: Graph, against: TensorSource | Dump, settings: Settings, rename: Sequence[tuple[str, str]]
) -> Report:
    if settings.options.device != "cpu":
        raise GraphcError("the tensors of --against are judged on the CPU, so there is no device to choose")
    if settings.data or settings.seeds != 1 or settings.grad:
        raise GraphcError("the tensors of --against came from one run, so no other data or gradient can be tried")
    flags = [name.replace("_", "-") for name in settings.options.settings]
    flags += ["no-fuse"] * (not settings.options.fuse)
    flags += ["timeout"] * (settings.timeout != DEFAULT_TIMEOUT)
    label = "tensors" if isinstance(against, Mapping) else str(against)
    if isinstance(against, Dump):
        report = verify_matched(graph, renamed(against.tensors, rename), label, settings, against)
        report.results[0].simulated = against.simulated
        report.notes[:0] = against.notes
    else:
        report = _verify_file(graph, against, label, settings, rename)
    report.notes += [f"--{flag} has no effect: it applies to --target, and --against runs no target." for flag in flags]
    return report


def _verify_file(
    graph: Graph, against: TensorSource, label: str, settings: Settings, rename: Sequence[tuple[str, str]]
) -> Report:
    tensors = renamed(read_tensors(against), rename)
    if (ranks := ranks_of(against)) not in (1, graph.ranks):
        if graph.ranks > 1:
            raise GraphcError(f"{label} came from {ranks} ranks, but --tensor-parallel is {graph.ranks}")
        graph = on_ranks(graph, ranks)
    report = verify_matched(graph, tensors, label, settings)
    report.results[0].simulated = is_simulated(against)
    return report


def verify_matched(graph: Graph, tensors: Tensors, label: str, settings: Settings, dump: Dump | None = None) -> Report:
    """The tensors may have any names. `dump` says where they came from, if a vendor's tool dumped them."""
    matching = match(graph, tensors, settings, dump.entries if dump else {})
    if dump:
        matching.add_copies(tensors, dump.copies)
    if settings.save_mapping:
        mapping_file.save(Path(settings.save_mapping), matching.places, matching.doubts + matching.unsure_operands)
    if matching.unsure_operands or (matching.by_name is not None and (matching.places or matching.doubts)):
        settings = replace(settings, announce=unheard)  # a failure is then not yet the verdict
    report = verify_tensors(graph, matching.tensors, label, settings)
    add_matching(result := report.results[0], matching)
    named_alone = matching.by_name if (matching.places or matching.doubts) and not result.passed else None
    if named_alone is not None and (by_name := verify_tensors(graph, named_alone, label, settings)).passed:
        keep_verdict_of_names(by_name.results[0], result)
        return by_name
    return report


def verify_tensors(whole: Graph, tensors: Tensors, label: str, settings: Settings) -> Report:
    """Inputs and weights that the settings lack come from the tensors, else from the seed."""
    whole = divided(whole)
    keys, chosen = named.keys_among(whole, tensors), chosen_nodes(whole, settings.nodes)
    if not (any(v.name in keys for n in chosen for v in n.outputs) if chosen else keys):
        found, subject = listing(tensors, 4) or "none", f"that part of {whole.name}" if chosen else whole.name
        raise GraphcError(
            f"{label} holds no tensor that {subject} computes; it has {found}; use --rename to map names. "
            "No tensor matches by value either, so check that the weights and the inputs are those of its run"
        )
    report = new_report(whole, settings, chosen)
    result = Result(label, None, scope=scope_of(whole, settings, chosen))
    given, types = tensors, named.types_among(whole, tensors)
    tensors = merged(given, Lazy({name: partial(readable, given, name, type, label) for name, type in types.items()}))
    inputs = named.inputs_among(whole, given, settings.inputs)
    if whole.dims and not any(name + suffix in (inputs or ()) for name in whole.inputs for suffix in ("", BEFORE)):
        usual = whole.dims
        whole = at_the_sizes_of(whole, [(type, tensors[name].shape) for name, type in types.items()])
        if other := [f"{name}={size}" for name, size in whole.dims.items() if size != usual[name]]:
            result.notes.append(f"The inputs were sampled at the sizes of the dump's tensors: {', '.join(other)}.")
    # The golden's own operands would differ from the run's by all the rounding before them, so it bridges those.
    needed = chosen and with_sources(whole, chosen, lambda value: value.name in keys)
    part = part_of(whole, needed, chosen) if needed else None
    graph, sizes = part.graph if part else whole, given_sizes(whole, inputs)
    footprint.require_fit(footprint.judging(graph, sizes), sizes, footprint.ways_to_verify(whole, runs_target=False))

    weights = tensors if settings.weights is None and weight_keys(whole, tensors) else settings.weights
    data = Data(whole, weights, inputs, settings.seed, random_state=False, only=needed)
    result.matched, result.unmatched = list(types), list(named.strangers(whole, tensors))
    if result.unmatched:
        shown = listing(result.unmatched, 8 if len(result.unmatched[0]) < 40 else 2)  # a vendor's paths are long
        result.notes.append(f"These tensors are not in the graph, so they were not judged: {shown}.")
    tensors, reshaped = _in_the_graphs_shapes(whole, needed or whole.nodes, tensors, sizes)
    if reshaped:
        result.notes.append(f"These tensors were reshaped to the graph's shapes: {listing(reshaped)}.")
    if part and chosen:
        data, tensors = _of_the_part(part, data, tensors, keys, label)
        if before := len(graph.nodes) - len(chosen):
            result.notes.append(
                "The dump lacks some inputs of the selected nodes, "
                f"so the golden computed them from {before} earlier node(s)."
            )
    _judge(report, result, data, _without_unknown_orders(data.graph, tensors, result), settings)
    _explain_by_dtype(result, given, types, label)
    return replace(report, results=[result], ranks=whole.ranks)


def _judge(report: Report, result: Result, data: Data, tensors: Tensors, settings: Settings) -> None:
    graph, (variant,) = data.graph, data.variants
    result.missing_outputs = [name for name in graph.outputs if name not in tensors]
    tick = ticker(settings.progress, f"golden {variant.label}".strip(), len(graph.nodes))
    expected = EndToEnd(data, variant, tick, once=True, tf32=settings.allow_tf32)
    result.end_to_end = expected.judge(tensors, settings.tolerance)
    describe(report, data, {variant: expected.peaks}, settings, ADVICE_BYTES)
    nodes = NodeByNode(
        data, variant, settings.tolerance, settings.error_maps, tf32=settings.allow_tf32, announce=settings.announce
    )
    nodes.judge(graph.nodes, tensors, ticker(settings.progress, "judging node by node", len(graph.nodes)))
    result.nodes, result.unjudged = nodes.findings, nodes.unjudged()

    if result.status == "failed":
        result.failing = data, variant, Lazy({name: partial(_tensor, tensors, name) for name in tensors})
    if absent := [name for name in graph.updates if name not in tensors]:
        result.notes.insert(0, f"The dump lacks these state tensors, so they were not judged: {listing(absent)}.")
    result.sampled = [kind for kind, made in data.sampled.items() if made]


def _without_unknown_orders(graph: Graph, tensors: Tensors, result: Result) -> Tensors:
    """A tensor with an entry for each choice cannot be read without the choices. An output is taken as best first."""
    ordered = choices.in_their_order(graph, choices.among(graph, tensors))
    lost = {name: source for name, source in ordered.items() if name in tensors and name not in graph.outputs}
    if not lost:
        return tensors
    lacking = listing(dict.fromkeys(lost.values()))
    result.notes.append(
        f"These tensors were not judged, because the dump lacks {lacking}, which gives their order: {listing(lost)}."
    )
    return picked(tensors, {name: name for name in tensors if name not in lost})


def _tensor(tensors: Tensors, name: str) -> torch.Tensor:
    return as_tensor(tensors[name], f"'{name}'")


def _of_the_part(
    part: Part, whole: Data, tensors: Tensors, keys: Mapping[str, str], label: str
) -> tuple[Data, Tensors]:
    """The part's data, with the operands that the tensors hold, and the tensors with its state under its own names."""

    def operand(value: Value) -> torch.Tensor:
        key, shape = keys[value.name], list(concrete(value.shape, whole.variants[0].sizes))
        found = conform(tensors[key], torch_dtype(value.dtype), f"'{key}' in {label}")
        if found.numel() != math.prod(shape) or (found.ndim == len(shape) and list(found.shape) != shape):
            raise GraphcError(f"the part reads '{key}' as {shape}, but in {label} it is {list(found.shape)}")
        return found.reshape(shape)

    data = part.data(whole, lambda _: Lazy({name: partial(operand, value) for name, value in part.borrowed.items()}))
    own = {name: name for name in tensors if name not in part.graph.state}
    own |= {name: keys[value.name] for name, value in part.graph.updates.items() if value.name in keys}
    return data, picked(tensors, own)


def _explain_by_dtype(result: Result, tensors: Tensors, types: Mapping[str, TensorType], label: str) -> None:
    """A tensor that was stored in fewer bits than the spec says fails for that reason, whatever else is wrong.

    Integers or booleans may stand for a tensor that has just such values. For any other, the file is refused.
    """
    for findings in (result.nodes, result.end_to_end):
        for index, finding in enumerate(findings):
            if finding.status != "failed" or (name := finding.tensor) not in types:
                continue
            own, dtype = _tensor(tensors, name).dtype, types[name].dtype
            if own.is_floating_point and dtype.is_float and torch.finfo(own).eps > 2 * dtype.roundoff:
                cause = (
                    f"it is {name_of(own)} in the file and {dtype} in the spec; give the program's dtype with --dtype"
                )
                findings[index] = replace(finding, cause=cause, cause_node=None)
            elif finding.expected is not None and not _could_hold(own, tensors[name], finding.expected):
                held = "booleans" if own is torch.bool else "integers"
                hint = "; if the file holds the raw bits of the values, save the values as floats instead" * (
                    dtype.is_float and held == "integers"
                )
                raise GraphcError(
                    f"'{name}' in {label} holds {held}, but the graph computes it as {dtype}, "
                    f"with values such as {finding.expected:.7g}{hint}"
                )


def _could_hold(dtype: torch.dtype, given: Any, value: float) -> bool:
    """A list of numbers has no dtype of its own: JSON may write 0.0 as 0."""
    if dtype is torch.bool:
        return value in (0, 1)
    return dtype.is_floating_point or isinstance(given, list | tuple | int) or float(value).is_integer()


def _in_the_graphs_shapes(
    graph: Graph, nodes: Sequence[Node], tensors: Tensors, sizes: Mapping[str, int]
) -> tuple[Tensors, list[str]]:
    """A program may hold a tensor between nodes with axes merged or split. An output must have its own shape."""

    def view(name: str, shape: tuple[int, ...]) -> Any:
        return _tensor(tensors, name).reshape(shape)

    views = {}
    for value in (value for node in nodes for value in node.outputs):
        if value.name in tensors and value.name not in graph.outputs:
            own, shape = _tensor(tensors, value.name).shape, concrete(value.shape, sizes)
            if len(own) != len(shape) and own.numel() == math.prod(shape):
                views[value.name] = partial(view, value.name, shape)
    return merged(tensors, Lazy(views)), list(views)
