"""Writes the quantised ops as ONNX's standard ones. It is the same for every model.

A stored weight goes into the file in the form that its operator reads, and is never larger than in the spec. A weight
that the model computes gets nodes that make that form. Each form gives the op's own result in onnxruntime, also with
its default optimisations and on a CPU without VNNI.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable

import numpy as np
from builder import Tensor, literal, op
from onnx import TensorProto


def _once_for_a_tensor(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A stored weight that several nodes read is in the file once."""
    made = weakref.WeakKeyDictionary[Tensor, Tensor]()

    @functools.wraps(convert)
    def converted(x: Tensor) -> Tensor:
        if x.array is None:
            return convert(x)
        if x not in made:
            made[x] = convert(x)
        return made[x]

    return converted


def _reshaped(x: Tensor, *shape: int) -> Tensor:
    reshaped: Tensor = op.Reshape(x, list(shape))
    return reshaped


def _stored_scalar(x: Tensor) -> int | None:
    """The value of a stored tensor of one element, which the graph may have reshaped."""
    stored = x.node.inputs[0].array if x.node and x.node.op_type == "Reshape" else x.array
    return None if stored is None else int(stored.item())


def quantize_linear(x: Tensor, scale: Tensor, offset: Tensor | None = None) -> Tensor:
    """QuantizeLinear adds its zero point after it rounds. At a tie, only an even one gives the same as before."""
    result: Tensor
    if offset is None or (_stored_scalar(offset) in range(-128, 128, 2)):
        result = op.QuantizeLinear(x, scale, offset or literal(0, "int8"))
    else:
        steps = op.Add(op.Div(x, scale), op.Cast(offset, to=TensorProto.FLOAT))
        result = quantize_linear(steps, literal(1, "float32"))
    return result


def dequantize_linear(q: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    """The Sum of one tensor hides the node from its readers.

    onnxruntime would take them for the parts of an int8 model, and would quantise their float weights.
    """
    result: Tensor = op.Sum(op.DequantizeLinear(q, scale, offset))
    return result


def _unsigned(x: Tensor) -> Tensor:
    """`x + 128`"""
    result: Tensor = op.Cast(op.Add(op.Cast(x, to=TensorProto.INT32), literal(128, "int32")), to=TensorProto.UINT8)
    return result


@_once_for_a_tensor
def _unsigned_columns(weight: Tensor) -> Tensor:
    assert weight.array is not None
    return Tensor(weight.name, array=np.ascontiguousarray(weight.array.swapaxes(-1, -2)).view("uint8") ^ 128)


def integer_product(q: Tensor, weight: Tensor, owners: Tensor | None = None) -> Tensor:
    """Both factors are uint8, with a zero point of 128.

    On x86 without VNNI, onnxruntime's kernel for uint8 by int8 saturates, and the one for int8 by int8 is slow.
    """
    if weight.array is not None:
        columns = op.Gather(_unsigned_columns(weight), owners) if owners else _unsigned_columns(weight)
    elif owners:
        columns = op.Transpose(_unsigned(op.Gather(weight, owners)), perm=[0, 2, 1])
    else:
        columns = op.Transpose(_unsigned(weight), perm=[1, 0])
    middle = literal(128, "uint8")
    result: Tensor = op.MatMulInteger(_unsigned(q), columns, middle, middle)
    return result


def _unpacked(weight: Tensor) -> Tensor:
    """The two int8 values of each byte, from a table. A negative index counts from its end, as two's complement does.

    onnxruntime computes at load whatever depends on weights alone, but for DequantizeLinear. So that comes first.
    """
    every = np.arange(256, dtype="uint8").view("int8")
    indices = op.Cast(op.DequantizeLinear(weight, literal(1, "float32"), literal(0, "int8")), to=TensorProto.INT32)
    result: Tensor = op.Gather(Tensor("nibbles", array=np.stack([every << 4 >> 4, every >> 4], 1)), indices)
    return result


@_once_for_a_tensor
def _bytes_as_int4(weight: Tensor) -> Tensor:
    """ONNX packs its INT4 as the op does."""
    assert weight.array is not None
    rows, width = weight.array.shape
    return Tensor(weight.name, array=weight.array, packed={"dtype": "int4", "shape": (rows, 2 * width)})


@_once_for_a_tensor
def _values_as_int4(zero: Tensor) -> Tensor:
    assert zero.array is not None
    shape = zero.array.shape if zero.array.shape[1] > 1 else zero.array.shape[:1]
    nibbles = np.pad(zero.array.ravel().view("uint8") & 15, (0, zero.array.size % 2))
    return Tensor(zero.name, array=nibbles[::2] | nibbles[1::2] << 4, packed={"dtype": "int4", "shape": shape})


def dequantized_weight(
    weight: Tensor, scale: Tensor, zero: Tensor, *, bits: int, columns: int, groups: int, blocks: bool = False
) -> Tensor:
    """With `blocks`, the opset has INT4 and a scale for each block. Without, each group is a row with its own scale."""
    zeros = [] if weight.array is not None and zero.array is not None and not zero.array.any() else [zero]
    fits = zero.array is not None and zero.array.min() >= -8 and zero.array.max() <= 7
    if blocks and bits == 4 and weight.array is not None and fits:
        weight, zeros = _bytes_as_int4(weight), [*map(_values_as_int4, zeros)]
    else:
        blocks &= bits == 8
        if bits == 4 or (groups > 1 and not blocks):
            weight = _reshaped(_unpacked(weight) if bits == 4 else weight, -1, columns // groups)
        if groups == 1 or not blocks:
            zeros = [_reshaped(each, -1) for each in zeros]
    if groups > 1 and blocks:
        whole: Tensor = op.DequantizeLinear(weight, scale, *zeros, axis=1, block_size=columns // groups)
        return whole
    rows: Tensor = op.DequantizeLinear(weight, _reshaped(scale, -1), *zeros, axis=0)
    return rows if groups == 1 else _reshaped(rows, -1, columns)
