"""The `bench` command."""

from __future__ import annotations

import math
import os
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .._load import origin_of, sibling, weights_for
from .._pretrained import is_checkpoint
from ..compiler.atomic import write_text
from ..compiler.errors import GraphcError, TargetError, suggest
from ..compiler.ir import Graph
from ..compiler.spec.loader import shipped_specs
from ..runtimes.process.worker import DEFAULT_TIMEOUT
from . import options as common
from .app import app
from .options import check_outputs, load_graph, sizes_in, target_options, write_json

if TYPE_CHECKING:
    from ..verifier.bench.report import Benchmark

MOST_SIZES = 1000


@app.command()
def bench(
    specs: Annotated[
        list[str],
        typer.Argument(metavar="SPEC...", help="Specs, checkpoints, or folders with a frozen TensorFlow model.pb."),
    ],
    targets: common.Targets = None,
    devices: Annotated[
        list[str] | None, typer.Option("--device", help="The device: cpu, cuda or npu. May be repeated.")
    ] = None,
    mode: Annotated[
        str, typer.Option(help="What to time: forward, backward (forward plus backward) or train.")
    ] = "forward",
    sweep: Annotated[
        str | None, typer.Option(metavar="DIM=SIZES", help="Time several sizes of one dim, as in batch=1,2,4,...,2048.")
    ] = None,
    unfused: Annotated[bool, typer.Option("--no-fuse", help="Also time each build with no fusion.")] = False,
    amp: Annotated[bool, typer.Option("--amp", help="For backward and train: also time mixed precision.")] = False,
    profile: Annotated[bool, typer.Option("--profile", help="Also show the time of each node.")] = False,
    json_file: common.Json = None,
    csv_file: Annotated[
        Path | None, typer.Option("--csv", metavar="FILE", help="Also write the figures to this file, as CSV.")
    ] = None,
    html: common.Html = None,
    threads: Annotated[
        int | None, typer.Option(help="The threads of each contender. The default is one for each core.")
    ] = None,
    processes: Annotated[int, typer.Option(help="The number of fresh processes for each contender.")] = 3,
    rounds: Annotated[int, typer.Option(help="The number of timed blocks of calls in each process.")] = 4,
    block: Annotated[float, typer.Option(metavar="SECONDS", help="The duration of one timed block of calls.")] = 0.15,
    epochs: Annotated[int, typer.Option(min=1, help="For train: the number of epochs.")] = 3,
    steps: Annotated[
        int, typer.Option(min=1, help="For train: the number of batches in an epoch of sampled data.")
    ] = 10,
    loss: Annotated[str | None, typer.Option(help="For train: the loss, cross_entropy or mse.")] = None,
    rate: Annotated[float, typer.Option("--lr", min=0, help="For train: Adam's learning rate.")] = 1e-3,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="For train: write the trained weights.")] = None,
    random: Annotated[
        bool, typer.Option("--random", help="For a folder: use random inputs instead of its dataset.")
    ] = False,
    params: common.Params = None,
    dtype: common.Dtype = None,
    precision: common.Precision = None,
    weights: common.Weights = None,
    inputs: common.Inputs = None,
    seed: common.Seed = 0,
    rtol: common.Rtol = None,
    atol: common.Atol = None,
    opset: common.Opset = None,
    static_shapes: common.StaticShapes = False,
    xla: common.Xla = False,
    atb_api: common.AtbApi = None,
    timeout: common.Timeout = DEFAULT_TIMEOUT,
    step: common.Step = None,
) -> None:
    """Time a model on several targets, side by side.

    Each build that is timed is called a contender, and is verified first. Without --target, every installed target that
    is not simulated is timed.
    """
    from ..verifier.bench.worker import timing

    load_before, swept = timing.load(), None if sweep is None else read_sweep(sweep)
    folders = [Path(spec) for spec in specs if _is_frozen(spec)]
    if mode not in (modes := ("forward", "backward", "train")):
        raise GraphcError(f"unknown mode '{mode}'" + suggest(mode, modes, list_up_to=3))
    if folders and len(folders) < len(specs):
        raise GraphcError("give specs or folders, and not both")
    _refuse(mode != "train", "--mode train", save=save, loss=loss, epochs=epochs != 3, lr=rate != 1e-3)
    _refuse(mode == "forward", "--mode backward or train", amp=amp)
    _refuse(mode != "forward", "--mode forward", profile=profile)
    _refuse(not folders, "a folder", random=random)
    _refuse(bool(folders), "a spec", param=params, dtype=dtype, weights=weights, inputs=inputs, opset=opset, xla=xla)
    _refuse(bool(folders), "a spec", precision=precision, step=step, atb_api=atb_api, static_shapes=static_shapes)
    _refuse(
        bool(folders), "a spec", target=set(targets or ()) - {"tensorflow"}, mode=mode != "forward", no_fuse=unfused
    )
    _warn(mode == "train", "in training, each timed block is one epoch", rounds=rounds != 4, block=block != 0.15)
    _warn(mode != "train", "it applies only to --mode train", steps=steps != 10)
    _warn(mode == "train" and inputs is not None, "an epoch is the whole of --inputs", steps=steps != 10)
    check_outputs(json_file, csv_file, html, read=(*specs, weights, inputs))
    check_outputs(save, read=(inputs,))  # training may go on from its own last result
    graphs = []
    for spec in () if folders else specs:  # a mistake in one shows before anything slow is imported
        if spec.endswith(".pb"):
            raise GraphcError(f"to time {spec}, give its folder, with model.pb and the two CSV files")
        graphs.append(load_graph(spec, params, dtype, precision, step=step, with_weights=weights is None))

    from ..verifier.bench import plan
    from ..verifier.bench.chart import chart
    from ..verifier.bench.race import Method, Race
    from ..verifier.bench.specs import Training
    from ..verifier.settings import Settings
    from .progress import showing_progress

    with showing_progress() as progress:
        options = target_options(opset, static_shapes, xla, atb_api)
        settings = Settings.read(
            weights, inputs, seed, "cpu", True, options, timeout, rtol=rtol, atol=atol, progress=progress
        )
        method = Method(
            timing.usable_cores() if threads is None else threads,
            processes,
            epochs if mode == "train" else rounds,
            block,
        )
        race = Race(mode, method, load_before, profile, timeout, progress)
        if folders:
            report = plan.bench_folders(folders, devices or ["cpu"], swept, settings, race, random=random)
        else:
            loaders = [partial(_load, *each, params, precision) for each in zip(graphs, specs, strict=True)]
            own = [weights_for(graph, settings.weights) for graph in graphs]
            lineup = plan.Lineup(targets or (), devices or ["cpu"], unfused, amp)
            report = plan.bench_specs(loaders, lineup, swept, settings, race, Training(loss, rate, steps), save, own)
    _show(report, profiles=profile)
    if json_file is not None:
        write_json(json_file, report.to_dict())
    if csv_file is not None:
        write_text(csv_file, report.to_csv())
    if html is not None:
        write_text(html, chart(report))
    statuses = {row.status for row in report.rows}
    raise typer.Exit(TargetError.exit_status if "crashed" in statuses else int("failed" in statuses))


