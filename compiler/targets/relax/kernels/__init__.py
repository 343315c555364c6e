"""Kernels for TVM Relax, and a builder that strings them into a module. It needs only tvm and numpy."""

from .attention import attention, sdpa
from .convolution import BatchNorm, conv2d
from .elementwise import apply, arange, cast, clip, full
from .images import transpose
from .library import export, load
from .linear import Head, gated_linear, linear, matmul
from .lowering import compile_module
from .machine import Machine
from .module import Module
from .movement import concat, expand, flatten, gather, halves, pad, reshape, split, take_along, take_range
from .paging import paged_attention, write_cache
from .pooling import Pool, pool2d
from .reductions import argmax, batch_norm, layer_norm, log_softmax, reduce, rms_norm, softmax
from .rope import rope
from .scalars import Clip
from .shapes import larger, smaller
from .tensor import Tensor

__all__ = [
    "BatchNorm",
    "Clip",
    "Head",
    "Machine",
    "Module",
    "Pool",
    "Tensor",
    "apply",
    "arange",
    "argmax",
    "attention",
    "batch_norm",
    "cast",
    "clip",
    "compile_module",
    "concat",
    "conv2d",
    "expand",
    "export",
    "flatten",
    "full",
    "gated_linear",
    "gather",
    "halves",
    "larger",
    "layer_norm",
    "linear",
    "load",
    "log_softmax",
    "matmul",
    "pad",
    "paged_attention",
    "pool2d",
    "reduce",
    "reshape",
    "rms_norm",
    "rope",
    "sdpa",
    "smaller",
    "softmax",
    "split",
    "take_along",
    "take_range",
    "transpose",
    "write_cache",
]
