"""The relax target: Python that builds a TVM Relax module out of the kernel library in `shipped/`.

That library imports TVM, so nothing here imports it: it is copied into each artifact as text, as `relax_kernels`.
"""

from ...passes import decompose_for, decompose_where, write_state_in_place
from ..base import Target
from .emit import emit
from .fusion import fuse_epilogues, fuse_gated_linear
from .rules import RULES, beyond_its_rule

TARGET = Target(
    name="relax",
    rules=RULES,
    fusions=(fuse_gated_linear, fuse_epilogues),
    lowering=lambda _: (decompose_where(beyond_its_rule), decompose_for("relax", RULES), write_state_in_place),
    emit=emit,
    needs_finishing=True,
)
