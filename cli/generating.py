"""`graphc generate`."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from .._load import origin_of
from ..compiler.errors import GraphcError
from ..compiler.targets import get_target
from ..runtimes.backends.base import get_runtime
from . import options as common
from .app import app
from .options import load_graph, prompt_in, target_options


@app.command()
def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A checkpoint folder or hf:OWNER/MODEL.")],
    target: Annotated[str, typer.Option("--target", "-t", help="A backend from `graphc targets`.")],
    prompt: common.Prompt = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="Stop after N tokens. The default is 128, or fewer if the context is full."
        ),
    ] = None,
    raw: common.Raw = False,
    prompt_ids: common.PromptIds = None,
    params: common.Params = None,
    dtype: common.Dtype = None,
    precision: common.Precision = None,
    weights: common.Weights = None,
    device: common.Device = "cpu",
    fuse: common.Fuse = True,
    tensor_parallel: common.TensorParallel = None,
    opset: common.Opset = None,
    static_shapes: common.StaticShapes = False,
    xla: common.Xla = False,
    atb_api: common.AtbApi = None,
) -> None:
    """Generate text from a checkpoint, with greedy decoding.

    The text is printed as it is computed. With --prompt-ids, the output is token ids.
    """
    if (given := prompt_in(prompt, prompt_ids, raw)) is None:
        raise GraphcError("give the prompt with --prompt, or its token ids with --prompt-ids")
    get_target(target).check_device(device)
    graph = load_graph(model, params, dtype, precision, tensor_parallel, with_weights=weights is None)

    from .. import _generate

    tokens = _generate.generate(
        *(graph, target, given), max_new_tokens=max_new_tokens, raw=raw, weights=weights, device=device, fuse=fuse,
        options=target_options(opset, static_shapes, xla, atb_api),
    )  # fmt: skip
    if get_runtime(target).simulated(device):
        print("graphc: ATB is simulated on the CPU. No Ascend device is used.", file=sys.stderr)
    for caveat in origin.pretrained.caveats if (origin := origin_of(graph)) else ():
        print(f"graphc: {caveat}", file=sys.stderr)
    count, ended = 0, False
    try:
        for token in tokens:
            print(token.text if prompt_ids is None else f"{',' * bool(count)}{token.id}", end="", flush=True)
            count, ended = count + 1, token.ends
    finally:
        if count:
            print(flush=True)
    if not ended and max_new_tokens is None:
        limit = "--max-new-tokens allows more" if count == _generate.DEFAULT_NEW_TOKENS else "no position is left"
        print(f"graphc: stopped after {count} tokens; {limit}.", file=sys.stderr)
