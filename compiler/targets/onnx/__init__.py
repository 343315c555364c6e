"""The onnx target: a readable program that writes `model.onnx`, and runs it on onnxruntime."""

from ...passes import fuse_matmul_add
from ..base import Target
from .emit import emit, exported
from .lowering import lowering
from .rules import OLDEST_OPSET, RULES

TARGET = Target(
    name="onnx",
    rules=RULES,
    fusions=(fuse_matmul_add,),
    lowering=lowering,
    emit=emit,
    settings={"opset": OLDEST_OPSET, "static_shapes": False},
    needs_finishing=True,
    exported=exported,
)
