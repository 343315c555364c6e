"""The atb target: Python that builds and runs Ascend ATB graphs through `_libatb_torch` or `torch_atb`.

`rules/` turns each op into ATB's kernels and host tables. `program` wires the result and cuts it into graphs within
ATB's limits. All that is data, and only `emit`, with `graphs`, `for_*` and `spelling`, writes Python.
"""

from functools import partial

from ...passes import Pass, fuse_matmul_add, fuse_swiglu, named, write_state_in_place
from ..base import Options, Target
from .emit import emit
from .host import make_tables_on_host
from .interfaces import LIBATB_TORCH, interface_of
from .loading import suits_load
from .passes import cancel_transposes, lower_to_kernels, merge_alike, name_shared_tables
from .rules import RULES
from .rules.collectives import fuse_linear_all_reduce
from .rules.quantized.quantizers import fuse_norm_quantize
from .rules.routing import find_float32_routers
from .sorted_rows import keep_rows_sorted


def _lowering(options: Options) -> tuple[Pass, ...]:
    interface = interface_of(options.settings)
    return (
        *([keep_rows_sorted] if options.fuse and "GroupedMatmul" not in interface.lacks else []),
        write_state_in_place,
        find_float32_routers,
        named("make_tables_on_host", partial(make_tables_on_host, interface=interface)),
        named("lower_to_kernels", partial(lower_to_kernels, interface=interface, suits_load=suits_load)),
        merge_alike,
        cancel_transposes,
        name_shared_tables,
    )


TARGET = Target(
    name="atb",
    rules=RULES,
    fusions=(fuse_matmul_add, fuse_swiglu, fuse_norm_quantize, fuse_linear_all_reduce),
    lowering=_lowering,
    emit=emit,
    devices=("npu", "cpu"),
    settings={"atb_api": LIBATB_TORCH.name},
    parallel=True,
)
