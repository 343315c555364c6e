"""The float checkpoint that a quantised one is compared with, and the text that both read."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ._load import Origin, origin_of
from ._pretrained import Pretrained, is_checkpoint
from ._prompt import Prompt, has_tokenizer
from .compiler.errors import GraphcError
from .compiler.ir import Graph
from .runtimes.files.quantized import describe
from .verifier.cost import measure
from .verifier.cost.decoder import Decoder
from .verifier.cost.pairs import pairs_by_layer
from .verifier.data.sequence import Pages
from .verifier.progress import Progress
from .verifier.report.verification import Report

PASSAGE = (
    "The ferry to the island leaves at 7:15 every morning, unless the wind is too strong. Marta has sold the tickets "
    "for twenty-three years, and she knows most of the passengers by name. On Tuesday a boy asked her why a ship made "
    'of steel does not sink. "It pushes away more water than it weighs," she said, "so the water holds it up." He '
    "thought about this for the whole crossing, which takes forty minutes. When they reached the harbour, he dropped a "
    "coin into the sea, watched it go down, and wrote something in a small blue notebook."
)
_FORM = ("model_type", "num_attention_heads", "num_key_value_heads")
"""The keys of config.json that must agree, and that the shapes of the weights do not show."""


class Baseline:
    """Whatever is wrong with the request is refused here, before a verification starts."""

    def __init__(
        self,
        graph: Graph,
        source: str | os.PathLike[str],
        weights: Mapping[str, Any] | None,
        prompt: str | Sequence[int] | None,
        *,
        raw: bool,
    ) -> None:
        """`graph` stands for the quantised checkpoint, and `weights` are its own."""
        origin, self._source = _quantized_origin(graph), source
        own, other = origin.pretrained, _float_checkpoint(source, origin.pretrained)
        if weights is None or other.weights is None:
            raise GraphcError(f"--baseline needs weights, and {own.source if weights is None else source} has none")
        self._text = "built-in passage" if prompt is None else "prompt"
        tokens = _passage(graph, own, other) if prompt is None else Prompt(graph, prompt, raw=raw).tokens

        size = own.specs["prefill"]["params"]["block_size"]
        pages = Pages(range(-(-len(tokens) // size)), size)
        params = {**origin.params, "blocks": len(pages.blocks), "block_size": size, "last_logits": False}
        # Only extend reads the cache, which matters if that is quantised.
        step = "prefill" if all(state.type.dtype.is_float for state in graph.state.values()) else "extend"
        graphs = [Origin(each, params, "float32", step).load(step) for each in (own, other)]
        self._model = Decoder(graphs[0], weights, pages.inputs(graphs[0], tokens, 0))
        try:
            self._baseline = Decoder(graphs[1], other.weights, pages.inputs(graphs[1], tokens, 0))
            self._pairs = pairs_by_layer(self._model, self._baseline)
        except GraphcError as error:
            raise _another_model(source, own, error.message) from None

    def add_cost(self, report: Report, progress: Progress) -> Report:
        """The verdict stands, even if the cost cannot be measured."""
        try:
            cost = measure(self._model, self._baseline, self._pairs, str(self._source), self._text, progress)
        except (GraphcError, MemoryError, RuntimeError) as error:  # torch raises the last when memory runs out
            why = str(error) or type(error).__name__
            return replace(report, notes=[*report.notes, f"The cost of quantising was not measured: {why}"])
        return replace(report, cost=cost)


def _quantized_origin(graph: Graph) -> Origin:
    if (origin := origin_of(graph)) is None:
        raise GraphcError(f"--baseline needs a quantised checkpoint, but {graph.name} is a spec; give its folder")
    if origin.step is not None:
        raise GraphcError("--baseline compares two whole models, so leave out --step")
    if describe(origin.pretrained.source) is None:
        raise GraphcError(
            f"--baseline needs a quantised checkpoint, but {origin.pretrained.source} is not quantised; the "
            "quantised one comes first, and the float one after --baseline"
        )
    return origin


def _float_checkpoint(source: str | os.PathLike[str], own: Pretrained) -> Pretrained:
    if not is_checkpoint(source):
        raise GraphcError(f"the baseline must be a checkpoint folder or hf:OWNER/MODEL, and {source} is neither")
    if described := describe(source):
        raise GraphcError(f"the baseline must be a float checkpoint, and {source} is quantised ({described.format})")
    other = Pretrained(source, with_weights=True, traced=True)
    ours, theirs = own.config(), other.config()
    for key in (key for key in _FORM if key in ours and key in theirs and ours[key] != theirs[key]):
        raise _another_model(source, own, f"its {key} is {theirs[key]}, and the model's is {ours[key]}")
    return other


def _another_model(source: str | os.PathLike[str], own: Pretrained, why: str) -> GraphcError:
    return GraphcError(f"the baseline {source} does not have the architecture of {own.source}: {why}")


def _passage(graph: Graph, *checkpoints: Pretrained) -> list[int]:
    """As much of it as the model has positions for, by the first tokenizer that there is."""
    if (reader := next(filter(has_tokenizer, checkpoints), None)) is None:
        raise GraphcError("neither checkpoint has a tokenizer to read a text with; give token ids with --prompt-ids")
    prompt = Prompt(graph, PASSAGE, raw=True, tokenizer_of=reader)
    return prompt.tokens[: len(prompt.tokens) + min(prompt.room() or 0, 0)]
