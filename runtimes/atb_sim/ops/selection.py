"""Operations that choose elements by the values of a tensor: Gather, Fill, Where, Sort and Pad."""

import math

import torch

from ..descriptors import F16, F32, FLOATS, HALVES, I8, I32, I64, Descriptor
from ..errors import require, require_unchecked
from .base import Descriptors, Op, Tensors, broadcast, require_dtype, require_rank
from .params import Params


def _require_broadcasts_to(small: Descriptor, large: Descriptor, small_role: str, large_role: str) -> None:
    require(
        broadcast(small, large, f"{small_role} and {large_role}") == large.shape,
        f"{small_role} must broadcast to {large_role} without enlarging it; got {small} and {large}",
    )


class Gather(Op):
    input_count = 2

    def __init__(self, params: Params) -> None:
        self.axis = params.integer("axis", 0)
        self.batch_axes = params.integer("batchDims", 0)
        require(
            0 <= self.batch_axes <= self.axis,
            f"0 <= batchDims <= axis must hold, so neither is negative; got {self.batch_axes} and {self.axis}",
        )

    def infer(self, inputs: Descriptors) -> Descriptors:
        x, indices = inputs
        require_dtype(x, (*FLOATS, I32, I64), "x")
        require_dtype(indices, (I32, I64), "indices")
        require(self.axis < x.rank, f"axis {self.axis} is not an axis of {x}")
        require(
            x.shape[: self.batch_axes] == indices.shape[: self.batch_axes],
            f"x and indices must agree on the first batchDims ({self.batch_axes}) axes; got {x} and {indices}",
        )
        return [Descriptor(x.shape[: self.axis] + indices.shape[self.batch_axes :] + x.shape[self.axis + 1 :], x.dtype)]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        x, indices = inputs
        length = x.shape[self.axis]
        lowest, highest = int(indices.min()), int(indices.max())
        require_unchecked(
            lowest >= 0 and highest < length,
            f"indices must lie in 0 to {length - 1}, but they range from {lowest} to {highest}",
        )
        batches = math.prod(x.shape[: self.batch_axes])
        outer, inner = math.prod(x.shape[self.batch_axes : self.axis]), math.prod(x.shape[self.axis + 1 :])
        tables, results = x.view(batches, outer, length, inner), outputs[0].view(batches, outer, -1, inner)
        for table, chosen, result in zip(tables, indices.view(batches, -1), results, strict=True):
            if inner == 1:  # index_select is slow when it copies single elements
                torch.gather(table[..., 0], 1, chosen.long().expand(outer, -1), out=result[..., 0])
            else:
                torch.index_select(table, 1, chosen, out=result)


def make_fill(params: Params) -> Op:
    values, shape = params.numbers("value"), params.integers("outDim")
    require(len(values) == 1, f"value must be a list of one number; got {values}")
    return MaskedFill(values[0]) if params.flag("withMask", False) else ConstantFill(values[0], shape)


class ConstantFill(Op):
    input_count = 0

    def __init__(self, value: float, shape: list[int]) -> None:
        self.value = value
        self.result = Descriptor(tuple(shape), F16)
        self.result.check("the constant of shape outDim")

    def infer(self, inputs: Descriptors) -> Descriptors:
        return [self.result]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        outputs[0].copy_(torch.tensor(self.value, dtype=F32))


class MaskedFill(Op):
    input_count = 2
    works_in_place = True

    def __init__(self, value: float) -> None:
        self.value = value

    def infer(self, inputs: Descriptors) -> Descriptors:
        x, mask = inputs
        require_dtype(x, (*HALVES, I32), "x")
        require_dtype(mask, (torch.bool, I8), "mask")
        _require_broadcasts_to(mask, x, "mask", "x")
        return [x]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        x, mask = inputs
        outputs[0].copy_(torch.where(mask.bool(), torch.tensor(self.value, dtype=F32).to(x.dtype), x))


class Where(Op):
    input_count = 3
    works_in_place = True

    def infer(self, inputs: Descriptors) -> Descriptors:
        condition, x, y = inputs
        require_dtype(condition, (I8,), "the condition")
        for operand, role in ((x, "x"), (y, "y")):
            require_dtype(operand, (F16,), role)
            _require_broadcasts_to(condition, operand, "the condition", role)
        return [Descriptor(broadcast(x, y, "x and y"), F16)]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        # ATB zeroes the unwanted half of each operand and adds the two, which turns -0.0 into +0.0.
        condition, x, y = inputs
        outputs[0].copy_(x.masked_fill(condition == 0, 0) + y.masked_fill(condition != 0, 0))


class Sort(Op):
    output_count = 2

    def __init__(self, params: Params) -> None:
        counts = params.integers("num")
        require(len(counts) == 1 and counts[0] >= 1, f"num must be a list of one number, 1 or more; got {counts}")
        self.kept = counts[0]

    def infer(self, inputs: Descriptors) -> Descriptors:
        (x,) = inputs
        require_dtype(x, FLOATS, "x")
        require(self.kept <= x.shape[-1], f"num ({self.kept}) must not exceed the last dimension of {x}")
        shape = (*x.shape[:-1], self.kept)
        return [Descriptor(shape, x.dtype), Descriptor(shape, I32)]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        ordered = torch.sort(inputs[0], dim=-1, descending=True, stable=True)
        for output, result in zip(outputs, ordered, strict=True):
            output.copy_(result[..., : self.kept])


class Pad(Op):
    """Despite its name, it picks the last token of each packed sequence."""

    input_count = 4

    def infer(self, inputs: Descriptors) -> Descriptors:
        x, offsets, lengths, ids = inputs
        require_dtype(x, (F16,), "x")
        require_dtype(offsets, (I32,), "offsets")
        require_dtype(lengths, (I32,), "seqLen")
        require_dtype(ids, (I64,), "ids")
        require_rank(x, (2,), "x")
        require(lengths.shape[1:] in ((), (1,)), f"seqLen must be [B] or [B, 1]; got {lengths}")
        return [Descriptor((lengths.count, x.shape[1]), F16)]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        x, lengths = inputs[0], inputs[2].view(-1)
        ends = lengths.cumsum(0)
        require_unchecked(
            lengths.min() >= 1 and ends[-1] <= x.shape[0],
            f"each length must be at least 1, and together they must fit x's {x.shape[0]} rows; got {lengths.tolist()}",
        )
        outputs[0].copy_(x[ends - 1])
