"""Estimates the memory and the disk that a run takes, and refuses one that cannot fit before it starts.

The estimates count only what is sure to be held, so that a run that fits is not refused.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from ...compiler import dims
from ...compiler.errors import GraphcError
from ...compiler.ir import Graph, Node, Value
from ...compiler.parallel.plan import plan
from ...golden import blocks
from ...golden.interpreter import Live
from ...runtimes.process import system_limits
from ..judge.yardstick import ErrorModel
from . import expose_batches

SKIP = "GRAPHC_SKIP_FIT_CHECK"
_WORKER_BYTES = 200 << 20
"""A Python process that has imported torch."""
_BLOCK_BYTES = 24
"""For each element of a block of a matrix: two blocks in float64, and the copies on the way there."""


@dataclass(frozen=True)
class Need:
    """In bytes, on top of what the process holds before the run."""

    memory: int
    address_space: int
    """In the one process that takes most, with the files that it maps, and beyond what importing torch takes."""
    disk: int
    why: str


def judging(graph: Graph, sizes: Mapping[str, int], *, yardstick: bool = True) -> Need:
    """The node at which the judge holds most: the tensors that wait for later nodes, and the work on this one."""
    draws = ErrorModel(graph, {}, sizes).draw_count if yardstick else 0
    streamed, live = blocks.streamable(graph), Live[int](graph.nodes)
    outputs = {value.name for value in graph.outputs.values()}
    most, most_mapped, why = 0, 0, ""

    def count(value: Value) -> int:
        return int(dims.substitute(value.type.numel, sizes))

    for node in graph.nodes:
        written = [value for value in node.outputs if value not in node.in_place]
        work = sum(count(value) * _result_bytes(node, draws, value.name in outputs) for value in written)
        work += blocks.AT_ONCE * _BLOCK_BYTES if blocks.blocked_operand(node) is not None else 0
        waiting, mapped = sum(live.values()), 0
        for position, value in enumerate(node.inputs):
            if value.name not in live and position not in node.op.caches:
                work += count(value) * _widened_bytes(node, position)
                mapped += value.type.nbytes(sizes)
                work += value.type.nbytes(sizes) if value.name in graph.weights and value.name not in streamed else 0
        if waiting + work > most:
            most, why = waiting + work, f"the golden needs that at {node}"
        most_mapped = max(most_mapped, waiting + work + mapped)
        live.release(node)
        for value in written:
            live.keep(value.name, count(value) * (8 + 4 * draws if draws else value.dtype.itemsize))
    inputs = _bytes_of(graph, "inputs", sizes)
    return Need(most + inputs, most_mapped + inputs, 0, why)


def running(graph: Graph, sizes: Mapping[str, int], device: str, exposed: Collection[str]) -> Need:
    """A target's worker, with the files that it reads and writes."""
    names = {*exposed, *graph.outputs}
    return _worker(graph, sizes, device, sum(v.type.nbytes(sizes) for v in graph.computed() if v.name in names))


def verifying(graph: Graph, sizes: Mapping[str, int], device: str) -> Need:
    """The worker and the judge take turns."""
    exposed = max(sum(window.names.values()) for window in expose_batches.windows(graph, sizes))
    worker, judge = _worker(graph, sizes, device, exposed), judging(graph, sizes)
    larger = max(worker, judge, key=lambda need: need.memory)
    return replace(larger, address_space=max(worker.address_space, judge.address_space), disk=worker.disk)


def _worker(graph: Graph, sizes: Mapping[str, int], device: str, results: int) -> Need:
    weights, state, inputs = (_bytes_of(graph, kind, sizes) for kind in ("weights", "state", "inputs"))
    held = weights + state if device == "cpu" else 0
    held, own = _on_ranks(graph) if held and graph.ranks > 1 else (held, held)
    why = f"a target holds {size_text(held)} of weights and state, and {size_text(results)} of results"
    passing = inputs + results
    return Need(_WORKER_BYTES + held + passing, own + passing, weights + 2 * state + passing, why)


def _on_ranks(graph: Graph) -> tuple[int, int]:
    """The weights and state of all ranks, and of one. The ranks may map a weight that is whole from one file."""
    found = plan(graph)
    own = found.own_bytes({**graph.weights, **graph.state}, graph.ranks)
    once = sum(size for name, size in own.items() if name in graph.weights and name not in found.shardings)
    return once + graph.ranks * (sum(own.values()) - once), sum(own.values())


def ways_to_verify(graph: Graph, *, runs_target: bool) -> list[str]:
    repeats = (frame.prefix for node in graph.nodes for frame in node.scope if frame.iteration is not None)
    example = f", as in --nodes '{prefix}*'" if (prefix := next(repeats, None)) else ""
    dump = "judge a dump from another machine with --against FILE, which needs memory for about one layer"
    return [f"check only a part of the model with --nodes PATTERN{example}", *[dump] * runs_target]


def require_fit(need: Need, sizes: Mapping[str, int], ways: Sequence[str]) -> None:
    """`ways` are the ways out, other than those that every run has."""
    if os.environ.get(SKIP):
        return
    if sizes:
        name = max(sizes, key=sizes.__getitem__)
        ways = [*ways, f"use smaller inputs: {name} is {sizes[name]}, which -p or --inputs sets"]
    elsewhere = "set TMPDIR to another folder for scratch files"
    in_memory = need.disk if need.disk and system_limits.scratch_is_memory() else 0
    memory, scratch = system_limits.memory(), need.disk and system_limits.scratch()
    for size, kind, left, why, more in (
        (need.memory, "memory", memory, need.why, []),
        (need.address_space, "address space", system_limits.address_space(), need.why, []),
        (need.disk, "scratch disk", scratch, "a target reads its weights there", [elsewhere]),
        (in_memory, "memory", memory, "the scratch folder is itself in memory", [elsewhere]),
    ):
        if left and size > left.size:
            head = f"this run needs about {size_text(size)} of {kind}, and {size_text(left.size)} is left {left.bound}"
            ways = [*more, *ways, f"{SKIP}=1 in the environment starts the run anyway"]
            raise GraphcError(f"{head}: {why}. You can do one of these:" + "".join(f"\n  {way}" for way in ways))


def size_text(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def _result_bytes(node: Node, draws: int, is_output: bool) -> int:
    """For each element: the truth, each draw before and after its noise, and the yardsticks and the errors."""
    if not draws:
        return 10
    return 8 * draws + (48 if is_output else 8 if node.op.exact else 28)


def _widened_bytes(node: Node, position: int) -> int:
    """For each element of an operand that is read as it is stored."""
    whole = node.op.picks_along is None and not blocks.is_left_as_stored(node, position)
    product = node.op.as_product(*node.input_types)
    is_matrix = product is not None and product.column_axis is not None and position == product.second_operand
    return 8 if whole and (node.inputs[position].dtype.is_float or is_matrix) else 0


def _bytes_of(graph: Graph, kind: str, sizes: Mapping[str, int]) -> int:
    return sum(each.type.nbytes(sizes) for each in getattr(graph, kind).values() if not each.tied_to)
