"""The operations that choose experts: MoeTopkSoftmax and GroupTopk."""

import torch

from ..descriptors import FLOATS, HALVES, I32, Descriptor
from ..errors import require, require_unchecked
from .base import Descriptors, Op, Tensors, require_dtype, require_rank
from .params import Params

_MAX_CHOICES = 1024
_MAX_EXPERTS = 1024


class MoeTopkSoftmax(Op):
    """The largest values of a softmax, as they are: it does not renormalise them."""

    output_count = 3

    def __init__(self, params: Params) -> None:
        self.choices = params.integer("topkNum", 2)

    def infer(self, inputs: Descriptors) -> Descriptors:
        (logits,) = inputs
        require_dtype(logits, FLOATS, "the logits")
        require_rank(logits, (2,), "the logits")
        tokens, experts = logits.shape
        most = min(experts, _MAX_CHOICES)
        require(1 <= self.choices <= most, f"topkNum must lie in 1 to {most} for {logits}; got {self.choices}")
        return [Descriptor((tokens, self.choices), dtype) for dtype in (logits.dtype, I32, I32)]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        weights, ids, table = outputs
        ordered = torch.sort(inputs[0].float().softmax(-1), descending=True, stable=True)
        weights.copy_(ordered.values[:, : self.choices])
        ids.copy_(ordered.indices[:, : self.choices])
        table.copy_(torch.arange(table.numel()).view(self.choices, -1).T)


class GroupTopk(Op):
    """Writes 0 over the scores of each losing group, in its input. So a loser beats a winner that is negative."""

    input_count = 2

    def __init__(self, params: Params) -> None:
        self.groups = params.integer("groupNum", 1)
        self.kept = params.integer("k", 0)
        flag = params.raw("groupMultiFlag", None)
        require(type(flag) is int and flag in (0, 1), "groupMultiFlag is required, and must be the integer 0 or 1")
        best = params.integer("n", 1)
        self.summed = best if flag else 1
        require(1 <= self.kept <= self.groups, f"k must lie in 1 to groupNum ({self.groups}); got {self.kept}")
        require(self.summed >= 1, f"n must be at least 1; got {self.summed}")

    def infer(self, inputs: Descriptors) -> Descriptors:
        scores, places = inputs
        require_dtype(scores, HALVES, "the scores")
        require_rank(scores, (2,), "the scores")
        require(
            places == Descriptor((_MAX_EXPERTS,), I32), f"the second input must be int32 [{_MAX_EXPERTS}]; got {places}"
        )
        experts = scores.shape[1]
        require(
            experts <= _MAX_EXPERTS and experts % self.groups == 0,
            f"the experts must be at most {_MAX_EXPERTS}, and a multiple of groupNum ({self.groups}); got {scores}",
        )
        size = experts // self.groups
        require(self.summed <= size, f"n must not exceed the {size} experts of a group; got {self.summed}")
        return [scores]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        scores, places = inputs
        require_unchecked(
            outputs[0].data_ptr() == scores.data_ptr(),
            "the output must be the same tensor as the scores: the kernel writes into its input, and nowhere else",
        )
        require_unchecked(
            places.tolist() == list(range(_MAX_EXPERTS)), f"the second input must hold 0 to {_MAX_EXPERTS - 1}"
        )
        grouped = scores.view(len(scores), self.groups, -1)
        merits = grouped.float().topk(self.summed).values.sum(-1)
        losers = torch.sort(merits, descending=True, stable=True).indices[:, self.kept :]
        grouped[torch.arange(len(scores))[:, None], losers] = 0

    def may_overwrite(self, input_position: int, output_position: int) -> bool:
        return input_position == 0
