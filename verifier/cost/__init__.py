"""What quantising cost: the golden of a quantised decoder beside that of its float baseline. No target takes part."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...compiler.ir import Node
from ...golden.blocks import rows_at_once
from ...golden.interpreter import Held
from ..execute import footprint
from ..progress import Progress, ticker
from ..report.cost import Cost, LayerShare, Saturation
from .decoder import Decoder
from .pairs import Pair
from .saturation import cached_tensors, saturation_at
from .shares import PROBES, ranked_layers

_SAME_EMBEDDING = 0.1
"""Embeddings that are further apart than this relative L2 error were not just stored in another dtype."""
_CACHE = "Attention read every key and value from the int8 cache, as decode does."
_UNRANKED = (
    "The layers are not ranked, because the embeddings differ: the hidden state was rotated, or the model was not made "
    "from this baseline."
)


def measure(
    model: Decoder, baseline: Decoder, pairs: Sequence[Sequence[Pair]], name: str, text: str, progress: Progress
) -> Cost:
    """`name` and `text` say what the baseline is, and what was read."""
    _require_fit(baseline)
    tick = ticker(progress, "golden: the model and its baseline", len(model.graph.nodes) + len(baseline.graph.nodes))
    cached, saturation = cached_tensors(model.graph), list[Saturation]()

    def watch(node: Node, known: Mapping[str, Held]) -> None:
        saturation.extend(filter(None, [saturation_at(node, known, cached)]))
        tick()

    model.run(watch)
    baseline.run(lambda *_: tick())
    logits, truth = (each.hidden(each.layers[-1].y) for each in (model, baseline))
    divergences = _divergences(truth, logits)
    agreeing = (logits.argmax(-1) == truth.argmax(-1)) & ~(logits.isnan() | truth.isnan()).any(-1)

    notes, layers = [_CACHE] * any(each.kind == "cache" for each in saturation), list[LayerShare]()
    own, other = (each.hidden(each.layers[0].x) for each in (model, baseline))
    if not truth.isfinite().all():
        notes.append("The layers are not ranked, because the baseline's logits are not finite.")
    elif (own - other).norm() > _SAME_EMBEDDING * other.norm():
        notes.append(_UNRANKED)
    else:
        layers = ranked_layers(model, baseline, pairs, ticker(progress, "golden: ranking the layers", len(pairs)))
    saturation.sort(key=lambda each: (-each.clipped, -each.span))
    figures = float(divergences.mean()), float(divergences.max()), float(agreeing.double().mean())
    return Cost(name, text, len(truth), *figures, tuple(layers), tuple(saturation), tuple(notes))


def _divergences(truth: Tensor, logits: Tensor) -> Tensor:
    """KL(baseline, quantised) at each position."""
    found = []
    for rows in zip(*(torch.split(each, rows_at_once(truth.shape)) for each in (truth, logits)), strict=True):
        p, q = (each.double().log_softmax(-1) for each in rows)
        found.append((p.exp() * (p - q)).sum(-1).clamp(min=0))
    return torch.cat(found)


def _require_fit(baseline: Decoder) -> None:
    """Beside one node's work: each layer's result in both models, and the logits of both with their probes."""
    need = footprint.judging(baseline.graph, baseline.sizes, yardstick=False)
    sizes = [layer.y.type.nbytes(baseline.sizes) for layer in baseline.layers]
    held = 2 * sum(sizes) + (PROBES + 4) * sizes[-1]
    need = replace(need, memory=need.memory + held, address_space=need.address_space + held)
    footprint.require_fit(replace(need, why="it holds several copies of the logits"), {}, ["use a shorter prompt"])
