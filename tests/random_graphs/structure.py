"""The steps that a graph is made of: an op, a write to state, or a call."""

import contextlib
import functools

from conformance.cases import CASES, refusals
from random_graphs.draft import PARAM, Draft, UnfitError
from random_graphs.operands import FLOATS, existing, fresh, is_fixed, like, subject
from random_graphs.recipes import IDIOMS, RECIPES, movement
from random_graphs.recipes.from_cases import from_cases

from graphc.compiler import dims
from graphc.compiler.dtypes import BOOL
from graphc.compiler.ir import TensorType
from graphc.compiler.ops import OPS


@functools.cache
def _ops(for_atb):
    """Data movement counts twice, since it is what makes the layouts that other ops trip over."""
    taken = {name.partition(":")[0] for name in CASES if not for_atb or f"{name} float16" not in refusals("atb")}
    return [op for op in (*RECIPES, *movement.RECIPES, *sorted(OPS.keys() - RECIPES.keys())) if op in taken]


def steps(d, nodes):
    """Add steps until the draft has about that many nodes."""
    for _ in range(20 * nodes):
        if d.count >= nodes:
            return
        before = set(d.unread)
        try:
            _step(d, nodes - d.count)
        except UnfitError:  # a result halfway through an idiom may depend on the order of a router's choices
            kept = before.union(x.name for x in d.loose_ends())
            d.unread = {name: x for name, x in d.unread.items() if name in kept}


def _step(d, room):
    kind, may_call = d.dice.between(0, 99), not (d.caller and d.caller.caller)
    if may_call and room > 20 and not d.nodes and d.dice.chance(35 if d.caller else 65):
        call(d, d.dice.between(room // 2, room))  # a callee that is large enough to pass ATB's limits
    elif room > 70 and d.caller and not d.nodes and d.dice.chance(60):
        many_operands(d, d.dice.between(60, 70))
    elif kind < 78:
        op = d.dice.pick(_ops(d.style.for_atb))
        RECIPES.get(op, from_cases)(d, op)
    elif kind < 82:
        d.dice.pick(IDIOMS)(d)
    elif kind < 91 or not may_call:
        write_state(d)
    else:
        call(d, d.dice.between(1, max(2, room // 4)))


def many_operands(d, count):
    """About as many new tensors as a nested graph of ATB may read."""
    total = subject(d, FLOATS, [1, 2], shape=lambda: (d.dice.between(1, 17),))
    parts = [fresh(d, total.dtype, total.shape[-1:], shared=False) for _ in range(count)]
    if d.dice.chance(30):
        d.node("concat", *parts, axis=0)
        return
    for part in parts:
        total = d.node(d.dice.pick(("add", "sub")), total, part, shared=False)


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


def call(d, nodes):
    """A call that adds about that many nodes, with all of its rounds."""
    callee = Draft(d.dice, d.style, d)
    callee.repeats = d.dice.chance(50)
    many = (nodes // 12, nodes // 6) if nodes > 60 else ()
    rounds = d.dice.pick((2, 3, 2, 3, 4, *(many or (1, 0)))) if callee.repeats else 1
    arguments = [subject(d) for _ in range(d.dice.pick((1, 1, 2)))]
    carried = [callee.receive(x, writable=not callee.repeats, carried=callee.repeats) for x in arguments]
    if state := existing(d, lambda x: x.is_state, 60):
        callee.receive(state, writable=True)
    twice = d.dice.chance(30)
    own_nodes = nodes // max(rounds, 1) // (1 + twice)
    steps(callee, max(1, own_nodes * 2 // 3 if callee.repeats else own_nodes))
    if callee.repeats:
        outputs = [_next_round(callee, x) for x in carried]
        _keep_in_state(callee, but=outputs)
    else:
        outputs = callee.loose_ends() or carried[:1]
        outputs += [d.dice.pick(callee.pool)] if d.dice.chance(25) else []
    shapes = [size for x in callee.arguments for size in x.shape]
    own = [name for name in d.style.sizes if dims.symbol(name) in shapes and d.dice.chance(50)]
    d.has_guards |= callee.has_guards

    name = d.name("block")
    name += "_" * len(d.style.graphs) if name in d.style.graphs else ""
    declared = {"params": {PARAM: 2}, **({"dims": dict.fromkeys(own, 1)} if own else {})}
    d.style.graphs[name] = declared | callee.written(outputs)
    _add_call(d, name, callee, rounds, callee.arguments, [(x.type, x.depth) for x in outputs])
    if twice:
        _call_again(d, name, callee, rounds, own, outputs)


def _next_round(d, x):
    """In a large graph a round only nudges a float, so that many rounds neither overflow nor hide a fault."""
    new = of_type(d, x.type, but=x)
    if not (d.style.is_large and x.dtype.is_float):
        return new
    return d.node("add", x, d.node("mul", d.node("sin", new), 0.125))


def _keep_in_state(d, but):
    """A round gives only what the next one takes. Its other results would be dead unless they were stored."""
    for x in d.loose_ends() if d.style.is_large else ():
        if x not in but and is_fixed(*x.shape):
            with contextlib.suppress(UnfitError):
                d.node("identity", x, into=[d.declare("state", x.type, shared=False)])


def _call_again(d, name, callee, rounds, own, outputs):
    """Where the callee has dims of its own, with other sizes for them."""
    arguments, sizes = callee.arguments, {dim: dims.symbol(dim) for dim in d.style.sizes}
    if own and not callee.has_guards and all(x in d.pool for x in arguments):
        sizes[own[0]] = d.dice.pick((3, 1, sizes[own[0]] + 1))

    def resized(x):
        return TensorType(x.dtype, dims.concrete(x.shape, sizes))

    arguments = [x if resized(x) == x.type else d.declare("inputs", resized(x)) for x in arguments]
    _add_call(d, name, callee, rounds, arguments, [(resized(x), x.depth) for x in outputs])


def _add_call(d, name, callee, rounds, arguments, results):
    node = {"call": name, **d.dice.maybe(30, params=[{PARAM: 3}])}
    node |= {"name": d.name("call")} if d.dice.chance(50) else {}
    node |= {"repeat": rounds} if callee.repeats else {}
    d.add(node, arguments, results)
    d.count += rounds * callee.count
