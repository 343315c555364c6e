"""The rule table. An op that is not in it is decomposed, or refused."""

from __future__ import annotations

from ....ops import Op
from ..lowering import Rule
from . import attention, collectives, elementwise, experts, movement, norms, products, reductions, routing, spatial

RULES: dict[type[Op], Rule] = {
    op: rule
    for family in (attention, collectives, elementwise, experts, movement, norms, products, reductions, routing, spatial)
    for op, rule in family.RULES.items()
}
