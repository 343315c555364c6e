"""A whole verification: which targets run, on which data, and in what order they are judged."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..compiler.errors import GraphcError, TargetError, UnsupportedError
from ..compiler.ir import Graph
from ..compiler.manifest import FILE_NAME, Manifest
from ..compiler.targets import NAMES, Options, get_target, settings_of
from ..compiler.targets.codegen.files import Files
from ..runtimes.backends.base import get_runtime
from ..runtimes.devices import kind_of
from ..runtimes.files.dumps import Dump
from ..runtimes.files.lazy import merged
from ..runtimes.files.tensor_files import TensorSource
from ..runtimes.process.worker import Worker
from ..runtimes.ranks import require_devices
from ..runtimes.training import require_trainable
from .against import verify_given
from .data.binding import given_sizes
from .data.part import chosen_nodes, part_of, with_sources
from .data.variants import Data, Variant
from .execute import footprint
from .execute.expose_batches import windows
from .execute.runner import Runner
from .header import describe, new_report, scope_of
from .judge import choices
from .judge.gradients import differentiated, judge_gradients, kinks, probes
from .judge.ranks import divided
from .judge.tensors import EndToEnd, NodeByNode, node_order
from .progress import ticker
from .report.verification import Finding, Report, Result, Scope
from .settings import Settings

Tensors = Mapping[str, Any]
Run = Callable[..., contextlib.AbstractContextManager[list[Tensors]]]
"""`Runner.run`, for one worker."""


def verify(
    graph: Graph,
    names: Sequence[str] | None,
    against: TensorSource | Dump | None,
    settings: Settings,
    rename: Sequence[tuple[str, str]] = (),
) -> Report:
    if against is None:
        if rename:
            raise GraphcError("--rename renames the tensors of --against, so it needs --against")
        if settings.mapping or settings.save_mapping:
            raise GraphcError("a mapping describes the tensors of --against, so it needs --against")
        if settings.allow_tf32:
            raise GraphcError("--allow-tf32 is for the tensors of --against; graphc runs its targets with TF32 off")
        report = verify_targets(graph, names, settings)
    elif names:
        raise GraphcError("give --target or --against, and not both")
    else:
        report = verify_given(graph, against, settings, rename)
    return replace(report, postponed=[(graph, report)])


def verify_targets(
    graph: Graph, names: Sequence[str] | None, settings: Settings, workers: Mapping[str, Worker] | None = None
) -> Report:
    """Without names, every target that can take the graph here. Each gets a new worker unless `workers` has one."""
    if graph.ranks > 1 and settings.grad:
        raise GraphcError("gradients are judged on a single device, so leave out --grad or --tensor-parallel")
    whole = divided(graph)
    chosen = chosen_nodes(whole, settings.nodes)
    part, needed = (part_of(whole, chosen), with_sources(whole, chosen)) if chosen else (None, None)
    part = part and replace(part, graph=divided(part.graph))
    graph = part.graph if part else whole
    builds, left_out = builds_of(graph, names, settings)
    sizes = given_sizes(whole, settings.inputs)
    need = footprint.verifying(graph, sizes, settings.options.device)
    footprint.require_fit(need, sizes, footprint.ways_to_verify(whole, runs_target=True))
    report = replace(new_report(whole, settings, chosen), left_out=left_out, ranks=whole.ranks)
    scope = scope_of(whole, settings, chosen)
    results = {name: new_result(name, files, settings, scope) for name, files in builds.items()}
    for number, drawn in enumerate(settings.each_data(whole, needed)):
        data = part.on_the_goldens_inputs(drawn, settings.progress) if part else drawn
        with contextlib.ExitStack() as stack:
            # The first worker imports torch while the weights are made, which takes one core.
            started = [] if workers else [stack.enter_context(Worker())]
            runner = Runner(data, stack.enter_context(data.stored()), settings.options.device, settings.timeout)
            expected = _end_to_end(data, settings)
            if not number:
                # Given weights are read again, so that their scratch file does not outlast this verification.
                advised = data.kept() if settings.seeds == 1 and data.sampled["weights"] else data
                describe(report, advised, {e.variant: e.peaks for e in expected}, settings)
            for name, files in builds.items():
                if results[name].error is None:
                    own = contextlib.nullcontext(workers[name]) if workers else started.pop() if started else Worker()
                    with own as worker:
                        _verify_target(results[name], files, data, expected, partial(runner.run, worker), settings)
    order = node_order(graph)
    for result in results.values():
        result.nodes.sort(key=lambda finding: order[str(finding.node)])
        note_if_only_optimised(result)
    return replace(report, results=list(results.values()))


def note_if_only_optimised(result: Result) -> None:
    if any(f.status == "failed" for f in result.end_to_end) and result.first_bad is None and not result.unjudged:
        result.notes.append("Only the optimised build fails: every node passes when its tensors are exposed.")


def builds_of(graph: Graph, names: Sequence[str] | None, settings: Settings) -> tuple[dict[str, Files], dict[str, str]]:
    """The optimised build of each target, and why each other one is left out."""
    builds, reasons = {}, {}
    device = settings.options.device
    for name in dict.fromkeys(names or NAMES):
        target = get_target(name)
        settings.progress(f"{name}: generating code", 0, None)
        try:
            if not names and kind_of(device) not in target.devices:
                raise TargetError(f"it has no device '{device}'")
            target.check_device(device)
            target.check_ranks(graph)
            if settings.grad:
                require_trainable(name)
                differentiated(graph)
            require_devices(name, device, graph.ranks)
            own = settings_of(name, names, settings.options.settings)
            builds[name] = target.generate(graph, replace(settings.options, settings=own))
        except (TargetError, UnsupportedError) as error:
            if names:
                raise
            reasons[name] = error
    left_out = {name: error.message for name, error in reasons.items()}
    if not builds:
        kind = UnsupportedError if any(isinstance(e, UnsupportedError) for e in reasons.values()) else TargetError
        raise kind("no target is left to verify:" + "".join(f"\n  {name}: {why}" for name, why in left_out.items()))
    return builds, left_out


def _end_to_end(data: Data, settings: Settings) -> list[EndToEnd]:
    count, variants = len(data.graph.nodes), [variant for variant in data.variants if variant.end_to_end]
    expected = partial(EndToEnd, data, quick=settings.tolerance is None)
    return [expected(t, ticker(settings.progress, f"golden {t.label}".strip(), count)) for t in variants]


def new_result(name: str, files: Files, settings: Settings, scope: Scope) -> Result:
    runtime, device = get_runtime(name), settings.options.device
    notes = runtime.caveats(Manifest(json.loads(files[FILE_NAME])), device)
    return Result(name, device, runtime.simulated(device), notes=notes, scope=scope)


def _verify_target(
    result: Result, files: Files, data: Data, expected: list[EndToEnd], run: Run, settings: Settings
) -> None:
    """Add what this data shows to the result."""
    graph, label = data.graph, result.label
    judges, failing = [NodeByNode(data, data.variants[0], settings.tolerance)], []
    try:
        settings.progress(f"{label}: running the optimised build", 0, None)
        own = json.loads(files[FILE_NAME])["settings"]
        with run(files, [e.variant for e in expected]) as runs:
            runs = _with_choices(result.target, graph, replace(settings.options, settings=own), expected, runs, run)
            findings = {
                e.variant: e.judge(tensors, settings.tolerance) for e, tensors in zip(expected, runs, strict=True)
            }
        result.end_to_end += [finding for found in findings.values() for finding in found]
        # A fault that shows in one variant only is looked for in that variant.
        failing = [variant for variant, found in findings.items() if any(f.status == "failed" for f in found)]
        variants = [variant for variant in data.variants if variant.node_by_node or variant in failing[:1]]
        judges = [NodeByNode(data, variant, settings.tolerance, settings.error_maps) for variant in variants]
        tick = ticker(settings.progress, f"{label}: judging node by node", len(graph.nodes) * len(variants))
        for window in windows(graph, {dim: max(variant.sizes[dim] for variant in variants) for dim in graph.dims}):
            options = replace(settings.options, expose=list(window.names), settings=own)
            with run(get_target(result.target).generate(graph, options), variants) as runs:
                for nodes, tensors in zip(judges, runs, strict=True):
                    nodes.judge(window.nodes, tensors, tick)
        for variant in (e.variant for e in expected if settings.grad and not e.variant.scaled):
            settings.progress(f"{label}: judging the gradients", 0, None)
            result.gradients += verify_gradients(result.target, data, variant, run, replace(settings, options=options))
    except UnsupportedError as error:
        if not result.end_to_end:
            result.error = str(error)
        result.notes = [
            *dict.fromkeys([*result.notes, f"The target could not be judged node by node: {error.message}"])
        ]
    except TargetError as error:
        result.error = str(error)
    result.nodes += [finding for nodes in judges for finding in nodes.findings]
    if result.failing is None and result.status in ("failed", "crashed"):
        order = node_order(graph)
        bad = {n.variant: order[str(f.node)] for n in judges for f in reversed(n.findings) if f.status == "failed"}
        result.failing = data, min(bad, key=bad.__getitem__, default=[*failing, data.variants[0]][0]), None
    result.unjudged = [*dict.fromkeys([*result.unjudged, *judges[0].unjudged()])]


def _with_choices(
    target: str, graph: Graph, options: Options, expected: Sequence[EndToEnd], runs: Sequence[Tensors], run: Run
) -> list[Tensors]:
    """The results of the optimised build, with its choices where the verdict depends on them.

    They come from a build that also gives its choices. They count only if its results are the same, bit for bit.
    """
    found, hidden = list(runs), [name for name in choices.names_in(graph.nodes) if name not in graph.outputs]
    places = [place for place, each in enumerate(expected) if hidden and each.depends_on_choices]
    if places:
        with contextlib.suppress(UnsupportedError):
            files = get_target(target).generate(graph, replace(options, expose=hidden))
            with run(files, [expected[place].variant for place in places]) as shown:
                for place, tensors in zip(places, shown, strict=True):
                    if all(same_bits(tensors[name], runs[place][name]) for name in graph.results()):
                        found[place] = merged(runs[place], {name: tensors[name].clone() for name in hidden})
    return found


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8))


def verify_gradients(target: str, data: Data, variant: Variant, run: Run, settings: Settings) -> list[Finding]:
    files = get_target(target).generate(data.graph, replace(settings.options, expose=kinks(data.graph)))
    with run(files, [variant], probes(data.graph, variant.sizes)) as (tensors,):
        return judge_gradients(data, variant, tensors, settings.tolerance)
