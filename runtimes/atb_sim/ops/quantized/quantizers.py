"""The operations between floats and int8: three forms of Elewise, and DynamicQuant. Each rounds in its own way."""

import torch

from ...descriptors import BF16, F16, F32, HALVES, I8, Descriptor
from ...errors import require
from ..base import Descriptors, Op, Tensors, require_dtype, require_one_dtype
from .integers import saturated

_LONGEST_ROW = {F16: 26624, BF16: 7552}


def _check_channels(x: Descriptor, scale: Descriptor, offset: Descriptor) -> None:
    require_dtype(offset, (I8,), "the offset")
    require(offset.shape == scale.shape, f"the offset must have the scale's shape; got {offset} and {scale}")
    require(x.count % scale.count == 0, f"the scale must repeat a whole number of times along x; got {scale} for {x}")


class QuantPerChannel(Op):
    """Whatever x's dtype is, the quotient and its sum with the offset are rounded to float16."""

    input_count = 3

    def infer(self, inputs: Descriptors) -> Descriptors:
        x, scale, offset = inputs
        require_dtype(x, HALVES, "for ELEWISE_QUANT_PER_CHANNEL, x")
        require_one_dtype([x, scale], "x and the scale")
        _check_channels(x, scale, offset)
        return [Descriptor(x.shape, I8)]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        scale, offset = (each.view(-1).float() for each in inputs[1:])
        x = inputs[0].view(-1, len(scale)).float()
        quotient = x / scale if len(scale) > 1 else x * _in_float16_if(inputs[0], 1 / scale)
        outputs[0].copy_(saturated((quotient.half().float() + offset).half()).view(outputs[0].shape))


class DequantPerChannel(Op):
    """Unlike the products, it subtracts its offset."""

    input_count = 3

    def infer(self, inputs: Descriptors) -> Descriptors:
        x, scale, offset = inputs
        require_dtype(x, (I8,), "for ELEWISE_DEQUANT_PER_CHANNEL, x")
        require_dtype(scale, (F16,), "the scale")
        _check_channels(x, scale, offset)
        return [Descriptor(x.shape, F16)]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        scale, offset = (each.view(-1).float() for each in inputs[1:])
        outputs[0].copy_(((inputs[0].view(-1, len(scale)).float() - offset) * scale).view(outputs[0].shape))


def _in_float16_if(x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    """A float16 kernel holds its factor in float16."""
    return factor.half().float() if x.dtype == F16 else factor


def row_scales(x: Descriptor) -> Descriptor:
    require(x.rank >= 2, f"x must have rank 2 or more, as each row gets a scale; got {x}")
    return Descriptor(x.shape[:-1], F32)


def quantise_rows(x: torch.Tensor, outputs: Tensors) -> None:
    """In float32, with ties to even. A row of zeros gives zeros and the scale 0."""
    largest = x.abs().amax(-1, keepdim=True)
    outputs[0].copy_((x * (127 / largest)).round_().nan_to_num_(0).clamp_(-128, 127))
    outputs[1].copy_(largest[..., 0] / 127)


class DynamicQuant(Op):
    output_count = 2

    def infer(self, inputs: Descriptors) -> Descriptors:
        (x,) = inputs
        require_dtype(x, HALVES, "x")
        return [Descriptor(x.shape, I8), row_scales(x)]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        quantise_rows(inputs[0].float(), outputs)


class ElewiseDynamicQuant(DynamicQuant):
    """The product is rounded to float16, and ties go away from zero."""

    def infer(self, inputs: Descriptors) -> Descriptors:
        results, (x,) = super().infer(inputs), inputs
        longest = _LONGEST_ROW[x.dtype]
        require(x.shape[-1] <= longest, f"for ELEWISE_DYNAMIC_QUANT, the last axis is at most {longest}; got {x}")
        return results

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        x = inputs[0].float()
        largest = x.abs().amax(-1, keepdim=True)
        scaled = (x * _in_float16_if(inputs[0], 127 / largest)).half().float()
        outputs[0].copy_((scaled + 0.5 * scaled.sign()).trunc_().nan_to_num_(0).clamp_(-128, 127))
        outputs[1].copy_(largest[..., 0] / 127)
