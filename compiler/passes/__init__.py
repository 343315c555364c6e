"""Pure functions from a Graph to a Graph. Each target lists the ones that it wants."""

from .cleanup import drop_dead_nodes, tie_weights
from .decompose import decompose_for, decompose_where
from .fold import fold_constants
from .fuse import fuse_matmul_add, fuse_swiglu
from .state import write_state_in_place

__all__ = [
    "decompose_for",
    "decompose_where",
    "drop_dead_nodes",
    "fold_constants",
    "fuse_matmul_add",
    "fuse_swiglu",
    "tie_weights",
    "write_state_in_place",
]
