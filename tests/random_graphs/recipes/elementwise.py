"""Elementwise ops and reductions."""

import math

from random_graphs.operands import (
    ANY,
    FLOATS,
    NUMBERS,
    any_axis,
    any_dtype,
    any_shape,
    broadcastable,
    existing,
    made_positive,
    number,
    partner,
    positive,
    subject,
)

from graphc.compiler.dtypes import BOOL


def unary(among, **options):
    return lambda d, op: d.node(op, subject(d, among), **d.dice.maybe(**options))


def positive_subject(d):
    x = existing(d, lambda x: x.dtype.is_float, 50)
    return made_positive(d, x) if x else positive(d, any_dtype(d, FLOATS), any_shape(d, d.dice.between(0, 3)))


def binary(among):
    def recipe(d, op):
        x = subject(d, among)
        other = number(d, x.dtype) if d.dice.chance(30) else partner(d, x)
        d.node(op, *d.dice.shuffled([x, other]))

    return recipe


def divide(d, op):
    x = subject(d, NUMBERS)
    rounding = {"rounding": d.dice.pick(("floor", "trunc"))}
    if op == "div" and x.dtype.is_float and (d.style.for_atb or not d.dice.chance(35)):
        rounding = {}
    if d.dice.chance(35):
        divisor = d.dice.pick((2, 3, -3, 1, -1, 4) + (0.5, -0.3) * x.dtype.is_float)
    elif d.dice.chance(25):
        divisor = made_positive(d, partner(d, x))
    else:
        divisor = positive(d, x.dtype, broadcastable(d, x.shape), d.dice.pick((1, -1)))
    is_tensor = not isinstance(divisor, int | float)
    d.node(op, number(d, x.dtype) if is_tensor and d.dice.chance(15) else x, divisor, **rounding)


def power(d, op):
    way = d.dice.between(0, 3)
    if way < 2:
        x = subject(d, NUMBERS)
        exponents = positive(d, x.dtype, broadcastable(d, x.shape)) if way and x.dtype.is_integer else None
        d.node(op, x, exponents or d.dice.pick((2, 3, 1, 0, 4)))
    elif way == 2:
        x = positive_subject(d)
        d.node(op, x, partner(d, x) if d.dice.chance(40) else d.dice.pick((0.5, -0.5, -1, -2, 1.5)))
    else:
        d.node(op, d.dice.pick((2, 0.5, 1)), subject(d, FLOATS))


def where(d, op):
    x = subject(d)
    cond = d.node("greater", x, number(d, x.dtype)) if d.dice.chance(40) else partner(d, x, BOOL)
    if x.dtype.is_float and d.dice.chance(10):
        d.node(op, cond, x, -math.inf, shared=False)
    else:
        other = number(d, x.dtype) if d.dice.chance(40) else partner(d, x._replace(type=_joint(x, cond)))
        d.node(op, cond, *d.dice.shuffled([x, other]))


def _joint(x, y):
    rank = max(x.rank, y.rank)
    padded = ((1,) * (rank - tensor.rank) + tensor.shape for tensor in (x, y))
    return x.type.with_shape(*(b if a == 1 else a for a, b in zip(*padded, strict=True)))


def clip(d, op):
    x = subject(d, NUMBERS)
    low, high = ((-1, 0, 1), (2, 1, 0)) if x.dtype.is_integer else ((-0.3, 0, 1, -math.inf), (0.7, 6, 0, math.inf))
    d.node(op, x, **(d.dice.maybe(70, min=low, max=high) or {"min": 0}))


def reduction(among):
    def recipe(d, op):
        x = subject(d, among, range(1, 7))
        axes = [axis - x.rank * d.dice.chance(40) for axis in d.dice.shuffled(range(x.rank))]
        named = {} if d.dice.chance(15) else {"axes": axes[: d.dice.pick((1, 1, 2, 3))]}
        d.node(op, x, **named, **d.dice.maybe(keepdims=[True]))

    return recipe


def along_axis(among):
    def recipe(d, op):
        x = subject(d, among, range(1, 7))
        d.node(op, x, axis=any_axis(d, x))

    return recipe


def top_k(d, op):
    """Any order of ties is right, so only `take_along` may read the indices: its result is the same for each order."""
    x = subject(d, NUMBERS, range(1, 7))
    axis = any_axis(d, x)
    size = d.size(x.shape[axis])
    values, indices = d.node(op, x, k=d.dice.pick((1, size, d.dice.between(1, size))), axis=axis, shared=False)
    d.pool.append(values)
    if d.dice.chance(30):
        d.node("take_along", x, indices, axis=axis)


def _each(names, recipe):
    return dict.fromkeys(names.split(), recipe)


RECIPES = {
    **_each("neg abs relu sign", unary(NUMBERS)),
    **_each("exp sin cos tanh erf sigmoid silu softplus hardsigmoid hardswish floor ceil round", unary(FLOATS)),
    **_each("log sqrt rsqrt", lambda d, op: d.node(op, positive_subject(d))),
    "gelu": unary(FLOATS, approximate=["tanh"]),
    "leaky_relu": unary(FLOATS, slope=[0.2, 0, 1.5, -0.5]),
    "elu": unary(FLOATS, alpha=[0.5, 2, 0]),
    **_each("add sub mul maximum minimum", binary(NUMBERS)),
    **_each("equal not_equal less greater less_equal greater_equal", binary(ANY)),
    **_each("logical_and logical_or logical_xor", binary([BOOL])),
    "logical_not": unary([BOOL]),
    **_each("div mod", divide),
    "pow": power,
    "where": where,
    "clip": clip,
    "cast": lambda d, op: d.node(op, subject(d), to=any_dtype(d) if d.style.for_atb else d.dice.pick(ANY)),
    **_each("sum max min", reduction(NUMBERS)),
    "mean": reduction(FLOATS),
    **_each("argmax argmin cumsum", along_axis(NUMBERS)),
    "topk": top_k,
    **_each("softmax log_softmax", along_axis(FLOATS)),
}
