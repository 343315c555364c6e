"""AllReduce, AllGather and LinearParallel."""

import functools
from collections.abc import Callable

import torch

from ..descriptors import BF16, FLOATS, HALVES, I8, I32, I64, MAX_RANK, Descriptor
from ..errors import NotSimulatedError, require
from ..groups import Group, connect, find_group
from .base import Descriptors, Op, Tensors, require_dtype, require_one_dtype, require_rank
from .linear import Linear
from .params import UNDEFINED_DTYPE, Params

_CARRIED = (*FLOATS, I8, I32, I64)
_COMBINE: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}
_PARALLEL_TYPES = ("UNDEFINED", "LINEAR_ALL_REDUCE", "LINEAR_REDUCE_SCATTER", "ALL_GATHER_LINEAR", "PURE_LINEAR")


def _text(params: Params, key: str, default: str) -> str:
    value = params.raw(key, default)
    require(isinstance(value, str), f"{key} must be a string, not {value!r}")
    return str(value)


def _group_of(params: Params) -> Group:
    group = find_group(_text(params, "processGroup", "0"))
    require(group.backend in ("hccl", "lccl"), f"the group's backend must be hccl or lccl, not {group.backend}")
    return group


def _refuse_quantised(params: Params) -> None:
    plain = params.raw("quantType", "QUANT_TYPE_UNDEFINED") in ("QUANT_TYPE_UNDEFINED", "QUANT_TYPE_UNQUANT")
    if not plain or params.dtype("outDataType") != UNDEFINED_DTYPE:
        raise NotSimulatedError("the quantised forms, which quantType and outDataType select")


def _reduced(group: Group, operation: str, kind: str, own: torch.Tensor) -> torch.Tensor:
    """In the order of the ranks, rounding to the tensor's dtype at each step."""
    return functools.reduce(_COMBINE[kind], group.exchange(operation, own))


class AllReduce(Op):
    def __init__(self, params: Params) -> None:
        self.group = _group_of(params)
        self.kind = _text(params, "allReduceType", "sum")
        require(self.kind in _COMBINE, f"allReduceType must be one of {', '.join(_COMBINE)}; got {self.kind!r}")
        require((self.kind, self.group.backend) != ("prod", "lccl"), "lccl has no prod")
        _refuse_quantised(params)

    def infer(self, inputs: Descriptors) -> Descriptors:
        (x,) = inputs
        require_dtype(x, _CARRIED, "x")
        require((x.dtype, self.group.backend) != (I64, "lccl"), "lccl has no int64")
        require((x.dtype, self.kind) != (BF16, "prod"), "prod has no bfloat16")
        return [Descriptor(x.shape, x.dtype)]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        outputs[0].copy_(_reduced(self.group, f"AllReduce {self.kind}", self.kind, inputs[0]))


class AllGather(Op):
    def __init__(self, params: Params) -> None:
        self.group = _group_of(params)

    def infer(self, inputs: Descriptors) -> Descriptors:
        (x,) = inputs
        require_dtype(x, _CARRIED, "x")
        require(x.rank < MAX_RANK, f"x must have rank {MAX_RANK - 1} at most, as the result has one more; got {x}")
        return [Descriptor((self.group.size, *x.shape), x.dtype)]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        torch.stack(self.group.exchange("AllGather", inputs[0]), out=outputs[0])


class LinearParallel(Op):
    """A Linear without a bias, an AllReduce, and then the residual."""

    def __init__(self, params: Params) -> None:
        backend = _text(params, "backend", "hccl")
        if backend in ("lcoc", "mc2"):
            raise NotSimulatedError(f"the {backend} backend of LinearParallel")
        require(backend in ("hccl", "lccl"), f"backend must be hccl, lccl, lcoc or mc2; got {backend!r}")
        if params.has("type"):
            params.choice("type", _PARALLEL_TYPES)  # these backends ignore it
        _refuse_quantised(params)
        if params.flag("keepIntermediate", False):
            raise NotSimulatedError("keepIntermediate")
        if params.has("processGroup"):
            self.group = find_group(_text(params, "processGroup", "0"))
        else:
            rank, size = params.integer("rank", 0), params.integer("rankSize", 0)
            require(0 <= rank < size, f"without a processGroup, rank must be below rankSize; got {rank} and {size}")
            connect(rank, size, _text(params, "rankTableFile", ""))
            self.group = Group(backend, size)
        self.product = Linear(Params({"hasBias": False, "transposeB": params.flag("transWeight", True)}))
        self.input_count = 3 if params.flag("hasResidual", False) else 2

    def infer(self, inputs: Descriptors) -> Descriptors:
        require_dtype(inputs[0], HALVES, "x")
        require_one_dtype(inputs, "x, weight and residual")
        require_rank(inputs[1], (2,), "weight")
        (result,) = self.product.infer(inputs[:2])
        for residual in inputs[2:]:
            shapes = [list(result.shape), [result.shape[-1]], [1, result.shape[-1]]]
            require(list(residual.shape) in shapes, f"residual must be {' or '.join(map(str, shapes))}; got {residual}")
        return [result]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        (output,) = outputs
        self.product.launch(inputs[:2], outputs)
        output.copy_(_reduced(self.group, "AllReduce sum", "sum", output))
        for residual in inputs[2:]:
            output += residual
