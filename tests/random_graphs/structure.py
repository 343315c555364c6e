"""The steps that a graph is made of: an op, a write to state, or a call."""

import contextlib
import functools

from conformance.cases import CASES, refusals
from random_graphs.draft import PARAM, Draft, UnfitError
from random_graphs.operands import existing, is_fixed, like, subject
from random_graphs.recipes import IDIOMS, RECIPES, movement
from random_graphs.recipes.from_cases import from_cases

from graphc.compiler import dims
from graphc.compiler.dtypes import BOOL
from graphc.compiler.ir import TensorType
from graphc.compiler.ops import OPS

_MOST_NODES = 7
"""Past this many, a step is a single op. TVM's compile time, which grows with the nodes, is most of a run's."""


@functools.cache
def _ops(for_atb):
    """Data movement counts twice, since it is what makes the layouts that other ops trip over."""
    taken = {name.partition(":")[0] for name in CASES if not for_atb or f"{name} float16" not in refusals("atb")}
    return [op for op in (*RECIPES, *movement.RECIPES, *sorted(OPS.keys() - RECIPES.keys())) if op in taken]


def steps(d, percent, most):
    def step():
        with contextlib.suppress(UnfitError):
            _step(d)

    d.dice.repeat(step, 100, 1)
    d.dice.repeat(step, 100 - (100 - percent) // d.style.scale, most * d.style.scale)


def _step(d):
    kind = d.dice.between(0, 99) if len(d.nodes) < _MOST_NODES * d.style.scale else 0
    if kind < 78:
        op = d.dice.pick(_ops(d.style.for_atb))
        RECIPES.get(op, from_cases)(d, op)
    elif kind < 82:
        d.dice.pick(IDIOMS)(d)
    elif kind < 91 or (d.caller and d.caller.caller):
        write_state(d)
    else:
        call(d)


def write_state(d):
    state = existing(d, lambda x: x.is_state, 60)
    if state is None:
        x = subject(d, fits=lambda x: is_fixed(*x.shape), shape=lambda: (d.dice.between(1, 5), d.dice.between(1, 17)))
        state = d.declare("state", x.type)
    if d.dice.chance(30):  # a view of the old value must outlast the write
        op, attributes = d.dice.pick([("identity", {}), ("reshape", {"shape": [-1]})])
        d.node(op, state, **attributes)
    other = of_type(d, state.type, but=state)
    ways = [("identity", [other], {})]
    if state.dtype is not BOOL:
        ways += [("add", [state, other], {}), ("sub", [other, state], {}), ("neg", [state], {})]
    if state.rank:
        ways.append(("slice", [state], {"axis": -1, "step": -1}))
    if state.shape == state.shape[::-1] and state.rank > 1:
        ways += [("transpose", [state], {"perm": list(range(state.rank))[::-1]})] * 2
    op, operands, attributes = d.dice.pick(ways)
    d.node(op, *operands, into=[state], **attributes)


def of_type(d, type, but=None):
    """A tensor of the type that depends, if it can, on the latest result."""
    if found := existing(d, lambda x: x.type == type and x != but, 95):
        return found
    if type.dtype is BOOL or not (x := existing(d, lambda x: x.name in d.unread and x.dtype is not BOOL)):
        return like(d, type.dtype, *type.shape)
    if x.shape != type.shape and x.rank:
        x = d.node("max", x)
    x = x if x.dtype is type.dtype else d.node("cast", x, to=type.dtype)
    return x if x.type == type else d.node("add", but or like(d, type.dtype, *type.shape), x)


def call(d):
    callee = Draft(d.dice, d.style, d)
    callee.repeats = d.dice.chance(50)
    carried = [callee.receive(subject(d), writable=not callee.repeats) for _ in range(d.dice.pick((1, 1, 2)))]
    if state := existing(d, lambda x: x.is_state, 60):
        callee.receive(state, writable=True)
    steps(callee, 40, 2)
    if callee.repeats:
        outputs = [of_type(callee, x.type, but=x) for x in carried]
    else:
        outputs = [x for x in callee.unread.values() if x in callee.pool] or carried[:1]
        outputs += [d.dice.pick(callee.pool)] if d.dice.chance(25) else []
    shapes = [size for x in callee.arguments for size in x.shape]
    own = [name for name in d.style.sizes if dims.symbol(name) in shapes and d.dice.chance(50)]
    d.has_guards |= callee.has_guards

    name = d.name("block")
    name += "_" * len(d.style.graphs) if name in d.style.graphs else ""
    declared = {"params": {PARAM: 2}, **({"dims": dict.fromkeys(own, 1)} if own else {})}
    d.style.graphs[name] = declared | callee.written(outputs)
    _add_call(d, name, callee, callee.arguments, [x.type for x in outputs])
    if d.dice.chance(30):
        _call_again(d, name, callee, own, outputs)


def _call_again(d, name, callee, own, outputs):
    """Where the callee has dims of its own, with other sizes for them."""
    arguments, sizes = callee.arguments, {dim: dims.symbol(dim) for dim in d.style.sizes}
    if own and not callee.has_guards and all(x in d.pool for x in arguments):
        sizes[own[0]] = d.dice.pick((3, 1, sizes[own[0]] + 1))

    def resized(x):
        return TensorType(x.dtype, dims.concrete(x.shape, sizes))

    arguments = [x if resized(x) == x.type else d.declare("inputs", resized(x)) for x in arguments]
    _add_call(d, name, callee, arguments, list(map(resized, outputs)))


def _add_call(d, name, callee, arguments, types):
    node = {"call": name, **d.dice.maybe(30, params=[{PARAM: 3}])}
    node |= {"name": d.name("call")} if d.dice.chance(50) else {}
    node |= {"repeat": d.dice.pick((2, 3, 2, 3, 1, 0, 4))} if callee.repeats else {}
    d.add(node, arguments, types)
