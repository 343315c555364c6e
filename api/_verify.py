"""`graphc.verify`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ._against import verify_dump
from ._baseline import Baseline
from ._load import as_graph, is_whole_model, origin_of, specs_of, weights_for
from ._prompt import Prompt
from .compiler.errors import GraphcError
from .compiler.ir import Graph
from .compiler.precision import Precision
from .compiler.spec.loader import SpecLike
from .golden.full_float32 import full_float32
from .runtimes.files.dumps import read_dump
from .runtimes.files.tensor_files import TensorSource
from .runtimes.process.worker import DEFAULT_TIMEOUT
from .verifier import verify as verifier
from .verifier.judge import first_pass
from .verifier.prompt import SEQUENCES, Script, specs_for, verify_prompt
from .verifier.remedy import with_advice
from .verifier.report.verification import Report
from .verifier.settings import Settings
from .verifier.steps import verify_specs

DEFAULT_STEPS = 3


def verify(
    graph: Graph | SpecLike,
    targets: Sequence[str] | None = None,
    *,
    weights: TensorSource | None = None,
    inputs: TensorSource | None = None,
    against: TensorSource | None = None,
    rename: Mapping[str, str] | None = None,
    nodes: Sequence[str] = (),
    data: Sequence[str] = (),
    trials: int = 1,
    grad: bool = False,
    seed: int = 0,
    device: str = "cpu",
    rtol: float | None = None,
    atol: float | None = None,
    fuse: bool = True,
    options: Mapping[str, Any] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    tensor_parallel: int | None = None,
    precision: Precision | None = None,
    allow_tf32: bool = False,
    prompt: str | Sequence[int] | None = None,
    generate: int | None = None,
    raw: bool = False,
    baseline: str | os.PathLike[str] | None = None,
    advice: bool = False,
    mapping: str | os.PathLike[str] | None = None,
    save_mapping: str | os.PathLike[str] | None = None,
) -> Report:
    """Compare each target, or the tensors in `against`, with the golden: end to end, and node by node.

    With neither, every installed target that can take the graph is run. `weights` and `inputs` that are not given
    are sampled from `seed`. `rtol` and `atol` replace the yardstick. `timeout` is in seconds, for each run.

    `rename` maps patterns of names in `against` to the spec's. `data` adds variants: `small`, `large`, `ragged`, `odd`,
    `outliers` or `all`. `trials` is the number of seeds. `grad` also judges the gradients of inputs and weights.
    `nodes` holds shell-style patterns of nodes: only those are checked, and the report's `part` says so.
    `tensor_parallel` is the number of ranks that the targets run on, or that `against` came from.
    `precision` is as in `load`. `allow_tf32` accepts float32 products in TF32 or HF32 in `against`.

    Tensors of `against` that lack the spec's names are matched by shape and value. `save_mapping` is a file to write
    the matches to, and `mapping` is such a file to read.

    A checkpoint is verified on a `prompt`, if there is one: whole, in two chunks, and over `generate` steps of decode,
    which are 3 by default. `prompt` and `raw` are as in `graphc.generate`.

    `baseline` is the float checkpoint that a quantised one was made from. The report then also says what quantising
    cost, on the prompt or on a built-in passage. That is no part of the verdict.

    With `advice`, the search for a precision that mends a drift also runs on a large model.
    """
    graph = as_graph(graph, tensor_parallel, precision, with_weights=weights is None)
    kinds = [data] if isinstance(data, str) else data
    settings = Settings.read(
        weights_for(graph, weights),
        inputs,
        seed,
        str(device),
        fuse,
        options,
        timeout,
        rtol=rtol,
        atol=atol,
        data=kinds,
        seeds=trials,
        grad=grad,
        allow_tf32=allow_tf32,
        mapping=mapping,
        save_mapping=save_mapping,
        nodes=[nodes] if isinstance(nodes, str) else nodes,
    )
    names = [targets] if isinstance(targets, str) else targets
    renames = [*(rename or {}).items()]
    with full_float32():
        report = verified(graph, names, against, settings, renames, prompt, generate, raw=raw, baseline=baseline)
        return with_advice(report, settings, asked=advice)


def verified(
    graph: Graph,
    targets: Sequence[str] | None,
    against: TensorSource | None,
    settings: Settings,
    rename: Sequence[tuple[str, str]],
    prompt: str | Sequence[int] | None,
    steps: int | None,
    *,
    raw: bool,
    baseline: str | os.PathLike[str] | None = None,
) -> Report:
    """A graph that stands for a whole checkpoint is verified in all its specs, unless an option is about one."""
    compared = None if baseline is None else Baseline(graph, baseline, settings.weights, prompt, raw=raw)
    report = _report(graph, targets, against, settings, rename, prompt, steps, raw=raw)
    report.notes += origin.pretrained.caveats if (origin := origin_of(graph)) else ()
    report.notes += [first_pass.NOTE] * report.has_first_pass
    return report if compared is None else compared.add_cost(report, settings.progress)


def _report(
    graph: Graph,
    targets: Sequence[str] | None,
    against: TensorSource | None,
    settings: Settings,
    rename: Sequence[tuple[str, str]],
    prompt: str | Sequence[int] | None,
    steps: int | None,
    *,
    raw: bool,
) -> Report:
    given = {"--against": against is not None, "--inputs": settings.inputs is not None, "--rename": rename}
    given |= {"--allow-tf32": settings.allow_tf32, "--nodes": settings.nodes, "--grad": settings.grad}
    given |= {"--mapping": settings.mapping, "--save-mapping": settings.save_mapping}
    of_one_spec = [option for option in given if given[option]]
    if prompt is not None:
        for option in of_one_spec + ["--data"] * bool(settings.data) + ["--trials"] * (settings.seeds != 1):
            raise GraphcError(f"{option} cannot be used with a prompt")
        return _on_prompt(graph, targets, settings, prompt, DEFAULT_STEPS if steps is None else steps, raw=raw)
    if steps is not None or raw:
        raise GraphcError("--generate needs --prompt or --prompt-ids" if not raw else "--raw needs --prompt")
    if (origin := origin_of(graph)) and is_whole_model(graph) and not of_one_spec:
        return verify_specs(origin.pretrained.name, specs_of(graph), targets, settings)
    if not targets and (dump := read_dump(against)):
        return verify_dump(graph, dump, settings, rename)
    report = verifier.verify(graph, targets, against, settings, rename)
    if is_whole_model(graph):
        report.notes.append(
            f"{of_one_spec[0]} checks one step, so only the prefill was checked. For another step, use --step."
        )
    return report


def _on_prompt(
    graph: Graph,
    targets: Sequence[str] | None,
    settings: Settings,
    prompt: str | Sequence[int],
    steps: int,
    *,
    raw: bool,
) -> Report:
    if type(steps) is not int or steps < 0:
        raise GraphcError(f"the number of steps to generate must be an integer of 0 or more, but is {steps!r}")
    given = Prompt(graph, prompt, raw=raw)
    given.require_room(steps, f"{steps} steps of decode")
    graphs, blocks, block_size = given.specs(specs_for(given.tokens, steps), steps, SEQUENCES)
    script = Script(given.tokens, steps, blocks, block_size)
    return verify_prompt(given.pretrained.name, graphs, script, targets, settings)
