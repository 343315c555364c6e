"""The commands that build and run. Each imports what it needs, so that `check` and `build` start without torch."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from .. import _build
from .._load import is_whole_model, origin_of, specs_of, weights_for
from ..compiler.atomic import write_text
from ..compiler.errors import GraphcError, listing, printable
from ..compiler.ir import Graph
from ..compiler.ir_text import graph_text
from ..compiler.passes.expose import matching
from ..compiler.targets import NAMES, Options, get_target, settings_of
from ..compiler.targets.codegen.python import Namer
from ..runtimes.backends.base import get_runtime
from ..runtimes.process.worker import DEFAULT_TIMEOUT
from . import options as common
from .app import app
from .options import check_outputs, load_graph, sizes_in, target_options


@app.command()
def check(
    spec: common.Spec,
    targets: common.Targets = None,
    params: common.Params = None,
    dtype: common.Dtype = None,
    precision: common.Precision = None,
    weights: common.Weights = None,
    inputs: common.Inputs = None,
    seed: common.Seed = 0,
    device: common.Device = "cpu",
    tensor_parallel: common.TensorParallel = None,
    opset: common.Opset = None,
    static_shapes: common.StaticShapes = False,
    xla: common.Xla = False,
    atb_api: common.AtbApi = None,
    html: common.Html = None,
    ir: Annotated[bool, typer.Option("--ir", help="Show the IR as loaded, and after each pass of a target.")] = False,
    expose: common.Expose = None,
    fuse: common.Fuse = True,
    step: common.Step = None,
) -> None:
    """Show a spec's shapes and parameter count.

    With --target, also check that the target can compile the spec. With --weights or --inputs, also check that those
    files fit the spec.
    """
    from .summary import division, show_passes, summary

    graph = load_graph(spec, params, dtype, precision, tensor_parallel, step, with_weights=False)
    check_outputs(html, read=(spec, weights, inputs))
    print(graph_text(graph) if ir else summary(graph), flush=True)
    if graph.ranks > 1:
        print(division(graph))
    graphs = list(specs_of(graph).values()) if is_whole_model(graph) else [graph]
    for other in graphs[1:]:
        print(f"{other.name}: {len(other.nodes)} nodes, with the inputs {', '.join(other.inputs)}")
    _show_notes(graph)
    if html is not None:
        from ..verifier.report.page import page

        write_text(html, page(graph, None))
    if weights is not None or inputs is not None:
        from ..runtimes.files.tensor_files import read_tensors
        from ..verifier.data.binding import Checkpoint
        from ..verifier.data.variants import Data

        found = [None if source is None else read_tensors(source) for source in (weights, inputs)]
        bound = Data(graph, found[0], found[1], seed, random_state=False).weights
        if isinstance(bound, Checkpoint) and (unread := bound.unread()):
            print(
                f"Note: The spec does not read {len(unread)} tensor(s) of {weights}: {printable(listing(unread, 4))}."
            )
        print(f"{' and '.join(filter(None, (weights, inputs)))}: ok")
    exposed = matching(graph, expose or ())
    for name in targets or ():
        target = get_target(name)
        options = Options(
            device, fuse, exposed, settings_of(name, targets, target_options(opset, static_shapes, xla, atb_api))
        )
        if ir:
            show_passes(graph, name, target.passes(graph, options))
        target.generate(graph, options)
        for other in graphs[1:]:
            target.generate(other, replace(options, expose=matching(other, expose or ())))
        print(f"{name}: ok")


def _show_notes(graph: Graph) -> None:
    """What the import of a checkpoint had to say."""
    for note in origin.pretrained.notes if (origin := origin_of(graph)) else ():
        print(f"Note: {note}")


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """A deep graph is many small objects that all stay alive, which Python's collector would walk again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(500_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@app.command()
@_rare_collections()
def build(
    spec: common.Spec,
    targets: common.SomeTargets,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="The folder to write, by default build/NAME/TARGET. Several targets each get a subfolder.",
        ),
    ] = None,
    params: common.Params = None,
    dtype: common.Dtype = None,
    precision: common.Precision = None,
    weights: common.Weights = None,
    inputs: common.Inputs = None,
    sample: Annotated[bool, typer.Option("--sample", help="Also write sample weights and inputs.")] = False,
    seed: common.Seed = 0,
    device: common.Device = "cpu",
    expose: common.Expose = None,
    fuse: common.Fuse = True,
    tensor_parallel: common.TensorParallel = None,
    opset: common.Opset = None,
    static_shapes: common.StaticShapes = False,
    xla: common.Xla = False,
    atb_api: common.AtbApi = None,
    datasets: Annotated[
        str | None, typer.Option(metavar="SIZES", help="For tensorflow: also write dataset/ for these batch sizes.")
    ] = None,
    step: common.Step = None,
) -> None:
    """Compile a spec to source code that runs without graphc.

    Each target gets a folder, called an artifact. A checkpoint gives three artifacts: prefill, extend and decode.
    """
    graph = load_graph(spec, params, dtype, precision, tensor_parallel, step, with_weights=weights is None)
    whole = origin.pretrained if (origin := origin_of(graph)) and origin.step is None else None
    title = whole.name if whole else graph.name
    targets, sizes = list(dict.fromkeys(targets)), sizes_in(datasets, "--datasets")
    settings = {
        name: settings_of(name, targets, target_options(opset, static_shapes, xla, atb_api)) for name in targets
    }
    for name in targets:  # a misspelt one is refused before any is built
        get_target(name)
    parent = output or Path("build", Namer()(title))
    for name in targets:
        folder = _build.build(
            graph,
            name,
            output if output and len(targets) == 1 else parent / name,
            weights=weights,
            inputs=inputs,
            sample=sample,
            seed=seed,
            device=device,
            expose=expose or (),
            fuse=fuse,
            options=settings[name],
            datasets=sizes if name == "tensorflow" or "tensorflow" not in targets else (),
        )
        sources = ", ".join(str(folder / each / "model.py") for each in (whole.specs if whole else [""]))
        print(f"Built {title} for {name}{_on_ranks(graph)}: {sources}")
    _show_notes(graph)


