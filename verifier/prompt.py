"""Verifies a decoder on a real prompt: whole, in two chunks, and then token by token over the caches.

The target makes all the calls in one process, and its own caches go from each call to the next. A call is judged from
the state that the call before it left. So an honest error does not add up, and state that is lost on the way shows.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from ..compiler.errors import TargetError, UnsupportedError
from ..compiler.ir import Graph
from ..compiler.targets import get_target, settings_of
from ..compiler.targets.codegen.files import Files
from ..golden import interpreter
from ..runtimes.files.lazy import merged, picked
from ..runtimes.process.worker import Worker
from .data.binding import given_sizes
from .data.sequence import Pages
from .data.shared import declared_alike, shared_weights
from .data.variants import Data, Variant, save_declared
from .execute import footprint
from .execute.expose_batches import Window, windows
from .execute.in_turn import InTurn
from .header import describe, new_report, scope_of
from .judge import choices
from .judge.ranks import divided
from .judge.tensors import EndToEnd, NodeByNode
from .progress import ticker
from .report.headline import MOST_DRIFT, percent
from .report.verification import Report, Result, Step
from .settings import Settings
from .steps import joined, overlaid
from .verify import builds_of, new_result, note_if_only_optimised, same_bits

SEQUENCES = 2
"""The whole prompt has its own blocks, so the chunks cannot find in the caches what they should write there."""
Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Script:
    """What is fed to the model."""

    tokens: Sequence[int]
    steps: int
    """Of decode."""
    blocks: int
    """Of each sequence."""
    block_size: int


def specs_for(tokens: Sequence[int], steps: int) -> list[str]:
    return ["prefill", *["extend"] * (len(tokens) > 1), *["decode"] * (steps > 0)]


@dataclass(frozen=True)
class _Call:
    name: str
    spec: str
    variant: Variant
    positions: range
    logits: Tensor | None
    """Of its last token, where the golden read the prompt whole and kept its own caches."""


def verify_prompt(
    name: str, graphs: Mapping[str, Graph], script: Script, targets: Sequence[str] | None, settings: Settings
) -> Report:
    """`graphs` has those that `specs_for` names. Their caches hold SEQUENCES sequences."""
    graphs = {step: divided(graph) for step, graph in graphs.items()}
    prefill = graphs["prefill"]
    builds, left_out = _builds(graphs, targets, settings)
    order = torch.randperm(SEQUENCES * script.blocks, generator=torch.Generator().manual_seed(0)).tolist()
    apart, pages = (Pages(order[start::SEQUENCES], script.block_size) for start in range(SEQUENCES))
    sizes = given_sizes(prefill, pages.inputs(prefill, script.tokens, 0))
    need = footprint.verifying(prefill, sizes, settings.options.device)
    footprint.require_fit(need, {}, ["use a shorter prompt", "-p last_logits=true leaves out most logits"])

    report = replace(new_report(prefill, settings, None), name=name, left_out=left_out, ranks=prefill.ranks)
    with _stored(graphs, pages, settings) as (folder, data, lasting):
        calls = _calls(data, script, apart, pages, settings)
        first = _for_call(data["prefill"], calls[0], data["prefill"].state)
        expected = EndToEnd(first, calls[0].variant, ticker(settings.progress, "golden", len(prefill.nodes)))
        advised = _for_call(first, calls[0], first.state)
        advised.weights = lasting
        describe(report, advised, {expected.variant: expected.peaks}, settings)
        inputs = [(call.spec, call.variant.inputs) for call in calls]
        runner = InTurn(folder, inputs, settings.options.device, prefill.ranks, settings.timeout)
        for target, files in builds.items():
            with Worker() as worker:
                run = _Run(target, files, data, calls, runner, worker, settings)
                run.end_to_end(expected)
                run.node_by_node()
            report.results.append(run.result(lasting))
    weights = "given weights" if settings.weights is not None else f"sampled weights, seed {settings.seed}"
    report.data = f"{weights}, a prompt of {len(script.tokens)} token(s), {script.steps} step(s) of decode"
    if "extend" not in graphs:
        report.notes.append("A prompt of one token has no second chunk, so extend was not run.")
    return replace(report, drawn=overlaid(list(graphs.values()), report.results), postponed=[(prefill, report)])


def _builds(
    graphs: Mapping[str, Graph], targets: Sequence[str] | None, settings: Settings
) -> tuple[dict[str, dict[str, Files]], dict[str, str]]:
    """The optimised builds of each target that takes every spec, and why each other one is left out."""
    found = {step: builds_of(graph, targets, settings) for step, graph in graphs.items()}
    left_out = {target: why for _, reasons in reversed(found.values()) for target, why in reasons.items()}
    if not (left := [target for target in found["prefill"][0] if target not in left_out]):
        reasons = "".join(f"\n  {target}: {why}" for target, why in left_out.items())
        raise UnsupportedError(f"no target takes every spec:{reasons}")
    return {target: {step: builds[target] for step, (builds, _) in found.items()} for target in left}, left_out


@contextlib.contextmanager
def _stored(
    graphs: Mapping[str, Graph], pages: Pages, settings: Settings
) -> Iterator[tuple[Path, dict[str, Data], Tensors]]:
    """A scratch folder for `InTurn`, each spec's data as it is stored there, and weights that outlast the block.

    The state starts as random numbers, since reading the wrong block of zeros shows nothing.
    """
    settings.progress("preparing the data", 0, None)
    weights, declared = shared_weights(list(graphs.values()), settings.weights, settings.seed)
    state = declared_alike((graph, graph.state) for graph in graphs.values())
    data = {s: Data(g, None, pages.inputs(g, [0], 0), settings.seed, random_state=True) for s, g in graphs.items()}
    with tempfile.TemporaryDirectory(prefix="graphc-", ignore_cleanup_errors=True) as name:
        folder, sampled = Path(name), merged(*(each.state for each in reversed(data.values())))
        stored = save_declared(folder / "weights.safetensors", weights, declared)
        start = dict(save_declared(folder / "state.safetensors", sampled, state))
        for each in data.values():
            each.weights, each.state = stored, start
        yield folder, data, weights


def _calls(data: Mapping[str, Data], script: Script, apart: Pages, pages: Pages, settings: Settings) -> list[_Call]:
    """Each step of decode is fed the golden's most likely token, whatever the target would choose."""

    def call(name: str, spec: str, pages: Pages, tokens: Sequence[int], start: int) -> _Call:
        variant = data[spec].variant(pages.inputs(data[spec].graph, tokens, start))
        return _Call(name, spec, variant, range(start, start + len(tokens)), None)

    tokens, state = script.tokens, dict(data["prefill"].state)
    tick = ticker(settings.progress, "golden: choosing the tokens", script.steps + 1)

    def followed(call: _Call) -> Tensor:
        logits = _golden_logits(_for_call(data[call.spec], call, state), state)
        tick()
        return logits

    logits, half = followed(call("", "prefill", pages, tokens, 0)), len(tokens) // 2
    calls = [replace(call("prefill", "prefill", apart if half else pages, tokens, 0), logits=logits)]
    if half:
        calls.append(call("first chunk", "prefill", pages, tokens[:half], 0))
        calls.append(replace(call("extend", "extend", pages, tokens[half:], half), logits=logits))
    for number in range(script.steps):
        step = call(f"decode {number + 1}", "decode", pages, [int(logits.argmax())], len(tokens) + number)
        logits = followed(step)
        calls.append(replace(step, logits=logits))
    return calls


