"""Judges the tensors of a run on several ranks, and says which ranks a failure is on.

A sharded tensor comes put together. One that every rank has whole comes as rank 0 has it, and as `NAME[rank R]` for
each rank whose copy differs. A key head that several ranks hold comes from the first of them, and in the same way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace

import torch

from ...compiler.errors import listing
from ...compiler.ir import Declaration, Graph
from ...compiler.manifest import slices_of
from ...compiler.parallel.plan import plan
from ...golden.cache import Cache
from ...golden.interpreter import Held, dense
from ..report.verification import Finding
from .criterion import Tolerance, judge
from .rms import RMS_LIMIT
from .yardstick import Expectation


def divided(graph: Graph) -> Graph:
    """The graph as the judge needs it: with its shardings, and with yardsticks that allow for partial sums."""
    if graph.ranks == 1:
        return graph
    found = plan(graph)
    products = {node: work for node, work in found.work.items() if node.op.as_product(*node.input_types)}
    nodes = tuple(replace(node, divided=products.get(node)) for node in graph.nodes)

    def marked(declared: Mapping[str, Declaration]) -> dict[str, Declaration]:
        """A single key head stays whole, also in a part of the model that lacks the node which says so."""
        return {
            n: d if d.shard is None or n in found.shardings else replace(d, shard=None) for n, d in declared.items()
        }

    weights, state = marked(graph.weights), marked(graph.state)
    return replace(graph, weights=weights, state=state, nodes=nodes, shardings=found.shardings)


def copy_name(name: str, rank: int) -> str:
    return f"{name}[rank {rank}]"


def copies_of(name: str, ranks: int, tensors: Container[str]) -> dict[int, str]:
    """The names of the copies that differ from that of rank 0."""
    return {rank: key for rank in range(1, ranks) if (key := copy_name(name, rank)) in tensors}


def judge_on_ranks(
    graph: Graph,
    expected: Expectation,
    actual: Held,
    copies: Mapping[int, Callable[[], Held]],
    tolerance: Tolerance | None,
    *,
    only_first: bool = False,
) -> tuple[Finding, Held]:
    """The finding, and the tensor that it is about: the first wrong copy, if there is one."""
    if graph.ranks == 1 or actual.shape != expected.track.truth.shape:
        return judge(expected, actual, tolerance), actual
    is_sharded = expected.value.name in graph.shardings
    if only_first:
        actual = _only(graph, expected, actual, 0) if is_sharded else actual
        return _named(judge(expected, actual, tolerance), [0], graph.ranks), actual
    first = judge(expected, actual, tolerance)
    findings = {rank: judge(expected, read(), tolerance) for rank, read in copies.items()}
    failed = [rank for rank in range(graph.ranks) if findings.get(rank, first).status == "failed"]
    if failed and is_sharded:
        sharding = graph.shardings[expected.value.name]
        size = expected.track.truth.shape[sharding.axis]
        share = sum(map(len, slices_of(sharding.parts, size, 0, graph.ranks, sharding.copies))) / size
        own = ((r, _only(graph, expected, copies[r]() if r in copies else actual, r)) for r in failed)
        failed = [rank for rank, mixed in own if _is_wrong(judge(expected, mixed, tolerance), share)] or failed
    if failed and failed[0] in copies:
        return _named(findings[failed[0]], failed, graph.ranks), copies[failed[0]]()
    return _named(first, failed or range(graph.ranks), graph.ranks), actual


def _only(graph: Graph, expected: Expectation, actual: Held, rank: int) -> Held:
    """The truth, but for the slice of that rank."""
    truth, dtype = expected.track.truth, expected.value.dtype
    if isinstance(truth, Cache) or isinstance(actual, Cache):
        truth, actual = dense(truth, dtype), dense(actual, dtype)
    axis, parts, copies = graph.shardings[expected.value.name]
    mixed = truth.to(torch.promote_types(truth.dtype, actual.dtype), copy=True)
    for run in slices_of(parts, truth.shape[axis], rank, graph.ranks, copies):
        mixed.narrow(axis, run.start, len(run)).copy_(actual.narrow(axis, run.start, len(run)))
    return mixed


def _is_wrong(finding: Finding, share: float) -> bool:
    """Of a finding on one rank's slice, which is that share of the tensor. The true rest thins out its RMS error."""
    return finding.status == "failed" or (finding.rms_yardsticks or 0) / math.sqrt(share) > RMS_LIMIT


def _named(finding: Finding, ranks: Sequence[int], count: int) -> Finding:
    if finding.status != "failed":
        return finding
    where = f"rank{'s' * (len(ranks) > 1)} {listing(map(str, ranks))} of {count}"
    return replace(finding, ranks=tuple(ranks), reason=f"on {where}, {finding.reason}")
