"""Finds what each input, weight and state tensor is used for, by following it to the ops that expect something."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from . import dims
from .ir import Graph, Node, Value
from .ops.contract.roles import (
    Angles,
    Around,
    Between,
    Codes,
    Factor,
    Index,
    Level,
    Mask,
    Repeats,
    Role,
    Step,
    WeightStep,
)
from .ops.contract.tensors import PerOutput, per_output

_MAX_ORIGINS = 16


class Use(NamedTuple):
    role: Role
    node: Node
    whole: bool
    """Every element of this integer tensor reaches the node unchanged, so the role can be checked on it."""

    def operand(self, kind: type[Role]) -> Value | None:
        """The node's operand that has this kind of role."""
        roles = self.node.op.roles(*self.node.input_types)
        return next((value for at, value in enumerate(self.node.inputs) if isinstance(roles.get(at), kind)), None)


@dataclass
class Usage:
    uses: list[Use] = field(default_factory=list)
    mean: float = 0.0
    deviation: float = 1.0
    """With `mean`, the normal distribution under which the activations after this float tensor stay near 1."""

    def has(self, kind: type[Role]) -> bool:
        return any(isinstance(use.role, kind) for use in self.uses)

    def centre(self, step: float) -> None:
        """For scales, which stay positive: two deviations either way are the most that is drawn."""
        self.mean, self.deviation = step, step / 6


def analyse(graph: Graph) -> dict[str, Usage]:
    analysis = _Analysis(graph)
    for node in graph.nodes:
        analysis.visit(node)
    analysis.find_padding_masks()
    analysis.keep_computed_indices_small()
    return analysis.usage


class _Origin(NamedTuple):
    """A declared tensor that a value's elements come from."""

    name: str
    whole: bool = True
    product: bool = False
    """The value is a product with this factor, and so only proportional to it."""


