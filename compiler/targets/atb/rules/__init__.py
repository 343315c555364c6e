"""The rule table. An op that is not in it is decomposed, or refused."""

from __future__ import annotations

from ....ops import Op
from ..lowering import Rule
from . import (
    attention,
    collectives,
    elementwise,
    experts,
    movement,
    norms,
    products,
    quantized,
    reductions,
    rope,
    routing,
    spatial,
)

_FAMILIES = (
    attention,
    collectives,
    elementwise,
    experts,
    movement,
    norms,
    products,
    quantized,
    reductions,
    rope,
    routing,
    spatial,
)

RULES: dict[type[Op], Rule] = {op: rule for family in _FAMILIES for op, rule in family.RULES.items()}
