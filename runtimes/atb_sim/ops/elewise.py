"""The Elewise operation, and the pointwise kernel that Activation shares with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ..descriptors import BF16, F16, F32, FLOATS, HALVES, I8, I32, I64, Descriptor, dtype_name
from ..errors import AtbRefusalError, NotSimulatedError, require
from .base import Descriptors, Op, Tensors, broadcast, require_dtype, require_one_dtype
from .params import DTYPES, UNDEFINED_DTYPE, Params
from .quantized.quantizers import DequantPerChannel, ElewiseDynamicQuant, QuantPerChannel


@dataclass
class Pointwise(Op):
    """A function of one or two broadcast operands. Floats are computed in float32 and rounded once."""

    name: str
    function: Callable[..., torch.Tensor]
    dtypes: Sequence[torch.dtype]
    input_count: int = 1
    result_dtype: torch.dtype | None = None

    works_in_place = True

    def infer(self, inputs: Descriptors) -> Descriptors:
        x = inputs[0]
        require_dtype(x, self.dtypes, f"for {self.name}, x")
        require_one_dtype(inputs, f"for {self.name}, x and y")
        return [Descriptor(broadcast(x, inputs[-1], f"for {self.name}, x and y"), self.result_dtype or x.dtype)]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        outputs[0].copy_(self.function(*(item.float() if item.is_floating_point() else item for item in inputs)))


_POINTWISE = {
    op.name: op
    for op in (
        Pointwise("ELEWISE_ADD", torch.add, (*FLOATS, I32, I64), 2),
        Pointwise("ELEWISE_SUB", torch.sub, (*HALVES, I64), 2),
        Pointwise("ELEWISE_MUL", torch.mul, HALVES, 2),
        Pointwise("ELEWISE_REALDIV", torch.div, FLOATS, 2),
        Pointwise("ELEWISE_NEG", torch.neg, HALVES),
        Pointwise("ELEWISE_TANH", torch.tanh, HALVES),
        Pointwise("ELEWISE_COS", torch.cos, FLOATS),
        Pointwise("ELEWISE_SIN", torch.sin, FLOATS),
        Pointwise("ELEWISE_LESS", torch.lt, (*FLOATS, I64), 2, I8),
        Pointwise("ELEWISE_GREATER", torch.gt, (*FLOATS, I64), 2, I8),
        Pointwise("ELEWISE_EQUAL", torch.eq, FLOATS, 2, I8),
        Pointwise("ELEWISE_LOGICAL_AND", torch.logical_and, (I8,), 2),
        Pointwise("ELEWISE_LOGICAL_OR", torch.logical_or, (I8,), 2),
        Pointwise("ELEWISE_LOGICAL_NOT", torch.logical_not, (I8,)),
    )
}
_QUANTISING: dict[str, Op] = {
    "ELEWISE_QUANT_PER_CHANNEL": QuantPerChannel(),
    "ELEWISE_DEQUANT_PER_CHANNEL": DequantPerChannel(),
    "ELEWISE_DYNAMIC_QUANT": ElewiseDynamicQuant(),
}
_CASTS = ({F16, F32}, {BF16, F32}, {I32, I64})


def make_elewise(params: Params) -> Op:
    names = (*_POINTWISE, "ELEWISE_MULS", "ELEWISE_CAST", "ELEWISE_QUANT", *_QUANTISING)
    name = params.required_choice("elewiseType", names)
    factor = params.block("mulsParam").number("varAttr", 0.0)
    target = params.dtype("outTensorType")
    quantisation = params.block("quantParam")
    quantisation.number("inputScale", 1.0)
    quantisation.integer("inputOffset", 0)
    is_asymmetric = quantisation.flag("asymmetric", False)
    require(not (is_asymmetric and name == "ELEWISE_DYNAMIC_QUANT"), f"{name} has no asymmetric form")
    if name == "ELEWISE_QUANT":
        raise NotSimulatedError(f"{name}, whose rounding is not known")
    if name in _QUANTISING:
        return _QUANTISING[name]
    if name == "ELEWISE_MULS":
        return Pointwise(name, lambda x: x * factor, FLOATS)
    return Cast(target) if name == "ELEWISE_CAST" else _POINTWISE[name]


class Cast(Op):
    def __init__(self, target: str) -> None:
        self.target = target

    def infer(self, inputs: Descriptors) -> Descriptors:
        (x,) = inputs
        dtype = {F32: F16, F16: F32}.get(x.dtype) if self.target == UNDEFINED_DTYPE else DTYPES.get(self.target)
        if dtype is None or {x.dtype, dtype} not in _CASTS:
            raise AtbRefusalError(
                "ELEWISE_CAST converts only between float16 and float32, bfloat16 and float32, or int32 and int64; "
                f"got {dtype_name(x.dtype)} with outTensorType {self.target}"
            )
        return [Descriptor(x.shape, dtype)]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        outputs[0].copy_(inputs[0])
