"""The torch target: a readable, trainable nn.Module."""

from ...passes import decompose_for, decompose_where, fuse_matmul_add, write_state_in_place
from ..base import Target
from .emit import emit
from .rules import RULES, beyond_its_rule, takes_wide_number

TARGET = Target(
    name="torch",
    rules=RULES,
    fusions=(fuse_matmul_add,),
    lowering=lambda _: (decompose_where(beyond_its_rule), decompose_for("torch", RULES), write_state_in_place),
    emit=emit,
    parallel=True,
    takes_wide_number=takes_wide_number,
)
