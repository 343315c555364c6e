"""The case that a seed stands for: a valid spec, and how to build it."""

import contextlib

from random_graphs.cases import Case
from random_graphs.dice import Dice
from random_graphs.draft import Draft, Style, UnfitError
from random_graphs.names import DIMS, TRICKY
from random_graphs.operands import any_dtype, any_shape, fresh
from random_graphs.structure import steps

from graphc.compiler import dims
from graphc.compiler.dtypes import BF16, F16, F32, F64
from graphc.compiler.targets.atb.interfaces import interface_of

_SAMPLE_SIZES = (2, 3, 1, 4, 5, 7, 8, 16, 17)
MOST_NODES = 300
_NODES_FOR_ATB = [(1, 4)] * 11 + [(5, 12)] * 12 + [(13, 40)] * 8 + [(41, 128)] * 3 + [(129, 256), (257, MOST_NODES)]
"""A graph for ATB draws its number of nodes from one of these ranges. Each round of a repeat counts."""


def case_of(seed, scale=1, atb_api=None):
    """With `atb_api`, that interface takes most of the graphs, and some are large enough to pass ATB's limits."""
    dice = Dice(seed)
    if atb_api:
        nodes = min(MOST_NODES, scale * dice.between(*dice.pick(_NODES_FOR_ATB)))
    else:
        nodes = scale * dice.pick((1, 1, 1, 2, 2, 2, 3, 3, 4, 6))
    while True:
        d = _drawn(dice, nodes, atb_api)
        outputs = _outputs(d)
        if d.count <= MOST_NODES:  # the last step may add more nodes than were left
            break
    used = dims.symbols(*(size for declared in d.sections["inputs"].values() for size in declared["shape"]))
    name = dice.pick(dice.pick(TRICKY)) if d.style.tricky_names else "random"
    spec = {"graphc": 1, "name": name, "dtype": d.style.dtype.value}
    spec |= {"dims": {name: d.style.sizes[name] for name in used}} if used else {}
    spec |= d.written(outputs) | ({"graphs": d.style.graphs} if d.style.graphs else {})
    if atb_api:
        return Case(spec, not dice.chance(10), atb_api=atb_api)
    return Case(spec, not dice.chance(10), dice.pick((17, 17, 17, 23, 23, 18, 20)), dice.chance(8))


def _drawn(dice, nodes, atb_api):
    leans_to_atb, tricky = bool(atb_api) or dice.chance(35), dice.chance(25)
    names = dice.shuffled(DIMS)[:2] if tricky and dice.chance(50) else ["n", "k"]
    sizes = {name: dice.pick(_SAMPLE_SIZES) for name in names[: dice.pick((0, 0, 1, 1, 2))]}
    dtype = dice.pick((F16, BF16) if leans_to_atb else (F32, F32, F32, F16, BF16, F64))
    only_taken = atb_api and (nodes > 12 or dice.chance(70))  # the rest try ATB's refusals and its host tables
    interface = interface_of({"atb_api": atb_api}) if only_taken else None
    d = Draft(dice, Style(dtype, sizes, tricky, leans_to_atb, interface, is_large=nodes > 12))
    steps(d, nodes)
    if dice.chance(12):
        with contextlib.suppress(UnfitError):
            fresh(d, any_dtype(d), any_shape(d, dice.between(0, 2)), shared=False)
    return d


def _outputs(d):
    """What no node reads, bar some that stay dead, and at times a tensor that is read, declared or already there."""
    outputs = [x for x in d.unread.values() if not d.dice.chance(2 if d.style.is_large else 6)]
    if d.pool and d.dice.chance(30):
        outputs.append(d.dice.pick(d.pool))
    if outputs and d.dice.chance(8):
        with contextlib.suppress(UnfitError):
            outputs.append(d.node("identity", d.dice.pick(outputs)))
    outputs = outputs or [*d.unread.values()] or d.pool[:1] or [d.node("constant", value=1, dtype=F32)]
    return list(dict.fromkeys(outputs))
