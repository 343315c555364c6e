"""The operations that sort rows by expert and add them up again: MoeInitRouting and MoeTokenUnpermute."""

import torch

from ..descriptors import F32, FLOATS, HALVES, I32, Descriptor
from ..errors import require, require_unchecked
from .base import Descriptors, Op, Tensors, require_dtype, require_one_dtype, require_rank
from .params import Params

_MAX_SUMMED = 512


def _require_below(indices: torch.Tensor, count: int, role: str) -> None:
    lowest, highest = int(indices.min()), int(indices.max())
    require_unchecked(
        lowest >= 0 and highest < count, f"{role} must lie in 0 to {count - 1}, but range from {lowest} to {highest}"
    )


class MoeInitRouting(Op):
    """A row for each choice, ordered by expert; the place of each choice's row; and the running totals of rows."""

    input_count, output_count = 2, 3

    def __init__(self, params: Params) -> None:
        self.choices = params.integer("topkNum", 2)
        self.experts = params.integer("expertNum", 8)

    def infer(self, inputs: Descriptors) -> Descriptors:
        x, ids = inputs
        require_dtype(x, FLOATS, "x")
        require_rank(x, (2,), "x")
        require_dtype(ids, (I32,), "the ids")
        tokens, width = x.shape
        require(
            ids.shape == (tokens, self.choices),
            f"the ids must have a row for each token and topkNum ({self.choices}) columns; got {ids} for {x}",
        )
        return [
            Descriptor((ids.count, width), x.dtype),
            Descriptor((ids.count,), I32),
            Descriptor((self.experts,), I32),
        ]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        x, ids = inputs[0], inputs[1].view(-1).long()
        rows, places, totals = outputs
        _require_below(ids, self.experts, "the ids")
        order = torch.sort(ids, stable=True).indices
        rows.copy_(x[order // self.choices])
        places.copy_(order.argsort())
        totals.copy_(torch.bincount(ids, minlength=self.experts).cumsum(0))


class MoeTokenUnpermute(Op):
    """For each token, the weighted sum of its rows, in float32."""

    input_count = 3

    def infer(self, inputs: Descriptors) -> Descriptors:
        rows, places, weights = inputs
        require_dtype(rows, HALVES, "the rows")
        require_one_dtype([rows, weights], "the rows and the weights")
        require_dtype(places, (I32,), "the places")
        require_rank(rows, (2,), "the rows")
        require_rank(weights, (2,), "the weights")
        require(
            places.shape == rows.shape[:1] == (weights.count,),
            f"there must be one row and one place for each weight; got {rows}, {places} and {weights}",
        )
        require(weights.shape[1] <= _MAX_SUMMED, f"a token has at most {_MAX_SUMMED} weights; got {weights}")
        return [Descriptor((weights.shape[0], rows.shape[1]), rows.dtype)]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        rows, places, weights = inputs
        _require_below(places, len(rows), "the places")
        total = torch.zeros(outputs[0].shape, dtype=F32)
        for place, weight in zip(places.view(weights.shape).T, weights.T, strict=True):
            total += rows[place.long()].float() * weight.float()[:, None]
        outputs[0].copy_(total)
