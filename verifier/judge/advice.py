"""Says which nodes half precision serves badly: those that overflow or nearly do, and those that cause the error."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ...compiler.dtypes import DType
from ...compiler.errors import GraphcError
from ...compiler.ir import Graph, Node
from ...compiler.ops.contract.tensors import ROUNDING
from ...golden.backward import pull_back
from ...golden.interpreter import Held, Live, evaluate, operands_of, precision_of, prepare
from ..data.variants import Data, Variant
from ..report.verification import Advice
from .yardstick import underflow

NEAR = 4
"""A value within this factor of the dtype's largest is near overflow."""
MEMORY_LIMIT = 2 << 30
"""For the activations that the errors are traced back through."""
_MOST_LINES = 5


def has_half_precision(graph: Graph) -> bool:
    return any(value.dtype.is_half for value in graph.computed())


def range_advice(graph: Graph, peaks: Mapping[str, float]) -> Iterator[Advice]:
    """From the largest finite magnitude of each tensor that a node rounds."""
    for kind, floor, ceiling in (("overflow", 1, math.inf), ("near overflow", 1 / NEAR, 1)):
        found: dict[Node, tuple[float, DType]] = {}
        for node in graph.nodes:
            own = [(peaks[value.name], value.dtype) for value in node.outputs if peaks.get(value.name)]
            peak, dtype = max(own, key=lambda pair: pair[0] / pair[1].largest, default=(0.0, graph.dtype))
            if floor < peak / dtype.largest <= ceiling:
                found[node] = peak, dtype
        for nodes in _by_line(list(found)):
            peak, dtype = max(found[node] for node in nodes)
            how = "which overflows" if kind == "overflow" else f"within a factor of {NEAR} of overflow in"
            yield _advice(kind, nodes, peak, f"reaches {peak:.4g}, {how} {dtype} (the limit is {dtype.largest:.5g})")


def error_advice(data: Data, variant: Variant, memory: int) -> Iterator[Advice]:
    """The fewest lines of the spec whose roundings make up most of the outputs' error."""
    variances = rounding_variances(data.graph, data.operands(variant), variant.sizes, memory)
    total, told = sum(variances.values()), 0.0
    if not 0 < total < math.inf:
        return
    lines = [(sum(variances[node] for node in nodes) / total, nodes) for nodes in _by_line(list(variances))]
    for share, nodes in sorted(lines, key=lambda line: -line[0])[:_MOST_LINES]:
        worst_first = sorted(nodes, key=lambda node: -variances[node])
        yield _advice("error", worst_first, share, f"its rounding makes {share:.0%} of the outputs' squared error")
        if (told := told + share) > 0.5:
            return


def fits_in_memory(graph: Graph, variant: Variant) -> bool:
    return sum(2 * v.type.nbytes(variant.sizes) for v in graph.computed() if not v.state) <= MEMORY_LIMIT


def _by_line(nodes: Sequence[Node]) -> list[list[Node]]:
    lines: dict[object, list[Node]] = {}
    for node in nodes:
        lines.setdefault(node.span or node, []).append(node)
    return list(lines.values())


def _advice(kind: str, nodes: Sequence[Node], figure: float, message: str) -> Advice:
    names = tuple(node.name for node in nodes)
    return Advice(kind, names, nodes[0].op.name, nodes[0].span, figure, message)


def rounding_variances(
    graph: Graph, given: Mapping[str, Tensor], sizes: Mapping[str, int], memory: int
) -> dict[Node, float]:
    """What each node's rounding adds to the outputs' relative squared error, to first order.

    One random probe of the outputs is pulled back node by node, so that only one node's weights are held at a time.
    Activations beyond `memory` are dropped, and computed again when the probe reaches their stretch of nodes.
    """
    held: dict[str, Held] = {}
    known = ChainMap(held, given)  # type: ignore[arg-type]
    stretches, last = _stretches(graph.nodes, sizes, memory), Live[Held](graph.nodes).last_reader
    outputs = {value.name for value in graph.outputs.values()}

    def compute(nodes: Sequence[Node]) -> None:
        for node in nodes:
            results = unrounded(node, operands_of(node, known), sizes)
            held.update(zip((value.name for value in node.outputs), results, strict=True))

    try:
        for stretch in stretches:
            compute(stretch)
            own = set(stretch)
            for value in (value for node in stretch for value in node.outputs if stretch is not stretches[-1]):
                if value.name not in outputs and last.get(value.name, stretch[0]) in own:
                    del held[value.name]
    except GraphcError:  # in float32 a close call went the other way, and made an index that is out of range
        return {}
    generator, pulled = torch.Generator().manual_seed(0), {}
    for value in graph.outputs.values():
        if isinstance(y := held.get(value.name), Tensor) and y.is_floating_point():
            signs = torch.randint(2, y.shape, generator=generator) * 2.0 - 1
            pulled[value.name] = (signs / y.nan_to_num(0, 0, 0).norm()).where(y.isfinite(), 0).to(y.dtype)

    variances: dict[Node, float] = {}
    for stretch in reversed(stretches):
        compute([node for node in stretch if any(value.name not in held for value in node.outputs)])
        for node in reversed(stretch):
            slopes = {value: pulled.pop(value.name) for value in node.outputs if value.name in pulled}
            for value, slope in slopes.items():
                if value.dtype.is_half and not node.op.exact and isinstance(y := held[value.name], Tensor):
                    noise = (y.abs() * (ROUNDING * value.dtype.roundoff)).clamp(min=ROUNDING * underflow(value.dtype))
                    effect = (slope * noise.where(y != 0, 0)).nan_to_num(0, 0, 0).double().square().sum()
                    variances[node] = variances.get(node, 0.0) + float(effect)
            if slopes and any(value.name in held for value in node.inputs):
                named, operands = {v.name: slope for v, slope in slopes.items()}, operands_of(node, known)
                for value, slope in pull_back(node, operands, named, held, sizes, precision_of(node)):
                    pulled[value.name] = slope.nan_to_num(0, 0, 0) + pulled.get(value.name, 0)
            for value in node.outputs:
                del held[value.name]
    return dict(reversed(variances.items()))


def _stretches(nodes: Sequence[Node], sizes: Mapping[str, int], memory: int) -> list[list[Node]]:
    """Consecutive nodes whose results fit in `memory`. Each is ended where few tensors wait for a later one."""
    stretches: list[list[Node]] = [[]]
    waiting, total = Live[int](nodes), 0
    for node in nodes:
        if total > memory and 8 * sum(waiting.values()) < total:
            stretches, total = [*stretches, []], 0
        stretches[-1].append(node)
        waiting.release(node)
        for value in node.outputs:
            # A written cache is not widened, but holds on to the whole of what it was before.
            size = value.type.nbytes(sizes) * (1 if value in node.in_place else 2)
            total += size
            waiting.keep(value.name, size)
    return stretches


def unrounded(node: Node, operands: Sequence[Held], sizes: Mapping[str, int]) -> list[Held]:
    precision = precision_of(node)
    return evaluate(node, prepare(node, operands, precision), sizes, precision)
