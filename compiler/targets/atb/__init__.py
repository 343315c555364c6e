"""The atb target: Python that builds and runs Ascend ATB graphs through `_libatb_torch`.

`rules/` turns each op into ATB's kernels, `wiring` places the reshape hooks, `partition` keeps every graph within
ATB's limits, and `emit` writes the file.
"""

from ...passes import fuse_matmul_add, fuse_swiglu, write_state_in_place
from ..base import Target
from .emit import emit
from .lowering import lower_with
from .rules import RULES
from .rules.collectives import fuse_linear_all_reduce

TARGET = Target(
    name="atb",
    rules=RULES,
    fusions=(fuse_matmul_add, fuse_swiglu, fuse_linear_all_reduce),
    lowering=lambda _: (write_state_in_place, lower_with(RULES)),
    emit=emit,
    devices=("npu", "cpu"),
    parallel=True,
)
