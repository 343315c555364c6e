"""Finds each linear of a quantised model in its baseline, by the keys of the two checkpoints.

The names of nodes would not do: projections that are fused in the baseline stay apart if they are not quantised alike.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...compiler.errors import GraphcError
from ...compiler.ir import Declaration, Graph, Node, Value
from ..data.binding import Checkpoint
from .decoder import HEAD, Decoder, Layer

_WITHIN_A_MODULE = re.compile(r"\.(quant\.\w+|weight|bias)$")


@dataclass(frozen=True)
class Pair:
    """A product with a weight, or a reader of an integer cache."""

    node: Node
    result: Value
    """With its bias, which may be added by a later node."""
    in_baseline: Node
    columns: Sequence[int] | None = None
    """Those of the baseline's result, if that has more."""
    is_quantized: bool = True


def pairs_by_layer(model: Decoder, baseline: Decoder) -> list[list[Pair]]:
    """Each layer's, in the baseline's order. Raises GraphcError with the first way in which the two models differ."""
    if len(model.layers) != len(baseline.layers):
        raise GraphcError(f"it has {len(baseline.layers) - 1} layers, and the model has {len(model.layers) - 1}")
    found = []
    for own, other in zip(model.layers, baseline.layers, strict=True):
        _require_alike(f"the hidden state before {own.name}", own.x.shape[-1], other.x.shape[-1])
        pairs = [*_linears(model, baseline, own, other), *_caches(own, other)]
        found.append(sorted(pairs, key=lambda pair: other.nodes.index(pair.in_baseline)))
    _require_alike("the vocabulary", model.layers[-1].y.shape[-1], baseline.layers[-1].y.shape[-1])
    return found


def _linears(model: Decoder, baseline: Decoder, own: Layer, other: Layer) -> Iterator[Pair]:
    holders = {module: (n, w) for n, w in _products(baseline.graph, other) for module in _modules(w)}
    readers = {module: n for n, _, weight in _reads(model.graph, own) for module in _modules(weight)}
    for node, weight in _products(model.graph, own):
        modules, is_quantized = _modules(weight), not weight.type.dtype.is_float
        if modules[0] not in holders and not (own.name == HEAD and holders):
            raise GraphcError(f"it has no linear {modules[0]}")
        twin, fused = holders.get(modules[0]) or [*holders.values()][-1]  # a head that is tied to the embedding
        result, wide = readers[modules[0]].outputs[0], twin.outputs[0]
        columns = _columns(baseline, fused, modules) if len(modules) < len(fused.sources) else None
        shape = wide.shape if columns is None else (*wide.shape[:-1], len(columns))
        _require_alike(f"the result of {' and '.join(modules)}", list(result.shape), list(shape))
        _require_alike(f"the input of {modules[0]}", node.inputs[0].shape[-1], twin.inputs[0].shape[-1])
        yield Pair(node, result, twin, columns, is_quantized)


def _caches(own: Layer, other: Layer) -> Iterator[Pair]:
    readers = ([node for node in layer.nodes if node.op.caches and not node.op.overwritten] for layer in (own, other))
    for node, twin in zip(*readers, strict=False):
        if not node.inputs[node.op.caches[0]].dtype.is_float:
            _require_alike(f"the result of {node}", list(node.outputs[0].shape), list(twin.outputs[0].shape))
            yield Pair(node, node.outputs[0], twin)


def _reads(graph: Graph, layer: Layer) -> Iterator[tuple[Node, int, Declaration]]:
    """Each use of a weight, which may have been cast on the way, with its position among the operands."""
    sources = {node.outputs[0].name: node.inputs[0].name for node in layer.nodes if len(node.inputs) == 1}
    for node in layer.nodes:
        for position, value in enumerate(node.inputs):
            if weight := graph.weights.get(sources.get(value.name, value.name)):
                yield node, position, weight


def _products(graph: Graph, layer: Layer) -> Iterator[tuple[Node, Declaration]]:
    for node, position, weight in _reads(graph, layer):
        if (product := node.op.as_product(*node.input_types)) and position == product.second_operand:
            yield node, weight


def _modules(weight: Declaration) -> list[str]:
    """One checkpoint may have `model.` before its keys where the other has not."""
    return [_WITHIN_A_MODULE.sub("", key).removeprefix("model.") for key in weight.sources]


def _columns(baseline: Decoder, fused: Declaration, modules: Sequence[str]) -> list[int]:
    assert isinstance(baseline.weights, Checkpoint)
    ranges, start = {}, 0
    for module, key in zip(_modules(fused), baseline.weights.place(fused.value.name).keys, strict=False):
        ranges[module] = range(start, start := start + len(baseline.stored[key]))
    return [column for module in modules for column in ranges.get(module, ())]


def _require_alike(what: str, own: object, other: object) -> None:
    if own != other:
        raise GraphcError(f"{what} has the size {other} in it, and {own} in the model")
