"""`graphc.generate`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ._load import as_graph, weights_for
from ._model import Model, compile
from ._prompt import Prompt
from .compiler.errors import GraphcError, TargetError
from .compiler.ir import Graph
from .compiler.precision import Precision
from .compiler.spec.loader import SpecLike
from .runtimes.files.tensor_files import TensorSource
from .verifier.data.sequence import Pages

DEFAULT_NEW_TOKENS = 128


class Token(NamedTuple):
    """One token from `graphc.generate`."""

    id: int
    text: str
    """What it adds to the text. A character of several tokens comes with the last of them."""
    ends: bool
    """It is one of the model's end-of-sequence tokens."""


def generate(
    model: Graph | SpecLike,
    target: str,
    prompt: str | Sequence[int],
    *,
    max_new_tokens: int | None = None,
    raw: bool = False,
    weights: TensorSource | None = None,
    device: str = "cpu",
    fuse: bool = True,
    options: Mapping[str, Any] | None = None,
    tensor_parallel: int | None = None,
    precision: Precision | None = None,
) -> Iterator[Token]:
    """Compile a checkpoint for the target, and give its most likely tokens after the prompt, each as it is computed.

    `model` is a checkpoint folder, `hf:OWNER/MODEL`, or what `load` gave for one. Text goes through the checkpoint's
    tokenizer, and unless it is `raw` through its chat template. After a prompt of token ids, the tokens have no text.

    The last token ends the sequence, or is number `max_new_tokens`. By default that is 128, or as many as the model
    has positions for. The other arguments are as in `compile`.
    """
    if max_new_tokens is not None and (type(max_new_tokens) is not int or max_new_tokens < 1):
        raise GraphcError(f"the number of new tokens must be an integer of 1 or more, but is {max_new_tokens!r}")
    graph = as_graph(model, tensor_parallel, precision, with_weights=weights is None)
    given = Prompt(graph, prompt, raw=raw)
    if weights_for(graph, weights) is None:
        raise GraphcError(f"{given.pretrained.source} has only a configuration; give the weights with --weights")
    room, ends = given.room(), given.pretrained.end_tokens()
    count = max_new_tokens or (DEFAULT_NEW_TOKENS if room is None else max(1, min(DEFAULT_NEW_TOKENS, room + 1)))
    given.require_room(count - 1, f"{count} new ones")  # the last new token is not read
    steps = ["prefill", "decode"] if count > 1 else ["prefill"]
    graphs, blocks, block_size = given.specs(steps, count - 1, 1, {"last_logits": True})
    models: dict[str, Model] = {}
    for step, each in graphs.items():
        own, share = (None, models["prefill"]) if models else (weights, None)
        models[step] = compile(each, target, own, device, share=share, fuse=fuse, options=options)

    def tokens() -> Iterator[Token]:
        pages, shown = Pages(range(blocks), block_size), 0
        new: list[int] = []
        for number in range(1, count + 1):
            step, fed = ("decode", new[-1:]) if new else ("prefill", given.tokens)
            start = len(given.tokens) + len(new) - len(fed)
            logits = models[step](pages.inputs(graphs[step], fed, start))["logits"][-1].cpu().float()
            if not logits.max().isfinite():
                way_out = "run graphc verify with the same prompt to find the node"
                raise TargetError(f"the logits of new token {number} hold {float(logits.max())}; {way_out}")
            new.append(token := int(logits.argmax()))
            text = given.text_of(new[:-1] if token in ends else new, complete=token in ends or number == count)
            yield Token(token, text[shown:], token in ends)
            if token in ends:
                return
            shown = max(shown, len(text))

    return tokens()
