"""The tensorflow target: readable TensorFlow source that writes a frozen `model.pb` or a SavedModel, and runs it."""

from ...passes import decompose_for, decompose_where, fuse_matmul_add, write_state_in_place
from ..base import Target
from ..codegen.tracing import count_from_the_end
from .emit import emit, exported
from .layout import channels_last
from .lowering import beyond_its_rule, expand_batch_norm, expand_operands, store_weights_by_column, within_five_axes
from .rules import RULES

TARGET = Target(
    name="tensorflow",
    rules=RULES,
    fusions=(fuse_matmul_add,),
    lowering=lambda _: (
        decompose_where(beyond_its_rule),
        expand_batch_norm,
        channels_last,
        store_weights_by_column,
        decompose_for("tensorflow", RULES),
        within_five_axes,
        expand_operands,
        write_state_in_place,
        count_from_the_end,
    ),
    emit=emit,
    settings={"xla": False},
    needs_finishing=True,
    exported=exported,
    copies_state=True,
)
