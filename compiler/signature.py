"""Describes a graph as a manifest: what it takes, what it gives, and what its integer operands must satisfy."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from . import dims
from .ir import Graph, TensorType
from .manifest import FORMAT
from .ops.contract.roles import BlockTable, Choices, ContextLengths, Index, Lengths, Slots
from .ops.transformer.paged import Paged, RowWrite
from .usage import Use, analyse
from .version import VERSION


def describe(graph: Graph) -> dict[str, Any]:
    axes = [(name, axis, size) for name, input in graph.inputs.items() for axis, size in enumerate(input.type.shape)]
    found = {
        dim: {
            "sample": graph.dims[dim],
            "input": axes[index][0],
            "axis": axes[index][1],
            "factor": _size(factor),
            "offset": _size(offset),
        }
        for index, dim, factor, offset in dims.solving_order([size for _, _, size in axes])
    }
    return {
        "format": FORMAT,
        "graphc_version": VERSION,
        "name": graph.name,
        "spec_hash": graph.spec_hash,
        "dtype": graph.dtype.value,
        "dims": found,
        "inputs": {name: _entry(input.type) for name, input in graph.inputs.items()},
        "outputs": {name: _entry(value.type) for name, value in graph.outputs.items()},
        "weights": {name: _entry(weight.type) for name, weight in graph.weights.items() if not weight.tied_to},
        "state": {name: _entry(state.type) for name, state in graph.state.items()},
        "guards": [{"size": _size(g.size), "zero": g.zero, "message": g.message} for g in graph.guards],
        "checks": list(_checks(graph)),
    }


def paged_caches(graph: Graph) -> dict[str, dict[str, list[str]]]:
    """The state that is read and written only in the blocks that inputs name: the `tables` and the `slots` of each."""
    paged: dict[str, dict[str, list[str]]] = {}
    others = {value.state for value in graph.outputs.values()}
    for node in graph.nodes:
        for position, value in enumerate(node.inputs):
            if value.state is None:
                continue
            if isinstance(node.op, RowWrite | Paged) and position in node.op.caches:
                kind, role = ("slots", Slots) if isinstance(node.op, RowWrite) else ("tables", BlockTable)
                roles = node.op.roles(*(operand.type for operand in node.inputs))
                (source,) = (node.inputs[at].name for at, each in roles.items() if isinstance(each, role))
                names = paged.setdefault(value.state, {"tables": [], "slots": []})[kind]
                names += [source] * (source not in names)
                if source in graph.inputs:
                    continue
            others.add(value.state)
        if isinstance(node.op, RowWrite):  # a result that is not the cache itself is a copy of all its blocks
            pairs = zip((node.inputs[position].state for position in node.op.caches), node.outputs, strict=True)
            others.update(name for old, new in pairs if old != new.state for name in (old, new.state))
        else:
            others.update(value.state for value in node.outputs)
    return {name: entry for name, entry in paged.items() if name not in others}


def _size(size: dims.Size) -> int | str:
    return size if isinstance(size, int) else str(size)


def _entry(type: TensorType) -> dict[str, Any]:
    return {"dtype": type.dtype.value, "shape": [_size(size) for size in type.shape]}


def _checks(graph: Graph) -> Iterator[dict[str, Any]]:
    seen = set()
    declared = graph.declarations()
    for name, usage in analyse(graph).items():
        for use in usage.uses:
            check = _check(use, declared[name].type, name) if use.whole else None
            if check and (key := (name, *check.items())) not in seen:
                seen.add(key)
                yield {"tensor": name, "node": str(use.node), **check}


def _check(use: Use, type: TensorType, name: str) -> dict[str, Any] | None:
    match use.role:
        case Index(size):
            return {"role": "indices", "low": _size(-size), "high": _size(size - 1)}
        case Choices(count):
            return {"role": "choices", "low": 0, "high": _size(count - 1)}
        case Lengths(total) if (lengths := use.operand(Lengths)) and type.numel == lengths.type.numel:
            return {"role": "lengths", "low": 1, "high": _size(total), "total": _size(total)}
        case Slots(blocks, block_size):
            return {"role": "slots", "high": _size(blocks * block_size - 1)}
        case ContextLengths(limit):
            new, lengths = use.operand(Lengths), use.operand(ContextLengths)
            counted = {"counts": new.name} if new and lengths and lengths.name == name else {}
            return {"role": "context lengths", "low": 1, "high": _size(limit), **counted}
        case BlockTable(blocks, block_size) if (table := use.operand(BlockTable)) and table.name == name:
            lengths = use.operand(ContextLengths)
            assert lengths is not None
            used = {"lengths": lengths.name, "block_size": _size(block_size)}  # later entries are not read
            return {"role": "block tables", "low": 0, "high": _size(blocks - 1), **used}
    return None
