"""Routers and experts."""

from random_graphs.operands import FLOATS, any_size, fixed_size, index_dtype, is_fixed, like, special, subject
from random_graphs.recipes.layers import divisor


def rows(d):
    return subject(d, FLOATS, [2], lambda x: is_fixed(x.shape[1]), lambda: (any_size(d, True, 70), fixed_size(d, True)))


def route(d, op="route", logits=None):
    """Targets may order the choices and break ties in different ways, so no op reads the results by chance."""
    logits = logits or rows(d)
    count = logits.shape[1]
    groups = divisor(d, count) if d.dice.chance(50) else 1
    kept, size = d.dice.between(1, groups), count // groups
    bias = [special(d, d.dice.pick((logits.dtype, logits.dtype.wide)), count)] if d.dice.chance(40) else []
    attributes = {"groups": groups, "kept_groups": kept, "group_top": d.dice.between(1, min(size, 2))}
    attributes |= d.dice.maybe(40, score=["sigmoid"], renormalize=[True], scale=[2.5])
    return d.node(op, logits, *bias, shared=False, k=d.dice.between(1, min(kept * size, 4)), **attributes)


def product(d, x, count, ids, shared=True):
    size = fixed_size(d, True)
    bias = [like(d, x.dtype, count, size)] if d.dice.chance(40) else []
    return d.node("expert_linear", x, like(d, x.dtype, count, size, x.shape[-1]), ids, *bias, shared=shared)


def expert_linear(d, op):
    x = subject(d, FLOATS, [2, 3], lambda x: is_fixed(*x.shape[1:]), lambda: (any_size(d), fixed_size(d, True)))
    k = x.shape[1] if x.rank == 3 else fixed_size(d)
    product(d, x, fixed_size(d), special(d, index_dtype(d), x.shape[0], k))


def mixture(d):
    x, count = rows(d), fixed_size(d)
    weights, ids = route(d, logits=d.node("linear", x, like(d, x.dtype, count, x.shape[1])))
    inner = d.node("silu", product(d, x, count, ids, shared=False), shared=False)
    d.node("expert_sum", product(d, inner, count, ids, shared=False), weights)


RECIPES = {"route": route, "expert_linear": expert_linear}
IDIOMS = [mixture]
