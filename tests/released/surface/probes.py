"""Each probe uses one part of graphc in a folder of its own, and gives the subjects that it saw.

To record a new release, in a new file: PYTHONPATH=tests python -m released.surface.probes
"""

import argparse
import ast
import contextlib
import io
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import torch
from released.surface import describing
from safetensors.torch import load_file, save_file
from typer.main import get_command

import graphc
from graphc.cli import execute
from graphc.cli.app import app
from graphc.compiler.parallel import on_ranks
from graphc.compiler.targets import NAMES, Options, get_target
from graphc.runtimes import atb_sim
from graphc.runtimes.backends.base import import_artifact

HERE = Path(__file__).resolve().parent
PLAIN, RICH = HERE / "plain.yaml", HERE / "rich.yaml"
NO_RELAY = {"GRAPHC_RELAY_PYTHON": str(HERE / "no-such-python")}


def run(*arguments):
    """A command's exit status, and what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            execute([*map(str, arguments)])
        except SystemExit as ended:
            return ended.code, printed.getvalue()
    raise AssertionError("the command gave no status")


def statuses(**commands):
    return {"exit status": {name.replace("_", " "): str(run(*each)[0]) for name, each in commands.items()}}


def dumps(folder):
    """The golden's tensors for RICH, in one file as they are, and in another with faults."""
    right, wrong = folder / "right.safetensors", folder / "wrong.safetensors"
    run("run", RICH, "-t", "golden", "--dump", "-o", right)
    tensors = load_file(right)
    faults = {name: tensors[name] * factor for name, factor in (("normed", 2), ("flat", 2), ("wide", torch.nan))}
    faults["unknown"] = torch.ones(1)
    save_file({name: tensor for name, tensor in (tensors | faults).items() if name != "scores"}, wrong)
    return right, wrong


def commands(folder):
    subjects = statuses(
        version=["--version"],
        check=["check", PLAIN],
        build=["build", PLAIN, "-t", "torch", "-o", folder / "built"],
        run=["run", PLAIN, "-t", "golden", "-o", folder / "out.npz"],
        unknown_option=["check", PLAIN, "--no-such-option"],
        missing_file=["check", folder / "absent.yaml"],
        wrong_param=["check", PLAIN, "-p", "absent=1"],
        graph_that_the_target_refuses=["check", PLAIN, "-t", "onnx", "--tensor-parallel", 2],
    )
    with mock.patch.dict(os.environ, NO_RELAY):
        subjects["exit status"] |= statuses(missing_target=["verify", PLAIN, "-t", "relay"])["exit status"]
    group = get_command(app)
    subjects["graphc"] = describing.command(group)
    return subjects | {f"graphc {name}": describing.command(each) for name, each in group.commands.items()}


def python(folder):
    graph = graphc.load(RICH)
    subjects = _module(graphc, graphc.__all__)
    subjects |= describing.instance("Graph", graph) | describing.instance("Model", graphc.compile(graph, "torch"))
    for error in (graphc.GraphcError, graphc.UnsupportedError, graphc.TargetError):
        subjects[f"graphc.{error.__name__}()"] = describing.function(error)
        subjects[f"graphc.{error.__name__}"] |= dict.fromkeys(vars(error("message")), "attribute")
        subjects[f"graphc.{error.__name__}"]["exit_status"] = str(error.exit_status)
    report = graphc.verify(graph, against=dumps(folder)[1], nodes="*")
    subjects |= describing.reachable("Report", report)
    taught = ["simulated", "run_script", "as_device", "as_host"]
    taught += ["AtbRefusalError", "AtbUncheckedError", "NotSimulatedError", "AtbWarning"]
    return subjects | _module(atb_sim, taught)


def _module(module, names):
    subjects = {module.__name__: {name: "exported" for name in names if name in module.__all__}}
    for name in names:
        found = getattr(module, name)
        if isinstance(found, type) and issubclass(found, Exception):
            subjects[f"{module.__name__}.{name}"] = describing.exception(found)
        elif callable(found) and not isinstance(found, type):
            subjects[f"{module.__name__}.{name}()"] = describing.function(found)
    return subjects


def schema(folder):
    """Each op is a subject, so a new op may have required attributes."""
    form = json.loads(run("schema")[1])
    call, *ops = form["$defs"]["NodeForm"].pop("allOf")
    subjects = {"spec": describing.json_schema(form), "call": describing.json_schema(call["then"])}
    common = describing.json_schema(next(op["then"] for op in ops if op["if"]["properties"]["op"]["const"] == "abs"))
    for op in ops:
        own = {key: fact for key, fact in describing.json_schema(op["then"]).items() if common.get(key) != fact}
        subjects[f"op {op['if']['properties']['op']['const']}"] = own
    return subjects | {"every op": common}


