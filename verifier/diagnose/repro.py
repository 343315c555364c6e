"""Shrinks a failure to the smallest spec that still fails in the same way, and writes it out to be sent on."""

from __future__ import annotations

import contextlib
import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from ...compiler.artifact import staged, write_files
from ...compiler.dims import concrete
from ...compiler.errors import GraphcError
from ...compiler.ir import Node
from ...compiler.spec import loader
from ...compiler.spec.text.layout import as_yaml
from ...compiler.targets import settings_of
from ...compiler.version import VERSION
from ...golden.sample import Sampler
from ...runtimes.files.lazy import merged
from ...runtimes.files.tensor_files import write_tensors
from ...runtimes.process.worker import Worker
from ..against import verify_tensors
from ..data.variants import Data, Variant
from ..judge.ranks import copies_of
from ..report.verification import Result
from ..settings import Settings
from ..verify import verify_targets
from .excerpt import Excerpt, cut

_MOST_TRIED_ONE_BY_ONE = 16
_MANIFEST = "repro.json"


def write_repro(result: Result, settings: Settings, folder: Path) -> str:
    """Returns what was written, or why nothing was, in a sentence."""
    assert result.failing is not None
    data, variant, given = result.failing
    if given is not None:
        return _from_tensors(result, data, variant, given, settings, folder)
    options = replace(settings.options, settings=settings_of(result.target, None, settings.options.settings))
    forward_fails = any(finding.status == "failed" for finding in (*result.end_to_end, *result.nodes))
    settings = replace(settings, options=options, grad=settings.grad and not forward_fails)
    # A worker that has run a model itself can no longer fork its ranks, and each would import torch for every try.
    with contextlib.ExitStack() as stack:
        workers = {ranks: stack.enter_context(Worker()) for ranks in {1, data.graph.ranks}}
        excerpt = _Search(result, data, variant, settings, workers).smallest()
    if excerpt is None:
        return "the failure did not come back when it was run again, so there is no repro."
    flags = ["--target", result.target, *(["--device", options.device] if options.device != "cpu" else [])]
    flags += ["--no-fuse"] * (not options.fuse) + ["--grad"] * settings.grad
    for name, value in options.settings.items():
        flags += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return _write(folder, excerpt, {}, flags, settings, result)


def _from_tensors(
    result: Result, data: Data, variant: Variant, given: Mapping[str, Tensor], settings: Settings, folder: Path
) -> str:
    """The span of the first bad node, on the operands that the file holds."""
    if (bad := result.first_bad) is None:
        return "no node is wrong by itself, so there is no smaller spec to write."
    nodes = [node for node in data.graph.nodes if node.name in bad.span]
    excerpt = cut(data.graph, nodes, merged(given, data.tensors(variant)), variant.sizes, free=True)
    keys = {name: name for name in excerpt.graph.results() if name in given}
    keys |= {v.state or v.name: v.name for v in nodes[-1].outputs if v.name in given}
    rank = min(bad.ranks, default=0)  # its own copy may be the only wrong one
    wrong = {name: given[copies_of(key, data.graph.ranks, given).get(rank, key)] for name, key in keys.items()}
    if verify_tensors(excerpt.graph, wrong, "tensors", _on(excerpt, settings)).results[0].status != "failed":
        return f"'{bad.node}' does not fail on the operands that the file holds, so there is no repro."
    return _write(folder, excerpt, wrong, [], settings, result)


def _on(excerpt: Excerpt, settings: Settings) -> Settings:
    own = Settings(excerpt.weights, excerpt.inputs or None, options=settings.options, timeout=settings.timeout)
    return replace(own, tolerance=settings.tolerance, grad=settings.grad, allow_tf32=settings.allow_tf32)


