"""`graphc import`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

import typer

from ..compiler.errors import GraphcError, TargetError
from .app import app
from .options import Seed, check_outputs, words_in

_Tensors = list[str] | None


@app.command("import")
def import_model(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A .pt2, .onnx or frozen .pb file, file.py:Name, a Hugging Face folder or hf:OWNER/MODEL.",
        ),
    ],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="SPEC", help="The spec to write. The weights go in the same folder."),
    ],
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            metavar="NAME=SHAPE[:DTYPE]",
            help="An input's shape, as in x=batch,3,224,224. A word is a dynamic dim.",
        ),
    ] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="FILE", help="For file.py:Name: the checkpoint to load.")
    ] = None,
    inputs: Annotated[
        str | None, typer.Option(metavar="FILE", help="Example inputs, for tracing and for the check.")
    ] = None,
    from_tensors: Annotated[
        _Tensors, typer.Option(metavar="NAMES", help="Make these tensors the spec's inputs.")
    ] = None,
    to_tensors: Annotated[
        _Tensors, typer.Option(metavar="NAMES", help="Make these tensors the spec's outputs.")
    ] = None,
    check: Annotated[bool, typer.Option(help="Check that the spec gives the original model's outputs.")] = True,
    seed: Seed = 0,
) -> None:
    """Convert an existing model to a spec.

    The command then checks that the spec gives the same outputs as the original model.
    """
    from .. import _import
    from ..compiler.spec.loader import load
    from ..runtimes.files.tensor_files import read_tensors
    from ..runtimes.process.system_limits import memory
    from ..verifier.execute.footprint import size_text
    from ..verifier.original import after_prompts, check_original
    from .verdict import show

    path = _import.spec_path(output, weights, source, inputs)
    check_outputs(path)
    ends = words_in(from_tensors), words_in(to_tensors)
    imported = _import.translated(source, inputs, _shapes(shapes or []), weights, *ends)
    specs, beside = _import.save(imported, path), _import.weights_path(path)
    graphs = {file: load(file) for file in specs}
    for file, graph in graphs.items():
        print(f"Wrote {file}: {len(graph.nodes):,} nodes in {len(file.read_bytes().splitlines()):,} lines")
    count = f"{graphs[path].parameter_count():,} parameters"
    print(f"The specs read the checkpoint as it is: {count}" if imported.in_place else f"Wrote {beside}: {count}")
    for note in dict.fromkeys(note for each in specs.values() for note in each.notes):
        print(f"Note: {note}")
    if not check:
        print("The spec was not checked against the original.")
        return
    if imported.in_place and not imported.weights:
        print(f"The spec was not checked against the original, because {source} holds no weights.")
        return
    if imported.original.unfit:
        print(f"The spec was not checked against the original, because {imported.original.unfit}.")
        return
    if (room := memory()) and imported.original.memory > room.size:
        sizes = f"it needs {size_text(imported.original.memory)}, and {size_text(room.size)} is left {room.bound}"
        print(f"The spec was not checked against the original, because {sizes}.")
        return
    found = imported.weights if imported.in_place else read_tensors(beside)
    graphs = {file: load(file, dtype=each.original.dtype) for file, each in specs.items()}
    for file, each in specs.items():
        print()
        report = check_original(graphs[file], found, after_prompts(graphs[path], found, each.original), seed)
        show(report)
        (result,) = report.results
        if result.error is not None:
            raise TargetError(f"{file} is not checked: the original failed in {result.target}; try --inputs FILE")
        if not result.passed:
            verdict = "does not match" if result.status == "failed" else "is not shown to match"
            print(f"\n{file} {verdict} the original in {result.target}.")
            raise typer.Exit(1)
        print(f"\n{file} matches the original in {result.target}.")
    kept = (weights or source) if imported.in_place else str(beside)
    print(f"Next: graphc verify {shlex.quote(str(path))} --weights {shlex.quote(kept)}")


def _shapes(given: list[str]) -> dict[str, str]:
    shapes: dict[str, str] = {}
    for text in given:
        name, equals, shape = text.partition("=")
        if not equals or not name.strip() or name.strip() in shapes:
            raise GraphcError(f"--input takes NAME=SHAPE[:DTYPE] once for each input, and not '{text}'")
        shapes[name.strip()] = shape
    return shapes
