"""What SelfAttention and PagedAttention share: head parameters, and the attention of one sequence."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ...errors import NotSimulatedError, require
from ..params import UNDEFINED_DTYPE, Params

# For a range of query rows, what is added to the scores: [rows, keys], or [heads, rows, keys].
Bias = Callable[[slice], torch.Tensor]

# An additive entry at or below this counts as blocking where a mask has to be causal.
BLOCKED = -1000.0

# Scores are made for a few query rows at a time, to bound the memory that a long sequence takes.
_SCORE_ELEMENTS = 1 << 20
_MIN_ROWS = 64


@dataclass(frozen=True)
class Heads:
    query: int
    key: int
    scale: float

    @classmethod
    def read(cls, params: Params) -> "Heads":
        query, key = params.integer("headNum", 0), params.integer("kvHeadNum", 0)
        require(query > 0, f"headNum must be above 0; got {query}")
        require(
            key == 0 or (key > 0 and query % key == 0), f"kvHeadNum must be 0 or divide headNum ({query}); got {key}"
        )
        return cls(query, key or query, params.number("qkScale", 1.0))

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        bias: Bias | None,
        output: torch.Tensor,
        score_dtype: torch.dtype,
    ) -> None:
        """Attend within one sequence. Every tensor is [tokens, heads, head size]."""
        key_count = len(k)
        keys, values = k.float().permute(1, 2, 0), v.float().transpose(0, 1)
        step = max(_MIN_ROWS, _SCORE_ELEMENTS // (self.query * key_count))
        for start in range(0, len(q), step):
            rows = slice(start, min(start + step, len(q)))
            # Query heads that share a key head are consecutive, so they stack into one product.
            queries = q[rows].float().transpose(0, 1).reshape(self.key, -1, q.shape[2])
            scores = torch.bmm(queries, keys).view(self.query, -1, key_count).to(score_dtype)
            scores *= self.scale
            if bias is not None:
                scores += bias(rows).to(score_dtype)
            weights = scores.float().softmax(-1).view(self.key, -1, key_count)
            output[rows] = torch.bmm(weights, values).view(self.query, -1, v.shape[2]).transpose(0, 1)


def expect_plain_attention(params: Params, dequantises: bool = False) -> None:
    """Read the keys of the variants that are not simulated."""
    if not dequantises:
        params.expect_off(
            "quantType",
            ("TYPE_QUANT_UNDEFINED", "TYPE_QUANT_UNQUANT"),
            ("TYPE_DEQUANT_FUSION", "TYPE_QUANT_QKV_OFFLINE", "TYPE_QUANT_QKV_ONLINE"),
        )
    params.expect_off("scaleType", ("SCALE_TYPE_TOR",), ("SCALE_TYPE_LOGN",))
    params.expect_off("inputLayout", ("TYPE_BSND",), ("TYPE_BNSD",))
    for key, is_set in (
        ("outDataType", params.dtype("outDataType") != UNDEFINED_DTYPE),
        ("batchRunStatusEnable", params.flag("batchRunStatusEnable", False)),
    ):
        if is_set:
            raise NotSimulatedError(f"attention with {key} set")
