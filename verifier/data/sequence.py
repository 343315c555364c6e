"""The inputs with which a decoder's specs read one sequence of tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...compiler.errors import GraphcError
from ...compiler.ir import Graph
from ...golden.interpreter import torch_dtype


@dataclass(frozen=True)
class Pages:
    """The blocks of the caches that belong to one sequence, in order."""

    blocks: Sequence[int]
    block_size: int

    def inputs(self, graph: Graph, tokens: Sequence[int], start: int) -> dict[str, Tensor]:
        """Those that the graph takes, for these tokens after `start` earlier ones."""
        positions, size = range(start, start + len(tokens)), self.block_size
        known = {
            "input_ids": tokens,
            "position_ids": positions,
            "slots": [self.blocks[position // size] * size + position % size for position in positions],
            "seq_len": [len(tokens)],
            "block_tables": [self.blocks],
            "context_lens": [positions.stop],
        }
        for name in graph.inputs.keys() - known.keys():
            raise GraphcError(f"{graph.name} has the input '{name}', which a prompt does not give")
        return {name: torch.tensor(known[name], dtype=torch_dtype(i.type.dtype)) for name, i in graph.inputs.items()}
