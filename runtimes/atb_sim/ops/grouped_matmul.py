"""GroupedMatmul: each run of rows times the matrix of its expert, in floats or quantised."""

from itertools import pairwise

import torch

from ..descriptors import BF16, F16, F32, HALVES, I8, I32, I64, Descriptor
from ..errors import NotSimulatedError, require, require_unchecked
from .base import Descriptors, Op, Tensors, require_dtype, require_one_dtype, require_rank
from .params import Params
from .quantized.integers import dequantised_product, integer_product
from .quantized.matmuls import MAX_WIDTH

_MAX_EXPERTS = 1024
_KINDS = ("NONE", "W8A8_TOKEN", "W8A16_CHANNEL", "W4A16_CHANNEL")


class GroupedMatmul(Op):
    """Its inputs are the rows, the weight, (the bias), (a scale and one more, if it is quantised) and the totals."""

    def __init__(self, params: Params) -> None:
        self.transpose_weight = params.flag("transposeB", False)
        self.has_bias = params.flag("hasBias", False)
        params.expect_off("quantType", _KINDS, ("W8A8_CHANNEL", "W4A8_GROUP"))
        self.kind = params.raw("quantType", "NONE")
        self.packed = self.kind == "W4A16_CHANNEL"
        self.asks_for_bfloat16 = params.dtype("outDataType") == "ACL_BF16"
        self.input_count = 3 + self.has_bias + 2 * (self.kind != "NONE")

    def infer(self, inputs: Descriptors) -> Descriptors:
        rows, weight, totals = inputs[0], inputs[1], inputs[-1]
        require_dtype(rows, (I8,) if self.kind == "W8A8_TOKEN" else HALVES, f"for quantType {self.kind}, the rows")
        if self.kind == "NONE":
            require_one_dtype([rows, weight], "the rows and the weight")
        else:
            require_dtype(weight, (I8,), f"for quantType {self.kind}, the weight")
        if self.asks_for_bfloat16 and rows.dtype == F16:
            raise NotSimulatedError("a bfloat16 result of float16 rows")
        require_rank(rows, (2,), "the rows")
        require_rank(weight, (3,), "the weight")
        experts = weight.shape[0]
        depth, columns = (weight.shape[1], weight.shape[2] << self.packed)[:: -1 if self.transpose_weight else 1]
        layout = "[E, n, k], as transposeB is true" if self.transpose_weight else "[E, k, n], as transposeB is false"
        require(
            rows.shape[1] == depth,
            f"the rows and the weight must agree on k, where the weight is {layout}"
            f"{', with its last axis packed' if self.packed else ''}; got {rows} and {weight}",
        )
        require(experts <= _MAX_EXPERTS, f"there may be at most {_MAX_EXPERTS} experts; the weight is {weight}")
        require(
            max(depth, weight.shape[-1]) <= MAX_WIDTH,
            f"a last axis holds at most {MAX_WIDTH} elements; got {rows} and {weight}",
        )
        require_dtype(totals, (I64,), "the running totals")
        require(
            totals.shape == (experts,), f"there must be a running total for each of {experts} experts; got {totals}"
        )
        if self.has_bias:
            bias = Descriptor((experts, columns), {BF16: F32, F16: F16, I8: I32}[rows.dtype])
            require(inputs[2] == bias, f"for rows of {rows}, the bias must be {bias}; got {inputs[2]}")
        result = Descriptor((rows.shape[0], columns), BF16 if self.asks_for_bfloat16 or rows.dtype == BF16 else F16)
        if self.kind != "NONE":
            self._check_factors(rows, result, experts, *inputs[-3:-1])
        return [result]

    def _check_factors(
        self, rows: Descriptor, result: Descriptor, experts: int, scale: Descriptor, other: Descriptor
    ) -> None:
        (count, depth), columns = rows.shape, result.shape[1]
        if self.kind == "W8A8_TOKEN":
            wanted = Descriptor((experts, columns), BF16 if result.dtype == BF16 else F32)
            require(scale == wanted, f"for a result of {result}, the scale must be {wanted}; got {scale}")
            require(other == Descriptor((count,), F32), f"the token scale must be float32 [{count}]; got {other}")
            return
        require_one_dtype([rows, scale, other], "the rows, the scale and the offset")
        grouped = self.packed and scale.rank == 3 and depth % scale.shape[1] == 0
        require(
            scale.shape == other.shape and (scale.shape[::2] if grouped else scale.shape) == (experts, columns),
            f"the scale and the offset must both be [{experts}, {columns}]"
            f"{f' or [{experts}, G, {columns}], where G divides k' if self.packed else ''}; got {scale} and {other}",
        )

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        edges, (output,) = [0, *inputs[-1].tolist()], outputs
        require_unchecked(
            edges == sorted(edges) and edges[-1] <= len(output),
            f"the last input must be running totals, not counts, that end within the {len(output)} rows; "
            f"got {edges[1:]}",
        )
        if self.packed and inputs[-2].dim() == 3:
            require_unchecked(not inputs[-2].any(), "weights in groups must be symmetric, so every offset must be 0")
        for expert, (start, stop) in enumerate(pairwise(edges)):  # rows past the last total stay unwritten
            if start < stop:
                output[start:stop] = self._product(inputs, expert, slice(start, stop))

    def _product(self, inputs: Tensors, expert: int, run: slice) -> torch.Tensor:
        """In float32, with the bias."""
        rows, weight, bias = inputs[0][run], inputs[1][expert], [inputs[2][expert]] if self.has_bias else []
        matrix = weight.T if self.transpose_weight else weight
        if self.kind == "NONE":
            return sum(bias, rows.float() @ matrix.float())
        if self.kind == "W8A8_TOKEN":
            return sum(bias, integer_product(rows, matrix)).float() * inputs[-3][expert] * inputs[-2][run, None]
        scale, offset = (each[expert].view(-1, each.shape[-1]) for each in inputs[-3:-1])
        size = rows.shape[1] // len(scale)
        return sum(bias, dequantised_product(rows, weight, scale, offset, size, self.transpose_weight, self.packed))