def _golden_logits(data: Data, state: dict[str, Tensor]) -> Tensor:
    """Of the last token. It also updates `state`."""
    graph, (variant,) = data.graph, data.variants
    wanted = {value.name for value in graph.results().values()}
    computed = interpreter.run(graph, data.operands(variant), variant.sizes)
    found = {value.name: interpreter.dense(held, value.dtype) for value, held in computed if value.name in wanted}
    state |= {name: found[value.name] for name, value in graph.updates.items()}
    return found[graph.outputs["logits"].name][-1].double()


def _for_call(data: Data, call: _Call, state: Tensors) -> Data:
    own = copy.copy(data)
    own.state, own.variants = state, [call.variant]
    return own


class _Run:
    """One target on all the calls."""

    def __init__(
        self,
        target: str,
        builds: Mapping[str, Files],
        data: Mapping[str, Data],
        calls: Sequence[_Call],
        runner: InTurn,
        worker: Worker,
        settings: Settings,
    ) -> None:
        self._target, self._builds, self._data, self._calls = target, builds, data, calls
        self._run, self._settings = partial(runner.run, worker), settings
        self._steps: list[Step] = []
        self._wrong_from: tuple[Result, Data] | None = None
        self._scopes = {spec: scope_of(each.graph, settings, None) for spec, each in data.items()}

    def end_to_end(self, first: EndToEnd) -> None:
        """`first` is what the first call should give. It is the same for every target."""
        progress = self._settings.progress
        progress(f"{self._target}: running the optimised builds", 0, None)
        with self._run(self._builds) as (runs, crash), contextlib.ExitStack() as stack:
            with_choices = cache(partial(self._with_choices, runs, stack))
            for index, (call, before, tensors) in enumerate(self._in_turn(runs)):
                data, step = _for_call(self._data[call.spec], call, before), self._new_step(call)
                tick = ticker(progress, f"{step.result.label}: judging {call.name}", len(data.graph.nodes))
                expected = first if call.variant is first.variant else EndToEnd(data, call.variant, tick)
                judged = with_choices()[index] if expected.depends_on_choices else tensors
                step.result.end_to_end = expected.judge(judged, self._settings.tolerance)
                self._keep_if_wrong(step.result, data)
                if call.logits is not None and (logits := tensors["logits"][-1].double()).shape == call.logits.shape:
                    step.token, step.golden_token = int(logits.argmax()), int(call.logits.argmax())
                    step.drift = float((logits - call.logits).norm() / call.logits.norm())
            if crash is not None:
                self._new_step(self._calls[len(runs)]).result.error = crash

    def node_by_node(self) -> None:
        """The calls are made again for each window, by builds that expose it."""
        settings, results = self._settings, [step.result for step in self._steps]
        if any(result.error for result in results):
            return
        states: list[dict[str, Tensor]] = [dict(self._data[call.spec].state) for call in self._calls]
        data = [_for_call(self._data[c.spec], c, state) for c, state in zip(self._calls, states, strict=True)]
        judges = [NodeByNode(each, each.variants[0], settings.tolerance, settings.error_maps) for each in data]
        count = sum(len(each.graph.nodes) for each in data)
        tick = ticker(settings.progress, f"{results[0].label}: judging node by node", count)
        try:
            for shown in self._windows():
                exposing = {spec: self._exposing(spec, list(window.names)) for spec, window in shown.items()}
                with self._run({**self._builds, **exposing}) as (runs, crash):
                    for index, (call, before, tensors) in enumerate(self._in_turn(runs)):
                        if window := shown.get(call.spec):
                            states[index].update(before)
                            judges[index].judge(window.nodes, _with_writes(data[index].graph, window, tensors), tick)
                            results[index].nodes = judges[index].findings
                            self._keep_if_wrong(results[index], data[index])
                    if crash is not None:
                        results[len(runs)].error = crash
                        break
        except UnsupportedError as error:
            for result in results:
                result.notes.append(f"The target could not be judged node by node: {error.message}")
        except TargetError as error:
            results[0].error = str(error)
        for result, judge in zip(results, judges, strict=True):
            result.unjudged = judge.unjudged()
            note_if_only_optimised(result)

    def result(self, weights: Tensors) -> Result:
        """Of the passing tensors, only those of a spec's first call keep their error maps, which are large."""
        for earlier, step in itertools.pairwise(self._steps):
            if step.spec == earlier.spec:
                nodes = step.result.nodes
                nodes[:] = [replace(f, error_map=None) if f.status == "passed" else f for f in nodes]
        whole = joined(self._steps)
        if whole.passed and (far := next((step for step in self._steps if (step.drift or 0) > MOST_DRIFT), None)):
            whole.notes.append(
                f"Each call is right by itself, but rounding errors add up. In {far.name}, the logits have a relative "
                f"error of {percent(far.drift or 0)} against a golden run that kept its own caches."
            )
        if self._wrong_from:
            result, data = self._wrong_from
            data.weights, result.failing = weights, (data, data.variants[0], None)
        return whole

    def _with_choices(self, runs: Sequence[Tensors], stack: contextlib.ExitStack) -> list[Tensors]:
        """Each call's tensors with its choices, if builds that show the choices give the same results, bit for bit."""
        found = list(runs)
        with contextlib.suppress(UnsupportedError):
            builds = {spec: self._exposing(spec, choices.names_in(d.graph.nodes)) for spec, d in self._data.items()}
            shown, _ = stack.enter_context(self._run(builds))
            for index, (tensors, other) in enumerate(zip(runs, shown, strict=False)):
                if all(name in other and same_bits(tensors[name], other[name]) for name in tensors):
                    found[index] = other
        return found

    def _new_step(self, call: _Call) -> Step:
        result = new_result(self._target, self._builds[call.spec], self._settings, self._scopes[call.spec])
        self._steps.append(Step(call.name, self._data[call.spec].graph.name, result, call.positions))
        return self._steps[-1]

    def _in_turn(self, runs: Sequence[Tensors]) -> Iterator[tuple[_Call, Tensors, Tensors]]:
        """Each call that ended, with the state that the calls before it left, and its own tensors."""
        state = self._data["prefill"].state
        for call, tensors in zip(self._calls, runs, strict=False):
            yield call, state, tensors
            state = {**state, **{name: tensors[name] for name in self._data[call.spec].graph.state}}

    def _keep_if_wrong(self, result: Result, data: Data) -> None:
        """A repro starts from the first step that failed, after the files of the run are gone."""
        if result is next((step.result for step in self._steps if step.result.status == "failed"), None):
            kept = copy.copy(data)
            kept.state = {name: tensor.clone() for name, tensor in data.state.items()}
            self._wrong_from = result, kept

    def _windows(self) -> Iterator[dict[str, Window]]:
        """For each run, the window of each spec that has one left."""
        plans = []
        for spec, data in self._data.items():
            sizes = [call.variant.sizes for call in self._calls if call.spec == spec]
            plans.append(windows(data.graph, {dim: max(each[dim] for each in sizes) for dim in data.graph.dims}))
        for found in itertools.zip_longest(*plans):
            yield {spec: window for spec, window in zip(self._data, found, strict=True) if window}

    def _exposing(self, spec: str, names: Sequence[str]) -> Files:
        options = self._settings.options
        own = settings_of(self._target, None, options.settings)
        options = replace(options, expose=names, settings=own)
        return get_target(self._target).generate(self._data[spec].graph, options)


def _with_writes(graph: Graph, window: Window, tensors: Tensors) -> Tensors:
    """The final state also goes by the name of an earlier window's write, so that its readers get it from this run."""
    written = {value.name for node in window.nodes for value in node.outputs}
    earlier = {value.name: name for name, value in graph.updates.items() if value.name not in written}
    return merged(picked(tensors, earlier), tensors)
