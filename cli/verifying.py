"""The commands that judge: `verify` and `audit`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .._load import weights_for
from .._pretrained import is_checkpoint
from ..compiler.atomic import write_text
from ..compiler.errors import GraphcError, TargetError
from ..compiler.spec.callees import SPEC_SUFFIXES
from ..compiler.spec.loader import shipped_specs
from ..runtimes.process.worker import DEFAULT_TIMEOUT
from . import options as common
from .app import app
from .options import check_outputs, load_graph, prompt_in, target_options, words_in, write_json

if TYPE_CHECKING:
    from ..verifier.report.verification import Report
    from ..verifier.settings import Settings

Trials = Annotated[int, typer.Option("--trials", metavar="N", help="Repeat the check with N random seeds.")]
Data = Annotated[
    list[str] | None,
    typer.Option(
        "--data",
        metavar="[KINDS]",
        help="Also test on harder data: small, large, ragged, odd or outliers. Without KINDS, on all.",
    ),
]


def with_bare_data(arguments: list[str]) -> list[str]:
    """The arguments, with `all` after a `--data` that has no value. The parser has no optional values."""
    if arguments[:1] not in (["verify"], ["audit"]) or "--data" not in arguments:
        return arguments
    result = []
    for index, argument in enumerate(arguments):
        following = "".join(arguments[index + 1 : index + 2])
        is_spec = following in shipped_specs() or following.lower().endswith(SPEC_SUFFIXES) or is_checkpoint(following)
        bare = argument == "--data" and (following[:1] in ("", "-") or is_spec)
        result += [argument, "all"] if bare else [argument]
    return result


@app.command()
def verify(
    spec: common.Spec,
    targets: common.Targets = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Check this tensor file or dump folder, instead of running a target."),
    ] = None,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="Rename tensors of --against. A * matches any text.")
    ] = None,
    mapping: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Read which tensor of --against belongs to each name in the spec."),
    ] = None,
    save_mapping: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write how the tensors of --against were matched, for --mapping."),
    ] = None,
    nodes: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Check only the matching nodes, such as 'layers.3.*'. May be repeated."),
    ] = None,
    json_file: common.Json = None,
    junit_file: Annotated[
        Path | None, typer.Option("--junit", metavar="FILE", help="Also write the report as JUnit XML.")
    ] = None,
    html: common.Html = None,
    repro: Annotated[
        Path | None, typer.Option(metavar="DIR", help="After a failure, write the smallest spec that still fails.")
    ] = None,
    grad: Annotated[bool, typer.Option("--grad", help="Also check the gradients of inputs and weights.")] = False,
    advice: Annotated[
        bool, typer.Option("--advice", help="Always show which nodes need a wider dtype. This can be slow.")
    ] = False,
    params: common.Params = None,
    dtype: common.Dtype = None,
    precision: common.Precision = None,
    weights: common.Weights = None,
    inputs: common.Inputs = None,
    data: Data = None,
    trials: Trials = 1,
    seed: common.Seed = 0,
    device: common.Device = "cpu",
    rtol: common.Rtol = None,
    atol: common.Atol = None,
    allow_tf32: Annotated[
        bool, typer.Option("--allow-tf32", help="Accept TF32 or HF32 rounding in the float32 tensors of --against.")
    ] = False,
    fuse: common.Fuse = True,
    tensor_parallel: common.TensorParallel = None,
    opset: common.Opset = None,
    static_shapes: common.StaticShapes = False,
    xla: common.Xla = False,
    atb_api: common.AtbApi = None,
    timeout: common.Timeout = DEFAULT_TIMEOUT,
    step: common.Step = None,
    prompt: common.Prompt = None,
    prompt_ids: common.PromptIds = None,
    raw: common.Raw = False,
    generate: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="The number of decode steps after the prompt. The default is 3."),
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(
            metavar="FLOAT", help="Compare a quantised model with this float checkpoint, to measure the accuracy lost."
        ),
    ] = None,
) -> None:
    """Check that targets, or a dump, compute the right values.

    Each tensor is compared with the golden, which is graphc's reference run in float64. The comparison is made end to
    end and node by node. Without --target or --against, every installed target is checked.

    Errors are measured in yardsticks. One yardstick is the rounding error that a correct kernel makes.
    """
    given = prompt_in(prompt, prompt_ids, raw)
    graph = load_graph(spec, params, dtype, precision, tensor_parallel, step, with_weights=weights is None)
    renames = [_renaming(text) for text in rename or ()]
    check_outputs(json_file, junit_file, html, save_mapping, read=(spec, weights, inputs, against, mapping))

    from .._verify import verified
    from ..verifier.remedy import with_advice
    from ..verifier.report.junit import junit
    from ..verifier.report.page import page
    from ..verifier.settings import Settings
    from .progress import showing_progress
    from .verdict import show, show_advice

    with showing_progress() as progress:
        options = target_options(opset, static_shapes, xla, atb_api)
        settings = Settings.read(
            *(weights_for(graph, weights), inputs, seed, device, fuse, options, timeout),
            rtol=rtol, atol=atol, data=words_in(data), seeds=trials, grad=grad, allow_tf32=allow_tf32,
            mapping=mapping, save_mapping=save_mapping,
            error_maps=html is not None, nodes=nodes or (), progress=progress, announce=partial(print, flush=True),
        )  # fmt: skip
        report = verified(graph, targets, against, settings, renames, given, generate, raw=raw, baseline=baseline)
    show(report)
    with showing_progress() as progress:
        traced = json_file is not None or html is not None
        report = with_advice(report, replace(settings, progress=progress), asked=advice, traced=traced)
    show_advice(report, all_advice=advice)
    if json_file is not None:
        write_json(json_file, report.to_dict())
    if junit_file is not None:
        write_text(junit_file, junit(report))
    if html is not None:
        write_text(html, page(graph, report))
    if repro is not None:
        _write_repros(report, settings, repro)
    if any(result.error for result in report.results):
        raise typer.Exit(TargetError.exit_status)
    raise typer.Exit(0 if report.passed else 1)


@app.command()
def audit(
    spec: common.Spec,
    json_file: common.Json = None,
    params: common.Params = None,
    dtype: common.Dtype = None,
    precision: common.Precision = None,
    weights: common.Weights = None,
    inputs: common.Inputs = None,
    data: Data = None,
    trials: Trials = 1,
    seed: common.Seed = 0,
    device: common.Device = "cpu",
    rtol: common.Rtol = None,
    atol: common.Atol = None,
    exhaustive: Annotated[
        bool, typer.Option("--exhaustive", help="Run every fault end to end. This can be slow.")
    ] = False,
    step: common.Step = None,
) -> None:
    """Show which bugs `verify` would miss.

    The audit plants each op's known mistakes in the model. It lists the mistakes that `verify` would not detect with
    the same options.
    """
    graph = load_graph(spec, params, dtype, precision, step=step, with_weights=weights is None)
    if device != "cpu":
        raise GraphcError("the audit runs the golden alone, on the CPU")
    check_outputs(json_file, read=(spec, weights, inputs))

    from ..verifier.diagnose import audit as auditor
    from ..verifier.settings import Settings
    from .audit_table import audit_text
    from .progress import showing_progress

    with showing_progress() as progress:
        settings = Settings.read(
            *(weights_for(graph, weights), inputs, seed, device, True, None, DEFAULT_TIMEOUT),
            rtol=rtol, atol=atol, data=words_in(data), seeds=trials, progress=progress,
        )  # fmt: skip
        report = auditor.audit(graph, settings, exhaustive=exhaustive)
    print(audit_text(report))
    if json_file is not None:
        write_json(json_file, report.to_dict())
    raise typer.Exit(1 if report.unseen else 0)


def _renaming(text: str) -> tuple[str, str]:
    old, _, new = text.partition("=")
    if not old or not new:
        raise GraphcError(f"--rename takes OLD=NEW, as in 'layer_*.*=layers.*.*', and not '{text}'")
    return old, new


def _write_repros(report: Report, settings: Settings, folder: Path) -> None:
    from ..verifier.diagnose.repro import write_repro
    from ..verifier.progress import unheard
    from .progress import showing_progress

    results = (result.first_bad_step.result if result.first_bad_step else result for result in report.results)
    failed = [result for result in results if result.failing is not None]
    print("" if failed else "\nNothing failed, so no repro was written.")
    for result in failed:
        with showing_progress() as progress:
            place = folder / result.target if len(failed) > 1 else folder
            written = write_repro(result, replace(settings, progress=progress, announce=unheard), place)
        print(f"{result.label}: {written}")
