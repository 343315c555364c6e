"""The atb target: Python that builds and runs Ascend ATB graphs through `_libatb_torch`.

`rules/` turns each op into ATB's kernels and host tables. `program` wires the result and cuts it into graphs within
ATB's limits. All that is data, and only `emit`, with `graphs` and `spelling`, writes Python.
"""

from ...passes import fuse_matmul_add, fuse_swiglu, write_state_in_place
from ..base import Target
from .emit import emit
from .host import make_tables_on_host
from .passes import lower_to_kernels, merge_alike, name_shared_tables
from .rules import RULES
from .rules.collectives import fuse_linear_all_reduce
from .rules.quantized.quantizers import fuse_norm_quantize
from .rules.routing import find_float32_routers
from .sorted_rows import keep_rows_sorted

TARGET = Target(
    name="atb",
    rules=RULES,
    fusions=(fuse_matmul_add, fuse_swiglu, fuse_norm_quantize, fuse_linear_all_reduce, keep_rows_sorted),
    lowering=lambda _: (
        write_state_in_place,
        find_float32_routers,
        make_tables_on_host,
        lower_to_kernels,
        merge_alike,
        name_shared_tables,
    ),
    emit=emit,
    devices=("npu", "cpu"),
    parallel=True,
)
