"""Judges the gradients of the inputs and the weights.

They are those of the sum of each output times a random probe. The truth is the golden's backward pass in float64, and
the yardstick is measured by draws that round as an honest backward pass would.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...compiler import dims
from ...compiler.errors import GraphcError, UnsupportedError
from ...compiler.ir import Graph, Node, Value
from ...compiler.ops import (
    AdaptiveMaxPool2d,
    Attention,
    BatchNorm,
    CacheWrite,
    Expand,
    Gather,
    Maximum,
    Minimum,
    Neg,
    Pad,
    Sdpa,
    Softmax,
    TakeAlong,
)
from ...compiler.ops.contract.op import ROUNDING, Noise
from ...compiler.ops.contract.roles import Factor
from ...compiler.ops.movement import Movement
from ...compiler.passes import drop_dead_nodes
from ...golden import replay
from ...golden.backward import pull_back
from ...golden.interpreter import Held, dense, torch_dtype
from ...runtimes.training import gradient_name
from ..data.variants import Data, Trial
from ..report.verification import Finding
from .criterion import Tolerance, judge
from .yardstick import Expectation, Reference, Track, measured_error

Ties = Mapping[type, Callable[..., Tensor]]
_FIRST_WINS_TIES: Ties = {
    Maximum: lambda _, a, b: torch.where(a >= b, a, b),
    Minimum: lambda _, a, b: torch.where(a <= b, a, b),
}
"""At a tie torch splits the gradient, and TensorFlow gives it to one operand. Both are right."""


def differentiated(graph: Graph) -> Graph:
    """The part of the graph that the float outputs depend on. Raises if there is nothing to differentiate."""
    outputs = {name: value for name, value in graph.outputs.items() if value.dtype.is_float}
    part = drop_dead_nodes(replace(graph, outputs=outputs, updates={}))
    for node in part.nodes:
        for value in (*node.inputs, *node.outputs):
            if value.state in graph.updates:
                message = f"{node}: no gradient passes through '{value.state}', which is state that the graph writes"
                raise UnsupportedError(message, node.span)
        if isinstance(node.op, CacheWrite):
            raise UnsupportedError(f"{node}: no gradient passes through a write to a cache", node.span)
    if not _varying(part) & {value.name for value in outputs.values()}:
        raise GraphcError(f"{graph.name} has no gradient: no float output depends on a float input or weight")
    return part


def statistics(graph: Graph) -> list[str]:
    """The weights that are a batch norm's mean or variance. They are not learnt, and have no gradient to judge."""
    norms = (node for node in graph.nodes if isinstance(node.op, BatchNorm))
    return [value.name for node in norms for value in node.inputs[3:] if value.name in graph.weights]


def kinks(graph: Graph) -> list[str]:
    """The tensors that decide which way a gradient goes, such as a ReLU's operand. The candidate's own are used.

    Otherwise one element that rounds to the other side of zero would change a whole gradient.
    """
    names: set[str] = set()
    for node in differentiated(graph).nodes:
        if node.op.decides:
            names.update(value.name for value in node.outputs)
        elif node.op.kinked or (node.op.exact and not isinstance(node.op, Movement | Neg)):
            names.update(value.name for value in node.inputs)
    return [value.name for value in graph.computed() if value.name in names]


def probes(graph: Graph, sizes: Mapping[str, int]) -> dict[str, Tensor]:
    generator, outputs = torch.Generator().manual_seed(0), differentiated(graph).outputs
    normal = {name: torch.randn(dims.concrete(v.shape, sizes), generator=generator) for name, v in outputs.items()}
    return {name: normal[name].to(torch_dtype(value.dtype)) for name, value in outputs.items()}


def judge_gradients(
    data: Data, trial: Trial, tensors: Mapping[str, Tensor], tolerance: Tolerance | None
) -> list[Finding]:
    """From the outputs backwards. Each finding has the last node that reads the input or the weight."""

    def judged(ties: Ties) -> list[Finding]:
        found = (judge(e, tensors[e.value.name], tolerance) for e in _expectations(data, trial, tensors, ties))
        return [replace(finding, sizes=data.label_of(trial)) for finding in found]

    def failures(findings: list[Finding]) -> int:
        return sum(finding.status == "failed" for finding in findings)

    findings = judged({})
    if failures(findings) and any(type(node.op) in _FIRST_WINS_TIES for node in data.graph.nodes):
        return min(findings, judged(_FIRST_WINS_TIES), key=failures)
    return findings


def _varying(graph: Graph) -> set[str]:
    names = {name for name, declared in {**graph.inputs, **graph.weights}.items() if declared.type.dtype.is_float}
    names -= set(statistics(graph))
    for node in graph.nodes:
        if any(value.name in names for value in node.inputs):
            names.update(value.name for value in node.outputs if value.dtype.is_float)
    return names


def _expectations(data: Data, trial: Trial, tensors: Mapping[str, Tensor], ties: Ties) -> Iterator[Expectation]:
    graph, sizes = differentiated(data.graph), trial.sizes
    reference, own, varying = Reference(graph, data.tensors(trial), sizes), set(kinks(data.graph)), _varying(graph)
    tracks: dict[str, Track] = {}
    for node in graph.nodes:
        unjudged = [False] * len(node.outputs)
        list(reference.step(node, unjudged, unjudged))
        for name in (value.name for value in node.outputs if value.name in reference.live):
            if name in own:
                reference.know(name, tensors[name])
            tracks[name] = reference.live[name]

    def stored_as(value: Value) -> str:
        return (value.name in graph.weights and graph.weights[value.name].tied_to) or value.name

    # The first pass is the truth, and the others are draws.
    passes: list[dict[str, Tensor]] = [{} for _ in range(1 + max(reference.draw_count, 2))]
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
        known = [tracks.get(value.name) or reference.track(value) for value in node.inputs]
        for number, slopes in enumerate(passes):
            given = {value.name: slopes.pop(value.name) for value in node.outputs if value.name in slopes}
            operands: list[Held] = [t.draws[number % len(t.draws)] if number and t.draws else t.truth for t in known]
            precision = replay.precision_of(node) if number else torch.float64
            instead = ties.get(type(node.op))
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


def _honest(slope: Tensor, node: Node, operand: Value, sizes: Mapping[str, int], generator: torch.Generator) -> Tensor:
    """With what a backward kernel may add: a rounding of its intermediate results, and a sum in any order."""
    if node.op.exact and not isinstance(node.op, Gather | TakeAlong | Expand | Pad | AdaptiveMaxPool2d):
        return slope
    role = node.op.roles(*node.input_types).get(0)
    products = node.outputs[0].type.numel * (role.terms if isinstance(role, Factor) else 1)
    terms = math.ceil(dims.substitute(products, sizes) / slope.numel())
    noise = Noise(ROUNDING * operand.dtype.roundoff, ROUNDING * operand.dtype.wide.roundoff)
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
    if not isinstance(node.op, Softmax | Attention | Sdpa) or operand != node.inputs[0]:
        return 0.0
    (y,) = replay.apply(node, operands, sizes)
    term = slopes[node.outputs[0].name] * dense(y, operand.dtype.wide)
    if not isinstance(node.op, Softmax):  # it reaches q through the keys
        keys = dense(operands[1], operand.dtype.wide)
        term = term.sum(-1, keepdim=True) * node.op.factor * keys.square().mean().sqrt()
    error = term.nan_to_num(0, 0, 0).to(replay.precision_of(node)) * (2 * ROUNDING * operand.dtype.wide.roundoff)
    return error * torch.randn(dims.concrete(operand.shape, sizes), generator=generator)
