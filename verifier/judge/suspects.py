"""Predicts what each mistake in a long span would do to the judged tensor, without running the rest of the span.

A run for each mistake would take quadratic time. So the observed error is pulled back through the span once, with a
few random probes. Each mistake is computed at its own node alone, and its change is multiplied by those gradients.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...compiler.errors import GraphcError
from ...compiler.ir import Node, Value
from ...compiler.ops.contract.mistakes import Mistake
from ...golden.backward import floats_of, pull_back
from ...golden.cache import Cache
from ...golden.interpreter import Held, operands_of

_PROBES = 2
Apply = Callable[[Node, Sequence[Held], Mistake | None], list[Held]]


class Suspect(NamedTuple):
    """A mistake that changes the results of its node. The figures are first-order estimates."""

    node: Node
    mistake: Mistake
    cosine: float | None = None
    """Between its effect and the observed error. None if no gradient can follow the change, as through a rounding."""
    size: float = 1.0
    """The L2 norm of its effect, over that of the observed error."""


def suspects(
    mistakes: Mapping[Node, Sequence[Mistake]],
    known: Mapping[str, Held],
    judged: Value,
    error: Tensor | None,
    weights: Tensor,
    sizes: Mapping[str, int],
    apply: Apply,
) -> Iterator[Suspect]:
    """From the last node to the first. `mistakes` has each node of the span, and `known` each right tensor of it.

    `error` is None if the judged tensor holds no floats. `weights` says what each of its elements counts for.
    """
    written = {value.name for node in mistakes for value in node.outputs}
    has_overflowed = error is not None and not error.isfinite().all()
    pulled = [{judged.name: seed} for seed in _seeds(error, weights)]
    for node in reversed(list(mistakes)):
        operands, right = operands_of(node, known), [known[value.name] for value in node.outputs]
        slopes = [{v.name: each.pop(v.name) for v in node.outputs if v.name in each} for each in pulled]
        for mistake in mistakes[node]:
            try:
                pairs = zip(node.outputs, apply(node, operands, mistake), right, strict=True)
            except (GraphcError, RuntimeError):
                continue
            if changes := {value.name: _change(new, old) for value, new, old in pairs if not _same(new, old)}:
                yield _predicted(Suspect(node, mistake), changes, slopes, has_overflowed=has_overflowed)
        for own, each in zip(slopes, pulled, strict=True):
            for value, slope in pull_back(node, operands, own, written, sizes, torch.float64) if own else ():
                each[value.name] = slope.nan_to_num(0, 0, 0) + each.get(value.name, 0)


def _seeds(error: Tensor | None, weights: Tensor) -> list[Tensor]:
    """The first measures an effect along the error, and the others across it. The error itself measures 1."""
    if error is None or not 0 < (size := float((along := (error * weights).nan_to_num(0, 0, 0)).norm())) < math.inf:
        return []
    generator, along = torch.Generator().manual_seed(0), along / size
    probes = (torch.randn(along.shape, generator=generator, dtype=along.dtype) for _ in range(_PROBES))
    across = ((probe - along * (probe * along).sum()) / math.sqrt(_PROBES) for probe in probes)
    return [seed * weights / size for seed in (along, *across)]


def _predicted(
    suspect: Suspect,
    changes: Mapping[str, Tensor | None],
    slopes: Sequence[Mapping[str, Tensor]],
    *,
    has_overflowed: bool,
) -> Suspect:
    followed = {name: change for name, change in changes.items() if change is not None}
    if not all(change.sum().isfinite() for change in followed.values()):
        return suspect._replace(cosine=1.0) if has_overflowed else suspect
    if len(followed) < len(changes) or not slopes or followed.keys() - slopes[0].keys():
        return suspect
    effects = [sum(float((change * each[name]).sum()) for name, change in followed.items()) for each in slopes]
    size = math.hypot(*effects)
    return suspect._replace(cosine=effects[0] / size, size=size) if 0 < size < math.inf else suspect


def _same(a: Held, b: Held) -> bool:
    if isinstance(a, Cache) and isinstance(b, Cache):
        return torch.equal(a.slots, b.slots) and (a.rows is None or b.rows is None or torch.equal(a.rows, b.rows))
    return isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b)


def _change(new: Held, old: Held) -> Tensor | None:
    """None if it is not a change of floats in their places."""
    a, b = floats_of(new), floats_of(old)
    if a is None or b is None or a.shape != b.shape:
        return None
    if isinstance(new, Cache) and isinstance(old, Cache) and not torch.equal(new.slots, old.slots):
        return None
    change = a - b
    return change if change.sum().isfinite() else change.where(b.isfinite(), 0)
