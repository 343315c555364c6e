"""Ops that make, rearrange or pick elements."""

import math

from random_graphs.operands import (
    FLOATS,
    NUMBERS,
    any_axis,
    any_dtype,
    any_size,
    constant,
    existing,
    fresh,
    index_dtype,
    is_fixed,
    known_size,
    like,
    plain_number,
    special,
    subject,
)

from graphc.compiler import dims
from graphc.compiler.dtypes import I32, I64
from graphc.compiler.ir import TensorType

WITH_AXES = range(1, 7)


def make_constant(d, op):
    dtype = any_dtype(d)
    constant(d, dtype, [d.dice.between(1, 3) for _ in range(d.dice.between(0, 3))], lambda: plain_number(d, dtype))


def arange(d, op):
    dtype, count = any_dtype(d, NUMBERS), known_size(d)
    fractions = dtype.is_float and is_fixed(count)
    start, step = d.dice.pick((0, 1, -3) + (0.5,) * fractions), d.dice.pick((1, 2, -1, -3) + (0.25,) * fractions)
    d.node(op, start=start, stop=start + count * step, step=step, dtype=dtype)


def reshape(d, op):
    x = subject(d)
    factors = []
    for size in x.shape:
        divisors = [n for n in (2, 3, 4, 16) if dims.exact_quotient(size, n) is not None]
        part = d.dice.pick(divisors) if divisors and d.dice.chance(50) else None
        factors += d.dice.shuffled([part, size // part]) if part else [size]
    shape = []
    for factor in d.dice.shuffled(factors) if d.dice.chance(25) else factors:
        if shape and (factor == 1 or d.dice.chance(35)):
            shape[-1] *= factor
        else:
            shape.append(factor)
    if d.dice.chance(30):
        shape.insert(d.dice.between(0, len(shape)), 1)
    if shape and d.dice.chance(40):
        shape[d.dice.between(0, len(shape) - 1)] = -1
    d.node(op, x, shape=[] if x.type.numel == 1 and d.dice.chance(50) else shape)


def flatten(d, op):
    x = subject(d, ranks=WITH_AXES)
    d.node(op, x, start_axis=any_axis(d, x))


def expand(d, op):
    x = subject(d)
    kept = [known_size(d) if size == 1 else d.dice.pick((size, -1)) for size in x.shape]
    d.node(op, x, shape=[known_size(d) for _ in range(d.dice.pick((0, 1, 1, 2)))] + kept)


def transpose(d, op):
    x = subject(d, ranks=WITH_AXES)
    d.node(op, x, perm=[axis - x.rank * d.dice.chance(20) for axis in d.dice.shuffled(range(x.rank))])


def take_range(d, op):
    x = subject(d, ranks=WITH_AXES)
    axis = any_axis(d, x)
    size, count = x.shape[axis], d.size(x.shape[axis])
    first, last = sorted(d.dice.between(0, count - 1) for _ in range(2))
    step = d.dice.pick((1, 1, 1, 2, 3, -1, -2))

    def spelled(place, beyond):
        if not 0 <= place < count:
            return beyond
        return d.dice.pick((place, place - count, place if is_fixed(size) else size - (count - place)))

    start, stop = (first, last + 1) if step > 0 else (last, first - 1)
    beyond = d.dice.pick((1000, math.inf)) * (1 if step > 0 else -1)
    bounds = d.dice.maybe(75, start=[spelled(start, beyond)], stop=[spelled(stop, beyond)])
    d.node(op, x, axis=axis, step=step, **bounds)


def split(d, op):
    x = subject(d, ranks=WITH_AXES)
    axis = any_axis(d, x)
    size = x.shape[axis]
    counts = [n for n in (2, 3, 4, 5) if dims.exact_quotient(size, n) is not None]
    if counts and d.dice.chance(50):
        d.node(op, x, axis=axis, parts=d.dice.pick(counts))
        return
    cuts = [d.dice.between(1, 3) for _ in range(d.dice.between(1, 2))]
    while sum(cuts) >= d.size(size):
        cuts.pop()
    d.node(op, x, axis=axis, sizes=d.dice.shuffled([*cuts, size - sum(cuts)]))


def concat(d, op):
    x = subject(d, ranks=WITH_AXES)
    axis = any_axis(d, x)
    sizes = [any_size(d) if d.dice.chance(60) else x.shape[axis] for _ in range(d.dice.pick((1, 1, 2, 3, 0)))]
    others = [like(d, x.dtype, *x.type.with_axis(axis, size).shape) for size in sizes]
    d.node(op, *d.dice.shuffled([x, *others]), axis=axis)


def indices(d, size, shape):
    dtype = index_dtype(d)
    if is_fixed(size, *shape) and math.prod(shape) <= 12 and d.dice.chance(25):
        return constant(d, dtype, shape, lambda: d.dice.between(-size, size - 1))
    if d.dice.chance(40):
        return fresh(d, dtype, shape, init={"integers": [-1, 1] if dims.symbols(size) else [-size, size]})
    return special(d, dtype, *shape) if is_fixed(size) else d.declare("inputs", TensorType(dtype, tuple(shape)), False)


def gather(d, op):
    table = subject(d, ranks=WITH_AXES)
    axis = any_axis(d, table)
    size = table.shape[axis]
    if computed := existing(d, lambda x: x.dtype in (I32, I64) and x.rank < 3, 40):
        limit = size if is_fixed(size) else 1
        picks = d.node("clip", computed, min=-limit, max=limit - 1)
    elif table.dtype in NUMBERS and table.rank < 4 and d.dice.chance(10):
        picks = d.node("argmax", table, axis=axis)
    else:
        picks = indices(d, size, [any_size(d) for _ in range(d.dice.pick((1, 1, 2, 0)))])
    d.node(op, table, picks, axis=axis)


def take_along(d, op):
    x = subject(d, ranks=WITH_AXES)
    axis = any_axis(d, x)
    shape = [d.dice.between(1, d.size(size)) if d.dice.chance(15) else size for size in x.shape]
    shape[axis] = any_size(d)
    d.node(op, x, indices(d, x.shape[axis], shape), axis=axis)


def pad(d, op):
    x = subject(d, ranks=WITH_AXES)
    mode = d.dice.pick(("constant", "constant", "reflect", "replicate", "circular"))
    limits = [{"reflect": d.size(size) - 1, "circular": d.size(size)}.get(mode, 3) for size in x.shape]
    pads = [[d.dice.between(0, min(3, limit)) for _ in range(2)] if d.dice.chance(60) else [0, 0] for limit in limits]
    if mode != "constant":
        d.node(op, x, pads=pads, mode=mode)
    elif x.dtype.is_float and d.dice.chance(15):
        d.node(op, x, pads=pads, value=-math.inf, shared=False)
    else:
        d.node(op, x, pads=pads, **d.dice.maybe(value=[plain_number(d, x.dtype)]))


def masked(d):
    x = subject(d, FLOATS, WITH_AXES)
    padded = d.node("pad", x, pads=[[0, 0]] * (x.rank - 1) + [[1, 2]], value=-math.inf, shared=False)
    op = d.dice.pick(("softmax", "max", "argmax", "exp", "sigmoid", "tanh", "relu"))
    d.node(op, padded, **({"axes": [-1]} if op == "max" else {}))


RECIPES = {
    "identity": lambda d, op: d.node(op, subject(d)),
    "constant": make_constant,
    "arange": arange,
    "reshape": reshape,
    "flatten": flatten,
    "expand": expand,
    "transpose": transpose,
    "slice": take_range,
    "split": split,
    "concat": concat,
    "gather": gather,
    "take_along": take_along,
    "pad": pad,
}
IDIOMS = [masked]
