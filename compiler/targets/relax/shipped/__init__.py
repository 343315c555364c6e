"""Kernels for TVM Relax, and a builder that strings them into a module. It needs only tvm and numpy.

Each package imports only those before it: formulas, codegen, building, ops, products, and then any one of the rest.
"""

# ruff: noqa: F401 (every import is for `model.py` to use)

from .attention.contiguous import attention, sdpa
from .attention.decoding import paged_attention
from .attention.extending import extend_attention, latent_attention
from .attention.int8 import int8_attention
from .attention.paging import write_cache
from .building.library import export, load
from .building.lowering import compile_module
from .building.module import Module, Tensor
from .codegen.machine import Machine
from .convolution.conv2d import BatchNorm, conv2d
from .formulas.scalars import Clip
from .formulas.shapes import larger, smaller
from .ops.elementwise import apply, arange, cast, clip, full
from .ops.images import transpose
from .ops.movement import concat, expand, flatten, gather, halves, pad, reshape, split, take_along, take_range
from .ops.pooling import Pool, pool2d
from .ops.reductions import argmax, batch_norm, layer_norm, log_softmax, reduce, rms_norm, softmax
from .ops.rope import rope
from .ops.topk import topk
from .products.experts import expert_linear, expert_sum
from .products.linear import Head, gated_linear, linear, matmul
from .quantized.layers import dynamic_linear, static_linear, weight_only_linear
