"""Sizes, dtypes and operands. An operand is a tensor that the graph has, where one fits, or a new one."""

from random_graphs.draft import PARAM

from graphc.compiler import dims
from graphc.compiler.dtypes import BF16, BOOL, F16, F32, F64, I8, I32, I64
from graphc.compiler.ir import TensorType

FLOATS, INTEGERS = (F32, F16, BF16, F64), (I64, I32, I8)
NUMBERS = (*FLOATS, *INTEGERS)
ANY = (*NUMBERS, BOOL)
_SMALL = (1, 2, 3, 4, 5, 1, 2, 3, 6, 7, 8)
_WIDE = (*_SMALL, 9, 12, 13, 15, 16, 17, 24, 31, 32, 33, 48, 49, 65, 130)
"""Around the vector widths and the register tiles."""
_HARD_FLOATS = ({"integers": [-2, 3]}, {"normal": [0, 8]}, {"integers": [0, 2]}, {"normal": [0, 0.02]})
"""Ties and zeros, saturation, and values near a norm's eps."""
_HARD_INTEGERS = {I8: [-127, 128], I32: [-(2**25), 2**25], I64: [-(2**55), 2**55]}
"""Beyond what a float of that width holds exactly."""


def fixed_size(d, wide=False):
    if wide and d.style.for_atb and d.dice.chance(70):
        return d.dice.pick((16, 32, 48))
    return d.dice.pick(_WIDE if wide else _SMALL)


def any_size(d, wide=False, percent_free=35):
    if not d.style.sizes or not d.dice.chance(percent_free):
        return fixed_size(d, wide)
    dim = dims.symbol(d.dice.pick(d.style.sizes))
    return d.dice.pick((2 * dim, dim + 1, 3 * dim + 2)) if d.dice.chance(15) else dim


def known_size(d):
    """Fixed, or that of an axis which the graph has, since only an input can bring in a dim."""
    free = [size for x in d.pool for size in x.shape if not is_fixed(size)]
    return d.dice.pick(free) if free and d.dice.chance(50) else fixed_size(d)


def any_shape(d, rank):
    wide = {rank - 1, d.dice.between(0, rank)} if rank < 3 else {d.dice.pick((rank - 1, rank - 1, *range(rank)))}
    return tuple(any_size(d, axis in wide, 60 if axis == 0 else 15) for axis in range(rank))


def any_dtype(d, among=ANY):
    if d.style.dtype in among and not d.dice.chance(5 if d.style.for_atb else 25):
        return d.style.dtype
    return d.dice.pick([t for t in among if t not in (F64, I8) or not d.style.for_atb])


def any_axis(d, x):
    return d.dice.between(0, x.rank - 1) - x.rank * d.dice.chance(40)


def is_fixed(*sizes):
    return not dims.symbols(*sizes)


def existing(d, fits, percent=90):
    """Mostly the latest result that fits, so that nodes form chains."""
    found = [tensor for tensor in reversed(d.pool) if fits(tensor)]
    if not found or d.dice.chance(100 - percent):
        return None
    unread = [tensor for tensor in found if tensor.name in d.unread]
    return unread[0] if unread and not d.dice.chance(20) else d.dice.pick(found)


def subject(d, among=ANY, ranks=range(6), fits=lambda x: True, shape=None):
    """An op's main operand. `shape` makes that of a new one, where not every shape fits."""
    if x := existing(d, lambda x: x.dtype in among and x.rank in ranks and fits(x)):
        return x
    usual = [rank for rank in (1, 2, 2, 2, 3, 3, 4, 0, 5) if rank in ranks]
    return fresh(d, any_dtype(d, among), shape() if shape else any_shape(d, d.dice.pick(usual)), ("inputs",) * 5)


def like(d, dtype, *shape):
    """An operand of just this type."""
    return existing(d, lambda x: x.type == TensorType(dtype, shape), 50) or fresh(d, dtype, shape)


def fresh(d, dtype, shape, prefer=(), shared=True, **more):
    """An input, a weight, a state tensor, a constant, or a transposed view."""
    type, plain = TensorType(dtype, tuple(shape)), shared and not more
    kinds = ["inputs", "inputs", *prefer]
    if is_fixed(*shape):
        kinds += ["weights"] * 3 + ["state"] * plain + ["constant"] * (plain and type.numel <= 12)
    kind = d.dice.pick(kinds)
    if kind == "constant":
        return constant(d, dtype, shape, lambda: plain_number(d, dtype))
    if kind == "weights" and plain and d.dice.chance(40):
        more = {"from": "tied"}
    elif plain and dtype is not BOOL and d.dice.chance(25):
        more = {"init": d.dice.pick(_HARD_FLOATS if dtype.is_float else [{"integers": _HARD_INTEGERS[dtype]}])}
    if type.rank > 1 and plain and d.dice.chance(6):
        stored = d.declare(kind, type.with_shape(*shape[:-2], shape[-1], shape[-2]), **more)
        return d.node("transpose", stored, perm=[*range(type.rank - 2), -1, -2])
    return d.declare(kind, type, shared, **more)


def constant(d, dtype, shape, element):
    def nested(shape):
        return [nested(shape[1:]) for _ in range(shape[0])] if shape else element()

    return d.node("constant", value=nested(shape), dtype=dtype)


def plain_number(d, dtype):
    if dtype is BOOL:
        return d.dice.chance(50)
    return d.dice.pick((2, 1, 0, -1, 3, -2, 7) + (0.5, -1.5, 0.1, 2.5) * dtype.is_float)


def number(d, dtype):
    """For an op's `in`. In a callee it may depend on a param or on the round."""
    if d.caller and dtype is not BOOL and d.dice.chance(30):
        return "i + 1" if d.repeats and d.dice.chance(60) else PARAM
    return plain_number(d, dtype)


def broadcastable(d, shape):
    """A shape that broadcasts with this one, and may add to it."""
    if not d.dice.chance(50):
        return shape
    kept = shape[d.dice.between(0, len(shape)) :] if d.dice.chance(50) else shape
    other = tuple(1 if d.dice.chance(30) else any_size(d) if size == 1 else size for size in kept)
    return (any_size(d), *other) if len(other) == len(shape) and d.dice.chance(15) else other


def partner(d, x, dtype=None):
    """A tensor that broadcasts with x, and may be x."""

    def fits(y):
        pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
        return y.dtype is (dtype or x.dtype) and all(a == b or 1 in (a, b) for a, b in pairs)

    found = existing(d, lambda y: fits(y) and y != x, 50) or existing(d, fits, 12)
    return found or fresh(d, dtype or x.dtype, broadcastable(d, x.shape))


def positive(d, dtype, shape, sign=1):
    """A new tensor that keeps away from zero."""
    low, high = sorted((sign * 0.5, sign * 2.5) if dtype.is_float else (sign, sign * 4))
    return fresh(d, dtype, shape, init={"uniform": [low, high]} if dtype.is_float else {"integers": [low, high + 1]})


def made_positive(d, x):
    return d.node("add", d.node("abs", x), 0.5 if x.dtype.is_float else 1)


def special(d, dtype, *shape, **more):
    """Indices, lengths, masks and angles: the sampler makes them from their use, so no other op may read them."""
    return fresh(d, dtype, shape, ("inputs",) * 8, shared=False, **more)


def index_dtype(d):
    return d.dice.pick((I32, I64))
