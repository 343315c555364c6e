"""One rule for each ONNX op that is translated directly. Importing a module enters its rules in the table."""

from . import (
    attention,
    control,
    elementwise,
    fused,
    indexing,
    movement,
    norms,
    products,
    recurrent,
    reductions,
    resize,
    scatters,
    spatial,
)
from .table import RULES

__all__ = [
    "RULES", "attention", "control", "elementwise", "fused", "indexing", "movement", "norms", "products", "recurrent",
    "reductions", "resize", "scatters", "spatial",
]  # fmt: skip
