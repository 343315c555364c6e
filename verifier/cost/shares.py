"""Ranks the layers, and the linears within them, by the error that each makes in the output.

Each quantised layer runs on the baseline's input, so it answers for no earlier layer. The change in its result is then
weighed by how far it would move the baseline's distribution of the next token. One backward pass for each of a few
probes gives those weights for all layers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ...compiler.ir import Node
from ...golden.backward import pull_back
from ...golden.interpreter import Held, dense, operands_of, precision_of
from ..report.cost import LayerShare, LinearShare
from .decoder import HEAD, Decoder, Layer
from .pairs import Pair

PROBES = 8
_CANCELLING = 1.5
"""Two squared errors cancel if they add up to this many times that of their sum. Independent ones give 1."""
_NOTABLE = 0.01
"""What is not quantised is listed only from this share on: a head's of the model, and a linear's of its layer."""


def ranked_layers(
    model: Decoder, baseline: Decoder, pairs: Sequence[Sequence[Pair]], tick: Callable[[], None]
) -> list[LayerShare]:
    """Both decoders have run."""
    slopes, found = _probes(baseline.hidden(baseline.layers[-1].y)), []
    for own, other, linears in reversed([*zip(model.layers, baseline.layers, pairs, strict=True)]):
        x = baseline.hidden(other.x)
        exact = baseline.computed(other.nodes, {other.x.name: x})
        quantized = model.computed(own.nodes, {own.x.name: x})
        first, last = dense(exact[other.y.name], other.y.dtype), dense(quantized[own.y.name], own.y.dtype)
        results = [first, *_one_more_at_a_time(baseline, other, linears, exact, quantized), last]
        parts = [(linears[a:b], _divergence(slopes, results[b] - results[a])) for a, b in _independent(results)]
        error = float((last - first).norm() / first.norm())
        found.append((own.name, _divergence(slopes, last - first), error, parts))
        slopes = _before(baseline, other, exact, slopes) if other is not baseline.layers[0] else []
        tick()
    layers = [
        LayerShare(name, share, divergence, error, _linear_shares(parts, share))
        for (name, divergence, error, parts), share in zip(found, _shares([each[1] for each in found]), strict=True)
        if name != HEAD or share >= _NOTABLE or any(pair.is_quantized for pair in pairs[-1])
    ]
    return sorted(layers, key=lambda layer: -layer.share)


def _probes(logits: Tensor) -> list[Tensor]:
    """Random directions `u`. For a small change `d` of a row, the mean of `(u . d)**2 / 2` is the KL divergence."""
    generator, chances = torch.Generator().manual_seed(0), logits.softmax(-1)
    draws = (torch.randn(logits.shape, generator=generator).sign_() * chances.sqrt() for _ in range(PROBES))
    return [draw - chances * draw.sum(-1, keepdim=True) for draw in draws]


def _divergence(slopes: Sequence[Tensor], change: Tensor) -> float:
    """The mean KL divergence that the change would cause, to second order. Its rows count as independent."""
    total = sum(float((slope * change).flatten(1).sum(1).double().square().mean()) for slope in slopes)
    return math.inf if math.isnan(total) else total / (2 * len(slopes))


def _before(baseline: Decoder, layer: Layer, tensors: Mapping[str, Held], slopes: Sequence[Tensor]) -> list[Tensor]:
    """Each probe's gradient at the layer's input, from that at its result."""
    nodes, known = _after(layer.nodes, layer.x.name), baseline.known(tensors)
    wanted = {layer.x.name, *(value.name for node in nodes for value in node.outputs)}
    found = [{layer.y.name: slope} for slope in slopes]
    for node in reversed(nodes):
        operands = operands_of(node, known)
        for own in found:
            if given := {value.name: own.pop(value.name) for value in node.outputs if value.name in own}:
                for value, slope in pull_back(node, operands, given, wanted, baseline.sizes, precision_of(node)):
                    own[value.name] = own[value.name] + slope if value.name in own else slope
    return [own[layer.x.name] for own in found]


def _after(nodes: Sequence[Node], name: str) -> list[Node]:
    """Those that depend on the tensor."""
    changed, found = {name}, []
    for node in nodes:
        if any(value.name in changed for value in node.inputs):
            found.append(node)
            changed.update(value.name for value in node.outputs)
    return found


def _one_more_at_a_time(
    baseline: Decoder, layer: Layer, pairs: Sequence[Pair], exact: Mapping[str, Held], quantized: Mapping[str, Held]
) -> Iterator[Tensor]:
    """The result of the baseline's layer, as each of its linears in turn takes the result of the quantised one."""
    tensors = dict(exact)
    for pair in pairs:
        value = pair.in_baseline.outputs[0]
        result = dense(quantized[pair.result.name], value.dtype)
        if pair.columns is not None:
            result = dense(tensors[value.name], value.dtype).index_copy(-1, torch.tensor(pair.columns), result)
        tensors = baseline.computed(_after(layer.nodes, value.name), tensors | {value.name: result})
        yield dense(tensors[layer.y.name], layer.y.dtype)


def _independent(results: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
    """Cuts the steps from the first result to the last into runs, so that no later step undoes a run.

    Smoothing scales one linear's result and undoes that in the next, so the tensor between them cannot be compared.
    """

    def undone(start: Tensor, middle: Tensor, end: Tensor) -> bool:
        first, second, both = (x.square().flatten(1).sum(1) for x in (middle - start, end - middle, end - start))
        return float((first + second > _CANCELLING * both).float().mean()) > 0.5

    start = 0
    for end in range(1, len(results)):
        if not any(undone(results[start], results[end], later) for later in results[end + 1 :]):
            yield start, (start := end)


def _linear_shares(parts: Sequence[tuple[Sequence[Pair], float]], of_layer: float) -> tuple[LinearShare, ...]:
    found = [
        LinearShare(tuple(pair.node.name for pair in pairs), share * of_layer)
        for (pairs, _), share in zip(parts, _shares([divergence for _, divergence in parts]), strict=True)
        if any(pair.is_quantized for pair in pairs) or (share >= _NOTABLE and of_layer > 1e-6)
    ]
    return tuple(sorted(found, key=lambda linear: -linear.share))


def _shares(amounts: Sequence[float]) -> list[float]:
    """If some are infinite, those share the whole."""
    amounts = [float(math.isinf(each)) for each in amounts] if math.inf in amounts else amounts
    return [each / (sum(amounts) or 1) for each in amounts]
