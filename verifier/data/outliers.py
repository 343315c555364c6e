"""Data with the outliers of real models: channels that are large in every token, and a few massive tokens.

In SmolLM2's later layers the first token holds about 25,000 in a few channels, where the other tokens stay near 100.
"""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...compiler.errors import GraphcError
from ...compiler.ir import Graph, Node, Value
from ...golden.blocks import is_lookup
from ...golden.interpreter import operands_of, walk
from ...runtimes.files.lazy import Lazy, merged
from .variants import Data, Variant

MASSIVE = (256.0, 64.0, 16.0, 4.0)
"""A massive value over the largest value of an ordinary token. The first at which the golden stays in range is used."""
WIDE = 8.0
"""An outlier channel over the largest of a token's other values."""
_CHANNELS_FOR_EACH, _MOST_CHANNELS = 128, 4
"""There is one outlier channel, and one massive channel, for each 128 channels or part of that."""
_FEWEST_CHANNELS, _FEWEST_TOKENS = 8, 8
"""With fewer, there is no outlier channel, and no second massive token."""


@dataclass(frozen=True)
class _Site:
    """Where one tensor takes its outliers."""

    axis: int
    """That of its channels. Every other axis counts tokens, or pixels."""
    tokens: Collection[int] | None = None
    """The massive ones. None for the first and the middle one."""
    least_peak: float = 0.0
    """A table's own values may be far smaller than the activations that they are added to."""


def with_outliers(data: Data, base: Variant, names: Collection[str]) -> Iterator[Variant]:
    """The variant with outliers in the activations among those tensors: the largest outliers first."""
    graph, tensors = data.graph, base.inputs
    # What a cache holds came after a norm, so it has outlier channels and no massive tokens.
    sites = {name: _Site(-1, ()) for name in names if name in graph.state}
    sites |= {name: _Site(_channel_axis(graph, graph.inputs[name].value)) for name in names if name in graph.inputs}
    sites |= _tables(data, base, [name for name in names if name in graph.weights])
    sites = {name: site for name, site in sites.items() if graph.declarations()[name].type.rank}

    def planted(name: str, massive: float) -> Tensor:
        source = tensors if name in graph.inputs else data.state if name in graph.state else data.weights
        return _planted(source[name], sites[name], massive, data.seed)

    for massive in MASSIVE if sites else ():
        made = {name: partial(planted, name, massive) for name in sites}
        inputs = merged(tensors, Lazy({name: made.pop(name) for name in sites if name in graph.inputs}))
        yield Variant(base.sizes, dict(inputs), "outliers", Lazy(made))


def _channel_axis(graph: Graph, value: Value) -> int:
    """The axis that the first product of a tensor like this one has its channels on: 1 for a convolution."""
    for node in graph.nodes:
        if (product := node.op.as_product(*node.input_types)) and node.inputs[0].type.rank == value.type.rank > 1:
            axis = product.bias_axis
            return axis if node.inputs[0].shape[axis] == value.shape[axis] else -1
    return -1


def _tables(data: Data, base: Variant, names: Collection[str]) -> dict[str, _Site]:
    """The embedding tables, each with the rows that make the massive tokens in this variant."""

    def table_of(node: Node) -> str | None:
        if not is_lookup(node) or node.op.picks_along != 0 or node.inputs[0].type.rank != 2:
            return None
        weight = data.graph.weights.get(node.inputs[0].name)
        return (weight.tied_to or weight.value.name) if weight else None

    if not any(table_of(node) in names for node in data.graph.nodes):
        return {}
    rows: dict[str, list[int]] = {}
    peaks = []
    try:
        for node, known, results in walk(data.graph.nodes, data.operands(base), base.sizes):
            if (name := table_of(node)) and name in names and name not in rows:
                table, indices = operands_of(node, known)[:2]
                assert isinstance(indices, Tensor)
                rows[name] = _rare_rows((indices.flatten() % table.shape[0]).tolist())
            floats = (r for r in results if isinstance(r, Tensor) and r.is_floating_point() and r.ndim)
            peaks += [_ordinary_peak(result) for result in floats if not node.op.exact]
    except GraphcError:  # the other variants report it
        return {}
    return {name: _Site(-1, own, statistics.median(peaks or [0.0])) for name, own in rows.items()}


def _rare_rows(indices: list[int]) -> list[int]:
    """A row that most tokens share, as in a table of token types, would make all of them massive."""
    counts = Counter(indices)
    rare = [row for row in indices if counts[row] <= max(1, len(indices) // 4)]
    return [rare[place] for place in _first_and_middle(len(rare))]


def _first_and_middle(count: int) -> list[int]:
    return [0, count // 2] if count >= _FEWEST_TOKENS else [0][:count]


def _ordinary_peak(rows: Tensor) -> float:
    """The largest magnitude in the median row."""
    return float(rows.abs().nan_to_num_(0, 0, 0).amax(-1).median()) if rows.numel() else 0.0


def _planted(tensor: Tensor, site: _Site, massive: float, seed: int) -> Tensor:
    """Tensors of one width get the same channels and signs, as the tensors of a residual stream do."""
    moved = tensor.movedim(site.axis, -1).clone(memory_format=torch.contiguous_format)
    width = moved.shape[-1]
    rows, generator = moved.view(-1, width), torch.Generator().manual_seed(seed % 2**63)
    peak = max(_ordinary_peak(rows), site.least_peak) or 1.0
    count = min(-(-width // _CHANNELS_FOR_EACH), _MOST_CHANNELS)
    channels = torch.randperm(width, generator=generator)
    signs = torch.randint(2, (width,), generator=generator) * 2 - 1

    def values(tokens: int, chosen: Tensor, ratio: float) -> Tensor:
        spread = torch.empty((tokens, len(chosen)), dtype=torch.float64).uniform_(0.5, 1, generator=generator)
        return (spread * signs[chosen] * min(ratio * peak, torch.finfo(tensor.dtype).max / 4)).to(tensor.dtype)

    if width >= _FEWEST_CHANNELS:
        rows[:, channels[-count:]] = values(len(rows), channels[-count:], WIDE)
        peak *= WIDE
    for token in _first_and_middle(len(rows)) if site.tokens is None else site.tokens:
        rows[token, channels[:count]] = values(1, channels[:count], massive)[0]
    return moved.movedim(-1, site.axis).contiguous()
