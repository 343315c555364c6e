"""Linear: a product of floats, accumulated in float32, or an exact product of int8 that is then scaled."""

import torch

from ..descriptors import F16, F32, FLOATS, HALVES, I8, I32, I64, Descriptor
from ..errors import NotSimulatedError, require
from .base import Descriptors, Op, Tensors, require_dtype, require_one_dtype, require_rank
from .params import DTYPES, UNDEFINED_DTYPE, Params
from .quantized.integers import integer_product, scale_values

# The weight is widened one panel of output columns at a time, so no float32 copy of it ever exists.
_PANEL_ELEMENTS = 1 << 20
_MIN_PANEL_COLUMNS = 256


class Linear(Op):
    def __init__(self, params: Params) -> None:
        self.transpose_x = params.flag("transposeA", False)
        self.transpose_weight = params.flag("transposeB", True)
        self.has_bias = params.flag("hasBias", True)
        self.accumulates = params.flag("enAccum", False)
        require(not (self.accumulates and self.has_bias), "enAccum needs hasBias false, and hasBias is true by default")
        out_dtype = params.dtype("outDataType")
        require(
            out_dtype in (UNDEFINED_DTYPE, "ACL_FLOAT16", "ACL_BF16"),
            f"outDataType must be unset, ACL_FLOAT16 or ACL_BF16, not {out_dtype}",
        )
        self.dequantises_to = DTYPES.get(out_dtype)
        if self.accumulates and self.dequantises_to:
            raise NotSimulatedError("enAccum with outDataType")
        self.input_count = 2 + (self.has_bias or self.accumulates) + bool(self.dequantises_to)

    def infer(self, inputs: Descriptors) -> Descriptors:
        x, weight = inputs[:2]
        if self.dequantises_to:
            require_dtype(x, (I8,), "outDataType selects the int8 form and is no output cast, so x")
        else:
            require_dtype(x, HALVES if self.accumulates else FLOATS, "without outDataType, x" if x.dtype == I8 else "x")
        require_one_dtype([x, weight], "x and weight")
        require_rank(x, (2, 3), "x")
        require_rank(weight, (2, 3), "weight")
        if x.dtype == F32:
            require(
                x.rank == weight.rank == 2 and self.transpose_weight and not (self.has_bias or self.transpose_x),
                "float32 needs x and weight of rank 2, hasBias false, transposeA false and transposeB true",
            )
        operands = f"x is {x} and weight is {weight}"
        if weight.rank == 3:
            require(
                x.rank == 3 and x.shape[0] == weight.shape[0],
                f"a rank-3 weight needs a rank-3 x with the same batch size; {operands}",
            )
        elif x.rank == 3 and self.transpose_x:
            require(x.shape[0] == 1, f"with transposeA and a rank-2 weight, x's batch size must be 1; {operands}")
        rows, depth = x.shape[-2:][:: -1 if self.transpose_x else 1]
        weight_depth, columns = weight.shape[-2:][:: -1 if self.transpose_weight else 1]
        layout = "[n, k], as transposeB is true" if self.transpose_weight else "[k, n], as transposeB is false"
        require(depth == weight_depth, f"x and weight must agree on k, where weight is {layout}; {operands}")

        result = Descriptor((*x.shape[:-2], rows, columns), F32 if self.accumulates else self.dequantises_to or x.dtype)
        shapes = [[weight.shape[0], columns]] if weight.rank == 3 else [[columns], [1, columns]]
        if self.dequantises_to:
            scale = inputs[-1]
            if self.dequantises_to == F16:
                require_dtype(scale, (I64,), "for ACL_FLOAT16, deqScale holds the bits of a float32, and")
            else:
                require_dtype(scale, (F32,), "for ACL_BF16, deqScale")
            require(
                list(scale.shape) in shapes, f"deqScale must have shape {' or '.join(map(str, shapes))}; got {scale}"
            )
        if self.has_bias:
            bias = inputs[2]
            require_dtype(bias, (I32,) if self.dequantises_to else (x.dtype, F32), "bias")
            require(list(bias.shape) in shapes, f"bias must have shape {' or '.join(map(str, shapes))}; got {bias}")
        if self.accumulates:
            total = inputs[2]
            require_dtype(total, (F32,), "the accumulator")
            require(
                total.rank <= 3 and total.shape[-2:] == result.shape[-2:] and total.count == result.count,
                f"the accumulator must have the output's shape, {list(result.shape)}; got {total}",
            )
        return [result]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        x = inputs[0].mT if self.transpose_x else inputs[0]
        weight = inputs[1].mT if self.transpose_weight else inputs[1]
        (output,) = outputs
        if self.dequantises_to:
            *bias, scale = (each.unsqueeze(1) if weight.dim() == 3 else each for each in inputs[2:])
            output.copy_(sum(bias, integer_product(x, weight)).float() * scale_values(scale))
            return
        x = x.float()
        addend: torch.Tensor | None = None
        if self.accumulates:
            addend = inputs[2].view(output.shape)
        elif self.has_bias:
            addend = inputs[2].unsqueeze(1) if weight.dim() == 3 else inputs[2]

        columns = weight.shape[-1]
        step = max(_MIN_PANEL_COLUMNS, _PANEL_ELEMENTS * columns // weight.numel())
        for start in range(0, columns, step):
            panel = slice(start, start + step)
            product = x @ weight[..., panel].float()
            if addend is not None and addend.dtype == F32:
                product += addend[..., panel]
            output[..., panel] = product
        if addend is not None and addend.dtype != F32:
            output += addend  # a separate kernel, so a second rounding

    def may_overwrite(self, input_position: int, output_position: int) -> bool:
        return self.accumulates and input_position == 2
