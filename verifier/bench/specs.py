"""A spec on a target as a contender. What it computes is verified at each size, before that size is timed."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from torch import Tensor

from ...compiler.artifact import write_files
from ...compiler.errors import GraphcError, suggest
from ...compiler.ir import Graph, Node
from ...compiler.targets import Options, get_target
from ...compiler.targets.codegen.files import Files
from ...compiler.targets.codegen.python import Namer
from ...runtimes.backends.base import require_runtime
from ...runtimes.files.lazy import merged
from ...runtimes.files.tensor_files import read_tensors, write_tensors
from ...runtimes.process.worker import Worker
from ...runtimes.training import LABELS, require_trainable
from ..data.variants import Data
from ..execute.runner import Runner
from ..judge.gradients import differentiated, statistics
from ..judge.tensors import EndToEnd
from ..report.verification import Finding
from ..settings import Settings
from ..verify import verify_gradients, verify_targets
from .batches import choose_loss, given_batches, sampled_batches
from .race import Entry
from .report import Row, Step
from .worker import timing


@dataclass(frozen=True)
class Training:
    loss: str | None
    rate: float
    steps: int
    """In an epoch of sampled data."""


class Workload:
    """One graph's data at each size, in files, and what it should give. Every contender on that graph shares it."""

    def __init__(
        self,
        graph: Graph,
        settings: Settings,
        sweep: tuple[str, Sequence[int]] | None,
        training: Training | None,
        stack: contextlib.ExitStack,
    ) -> None:
        self.graph, self.settings = graph, settings
        if sweep and sweep[0] not in graph.dims:
            hint = suggest(sweep[0], graph.dims, list_up_to=9)
            raise GraphcError(f"--sweep varies a free dim, and {graph.name} has none called '{sweep[0]}'{hint}")
        given = settings.inputs
        if sweep and given is not None and not training:
            raise GraphcError("the inputs fix the sizes, so give --inputs or --sweep, and not both")
        self.training = training and replace(training, loss=choose_loss(graph, given, training.loss))
        inputs = given and {name: given[name] for name in given if name != LABELS or not training}
        self.data = data = Data(graph, settings.weights, inputs, settings.seed, random_state=True)
        sizes = [{**graph.dims, sweep[0]: size} for size in sweep[1]] if sweep else [dict(graph.dims)]
        batches = [self._batches(each) for each in sizes]
        data.variants = [data.variant({name: each[0][name] for name in graph.inputs}) for each in batches]
        self.folder = stack.enter_context(data.stored())
        self.files: list[list[Path]] = []
        for index, each in enumerate(batches):
            self.files.append([self.folder / f"batch{index}-{number}.safetensors" for number in range(len(each))])
            for path, batch in zip(self.files[-1], each, strict=True):
                write_tensors(path, batch)
        self._expected: dict[tuple[int, Graph], EndToEnd] = {}

    def _batches(self, sizes: Mapping[str, int]) -> Sequence[Mapping[str, Tensor]]:
        given = self.settings.inputs
        if self.training is None:
            return [self.data.sampler.inputs(sizes) if given is None else self.data.variants[0].inputs]
        if given is None:
            return sampled_batches(self.graph, sizes, str(self.training.loss), self.settings.seed, self.training.steps)
        return given_batches(self.data, given[LABELS], sizes, str(self.training.loss))

    def expected(self, index: int, graph: Graph) -> EndToEnd:
        """`graph` is its own, or that in half precision."""
        if (index, graph) not in self._expected:
            data, variant = self.data, self.data.variants[index]
            if graph is not self.graph:
                data = Data(graph, data.weights, merged(data.state, variant.inputs), 0, random_state=True)
                variant = data.variants[0]
            self._expected = {key: found for key, found in self._expected.items() if key[0] == index}
            self._expected[index, graph] = EndToEnd(data, variant, lambda: None)
        return self._expected[index, graph]

    def queries(self, sizes: Mapping[str, int]) -> int:
        """The dim called `batch`, else the only one."""
        return sizes.get("batch") or (next(iter(sizes.values())) if len(sizes) == 1 else 1)


