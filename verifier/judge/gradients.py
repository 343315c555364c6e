"""Judges the gradients of the inputs and the weights.

They are those of the sum of each output times a random probe. The truth is the golden's backward pass in float64, and
the yardstick is measured by draws that round as an honest backward pass would.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...compiler import dims
from ...compiler.errors import GraphcError, UnsupportedError
from ...compiler.ir import Graph, Node, Value
from ...compiler.ops.contract.tensors import ROUNDING, Noise, Torch, as_argument
from ...compiler.passes import drop_dead_nodes
from ...golden import replay
from ...golden.backward import pull_back
from ...golden.interpreter import Held, dense, precision_of, prepare, torch_dtype
from ...runtimes.training import gradient_name
from ..data.variants import Data, Variant
from ..report.verification import Finding
from .criterion import Tolerance, judge
from .spread import Track, measured_error
from .yardstick import ErrorModel, Expectation


def differentiated(graph: Graph) -> Graph:
    """The part of the graph that the float outputs depend on. Raises if there is nothing to differentiate."""
    outputs = {name: value for name, value in graph.outputs.items() if value.dtype.is_float}
    part = drop_dead_nodes(replace(graph, outputs=outputs, updates={}))
    for node in part.nodes:
        for value in (*node.inputs, *node.outputs):
            if value.state in graph.updates:
                message = f"{node}: no gradient passes through '{value.state}', which is state that the graph writes"
                raise UnsupportedError(message, node.span)
        if not node.op.has_gradient:
            message = f"{node}: no gradient passes through {node.op.name}; train or check the float model instead"
            raise UnsupportedError(message, node.span)
        if node.op.overwritten:
            raise UnsupportedError(f"{node}: no gradient passes through a write to a cache", node.span)
    if not _varying(part) & {value.name for value in outputs.values()}:
        raise GraphcError(f"{graph.name} has no gradient: no float output depends on a float input or weight")
    return part


def statistics(graph: Graph) -> list[str]:
    """The weights that are not learnt, such as a batch norm's mean and variance. They have no gradient to judge."""
    operands = (node.inputs[position] for node in graph.nodes for position in node.op.not_learnt)
    return [value.name for value in operands if value.name in graph.weights]


def kinks(graph: Graph) -> list[str]:
    """The tensors that decide which way a gradient goes, such as a ReLU's operand. The candidate's own are used.

    Otherwise one element that rounds to the other side of zero would change a whole gradient.
    """
    names: set[str] = set()
    for node in differentiated(graph).nodes:
        if node.op.decides:
            names.update(value.name for value in node.outputs)
        if node.op.piecewise_gradient:
            names.update(value.name for value in node.inputs)
    return [value.name for value in graph.computed() if value.name in names]


def probes(graph: Graph, sizes: Mapping[str, int]) -> dict[str, Tensor]:
    generator, outputs = torch.Generator().manual_seed(0), differentiated(graph).outputs
    normal = {name: torch.randn(dims.concrete(v.shape, sizes), generator=generator) for name, v in outputs.items()}
    return {name: normal[name].to(torch_dtype(value.dtype)) for name, value in outputs.items()}


def judge_gradients(
    data: Data, variant: Variant, tensors: Mapping[str, Tensor], tolerance: Tolerance | None
) -> list[Finding]:
    """From the outputs backwards. Each finding has the last node that reads the input or the weight."""

    def judged(first_wins: bool) -> list[Finding]:
        found = (judge(e, tensors[e.value.name], tolerance) for e in _expectations(data, variant, tensors, first_wins))
        return [replace(finding, sizes=data.label_of(variant)) for finding in found]

    def failures(findings: list[Finding]) -> int:
        return sum(finding.status == "failed" for finding in findings)

    findings = judged(first_wins=False)
    if failures(findings) and any(node.op.first_wins_ties() for node in data.graph.nodes):
        return min(findings, judged(first_wins=True), key=failures)
    return findings


def _varying(graph: Graph) -> set[str]:
    names = {name for name, declared in {**graph.inputs, **graph.weights}.items() if declared.type.dtype.is_float}
    names -= set(statistics(graph))
    for node in graph.nodes:
        if any(value.name in names for value in node.inputs):
            names.update(value.name for value in node.outputs if value.dtype.is_float)
    return names


