"""The op table. Each op is one class; listing it here makes it part of the spec language."""

from __future__ import annotations

from .contract.op import Op
from .creation import Arange, Constant
from .elementwise.activations import Elu, Gelu, Hardsigmoid, Hardswish, LeakyRelu, Silu, Softplus
from .elementwise.arithmetic import Add, Cast, Clip, Div, Maximum, Minimum, Mul, Pow, Sub, Where
from .elementwise.logic import (
    Equal,
    Greater,
    GreaterEqual,
    Less,
    LessEqual,
    LogicalAnd,
    LogicalNot,
    LogicalOr,
    LogicalXor,
    NotEqual,
)
from .elementwise.steps import Ceil, Floor, Mod, Round, Sign
from .elementwise.unary import Abs, Cos, Erf, Exp, Log, Neg, Relu, Rsqrt, Sigmoid, Sin, Sqrt, Tanh
from .indexing import Gather, TakeAlong
from .movement import Concat, Expand, Flatten, Identity, Reshape, Slice, Split, Transpose
from .norms import BatchNorm, GroupNorm, LayerNorm, RmsNorm
from .padding import Pad
from .products import Linear, Matmul
from .quantized.attention import Int8Attention
from .quantized.experts import ExpertDynamicLinear, ExpertWeightOnlyLinear
from .quantized.linears import DynamicLinear, StaticLinear
from .quantized.quantizers import Dequantize, Quantize, QuantizePerToken
from .quantized.weight_only import WeightOnlyLinear
from .reductions import Argmax, Argmin, Cumsum, LogSoftmax, Max, Mean, Min, Softmax, Sum
from .selection import TopK
from .spatial.convolutions import Conv1d, ConvTranspose2d
from .spatial.resampling import AdaptiveAvgPool2d, AdaptiveMaxPool2d, Resize
from .spatial.windows import AvgPool2d, Conv2d, MaxPool2d
from .transformer.attention import Attention, Sdpa
from .transformer.delta_rule import GatedDeltaRule
from .transformer.experts import ExpertLinear, ExpertSum
from .transformer.latent import LatentAttention, LatentWrite
from .transformer.paged import CacheWrite, ExtendAttention, PagedAttention
from .transformer.recurrent import CausalConv
from .transformer.rope import Rope
from .transformer.routing import Route

__all__ = [
    "OPS", "Abs", "AdaptiveAvgPool2d", "AdaptiveMaxPool2d", "Add", "Arange", "Argmax", "Argmin", "Attention",
    "AvgPool2d", "BatchNorm", "CacheWrite", "Cast", "CausalConv", "Ceil", "Clip", "Concat", "Constant", "Conv1d",
    "Conv2d", "ConvTranspose2d", "Cos", "Cumsum", "Dequantize", "Div", "DynamicLinear", "Elu", "Equal", "Erf", "Exp",
    "Expand", "ExpertDynamicLinear", "ExpertLinear", "ExpertSum", "ExpertWeightOnlyLinear", "ExtendAttention",
    "Flatten", "Floor", "GatedDeltaRule", "Gather", "Gelu", "Greater", "GreaterEqual", "GroupNorm", "Hardsigmoid",
    "Hardswish", "Identity", "Int8Attention", "LatentAttention", "LatentWrite", "LayerNorm", "LeakyRelu", "Less",
    "LessEqual", "Linear", "Log", "LogSoftmax", "LogicalAnd", "LogicalNot", "LogicalOr", "LogicalXor", "Matmul", "Max",
    "MaxPool2d", "Maximum", "Mean", "Min", "Minimum", "Mod", "Mul", "Neg", "NotEqual", "Op", "Pad", "PagedAttention",
    "Pow", "Quantize", "QuantizePerToken", "Relu", "Reshape", "Resize", "RmsNorm", "Rope", "Round", "Route", "Rsqrt",
    "Sdpa", "Sigmoid", "Sign", "Silu", "Sin", "Slice", "Softmax", "Softplus", "Split", "Sqrt", "StaticLinear", "Sub",
    "Sum", "TakeAlong", "Tanh", "TopK", "Transpose", "WeightOnlyLinear", "Where",
]  # fmt: skip

OPS: dict[str, type[Op]] = {op.name: op for op in (globals()[name] for name in __all__ if name not in ("OPS", "Op"))}
