"""The relay target: Python that builds a Relay IRModule, for TVM 0.19 and older."""

from ...passes import decompose_for, decompose_where, fold_constants, write_state_in_place
from ..base import Target
from .emit import emit
from .lowering import beyond_its_rule, compute_in_float32, flatten_products
from .rules import RULES

TARGET = Target(
    name="relay",
    rules=RULES,
    fusions=(),  # relay.build fuses
    lowering=lambda _: (
        decompose_where(beyond_its_rule),
        fold_constants,  # Relay would compile a kernel to fold each node of a resize's tables
        decompose_for("relay", RULES),
        flatten_products,
        compute_in_float32,
        write_state_in_place,
    ),
    emit=emit,
    devices=("cpu",),
    needs_finishing=True,
    copies_state=True,
)