class _Search:
    def __init__(
        self, result: Result, data: Data, variant: Variant, settings: Settings, workers: Mapping[int, Worker]
    ) -> None:
        self._graph, self._result, self._settings, self._workers = data.graph, result, settings, workers
        self._tensors, self._sizes = data.tensors(variant), variant.sizes
        self._best: Excerpt | None = None

    def smallest(self) -> Excerpt | None:
        nodes, bad = list(self._graph.nodes), self._result.first_bad
        if bad is None or not self._keeps([node for node in nodes if node.name in bad.span]):
            if not self._keeps(nodes):
                return None
            nodes = nodes[: _least(len(nodes), lambda count: self._keeps(nodes[:count]))]
            nodes = nodes[-_least(len(nodes), lambda count: self._keeps(nodes[-count:])) :]
            for node in nodes[::-1] if len(nodes) <= _MOST_TRIED_ONE_BY_ONE else ():
                if (rest := [other for other in nodes if other is not node]) and self._keeps(rest):
                    nodes = rest
        assert self._best is not None
        for dim, size in self._best.graph.dims.items():
            any(self._keeps_at(dim, smaller) for smaller in (1, 2, 3, 5, 9, 17, 33, 65, 129) if smaller < size)
        return self._best

    def _keeps(self, nodes: Sequence[Node]) -> bool:
        self._settings.progress(f"shrinking the failure: {len(nodes)} node(s)", 0, None)
        return self._fails(lambda: cut(self._graph, nodes, self._tensors, self._sizes, free=True))

    def _keeps_at(self, dim: str, size: int) -> bool:
        """Floats are cut down to the size. Integers are sampled anew, since lengths and indices must fit it."""
        best = self._best
        assert best is not None

        def smaller() -> Excerpt:
            graph = loader.load(spec := {**best.spec, "dims": {**best.spec["dims"], dim: size}})
            graph = replace(graph, ranks=best.graph.ranks)
            inputs = {**best.inputs, **Sampler(graph, 0).inputs(graph.dims)}
            for name, input in graph.inputs.items():
                if not input.type.dtype.is_integer:
                    inputs[name] = best.inputs[name][tuple(map(slice, concrete(input.type.shape, graph.dims)))]
            return Excerpt(spec, graph, best.weights, inputs)

        return self._fails(smaller)

    def _fails(self, make: Callable[[], Excerpt]) -> bool:
        target = self._result.target
        try:
            excerpt = make()
            worker = self._workers[excerpt.graph.ranks]
            report = verify_targets(excerpt.graph, [target], _on(excerpt, self._settings), {target: worker})
        except GraphcError:  # the part is no valid spec, or the target refuses it
            return False
        (result,) = report.results
        if _way(result) != _way(self._result):
            return False
        self._best = excerpt
        return True


def _way(result: Result) -> tuple[object, ...]:
    """How it fails: its status, the kind of its crash, and its first bad node."""
    return result.status, (result.error or "").partition(":")[0], None if result.error else result.first_bad_node


def _least(most: int, enough: Callable[[int], bool]) -> int:
    """The least count that is enough, given that `most` is. The last call that says so is for that count."""
    low = 0
    while most - low > 1:
        middle = (low + most) // 2
        low, most = (low, middle) if enough(middle) else (middle, most)
    return most


def _write(
    folder: Path, excerpt: Excerpt, wrong: Mapping[str, Tensor], flags: list[str], settings: Settings, result: Result
) -> str:
    files = {"weights": excerpt.weights, "inputs": excerpt.inputs, "against": wrong}
    files = {name: tensors for name, tensors in files.items() if tensors}
    flags += [word for name in files for word in (f"--{name}", f"{name}.safetensors")]
    flags += ["--tensor-parallel", str(excerpt.graph.ranks)] * (excerpt.graph.ranks > 1)
    if (tolerance := settings.tolerance) is not None:
        flags += ["--rtol", repr(tolerance.rtol), "--atol", repr(tolerance.atol)]
    flags += ["--allow-tf32"] * settings.allow_tf32
    command = shlex.join(["graphc", "verify", "spec.yaml", *flags])
    manifest = {"format": 1, "graphc_version": VERSION, "command": command, "simulated": result.simulated}
    script = f'#!/bin/sh\ncd "$(dirname "$0")" || exit\nexec {command} "$@"\n'
    with staged(folder, _MANIFEST) as stage:
        write_files(stage, {"spec.yaml": as_yaml(excerpt.spec), "rerun.sh": script, _MANIFEST: json.dumps(manifest)})
        (stage / "rerun.sh").chmod(0o755)
        for name, tensors in files.items():
            write_tensors(stage / f"{name}.safetensors", tensors, simulated=name == "against" and result.simulated)
    return (
        f"wrote a test case of {len(excerpt.graph.nodes)} node(s) that fails in the same way. "
        f"To run it: cd {shlex.quote(str(folder))} && {command}"
    )