class Build(Entry):
    def __init__(
        self, label: str, workload: Workload, target: str, options: Options, mode: str, half: Graph | None, folder: Path
    ) -> None:
        """`half` is the graph in the dtype of mixed precision, if that is wanted."""
        graph, device = workload.graph, options.device
        get_target(target).check_device(device)
        if mode != "forward":
            require_trainable(target)
            differentiated(graph)
        if require_runtime(target, device).simulated(device):
            raise GraphcError(
                f"{target} on {device} is simulated, and a simulator's speed means nothing; use --device npu"
            )
        self._workload, self._target, self._options, self._mode = workload, target, options, mode
        self._half, self._folder = half, folder
        self.save: Path | None = None
        files: Files = {}
        built = half if half and target != "torch" else graph  # torch casts by itself
        self.generation_seconds = timing.seconds(lambda: files.update(get_target(target).generate(built, options)))
        write_files(folder / "artifact", files)
        variants = workload.data.variants
        dtype = f"{graph.dtype} mixed with {half.dtype}" if half else str(graph.dtype)
        self.rows = [
            Row(label, graph.name, target, device, dict(t.sizes), workload.queries(t.sizes), dtype=dtype)
            for t in variants
        ]

    def start(self, worker: Worker, timeout: float, *, first: bool) -> None:
        options: dict[str, object] = {"finished": not first}
        if self._half:
            options["amp"] = True
        if training := self._workload.training:
            options |= {"loss": training.loss, "rate": training.rate, "frozen": statistics(self._workload.graph)}
        files = [self._workload.folder / f"{name}.safetensors" for name in ("weights", "state")]
        kind = f"verifier.bench.worker.artifacts:{self._mode.capitalize()}"
        worker.ask(kind, timeout, self._folder / "artifact", self._options.device, *files, **options)

    def prepare(self, worker: Worker, index: int, timeout: float, *, first: bool) -> float:
        results = self._folder / "results.safetensors"
        seconds = worker.ask("prepare", timeout, self._workload.files[index], results if first else None)
        if first:
            self._workload.settings.progress(f"{self.rows[index].label}: verifying", 0, None)
            self._verify(self.rows[index], index, read_tensors(results))
        return float(seconds)

    def _verify(self, row: Row, index: int, results: Mapping[str, Tensor]) -> None:
        workload, data = self._workload, self._workload.data
        settings = replace(workload.settings, options=self._options)
        findings: list[Finding] = workload.expected(index, self._half or data.graph).judge(results, settings.tolerance)
        row.check = "verified end to end"
        if any(finding.status == "inconclusive" for finding in findings):
            row.check = "verified node by node, because the outputs' rounding errors are too large to judge"
            own = replace(settings, inputs=data.variants[index].inputs or None)
            if self._half and self._target == "torch":  # autocast has no build whose tensors could be exposed
                row.check = "not verified: the outputs' rounding errors are too large to judge"
            elif not verify_targets(self._half or data.graph, [self._target], own).passed:
                row.status, row.check = "failed", "it does not pass node by node; run `graphc verify` to find the node"
        if self._mode != "forward" and not self._half:
            runner = Runner(data, workload.folder, self._options.device, settings.timeout)
            with Worker() as own_worker:
                run = partial(runner.run, own_worker)
                gradients = verify_gradients(self._target, data, data.variants[index], run, settings)
            findings += gradients
            if row.status == "timed":
                hidden = sum(finding.status == "inconclusive" for finding in gradients)
                row.check += f"; {hidden} of {len(gradients)} gradients inconclusive" if hidden else ", gradients too"
        if bad := next((finding for finding in findings if finding.status == "failed"), None):
            row.status, row.check = "failed", f"'{bad.tensor}': {bad.reason}; run `graphc verify` to find the node"

    def finish(self, worker: Worker, timeout: float) -> None:
        if self.save is not None:
            worker.ask("save", timeout, self.save)

    def steps(self, profile: Mapping[str, float]) -> list[Step]:
        """The backend's steps, added up by the node that each belongs to."""
        nodes = _torch_lines(self._workload.graph) if self._target == "torch" else _names(self._workload.graph)
        totals: dict[Node | str, float] = {}
        for name, seconds in profile.items():
            if self._target == "torch":
                key = nodes.get(re.split("[,(]| =", name)[0], "between the nodes")
            else:
                within = (known for known in nodes if re.search(rf"(?<![^\W_]){re.escape(known)}(?![^\W_])", name))
                key = nodes.get(max(within, key=len, default=""), name)
            totals[key] = totals.get(key, 0.0) + seconds
        return [
            Step(key.name, seconds, key.op.name, str(key.span), key.span.text.strip() if key.span else None)
            if isinstance(key, Node)
            else Step(key, seconds)
            for key, seconds in totals.items()
        ]


def _names(graph: Graph) -> dict[str, Node]:
    return {name: node for node in graph.nodes for name in (node.name, *(value.name for value in node.outputs))}


def _torch_lines(graph: Graph) -> dict[str, Node]:
    """By the path of the module, and the first word of the node's line in it."""
    lines = {}
    for node in graph.nodes:
        prefix, value = node.scope[-1].prefix if node.scope else "", node.outputs[0]
        local = (
            node.scope[-1].local_names.get(value.name, value.name.removeprefix(prefix)) if node.scope else value.name
        )
        lines[f"{prefix[:-1]} {node.op.name if value.state else Namer()(local)}"] = node
    return lines
