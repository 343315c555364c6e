"""The quantised ops in ONNX's terms. `shipped/quantized.py` writes the nodes, since they depend on the weights."""

from __future__ import annotations

from ... import dims, ops
from ...builder import Builder, Values
from ...dtypes import F32, F64, I8, I32, DType
from ...ir import Node, TensorType, Value, literal
from ...ops.transformer.experts import in_tiles, times_matrices
from ...passes import node_pass


class QuantizeLinear(ops.Op):
    """`quantize` of float32, with a scalar scale."""

    name, operands = "quantize_linear", ("x", "scale", "offset?")

    def infer(self, x: TensorType, *_: TensorType) -> TensorType:
        return TensorType(I8, x.shape)


class DequantizeLinear(ops.Op):
    """`dequantize` to float32. The scale is a scalar, or runs along the columns of a matrix."""

    name, operands = "dequantize_linear", ("q", "scale", "offset")

    def infer(self, q: TensorType, *_: TensorType) -> TensorType:
        return TensorType(F32, q.shape)


class IntegerProduct(ops.Op):
    """`q @ weight.T` in int32. With `owners`, each matrix of `q` is multiplied by that one of a stack of weights."""

    name, operands = "integer_product", ("q", "weight", "owners?")

    def infer(self, q: TensorType, weight: TensorType, *_: TensorType) -> TensorType:
        return TensorType(I32, (*q.shape[:-1], weight.shape[-2]))


