"""The operations that run experts on rows sorted by expert: MoeInitRouting, GroupedMatmul and MoeTokenUnpermute."""

from itertools import pairwise

import torch

from ..descriptors import BF16, F16, F32, FLOATS, HALVES, I32, I64, Descriptor
from ..errors import NotSimulatedError, require, require_unchecked
from .base import Descriptors, Op, Tensors, require_dtype, require_one_dtype, require_rank
from .params import Params

_MAX_EXPERTS = 1024
_MAX_WIDTH = 65535
_MAX_SUMMED = 512
_QUANTISED = ("W8A8_CHANNEL", "W8A8_TOKEN", "W8A16_CHANNEL", "W4A16_CHANNEL", "W4A8_GROUP")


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


class GroupedMatmul(Op):
    """Each run of rows times the matrix of its expert, accumulated in float32 with the bias."""

    def __init__(self, params: Params) -> None:
        self.transpose_weight = params.flag("transposeB", False)
        self.has_bias = params.flag("hasBias", False)
        params.expect_off("quantType", ("NONE",), _QUANTISED)
        self.asks_for_bfloat16 = params.dtype("outDataType") == "ACL_BF16"
        self.input_count = 4 if self.has_bias else 3

    def infer(self, inputs: Descriptors) -> Descriptors:
        rows, weight, totals = inputs[0], inputs[1], inputs[-1]
        require_dtype(rows, HALVES, "the rows")
        require_one_dtype([rows, weight], "the rows and the weight")
        if self.asks_for_bfloat16 and rows.dtype == F16:
            raise NotSimulatedError("a bfloat16 result of float16 rows")
        require_rank(rows, (2,), "the rows")
        require_rank(weight, (3,), "the weight")
        experts = weight.shape[0]
        depth, columns = weight.shape[1:][:: -1 if self.transpose_weight else 1]
        layout = "[E, n, k], as transposeB is true" if self.transpose_weight else "[E, k, n], as transposeB is false"
        require(
            rows.shape[1] == depth,
            f"the rows and the weight must agree on k, where the weight is {layout}; got {rows} and {weight}",
        )
        require(experts <= _MAX_EXPERTS, f"there may be at most {_MAX_EXPERTS} experts; the weight is {weight}")
        require(
            max(depth, weight.shape[-1]) <= _MAX_WIDTH,
            f"a last axis holds at most {_MAX_WIDTH} elements; got {rows} and {weight}",
        )
        require_dtype(totals, (I64,), "the running totals")
        require(
            totals.shape == (experts,), f"there must be a running total for each of {experts} experts; got {totals}"
        )
        if self.has_bias:
            bias = Descriptor((experts, columns), F32 if rows.dtype == BF16 else F16)
            require(inputs[2] == bias, f"for rows of {rows}, the bias must be {bias}; got {inputs[2]}")
        return [Descriptor((rows.shape[0], columns), rows.dtype)]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        rows, weight, edges = inputs[0], inputs[1], [0, *inputs[-1].tolist()]
        require_unchecked(
            edges == sorted(edges) and edges[-1] <= len(rows),
            f"the last input must be running totals, not counts, that end within the {len(rows)} rows; got {edges[1:]}",
        )
        (output,) = outputs
        for expert, (start, stop) in enumerate(pairwise(edges)):  # rows past the last total stay unwritten
            if start < stop:
                matrix = weight[expert].float()
                product = rows[start:stop].float() @ (matrix.T if self.transpose_weight else matrix)
                output[start:stop] = product + inputs[2][expert] if self.has_bias else product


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
