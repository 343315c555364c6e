"""The arguments and options that several commands share."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from .._load import as_graph, load_spec
from ..compiler.atomic import is_stream, write_text
from ..compiler.errors import GraphcError
from ..compiler.ir import Graph

Spec = Annotated[
    str,
    typer.Argument(
        metavar="SPEC", help="A spec file, the name of a shipped spec, a checkpoint folder or hf:OWNER/MODEL."
    ),
]
Step = Annotated[
    str | None, typer.Option("--step", help="Use only one step of a checkpoint: prefill, extend or decode.")
]
Prompt = Annotated[
    str | None,
    typer.Option("--prompt", metavar="TEXT", help="The prompt as text. The checkpoint's tokenizer reads it."),
]
PromptIds = Annotated[
    str | None, typer.Option("--prompt-ids", metavar="IDS", help="The prompt as token ids, as in 5,9,2.")
]
Raw = Annotated[bool, typer.Option("--raw", help="Do not apply the chat template to --prompt.")]
Params = Annotated[
    list[str] | None,
    typer.Option("--param", "-p", metavar="NAME=VALUE", help="Set a param of the spec, or the sample size of a dim."),
]
Dtype = Annotated[str | None, typer.Option("--dtype", help="Replace the spec's default dtype, such as with float16.")]
Precision = Annotated[
    list[str] | None,
    typer.Option(
        "--precision", metavar="PATTERN=DTYPE", help="Run the matching nodes in another dtype. May be repeated."
    ),
]
_TARGETS = typer.Option("--target", "-t", help="A backend from `graphc targets`. May be repeated.")
SomeTargets = Annotated[list[str], _TARGETS]
Targets = Annotated[list[str] | None, _TARGETS]
Weights = Annotated[
    str | None,
    typer.Option(
        "--weights", metavar="FILE", help="Read the weights from a tensor file, a checkpoint folder or hf:OWNER/MODEL."
    ),
]
Inputs = Annotated[
    str | None,
    typer.Option("--inputs", metavar="FILE", help="Read the inputs and the initial state from this tensor file."),
]
Seed = Annotated[int, typer.Option("--seed", help="The random seed for weights and inputs that no file gives.")]
Device = Annotated[str, typer.Option("--device", help="The device: cpu, cuda or npu. On cpu, ATB is simulated.")]
Fuse = Annotated[bool, typer.Option("--fuse/--no-fuse", help="Fuse nodes into one kernel where the target can.")]
Expose = Annotated[
    list[str] | None, typer.Option("--expose", metavar="PATTERN", help="Add the matching tensors to the outputs.")
]
Timeout = Annotated[float, typer.Option("--timeout", metavar="SECONDS", help="Stop a target's run after this long.")]
Opset = Annotated[
    int | None, typer.Option("--opset", help="For onnx: the opset. The default is 17. Opset 23 has fused ops.")
]
StaticShapes = Annotated[
    bool,
    typer.Option("--static-shapes", help="For onnx: avoid shapes that depend on data. This slows packed attention."),
]
Xla = Annotated[bool, typer.Option("--xla", help="For tensorflow: compile with XLA.")]
AtbApi = Annotated[
    str | None,
    typer.Option(
        "--atb-api", metavar="NAME", help="For atb: the Python interface, libatb_torch (default) or torch_atb."
    ),
]
TensorParallel = Annotated[
    int | None,
    typer.Option("--tensor-parallel", metavar="N", help="Shard the model across N ranks, as its `shard` keys say."),
]
Json = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Also write the report to this file, as JSON.")
]
Rtol = Annotated[
    float | None, typer.Option("--rtol", help="A relative tolerance, to use in place of the automatic error limits.")
]
Atol = Annotated[
    float | None, typer.Option("--atol", help="An absolute tolerance, to use in place of the automatic error limits.")
]
Html = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Also write an HTML page that works offline.")
]


def check_outputs(*paths: Path | None, read: Iterable[str | Path | None] = ()) -> None:
    """Before a long run, refuse a path that its result could not be written to, or only at the cost of another file."""
    uses = {os.path.realpath(path): "reads it" for path in filter(None, read) if os.path.isfile(path)}
    for path in filter(None, paths):
        if use := uses.get(real := os.path.realpath(path)):
            raise GraphcError(f"cannot write {path}: this command {use}; choose another name")
        if not is_stream(path):
            uses[real] = "writes something else there"
        nearest = next(each for each in (path, *path.absolute().parents) if os.path.exists(each))
        if nearest.is_dir() == (nearest == path):
            raise GraphcError(f"cannot write {path}: {nearest} is {'a' if nearest == path else 'not a'} directory")
        if not os.access(nearest, os.W_OK):
            raise GraphcError(f"cannot write {path}: there is no permission to write to {nearest}")


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")


def target_options(opset: int | None, static_shapes: bool, xla: bool, atb_api: str | None) -> dict[str, object]:
    """The targets' own options that were given."""
    given = {"opset": opset, "static_shapes": static_shapes or None, "xla": xla or None, "atb_api": atb_api}
    return {name: value for name, value in given.items() if value is not None}


def words_in(texts: list[str] | None) -> list[str]:
    """The values of an option that may be repeated, and may hold several with commas between."""
    return [word.strip() for text in texts or () for word in text.split(",")]


def sizes_in(text: str | None, option: str) -> list[int]:
    try:
        return [] if text is None else [int(part) for part in text.split(",")]
    except ValueError:
        raise GraphcError(f"{option} takes integers separated by commas, as in 1,2,4, and not '{text}'") from None


def prompt_in(text: str | None, ids: str | None, raw: bool) -> str | list[int] | None:
    if text is not None and ids is not None:
        raise GraphcError("give --prompt or --prompt-ids, and not both")
    if raw and text is None:
        raise GraphcError("--raw needs --prompt")
    return text if ids is None else sizes_in(ids, "--prompt-ids")


def load_graph(
    spec: str,
    params: list[str] | None,
    dtype: str | None,
    precision: list[str] | None,
    ranks: int | None = None,
    step: str | None = None,
    *,
    with_weights: bool = True,
) -> Graph:
    """Without `with_weights`, those of a model on the Hub are not fetched."""
    overrides = {}
    for text in params or ():
        name, equals, value = text.partition("=")
        if not equals:
            raise GraphcError(f"-p takes NAME=VALUE, and not '{text}'")
        overrides[name.strip()] = value
    return as_graph(load_spec(spec, overrides, dtype, precision, step, with_weights=with_weights), ranks)
