"""The tokens that a decoder in PyTorch was given, and the inputs of a packed spec that they imply."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ....compiler.errors import GraphcError
from ....compiler.ir import Graph
from ....runtimes.files.dumps import Dump, Entry
from ..sequence import Pages

_MASKS, _POSITIONS = ("attention_mask", "attn_mask"), ("position_ids", "positions")
_INTEGERS = ("int32", "int64")
_MASKED = -1e3
"""An additive mask hides a key with a number below this."""


@dataclass(frozen=True)
class Batch:
    """Each tensor is [rows, columns], as the model got it."""

    key: str
    """Of the token ids."""
    ids: Tensor
    real: Tensor
    """False for padding."""
    positions: Tensor
    past: int
    """The columns that the KV cache held before."""

    def sequences(self) -> list[tuple[list[int], list[int]]]:
        """The tokens and the positions of each. A row holds several if its positions start again."""
        found: list[tuple[list[int], list[int]]] = []
        for ids, real, positions in zip(self.ids, self.real, self.positions, strict=True):
            ids, positions = ids[real], positions[real]
            starts = ((positions[1:] == 0) & (positions[:-1] > 0)).nonzero().flatten() + 1
            pairs = zip(ids.tensor_split(starts), positions.tensor_split(starts), strict=True)
            found += [(tokens.tolist(), places.tolist()) for tokens, places in pairs if len(tokens)]
        return found

    def blocks(self, block_size: int) -> int:
        return sum(-(-len(tokens) // block_size) for tokens, _ in self.sequences())

    def inputs(self, graph: Graph, block_size: int) -> dict[str, Tensor]:
        each, first = [], 0
        for tokens, positions in self.sequences():
            blocks = range(first, first := first + -(-len(tokens) // block_size))
            each.append(Pages(blocks, block_size).inputs(graph, tokens, 0) | {"position_ids": torch.tensor(positions)})
        return {name: torch.cat([inputs[name] for inputs in each]) for name in graph.inputs}


def batches_of(dump: Dump) -> list[Batch]:
    """That of the first forward pass, and of each later one that goes on over the same KV cache."""
    if (first := _batch(dump)) is None:
        raise GraphcError(
            f"{dump} holds no token ids: no call has the argument input_ids, and none is an embedding. "
            "Dump the whole model, or give the inputs with --inputs"
        )
    if first.past:
        raise GraphcError(
            f"{dump} starts with a decode step, and does not hold the KV cache that the step read. Give the folder of "
            "the prompt's step. To judge the decode steps too, dump all of generate() between one start() and stop()"
        )
    if not first.real.any():
        raise GraphcError(f"the attention mask in {dump} marks every token as padding")
    found = [first]
    if (
        len(set(map(tuple, first.ids.tolist()))) == len(first.ids) == len(first.sequences())
    ):  # beam search reorders equal rows
        for later in map(_batch, dump.later):
            if not later or len(later.ids) != len(first.ids) or later.past != sum(b.ids.shape[1] for b in found):
                break
            found.append(later)
    return found


def joined(batches: Sequence[Batch]) -> Batch:
    ids, real, positions = (
        torch.cat(parts, 1) for parts in zip(*((b.ids, b.real, b.positions) for b in batches), strict=True)
    )
    return Batch(batches[0].key, ids, real, positions, 0)


def _batch(dump: Dump) -> Batch | None:
    def keys(wanted: Callable[[Entry], bool]) -> list[str]:
        """The outermost first: what an inner layer gets may already be wrong."""
        found = [key for key, entry in dump.entries.items() if entry.rank == 0 and wanted(entry)]
        return sorted(found, key=lambda key: dump.entries[key].depth)

    def named(ports: Sequence[str]) -> Iterator[Tensor]:
        return (dump.tensors[key] for key in keys(lambda e: e.role == "input" and e.port in ports))

    looked_up = [key for key, e in dump.entries.items() if e.role == "input" and "embedding" in (e.op or "").lower()]
    holders = (*keys(lambda e: e.role == "input" and e.port == "input_ids"), *looked_up)
    if (key := next((k for k in holders if dump.dtype(k) in _INTEGERS and len(dump.shape(k)) in (1, 2)), None)) is None:
        return None
    if 0 in (shape := dump.shape(key)):
        return None
    ids = dump.tensors[key].reshape(-1, shape[-1]).long()
    rows, columns = ids.shape

    def fitting(tensors: Iterator[Tensor]) -> Iterator[Tensor]:
        shapes = ((rows, columns), (1, columns), (columns,))
        return (t.long().expand(rows, columns) for t in tensors if t.shape in shapes and not t.is_floating_point())

    flat = next((m for m in named(_MASKS) if m.ndim == 2 and len(m) == rows and m.shape[1] >= columns), None)
    positions, slots = next(fitting(named(_POSITIONS)), None), next(fitting(named(["cache_position"])), None)
    if slots is not None:
        past = int(slots[0, 0])
    elif flat is not None:
        past = flat.shape[1] - columns
    elif positions is not None:
        past = int(positions[:, 0].max()) * bool(positions[:, 0].min())
    else:
        past = int(columns == 1)  # a lone token with no sign of its place is taken for a decode step
    if flat is not None and flat.shape[1] >= past + columns:
        real = flat[:, past : past + columns] != 0
    else:
        masks = keys(lambda e: e.port in _MASKS) + keys(lambda e: e.module is None and e.role == "input")
        real = _sees_itself(dump, masks, rows, columns, past)
    if positions is None:
        # Where no call names them, generate() counts them along the mask, and a plain call counts the columns.
        counted = (real.cumsum(1) - 1)[real]
        results = keys(lambda e: e.role == "output")
        made = (dump.tensors[k] for k in results if dump.shape(k) == ids.shape and dump.dtype(k) in _INTEGERS)
        plain = (torch.arange(columns) + past).expand(rows, columns)
        positions = next((found for found in made if torch.equal(found[real].long(), counted)), plain).long()
    return Batch(key, ids, real, positions, past)


def _sees_itself(dump: Dump, keys: Sequence[str], rows: int, columns: int, past: int) -> Tensor:
    """A mask of [rows, 1, queries, keys] hides padding even from itself."""
    for key in keys:
        shape, is_named = dump.shape(key), dump.entries[key].port in _MASKS
        if len(shape) == 4 and shape[:3] == (rows, 1, columns) and shape[3] >= past + columns:
            mask: Tensor = dump.tensors[key][:, 0]
            if mask.dtype is torch.bool and is_named:
                return mask.diagonal(past, 1, 2)
            if mask.is_floating_point() and ((mask == 0) | (mask < _MASKED)).all():
                return mask.diagonal(past, 1, 2) == 0
    return torch.ones(rows, columns, dtype=torch.bool)