def _expectations(
    data: Data, variant: Variant, tensors: Mapping[str, Tensor], first_wins: bool
) -> Iterator[Expectation]:
    graph, sizes = differentiated(data.graph), variant.sizes
    errors, own, varying = ErrorModel(graph, data.tensors(variant), sizes), set(kinks(data.graph)), _varying(graph)
    tracks: dict[str, Track] = {}
    for node in graph.nodes:
        unjudged = [False] * len(node.outputs)
        list(errors.step(node, unjudged, unjudged))
        for name in (value.name for value in node.outputs if value.name in errors.live):
            if name in own:
                errors.know(name, tensors[name])
            tracks[name] = errors.live[name]

    def stored_as(value: Value) -> str:
        return (value.name in graph.weights and graph.weights[value.name].tied_to) or value.name

    # The first pass is the truth, and the others are draws.
    passes: list[dict[str, Tensor]] = [{} for _ in range(1 + max(errors.draw_count, 2))]
    for name, probe in probes(data.graph, sizes).items():
        for slopes in passes:
            slopes[stored_as(graph.outputs[name])] = probe.double()
    readers: dict[str, list[Node]] = {}
    for node in graph.nodes:
        for value in node.inputs:
            readers.setdefault(stored_as(value), []).append(node)
    leaves = {name: declared.value for name, declared in {**graph.inputs, **graph.weights}.items() if name in varying}
    generator = torch.Generator().manual_seed(0)

    for node in reversed(graph.nodes):
        known = [tracks.get(value.name) or errors.track(value) for value in node.inputs]
        instead = node.op.first_wins_ties() if first_wins else None
        if node.op.decides:
            instead = partial(_following, node, sizes, tensors)
        of_rows = _recomputing_error(node, known, sizes)
        for number, slopes in enumerate(passes):
            given = {value.name: slopes.pop(value.name) for value in node.outputs if value.name in slopes}
            if number and of_rows is not None:
                factors = 1 + of_rows * torch.randn(of_rows.shape, generator=generator)
                given = {name: slope * factors for name, slope in given.items()}
            operands: list[Held] = [t.draws[number % len(t.draws)] if number and t.draws else t.truth for t in known]
            precision = precision_of(node) if number else torch.float64
            for value, slope in pull_back(node, operands, given, varying, sizes, precision, instead) if given else ():
                if number:
                    slope = slope + _cancellation(node, value, operands, given, sizes, generator)
                    slope = _honest(slope, node, value, sizes, generator)
                total = slopes[name] + slope if (name := stored_as(value)) in slopes else slope
                slopes[name] = total.to(torch_dtype(value.dtype)).to(precision) if number else total
        for value in node.outputs:
            tracks.pop(value.name, None)
        for name in dict.fromkeys(map(stored_as, node.inputs)):
            if name in leaves and readers[name][0] is node:
                value = leaves[name]
                zeros = torch.zeros(dims.concrete(value.shape, sizes), dtype=torch.float64)
                truth, *draws = (slopes.pop(name, zeros) for slopes in passes)
                track = Track(truth, draws)
                error = torch.maximum(measured_error(track), truth.abs() * (ROUNDING * value.dtype.roundoff))
                yield Expectation(replace(value, name=gradient_name(name)), readers[name][-1], track, error)


def _recomputing_error(node: Node, known: Sequence[Track], sizes: Mapping[str, int]) -> Tensor | None:
    if not node.op.gradient_cancels:
        return None
    operands = prepare(node, [track.truth for track in known], torch.float64)
    return node.op.at(sizes).recomputing_error(torch, Noise.of(node.outputs[0].dtype), *operands)


def _following(node: Node, sizes: Mapping[str, int], tensors: Mapping[str, Tensor], _: Torch, *operands: Held) -> Any:
    """The node, with the choices that the candidate made."""
    return node.op.at(sizes).following(torch, as_argument([tensors[value.name] for value in node.outputs]), *operands)


def _honest(slope: Tensor, node: Node, operand: Value, sizes: Mapping[str, int], generator: torch.Generator) -> Tensor:
    """With what a backward kernel may add: a rounding of its intermediate results, and a sum in any order."""
    if node.op.exact and not node.op.repeats_elements:
        return slope
    product = node.op.as_product(*node.input_types)
    products = node.outputs[0].type.numel * (product.terms if product else 1)
    terms = math.ceil(dims.substitute(products, sizes) / slope.numel())
    noise = Noise.of(operand.dtype)
    size = torch.hypot(slope, slope.nan_to_num(0, 0, 0).square().mean().sqrt()).nan_to_num(0, 0, 0)
    return slope + size * (noise.store + noise.of_sum(terms)) * torch.randn(slope.shape, generator=generator)


def _cancellation(
    node: Node,
    operand: Value,
    operands: Sequence[Held],
    slopes: Mapping[str, Tensor],
    sizes: Mapping[str, int],
    generator: torch.Generator,
) -> Tensor | float:
    """A softmax's gradient is a difference, which keeps the rounding errors of its terms however small it is itself."""
    if not node.op.gradient_cancels:
        return 0.0
    y, wide = replay.apply(node, operands, sizes)[0], operand.dtype.wide
    weighted = slopes[node.outputs[0].name] * dense(y, wide)
    terms = node.op.at(sizes).cancelling_terms(torch, weighted, *prepare(node, operands, precision_of(node)))
    if (term := dict(zip(node.inputs, terms, strict=False)).get(operand)) is None:
        return 0.0
    error = term.nan_to_num(0, 0, 0).to(precision_of(node)) * (2 * ROUNDING * operand.dtype.wide.roundoff)
    return error * torch.randn(dims.concrete(operand.shape, sizes), generator=generator)
