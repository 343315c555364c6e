"""Makes the simulated operation that a param describes."""

from typing import Any

from .. import groups
from ..descriptors import F32, I8, Descriptor
from ..device import device_count
from ..errors import NotSimulatedError, require
from ..ops import SIMULATED, Op
from ..ops.base import Descriptors, Tensors, require_dtype
from ..ops.linear import Linear
from ..ops.params import Params
from ..ops.quantized.integers import integer_product
from .structs import Struct, as_json


def kind_of(param: Struct) -> str:
    return type(param).__name__.removesuffix("Param")


def create_op(param: Struct) -> Op:
    kind, values = kind_of(param), as_json(param)
    for key in filter(values.get, ("windowSize", "rankRoot")):
        raise NotSimulatedError(f"a {key} other than 0")
    if kind == "PagedAttention" and values["maskType"] == "UNDEFINED":
        values["maskType"] = "MASK_TYPE_UNDEFINED"
    if "rankSize" in values:
        values["processGroup"] = _communicator(values)
    if values.get("quantMode", "QUANT_UNDEFINED") != "QUANT_UNDEFINED":
        require(values["outDataType"] != "ACL_DT_UNDEFINED", "a quant_mode needs an out_data_type")
        if values["quantMode"] == "PER_TOKEN":
            return PerTokenLinear(Params(values))
    return SIMULATED[kind](Params(values))


def _communicator(values: dict[str, Any]) -> str:
    rank, size, table = values["rank"], values["rankSize"], values["rankTableFile"]
    require(
        table or 0 <= rank < size <= device_count(),
        f"without a rank table, 0 <= rank < rank_size <= {device_count()} must hold, which is the number of devices "
        f"on this host; got rank {rank} and rank_size {size}",
    )
    groups.connect(rank, size, table)
    return groups.name_of(groups.Group(values["backend"], size))


class PerTokenLinear(Linear):
    """The int8 Linear with two float32 scales: one for each column, and then one for each row."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        require(not self.has_bias, "PER_TOKEN needs has_bias False, and has_bias is True by default")
        self.input_count = 4

    def infer(self, inputs: Descriptors) -> Descriptors:
        x, weight, *scales = inputs
        assert self.dequantises_to is not None
        for tensor, role in ((x, "x"), (weight, "weight")):
            require_dtype(tensor, (I8,), f"with PER_TOKEN, {role}")
        require(x.rank == weight.rank, f"with PER_TOKEN, x and weight must have one rank; got {x} and {weight}")
        floats = Params({"hasBias": False, "transposeA": self.transpose_x, "transposeB": self.transpose_weight})
        (result,) = Linear(floats).infer([Descriptor(each.shape, self.dequantises_to) for each in (x, weight)])
        for scale, size, role in zip(scales, result.shape[::-1], ("deqScale", "perTokenScale"), strict=False):
            require(scale == Descriptor((size,), F32), f"with PER_TOKEN, {role} must be float32 [{size}]; got {scale}")
        return [result]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        x, weight, by_column, by_row = inputs
        sums = integer_product(x.mT if self.transpose_x else x, weight.mT if self.transpose_weight else weight)
        outputs[0].copy_(sums.float() * by_column * by_row[:, None])
