"""Pure functions from a Graph to a Graph. Each target lists the ones that it wants."""

from .base import Pass, named, node_pass
from .cleanup import drop_dead_nodes, tie_weights
from .decompose import decompose_for, decompose_where
from .fold import fold_constants
from .fuse import fuse_matmul_add, fuse_swiglu
from .state import write_state_in_place
from .widen import compute_in, widen_for_numbers

__all__ = [
    "Pass", "compute_in", "decompose_for", "decompose_where", "drop_dead_nodes", "fold_constants", "fuse_matmul_add",
    "fuse_swiglu", "named", "node_pass", "tie_weights", "widen_for_numbers", "write_state_in_place",
]  # fmt: skip