def reports(folder):
    right, wrong = dumps(folder)
    runs = {
        "passing": ["verify", RICH, "--against", right],
        "failing": ["verify", RICH, "--against", wrong, "--repro", folder / "repro"],
        "part": ["verify", RICH, "--against", right, "--nodes", "normed"],
        "ranks": ["verify", RICH, "--against", wrong, "--tensor-parallel", 2],
        "gradients": ["verify", PLAIN, "-t", "torch", "--grad"],
        "crash": ["verify", PLAIN, "-t", "torch", "--timeout", 0.002],
        "audit": ["audit", PLAIN],
        "blind_audit": ["audit", RICH, "--rtol", 1e6, "--atol", 1e6],
    }
    subjects = statuses(**{name: [*each, "--json", folder / f"{name}.json"] for name, each in runs.items()})
    subjects |= {f"{runs[name][0]} --json, {name}": describing.json_files(folder / f"{name}.json") for name in runs}
    return subjects | {"repro.json": describing.json_files(folder / "repro" / "repro.json")}


def report_on_ranks(folder):
    """It also names the targets that were left out."""
    status, _ = run("verify", PLAIN, "--tensor-parallel", 2, "--json", folder / "report.json")
    return {"exit status": {"verify": str(status)}, "verify --json": describing.json_files(folder / "report.json")}


def _bench(folder, *options):
    files = ["--json", folder / "bench.json", "--csv", folder / "bench.csv"]
    subjects = statuses(bench=["bench", PLAIN, "-t", "torch", "--processes", 1, "--threads", 1, *options, *files])
    report = json.loads((folder / "bench.json").read_text())
    report["notes"].clear()  # they depend on the machine's load
    return subjects | {"--json": describing.json_types(report), "--csv": describing.csv_columns(folder / "bench.csv")}


def bench(folder):
    return _bench(folder, "--no-fuse", "--profile", "--block", 0.001)


def bench_training(folder):
    return _bench(folder, "--mode", "train", "--steps", 1)


def artifacts(folder):
    """The source of each target. Nothing is compiled, so this needs no framework but torch."""
    subjects = {}
    for target, ranks in [*((name, 1) for name in NAMES), ("torch", 2), ("atb", 2)]:
        label, place = f"{target}, {ranks} rank(s)", folder / f"{target}{ranks}"
        files = get_target(target).generate(on_ranks(graphc.load(RICH), ranks), Options())
        place.mkdir()
        for name in ("manifest.json", *(name for name in files if name.endswith(".py") and "/" not in name)):
            (place / name).write_text(files[name], encoding="utf-8")
        subjects[f"{label}: run.py"] = describing.script(_parser(place), place.resolve())
        subjects |= {f"{label}: model.{name}()": each for name, each in _entry_points(files["model.py"]).items()}
    for ranks in (1, 2):
        built = graphc.build(RICH, "torch", folder / "built", tensor_parallel=ranks)
        subjects[f"manifest.json, {ranks} rank(s)"] = describing.json_files(built / "manifest.json")
    return subjects


def _parser(folder):
    """The parser that an artifact's run.py makes. It is stopped when it would read its arguments."""
    main = import_artifact(folder, "run").main
    stop = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with stop as parse_args, contextlib.suppress(SystemExit):
        main()
    return parse_args.call_args.args[0]


def _entry_points(source):
    """The signatures of the functions that the manual teaches. Their bodies, and so their frameworks, are left out."""
    found = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef) and node.name in ("load", "export", "module"):
            defined = {"HERE": "the artifact's folder"}
            exec(f"from __future__ import annotations\ndef entry({ast.unparse(node.args)}): ...", defined)
            found[node.name] = describing.function(defined["entry"])
    return found


def tensorflow_export(folder):
    graphc.build(PLAIN, "tensorflow", folder, datasets=[1])
    subjects = {path.name: describing.csv_columns(path) for path in sorted(folder.glob("*.csv"))}
    return subjects | {f"dataset/{path.name}": describing.json_files(path) for path in sorted(folder.glob("dataset/*"))}


def relax_export(folder):
    return {"library.json": describing.json_files(graphc.build(RICH, "relax", folder) / "library.json")}


def relay_export(folder):
    return {"export.json": describing.json_files(graphc.build(RICH, "relay", folder) / "export.json")}


QUICK = (commands, python, schema, reports, report_on_ranks, bench, artifacts)
SLOW = (bench_training, tensorflow_export, relax_export, relay_export)


def record():
    surface = {}
    for probe in QUICK + SLOW:
        with tempfile.TemporaryDirectory() as folder:
            surface[probe.__name__] = probe(Path(folder))
    with (HERE / f"{graphc.__version__}.json").open("x", encoding="utf-8") as file:
        print(json.dumps(surface, indent=1), file=file)


if __name__ == "__main__":
    record()
