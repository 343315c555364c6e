"""Nodes that choose a set for each row, as a router does. The golden follows the choices that a candidate made.

A near tie that goes the other way changes a whole row of each later tensor. Where the candidate's choices are known,
the truth and the draws take them over, and the yardsticks stay as tight as without a choice. Where they are not, half
of the draws decide every near tie the other way.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...compiler.ir import Graph, Node, Value
from ...compiler.ops.contract.op import Op
from ...compiler.ops.contract.tensors import Leeway, Noise, Torch, as_argument
from ...golden.interpreter import Held
from ...runtimes.tensors import as_tensor

_LIKELY = 0.5
"""The share of the operands' margins within which a draw decides the other way."""


def made_by(node: Node) -> Value | None:
    """The output that holds the node's choices."""
    return None if node.op.choices is None else node.outputs[node.op.choices]


def names_in(nodes: Iterable[Node]) -> list[str]:
    return [value.name for value in map(made_by, nodes) if value]


def among(graph: Graph, tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    """The choices that the tensors hold, under the name of their value or of an output."""
    keys = {value.name: name for name, value in graph.outputs.items() if name in tensors}
    found = {name: name if name in tensors else keys.get(name) for name in names_in(graph.nodes)}
    return {name: as_tensor(tensors[key], f"'{key}'").cpu().long() for name, key in found.items() if key}


def in_their_order(graph: Graph, known: Container[str] = ()) -> dict[str, str]:
    """The tensors that have an entry for each choice, with the name of those choices, unless that is `known`."""
    sources: dict[str, Value] = {}
    for node in graph.nodes:
        source = made_by(node) or next((sources[x.name] for x in node.inputs if x.name in sources), None)
        if source and source.name not in known:
            sources |= {y.name: source for y in node.outputs if y.shape[: source.rank] == source.shape}
    return {name: source.name for name, source in sources.items()}


def best(op: Op, operands: Sequence[Any]) -> Tensor:
    """The choices that the op makes by itself."""
    results = op.compute(torch, *operands)
    return results[op.choices or 0] if isinstance(results, tuple) else results


def order_like(own: Tensor, other: Tensor) -> Tensor:
    """The order of each row of `own` that puts each choice where `other` has it. The rest fill the gaps."""
    same = own[..., :, None] == other[..., None, :]
    is_shared, places = same.any(-1), same.byte().argmax(-1)
    taken = torch.zeros_like(places).scatter_add_(-1, places, is_shared.long())
    gaps = taken.argsort(dim=-1, stable=True).gather(-1, ((~is_shared).cumsum(-1) - 1).clamp(min=0))
    return places.where(is_shared, gaps).argsort(dim=-1, stable=True)


def reordered(op: Op, results: Sequence[Any], other: Held) -> list[Held]:
    """The results of the op, with its choices in the order that `other` has."""
    assert op.choices is not None and isinstance(other, Tensor)
    order = order_like(results[op.choices], other)
    return [result.gather(-1, order) for result in results]


def following(op: Op, choices: Tensor, count: int, instead: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """A `compute` that makes these choices. `instead` stands in for the op's `following`."""
    return lambda torch, *operands: (instead or op.following)(torch, as_argument([choices] * count), *operands)


@dataclass(frozen=True)
class Decision:
    """How one node chooses, in the truth and in the draws."""

    op: Op
    count: int
    """The number of outputs."""
    leeway: Leeway
    own: Tensor
    """The golden's choices."""
    taken: Tensor
    """Those of the truth."""
    rival: Tensor | None
    """Those of a contrary draw. None if the candidate's choices are known, for every draw then follows the truth."""

    @classmethod
    def of(
        cls,
        node: Node,
        op: Op,
        operands: Sequence[Any],
        margins: Sequence[Tensor],
        given: Tensor | None,
        *,
        is_judged: bool,
    ) -> Decision:
        """Wrong choices are followed only if they are judged themselves. Else the later tensors must show them."""
        count, noise, own = len(node.outputs), Noise.of(node.inputs[0].dtype), best(op, operands)
        leeway = op.leeway(torch, noise, margins, *operands)
        if given is not None and given.shape == own.shape:
            return cls(op, count, leeway, own, given.where((leeway.allows(given) | is_judged)[..., None], own), None)
        rival = op.leeway(torch, noise, [margin * _LIKELY for margin in margins], *operands).rival
        return cls(op, count, leeway, own, own, rival.gather(-1, order_like(rival, own)))

    @property
    def is_open(self) -> bool:
        """Some row may go another way."""
        return self.rival is not None and not torch.equal(self.rival, self.taken)

    @property
    def truth(self) -> Callable[..., Any]:
        return following(self.op, self.taken, self.count)

    def draw(self, *, contrary: bool) -> Callable[..., Any]:
        """A `compute` for one draw. If `contrary`, a row that would agree with the truth takes the rival set."""

        def compute(torch: Torch, *operands: Any) -> Any:
            made = best(self.op, operands)
            made = made.gather(-1, order_like(made, self.taken))
            if contrary and self.rival is not None:
                made = self.rival.where((made == self.taken).all(-1, keepdim=True), made)
            return following(self.op, made, self.count)(torch, *operands)

        return self.truth if self.rival is None else compute
