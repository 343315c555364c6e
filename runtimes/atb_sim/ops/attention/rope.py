"""Rope: rotary position embedding of q and k."""

import math

import torch

from ...descriptors import BF16, F16, F32, HALVES, I32, Descriptor
from ...errors import require, require_unchecked
from ..base import Descriptors, Op, Tensors, require_dtype, require_one_dtype, require_rank
from ..params import Params


def _tokens_and_width(tensor: Descriptor, role: str) -> tuple[int, int]:
    require_rank(tensor, (2, 4), role)
    middle = tensor.rank // 2
    return math.prod(tensor.shape[:middle]), math.prod(tensor.shape[middle:])


class Rope(Op):
    input_count = 5
    output_count = 2

    def __init__(self, params: Params) -> None:
        self.chunks = params.integer("rotaryCoeff", 4)
        self.table_format = params.integer("cosFormat", 0)
        require(self.table_format in (0, 1), f"cosFormat must be 0 or 1, not {self.table_format}")

    def infer(self, inputs: Descriptors) -> Descriptors:
        q, k, cos, sin, lengths = inputs
        require_dtype(q, HALVES, "q")
        require_one_dtype([q, k], "q and k")
        require_dtype(cos, (F16, F32) if q.dtype == F16 else (BF16,), f"with q as {q}, cos")
        require_one_dtype([cos, sin], "cos and sin")
        require_dtype(lengths, (I32,), "seqLen")
        require_rank(lengths, (1,), "seqLen")
        require_rank(cos, (2,), "cos")
        require(cos.shape == sin.shape, f"cos and sin must have the same shape; got {cos} and {sin}")
        (tokens, q_width), (k_tokens, k_width) = _tokens_and_width(q, "q"), _tokens_and_width(k, "k")
        require(tokens == k_tokens, f"q and k must have the same token count; got {q} and {k}")
        rows, head_size = cos.shape
        require(16 <= head_size <= 4096, f"the head size, which is the width of cos, must be 16 to 4096; got {cos}")
        require(k_width % head_size == 0, f"k's row width must be a multiple of the width of cos; got {k} and {cos}")
        require(q_width % k_width == 0, f"q's row width must be a multiple of k's; got {q} and {k}")
        require(k_width % 16 == 0, f"the row widths of q and k must be multiples of 16; got {q} and {k}")
        require(
            self.chunks in (2, 4, head_size) and head_size % self.chunks == 0,
            f"rotaryCoeff must be 2, 4 or the head size ({head_size}), and divide it; got {self.chunks}",
        )
        require_unchecked(self.chunks % 2 == 0, f"an odd head size ({head_size}) cannot be rotated in pairs")
        require_unchecked(
            self.table_format == 1 or rows >= tokens,
            f"with cosFormat 0, cos and sin need a row for each of the {tokens} tokens; got {cos}",
        )
        return [q, k]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        q, k, cos, sin, lengths = inputs
        tokens = math.prod(q.shape[: q.dim() // 2])
        rows = _positions(lengths.tolist(), tokens, len(cos)) if self.table_format == 1 else slice(tokens)
        # The all-float16 kernel rounds each product and their sum; the others round once.
        dtype = F16 if cos.dtype == F16 else F32
        pairs = (self.chunks // 2, 2, cos.shape[1] // self.chunks)
        cos, sin = (table[rows].to(dtype).view(tokens, 1, *pairs) for table in (cos, sin))
        for tensor, output in zip((q, k), outputs, strict=True):
            x = tensor.to(dtype).view(tokens, -1, *pairs)
            turned = torch.stack([-x[..., 1, :], x[..., 0, :]], -2)
            output.copy_((x * cos).add_(turned.mul_(sin)).view(output.shape))


def _positions(lengths: list[int], tokens: int, table_rows: int) -> torch.Tensor:
    require_unchecked(
        min(lengths) >= 0 and sum(lengths) == tokens,
        f"with cosFormat 1, seqLen must hold lengths that sum to the {tokens} tokens; got {lengths}",
    )
    require_unchecked(
        max(lengths) <= table_rows,
        f"with cosFormat 1, cos and sin need a row for each of {max(lengths)} positions; they have {table_rows}",
    )
    return torch.cat([torch.arange(length) for length in lengths])
