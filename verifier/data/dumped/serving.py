"""The inputs of a packed decoder that follow from its other inputs. A program may keep these on the host."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

ORDER = ("input_ids", "seq_len", "context_lens", "block_tables", "position_ids", "slots")
"""Each may follow from those before it."""
BLOCK_SIZE = 16
"""For a model that has no paged KV cache."""


def implied(block_size: int, name: str, known: Mapping[str, Tensor]) -> Tensor | None:
    if name == "seq_len":
        return torch.tensor([len(known["input_ids"])])
    if name not in ("position_ids", "slots"):
        return None
    counts = known["seq_len"].long() if "seq_len" in known else torch.ones(len(known["input_ids"]), dtype=torch.long)
    totals = known.get("context_lens", counts).long()
    if len(totals) != len(counts) or counts.min() < 0 or counts.sum() != len(known["input_ids"]):
        return None
    rows = torch.repeat_interleave(counts)
    places = torch.arange(len(rows)) + (totals - counts.cumsum(0))[rows]
    if name == "position_ids":
        return places
    if (tables := known.get("block_tables")) is None:
        each = -(-totals // block_size)
        return (each.cumsum(0) - each)[rows] * block_size + places
    if places.min() < 0 or places.max() // block_size >= tables.shape[1]:
        return None
    return tables[rows, places // block_size] * block_size + places % block_size