def read_sweep(text: str) -> tuple[str, list[int]]:
    """`1,2,4,...,64` goes on by the ratio of the sizes before the dots if they have one, and else by their step."""
    name, equals, listed = text.partition("=")
    if not equals:
        raise GraphcError(f"--sweep takes DIM=SIZES, as in batch=1,2,4,...,2048, and not '{text}'")
    head, dots, tail = listed.replace("\u2026", "...").replace(" ", "").partition(",...,")
    sizes, rest = sizes_in(head, "--sweep"), sizes_in(tail, "--sweep") if dots else []
    if min(sizes + rest) < 1:
        raise GraphcError(f"a size must be at least 1, and --sweep has {min(sizes + rest)}")
    if dots:
        if len(sizes) < 2 or not sizes[-2] < sizes[-1] < rest[0]:
            raise GraphcError("in --sweep, ... needs two or three rising sizes before it, and a larger one after it")
        by_ratio = len(sizes) > 2 and sizes[-3] * sizes[-1] == sizes[-2] ** 2
        while (size := math.ceil(sizes[-1] ** 2 / sizes[-2]) if by_ratio else 2 * sizes[-1] - sizes[-2]) < rest[0]:
            sizes.append(size)
            if len(sizes) > MOST_SIZES:
                raise GraphcError(
                    f"--sweep has over {MOST_SIZES} sizes; to grow by a factor, give three sizes, as in 1,2,4,..."
                )
    return name.strip(), list(dict.fromkeys(sizes + rest))


def _is_frozen(spec: str) -> bool:
    """A checkpoint, or a folder that shares a shipped spec's name, is such a folder only if it holds model.pb."""
    is_spec = spec in shipped_specs() or is_checkpoint(spec)
    return os.path.isdir(spec) and (not is_spec or Path(spec, "model.pb").exists())


def _load(graph: Graph, spec: str, params: list[str] | None, precision: list[str] | None, dtype: str | None) -> Graph:
    """The graph, or the same in another dtype. A checkpoint is not imported again."""
    if dtype is None:
        return graph
    return sibling(graph, dtype=dtype) if origin_of(graph) else load_graph(spec, params, dtype, precision)


def _refuse(condition: bool, needed: str, **given: object) -> None:
    for name in given if condition else ():
        if given[name]:
            raise GraphcError(f"--{name.replace('_', '-')} needs {needed}")


def _warn(condition: bool, reason: str, **given: bool) -> None:
    for name in given if condition else ():
        if given[name]:
            print(f"warning: --{name} has no effect, since {reason}", file=sys.stderr)


def _show(report: Benchmark, *, profiles: bool) -> None:
    from ..verifier.bench import text

    rows = text.table(report)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    print(*text.heading(report), "", *lines, "", *text.remarks(report), sep="\n")
    for row in report.rows if profiles else ():
        if row.status == "timed":
            print("", *text.profile(row), sep="\n")
