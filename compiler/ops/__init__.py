"""The op table. Each op is one class; listing it here makes it part of the spec language."""

from __future__ import annotations

from .activations import Elu, Gelu, Hardsigmoid, Hardswish, LeakyRelu, Silu, Softplus
from .attention import Attention, Sdpa
from .base import Op
from .borders import Pad
from .convolutions import Conv1d, ConvTranspose2d
from .creation import Arange, Constant
from .elementwise import Add, Cast, Clip, Div, Maximum, Minimum, Mul, Pow, Sub, Where
from .indexing import Gather, TakeAlong
from .logic import (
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
from .movement import Concat, Expand, Flatten, Identity, Reshape, Slice, Split, Transpose
from .norms import BatchNorm, GroupNorm, LayerNorm, RmsNorm
from .paged import CacheWrite, PagedAttention
from .products import Linear, Matmul
from .reductions import Argmax, Argmin, Cumsum, LogSoftmax, Max, Mean, Min, Softmax, Sum
from .resampling import AdaptiveAvgPool2d, AdaptiveMaxPool2d, Resize
from .rope import Rope
from .spatial import AvgPool2d, Conv2d, MaxPool2d
from .steps import Ceil, Floor, Mod, Round, Sign
from .unary import Abs, Cos, Erf, Exp, Log, Neg, Relu, Rsqrt, Sigmoid, Sin, Sqrt, Tanh

__all__ = [
    "OPS", "Abs", "AdaptiveAvgPool2d", "AdaptiveMaxPool2d", "Add", "Arange", "Argmax", "Argmin", "Attention",
    "AvgPool2d", "BatchNorm", "CacheWrite", "Cast", "Ceil", "Clip", "Concat", "Constant", "Conv1d", "Conv2d",
    "ConvTranspose2d", "Cos", "Cumsum", "Div", "Elu", "Equal", "Erf", "Exp", "Expand", "Flatten", "Floor", "Gather",
    "Gelu", "Greater", "GreaterEqual", "GroupNorm", "Hardsigmoid", "Hardswish", "Identity", "LayerNorm", "LeakyRelu",
    "Less", "LessEqual", "Linear", "Log", "LogSoftmax", "LogicalAnd", "LogicalNot", "LogicalOr", "LogicalXor", "Matmul",
    "Max", "MaxPool2d", "Maximum", "Mean", "Min", "Minimum", "Mod", "Mul", "Neg", "NotEqual", "Op", "Pad",
    "PagedAttention", "Pow", "Relu", "Reshape", "Resize", "RmsNorm", "Rope", "Round", "Rsqrt", "Sdpa", "Sigmoid",
    "Sign", "Silu", "Sin", "Slice", "Softmax", "Softplus", "Split", "Sqrt", "Sub", "Sum", "TakeAlong", "Tanh",
    "Transpose", "Where",
]  # fmt: skip

OPS: dict[str, type[Op]] = {op.name: op for op in (globals()[name] for name in __all__ if name not in ("OPS", "Op"))}
