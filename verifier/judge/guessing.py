"""Guesses the choices that a candidate made and did not give, from a tensor that they lead to.

The yardstick that allows for every near tie is so wide that faults fit in it. So a pass by that yardstick counts only
if the tensor also passes when the golden follows the guess. A bad guess cannot make a failure, and no guess is followed
unless a right kernel could have made it.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...compiler.errors import GraphcError, listing
from ...compiler.ir import Node, Value
from ...compiler.ops.contract.tensors import Noise, Torch
from ...golden import replay
from ...golden.interpreter import Held, Live, evaluate, operands_of, precision_of, prepare
from ..report.verification import Finding
from . import choices

WORK_LIMIT = 10**12
_MOST_SWEEPS = 8
_NEARER = 0.8
"""Another choice is kept if it leaves no more than this share of the row's error."""
_MARGINS = [2.0**power for power in range(-22, 0)]
"""As shares of the RMS of an operand."""


def confirmed(wide: Finding, narrow: Finding, lacking: Sequence[str]) -> Finding:
    """The verdict from those with any near tie allowed, and with the guess followed."""
    if wide.status == "failed" or narrow.status != "failed":
        return wide if wide.status == "failed" else narrow
    reason = f"it may be correct if near ties were resolved differently; add {listing(lacking)} to the tensors"
    return wide.inconclusive(reason)


def guess(
    nodes: Sequence[Node],
    known: Mapping[str, Held],
    sizes: Mapping[str, int],
    chosen: Mapping[str, Tensor],
    seen: Sequence[tuple[Value, Held]],
) -> dict[str, Tensor]:
    """The choices of all the nodes. `chosen` holds those that are known, and `seen` the candidate's later tensors.

    Node by node, the rows that are most wrong try the nearest other choice, and keep it if they come nearer.
    """
    unknown = [made for made in map(choices.made_by, nodes) if made and made.name not in chosen]
    rows = ((y, x) for y, x in seen if y.dtype.is_float and y.rank > 1 and y.shape[0] == unknown[0].shape[0])
    search = _Search(nodes, known, sizes, dict(chosen), next(rows, None))
    runs = WORK_LIMIT // sum(replay.work(node, sizes) for node in nodes) if search.seen else 0
    try:
        errors, made = search.run()
        unchanged = 0
        for value in (unknown * _MOST_SWEEPS)[: runs // 2]:
            if unchanged == len(unknown):
                break
            unchanged += 1
            if len(errors) != len(made[value.name]):
                continue
            suspect = errors > errors.max() / 3
            tried, others = search.run(value, suspect)
            if (nearer := suspect & (tried < _NEARER * errors)).any():
                before = search.pinned.get(value.name, torch.tensor(-1))
                search.pinned[value.name] = others[value.name].where(nearer[:, None], before)
                (errors, made), unchanged = search.run(), 0
    except GraphcError:  # a choice led to an index that is out of range
        return dict(chosen)
    return {**made, **chosen}


@dataclass
class _Search:
    nodes: Sequence[Node]
    known: Mapping[str, Held]
    sizes: Mapping[str, int]
    pinned: dict[str, Tensor] = field(repr=False)
    """The choices so far. A row of -1 is left to the golden."""
    seen: tuple[Value, Held] | None

    def run(self, varied: Value | None = None, rows: Tensor | None = None) -> tuple[Tensor, dict[str, Tensor]]:
        """The relative error of each row of what was seen, and all choices. Those rows of `varied` choose otherwise."""
        live, made, errors = Live[Held](self.nodes), {}, torch.zeros(0)
        known = ChainMap(live, self.known)  # type: ignore[arg-type]
        for node in self.nodes:
            precision, chooses = precision_of(node), choices.made_by(node)
            instead = partial(self._choose, node, rows if chooses is varied else None) if chooses else None
            operands = prepare(node, operands_of(node, known), precision)
            results = evaluate(node, operands, self.sizes, precision, instead)
            live.release(node)
            for value, result in zip(node.outputs, results, strict=True):
                live.keep(value.name, result)
                if value is chooses and isinstance(result, Tensor):
                    made[value.name] = result
                if self.seen and value.name == self.seen[0].name and result.shape == self.seen[1].shape:
                    own, actual = (x.flatten(1) for x in replay.plain_pair(result, self.seen[1]))
                    errors = ((actual - own).norm(dim=1) / own.norm(dim=1)).nan_to_num(0, 0, 0)
        return errors, made

    def _choose(self, node: Node, rows: Tensor | None, torch: Torch, *operands: Tensor) -> Any:
        op, position = node.op.at(self.sizes), node.op.choices or 0
        own = made = choices.best(op, operands)
        if (pinned := self.pinned.get(node.outputs[position].name)) is not None and pinned.shape == own.shape:
            made = own.where(pinned < 0, pinned)
        if rows is not None:
            size, nearest = operands[0].nan_to_num(0, 0, 0).square().mean().sqrt(), own
            for share in reversed(_MARGINS):
                margins = [size * share, *[size * 0] * (len(operands) - 1)]
                rival = op.leeway(torch, Noise(0.0, 0.0), margins, *operands).rival
                nearest = nearest.where(_same_sets(rival, own), rival)
            made = nearest.where(_same_sets(made, own), own).where(rows[:, None], made)
        return choices.following(op, made, len(node.outputs))(torch, *operands)


def _same_sets(a: Tensor, b: Tensor) -> Tensor:
    return (a.sort().values == b.sort().values).all(-1, keepdim=True)