class DequantizedWeight(ops.Op):
    """The float32 matrix `[N, K]` that `weight_only_linear` multiplies by."""

    name, operands = "dequantized_weight", ("weight", "scale", "zero")
    bits: int

    def infer(self, weight: TensorType, *_: TensorType) -> TensorType:
        return TensorType(F32, (weight.shape[0], weight.shape[1] * (8 // self.bits)))


SHIPPED_OPS = (QuantizeLinear, DequantizeLinear, IntegerProduct, DequantizedWeight)


def needs_float64(node: Node) -> bool:
    """QuantizeLinear and DequantizeLinear have none, so such a node is decomposed."""
    kinds = (ops.Quantize, ops.QuantizePerToken, ops.Dequantize, ops.WeightOnlyLinear, ops.ExpertWeightOnlyLinear)
    return isinstance(node.op, kinds) and any(value.dtype is F64 for value in (*node.inputs, *node.outputs))


@node_pass
def expand_quantized_ops(b: Builder, node: Node) -> Values | None:
    op, inputs, dtype = node.op, node.inputs, node.outputs[0].dtype
    match op:
        case ops.StaticLinear():
            q, weight, scale, *bias = inputs
            sums = b(IntegerProduct(), q, weight)
            return _scaled(b, b(ops.Add(), sums, *bias) if bias else sums, [scale], [], dtype)
        case ops.DynamicLinear():
            q, token_scale, weight, scale, *bias = inputs
            scales = [scale, b.reshape(token_scale, *token_scale.shape, 1)]
            return _scaled(b, b(IntegerProduct(), q, weight), scales, bias, dtype)
        case ops.ExpertDynamicLinear():
            return _expert_dynamic_linear(b, dtype, *inputs)
        case ops.Quantize():
            return _quantize(b, *inputs)
        case ops.QuantizePerToken():
            return _quantize_per_token(b, op, *inputs)
        case ops.Dequantize():
            return b.cast(_dequantize(b, *inputs), dtype)
        case ops.WeightOnlyLinear():
            return b.cast(_weight_only_linear(b, op.bits, *inputs), dtype)
        case ops.ExpertWeightOnlyLinear():
            return _expert_weight_only_linear(b, op.bits, *inputs)
    return None


def _scaled(b: Builder, y: Value, scales: list[Value], biases: list[Value], dtype: DType) -> Value:
    y = b.cast(y, dtype.wide)
    for scale in scales:
        y = b(ops.Mul(), y, b.cast(scale, y.dtype))
    for bias in biases:
        y = b(ops.Add(), y, b.widen(bias))
    return b.cast(y, dtype)


def _rounded(b: Builder, steps: Value) -> Value:
    return b(QuantizeLinear(), steps, literal(1, F32))


def _quantize(b: Builder, x: Value, scale: Value, *offset: Value) -> Value:
    """onnxruntime's QuantizeLinear along the last axis is about 25 times slower than Div and Add."""
    x, scale = b.widen(x), b.widen(scale)
    if scale.type.numel == 1:
        return b(QuantizeLinear(), x, *(b.reshape(each) for each in (scale, *offset)))
    steps = b(ops.Div(), x, scale)
    return _rounded(b, b(ops.Add(), steps, b.cast(offset[0], F32)) if offset else steps)


def _quantize_per_token(b: Builder, op: ops.QuantizePerToken, x: Value) -> list[Value]:
    wide = b.widen(x)
    peak = b(ops.Max(axes=(-1,), keepdims=True), b(ops.Abs(), wide))
    shares = b(ops.Div(), wide, b(ops.Where(), b(ops.Greater(), peak, 0), peak, 1))
    return [_rounded(b, b(ops.Mul(), shares, op.levels)), b.reshape(b(ops.Div(), peak, op.levels), *x.shape[:-1])]


def _dequantize(b: Builder, q: Value, scale: Value, offset: Value | None = None) -> Value:
    """Without a zero point, onnxruntime gives it the scalar one of a QuantizeLinear before it, and then fails."""
    offset = offset or b(ops.Expand(shape=scale.shape), literal(0, I8))
    if (width := scale.type.numel) == 1:
        return b(DequantizeLinear(), q, *(b.reshape(each) for each in (b.widen(scale), offset)))
    rows = b.reshape(q, dims.product(q.shape[: -scale.rank]), width)
    steps = (b.reshape(each, width) for each in (b.widen(scale), offset))
    return b.reshape(b(DequantizeLinear(), rows, *steps), *q.shape)


def _weight_only_linear(
    b: Builder, bits: int, x: Value, weight: Value, scale: Value, zero: Value, *bias: Value
) -> Value:
    """It must be a Gemm. onnxruntime fuses DequantizeLinear and MatMul into a kernel that quantises `x` too."""
    rows = b.reshape(b.widen(x), dims.product(x.shape[:-1]), x.shape[-1])
    matrix = b(DequantizedWeight(bits=bits), weight, b.widen(scale), zero)
    return b.reshape(b(ops.Linear(), rows, matrix, *map(b.widen, bias)), *x.shape[:-1], weight.shape[0])


def _expert_dynamic_linear(
    b: Builder, dtype: DType, q: Value, token_scale: Value, weight: Value, scale: Value, ids: Value, *bias: Value
) -> Value:
    sums = in_tiles(b, q, ids, weight.shape[0], lambda tiles, owners: b(IntegerProduct(), tiles, weight, owners))
    scales = [b(ops.Gather(), scale, ids), b.reshape(token_scale, *(*token_scale.shape, 1, 1)[:3])]
    return _scaled(b, sums, scales, [b(ops.Gather(), each, ids) for each in bias], dtype)


def _expert_weight_only_linear(
    b: Builder, bits: int, x: Value, weight: Value, scale: Value, zero: Value, ids: Value, *bias: Value
) -> Value:
    """Only the matrices of the chosen experts become floats."""

    def product(tiles: Value, owners: Value) -> Value:
        count, rows = owners.shape[0], weight.shape[1]
        own = [b.reshape(b(ops.Gather(), each, owners), count * rows, each.shape[2]) for each in (weight, scale, zero)]
        matrices = b(DequantizedWeight(bits=bits), own[0], b.widen(own[1]), own[2])
        return times_matrices(b, tiles, b.reshape(matrices, count, rows, x.shape[-1]))

    y = in_tiles(b, x, ids, weight.shape[0], product)
    return _scaled(b, y, [], [b(ops.Gather(), each, ids) for each in bias], x.dtype)
