"""The wrappers of CANN's quantised products: W8A8MatMul, W8A16MatMul and W4A16MatMul."""

from ...descriptors import BF16, F16, F32, HALVES, I8, I32, I64, Descriptor
from ...errors import require
from ..base import Descriptors, Op, Tensors, require_dtype, require_one_dtype, require_rank
from ..params import Params
from .integers import dequantised_product, integer_product, scale_values

MAX_WIDTH = 65535


def _columns(x: Descriptor, weight: Descriptor, transposed: bool, packed: bool = False) -> int:
    require_rank(x, (2, 3), "x")
    require_dtype(weight, (I8,), "the weight")
    require_rank(weight, (2,), "the weight")
    depth, columns = (weight.shape[0], weight.shape[1] << packed)[:: -1 if transposed else 1]
    half = " / 2" if packed else ""
    layout = f"[n, k{half}], as transposeB is true" if transposed else f"[k, n{half}], as transposeB is false"
    require(
        x.shape[-1] == depth, f"x and the weight must agree on k, where the weight is {layout}; got {x} and {weight}"
    )
    return columns


class W8A8MatMul(Op):
    """An int32 bias is added before the scales, and a float bias after them."""

    def __init__(self, params: Params) -> None:
        self.transposed = params.flag("transposeB", False)
        self.has_bias = params.flag("hasBias", False)
        self.dtype = BF16 if params.flag("isBF16", True) else F16
        self.has_token_scale = params.flag("hasPerTokenScale", False)
        self.input_count = 3 + self.has_token_scale + self.has_bias

    def infer(self, inputs: Descriptors) -> Descriptors:
        x, weight, scale = inputs[:3]
        require_dtype(x, (I8,), "x")
        columns = _columns(x, weight, self.transposed)
        require(
            max(x.shape[-1], weight.shape[-1]) <= MAX_WIDTH,
            f"a last axis holds at most {MAX_WIDTH} elements; got {x} and {weight}",
        )
        if self.dtype == BF16:
            form, scales, biases = "with isBF16, which is true by default", [F32, BF16], [I32, BF16, F32]
        elif self.has_token_scale:
            form, scales, biases = "for float16 with a per-token scale", [F32], [I32, F16, F32]
        else:
            form, scales, biases = "for float16 without a per-token scale", [I64], [I32]
        require_dtype(scale, scales, f"{form}, the scale")
        require(scale.shape in ((columns,), (1,)), f"the scale must be [{columns}] or [1]; got {scale}")
        if self.has_token_scale:
            wanted = Descriptor((x.count // x.shape[-1],), F32)
            require(inputs[3] == wanted, f"the per-token scale must be {wanted}; got {inputs[3]}")
        if self.has_bias:
            require_dtype(inputs[-1], biases, f"{form}, the bias")
            require(inputs[-1].shape == (columns,), f"the bias must be [{columns}]; got {inputs[-1]}")
        return [Descriptor((*x.shape[:-1], columns), self.dtype)]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        x, weight, scale = inputs[:3]
        total = integer_product(x, weight.T if self.transposed else weight)
        if self.has_bias and inputs[-1].dtype == I32:
            total += inputs[-1]
        result = total.float().mul_(scale_values(scale))
        if self.has_token_scale:
            result *= inputs[3].view(*x.shape[:-1], 1)
        if self.has_bias and inputs[-1].dtype != I32:
            result += inputs[-1].float()
        outputs[0].copy_(result)


class WeightOnlyMatMul(Op):
    """W8A16MatMul, or W4A16MatMul if it is `packed`. The offset is added."""

    def __init__(self, params: Params, packed: bool) -> None:
        self.packed = packed
        self.transposed = params.flag("transposeB", False)
        self.has_bias = params.flag("hasBias", False)
        self.group_size = params.integer("quantGroupSize", 0)
        self.input_count = 4 + self.has_bias

    def infer(self, inputs: Descriptors) -> Descriptors:
        x, weight, scale, offset = inputs[:4]
        require_dtype(x, HALVES, "x")
        require_one_dtype([x, scale, offset], "x, the scale and the offset")
        columns, depth, size = _columns(x, weight, self.transposed, self.packed), x.shape[-1], self.group_size
        require(
            size % 32 == 0 and 0 <= size < depth,
            f"quantGroupSize must be 0 for one group, or a multiple of 32 below k, which is {depth}; got {size}",
        )
        shape = [-(-depth // (size or depth)), columns][:: -1 if self.transposed else 1]
        for tensor, role in ((scale, "scale"), (offset, "offset")):
            require(
                list(tensor.shape) == shape,
                f"with quantGroupSize {size} and this transposeB, the {role} must be {shape}; got {tensor}",
            )
        if self.has_bias:
            bias = Descriptor((columns,), F32 if x.dtype == BF16 else F16)
            require(inputs[4] == bias, f"for {x}, the bias must be {bias}; got {inputs[4]}")
        return [Descriptor((*x.shape[:-1], columns), x.dtype)]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        x, weight = inputs[:2]
        scale, offset = (each.T if self.transposed else each for each in inputs[2:4])
        total = dequantised_product(x, weight, scale, offset, self.group_size, self.transposed, self.packed)
        outputs[0].copy_(total + inputs[4].float() if self.has_bias else total)