class _Analysis:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.usage = {name: Usage() for name in graph.declarations()}
        self.origins = {name: [_Origin(name)] for name in self.usage}
        self.rms: dict[str, float] = {}
        self.indices: dict[str, Node] = {}
        self.masks: dict[str, Node] = {}

    def visit(self, node: Node) -> None:
        roles = node.op.roles(*node.input_types)
        products: list[_Origin] = []
        for position, value in enumerate(node.inputs):
            if (role := roles.get(position)) is not None and not isinstance(role, Factor | WeightStep):
                self._expect(node, value, role)
        steps = {position: role for position, role in roles.items() if isinstance(role, WeightStep)}
        if isinstance(factor := roles.get(0), Factor):
            terms = math.sqrt(dims.substitute(factor.terms, self.graph.dims))
            products = self._scale_factor(node, factor, terms)
            magnitudes: PerOutput[float] = self._size(node.inputs[0]) * self._size(node.inputs[1]) * terms
        elif steps:
            products, magnitudes = self._scale_steps(node, *steps.popitem())
        else:
            magnitudes = node.op.magnitude(*map(self._size, node.inputs))
        for position, magnitude in enumerate(per_output(magnitudes, len(node.outputs))):
            value = node.outputs[position]
            self.rms[value.name] = min(max(magnitude, 1e-3), 1e3)
            self.origins[value.name] = (products or list(self._carried(node, position)))[:_MAX_ORIGINS]

    def _declared(self, value: Value) -> list[_Origin]:
        return [origin for origin in self.origins.get(value.name, ()) if not origin.product]

    def _size(self, value: Value) -> float:
        if value.is_literal:
            return abs(value.data) if math.isfinite(value.data) else 0.0
        origins = self.origins.get(value.name)
        if origins and not origins[0].product:
            return math.hypot(self.usage[origins[0].name].mean, self.usage[origins[0].name].deviation)
        return self.rms.get(value.name, 1.0)

    def _expect(self, node: Node, value: Value, role: Role) -> None:
        if isinstance(role, Index):
            self.indices[value.name] = node
        elif isinstance(role, Mask):
            self.masks[value.name] = node
        for origin in self.origins.get(value.name, ()):
            usage = self.usage[origin.name]
            if not origin.product:
                if not usage.uses:
                    usage.mean, usage.deviation = _distribution(role)
                    if isinstance(role, Step):
                        usage.centre((1.0 if role.of is None else self._size(node.inputs[role.of])) / role.count)
                usage.uses.append(Use(role, node, origin.whole))
            elif isinstance(role, Level) and not usage.has(Level):
                gain = role.rms / self.rms[value.name]
                usage.mean, usage.deviation = usage.mean * gain, usage.deviation * gain
                usage.uses.append(Use(role, node, False))
                for other in node.inputs:  # v is often cut from the same product
                    if origin in self.origins.get(other.name, ()):
                        self.rms[other.name] *= gain

    def _scale_factor(self, node: Node, role: Factor, terms: float) -> list[_Origin]:
        """Scale one factor so that the product is near 1: the weight if there is one, else the second."""
        first, second = node.inputs[:2]
        is_weight = [any(o.name in self.graph.weights for o in self._declared(value)) for value in (first, second)]
        scaled, other = (first, second) if is_weight == [True, False] else (second, first)
        deviation = 1 / ((self._size(other) or 1.0) * terms)
        for origin in self._declared(scaled):
            usage = self.usage[origin.name]
            if not usage.has(Factor):
                usage.mean, usage.deviation = 0.0, deviation
                usage.uses.append(Use(role, node, False))
        return [_Origin(origin.name, False, True) for origin in self._declared(scaled)]

    def _scale_steps(self, node: Node, position: int, role: WeightStep) -> tuple[list[_Origin], float]:
        """Set the scale of a quantised weight so that the product is near 1. Gives the product's origins and RMS."""
        size = role.codes * math.sqrt(dims.substitute(role.terms, self.graph.dims))
        size *= math.prod(self._size(node.inputs[factor]) or 1.0 for factor in role.factors)
        origins = self._declared(node.inputs[position])
        for usage in (self.usage[origin.name] for origin in origins):
            if not usage.has(WeightStep):
                usage.centre(1 / size)
                usage.uses.append(Use(role, node, False))
        return [_Origin(origin.name, False, True) for origin in origins], size * self._size(node.inputs[position])

    def _carried(self, node: Node, output: int) -> Iterator[_Origin]:
        keeps = node.op.view and node.op.picks_along is None and node.inputs[0].dtype.is_integer
        for position in node.op.carried(output, len(node.inputs)):
            for origin in self.origins.get(node.inputs[position].name, ()):
                yield origin._replace(whole=origin.whole and keeps)

    def find_padding_masks(self) -> None:
        """An integer input `[batch, tokens]` that an attention's mask is computed from, and that is nothing else."""
        for node in reversed(self.graph.nodes):
            for reader in [self.masks[value.name] for value in node.outputs if value.name in self.masks]:
                self.masks.update((value.name, reader) for value in node.inputs)
        for name, input in self.graph.inputs.items():
            uses = self.usage[name].uses
            unclaimed = all(isinstance(use.role, Repeats) for use in uses)
            if name in self.masks and input.type.dtype.is_integer and input.type.rank > 1 and unclaimed:
                uses.append(Use(Mask(), self.masks[name], False))

    def keep_computed_indices_small(self) -> None:
        """An integer that becomes an index only through arithmetic, as in `offset + position`, is kept to 0 and 1."""
        for node in reversed(self.graph.nodes):
            for reader in [self.indices[value.name] for value in node.outputs if value.name in self.indices]:
                self.indices.update((value.name, reader) for value in node.inputs if value.dtype.is_integer)
        for name, usage in self.usage.items():
            if name in self.indices and not usage.uses:
                usage.uses.append(Use(Index(2), self.indices[name], False))


def _distribution(role: Role) -> tuple[float, float]:
    match role:
        case Around(mean, deviation):
            return mean, deviation
        case Between(low, high):
            return (low + high) / 2, (high - low) / 12
        case Codes():
            return 0.0, role.rms
        case Level(rms):
            return 0.0, rms
        case Angles():
            return 0.0, math.sqrt(0.5)
    return 0.0, 1.0