@app.command()
def run(
    spec: common.Spec,
    target: Annotated[str, typer.Option("--target", "-t", help="A backend, or `golden` for graphc's reference.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .safetensors or .npz file to write.")],
    dump: Annotated[
        bool, typer.Option("--dump", help="Write every named tensor, not only the outputs and state.")
    ] = False,
    params: common.Params = None,
    dtype: common.Dtype = None,
    precision: common.Precision = None,
    weights: common.Weights = None,
    inputs: common.Inputs = None,
    seed: common.Seed = 0,
    device: common.Device = "cpu",
    fuse: common.Fuse = True,
    tensor_parallel: common.TensorParallel = None,
    opset: common.Opset = None,
    static_shapes: common.StaticShapes = False,
    xla: common.Xla = False,
    atb_api: common.AtbApi = None,
    timeout: common.Timeout = DEFAULT_TIMEOUT,
    step: common.Step = None,
) -> None:
    """Run a spec once, and write its outputs and state."""
    graph = load_graph(spec, params, dtype, precision, tensor_parallel, step, with_weights=weights is None)
    check_outputs(output, read=(spec, weights, inputs))

    from ..verifier.execute.record import GOLDEN, record
    from ..verifier.settings import Settings
    from .progress import showing_progress

    if target == GOLDEN and device != "cpu":
        raise GraphcError("the golden runs on the CPU only")
    with showing_progress() as progress:
        options = target_options(opset, static_shapes, xla, atb_api)
        settings = Settings.read(
            *(weights_for(graph, weights), inputs, seed, device, fuse, options, timeout),
            progress=progress,
        )
        names = record(graph, target, settings, output, dump=dump)
    simulated = " (simulated)" if target != GOLDEN and get_runtime(target).simulated(device) else ""
    ranks = "" if target == GOLDEN else _on_ranks(graph)
    print(f"Ran {graph.name} on {target}{simulated}{ranks}: {len(names)} tensor(s) in {output}")
    used = {"weights": graph.weights and settings.weights is None, "inputs": graph.inputs and not inputs}
    if sampled := [kind for kind in used if used[kind]]:
        print(f"The {' and '.join(sampled)} were sampled from seed {seed}.")


def _on_ranks(graph: Graph) -> str:
    return f", {graph.ranks} ranks" if graph.ranks > 1 else ""


@app.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
def simulate(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="The Python program to run.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARG]...", help="The program's arguments.")] = None,
    dump: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="Record the tensors in a file, or in a folder in msprobe's format. Put this before SCRIPT.",
        ),
    ] = None,
) -> None:
    """Run a hand-written ATB program on the CPU simulator."""
    if not script.is_file():
        raise GraphcError(f"there is no file {script}")

    from ..runtimes.atb_sim import run_script
    from ..runtimes.files.tensor_files import WRITABLE
    from ..runtimes.recording import recorded, recorded_tree

    print("graphc: ATB is simulated on the CPU, as an Atlas A2. No Ascend device is used.", file=sys.stderr)
    if dump is None:
        raise typer.Exit(run_script(script, arguments or ()))
    rank, is_folder = os.environ.get("RANK", "0"), not dump.suffix or (dump.is_dir() and dump.suffix not in WRITABLE)
    if rank != "0" and not is_folder:  # under torchrun, each would overwrite the others' file
        dump = dump.with_name(f"{dump.stem}.rank{rank}{dump.suffix}")
    place = dump.absolute()  # the program may change the current folder
    if is_folder and os.path.exists(place) and not place.is_dir():
        raise GraphcError(f"cannot write {dump}: the name of a file must end in {' or '.join(WRITABLE)}")
    with recorded_tree(place, int(rank) if rank.isdecimal() else 0) if is_folder else recorded(place) as names:
        status = run_script(script, arguments or ())
    if names:
        print(f"graphc: {len(names)} simulated tensor(s) in {dump}", file=sys.stderr)
    elif not status:
        raise GraphcError(f"{script} ran no ATB operation, so there is nothing to dump")
    raise typer.Exit(status)


@app.command("targets")
def list_targets() -> None:
    """Show which targets and devices can run on this machine.

    For a target that is missing, the list says how to install it.
    """
    for name in NAMES:
        runtime = get_runtime(name)
        for device in sorted(get_target(name).devices):
            print(f"{name:<11}{device:<6}{runtime.readiness(device)}".replace("\n", "\n" + " " * 17), flush=True)


@app.command()
def schema() -> None:
    """Print the JSON Schema of a spec, for editors."""
    from ..compiler.spec.json_schema import json_schema

    print(json.dumps(json_schema(), indent=1))
