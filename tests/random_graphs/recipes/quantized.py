"""Quantisers and quantised products, on tensors that the graph has. Their cases draw the ops for experts."""

from random_graphs.operands import FLOATS, any_shape, fixed_size, is_fixed, like, subject
from random_graphs.recipes.layers import divisor

from graphc.compiler.dtypes import F32, I8, I32
from graphc.compiler.ir import TensorType


def stored(d, dtype, *shape):
    """The sampler makes a scale or a packed weight from its use, so no other op may read it."""
    return d.declare("weights", TensorType(dtype, shape), shared=False)


def activation(d):
    def shape():
        return (*any_shape(d, d.dice.between(0, 2)), fixed_size(d, True))

    return subject(d, FLOATS, [1, 2, 3], lambda x: is_fixed(x.shape[-1]), shape)


def steps(d, x, dtype):
    shape = x.shape[-1:] if d.dice.chance(40) else (1,)
    return [stored(d, d.dice.pick((F32, dtype)), *shape), *([stored(d, I8, *shape)] if d.dice.chance(60) else [])]


def quantize(d, op):
    x = activation(d)
    d.node(op, x, *steps(d, x, x.dtype), shared=False)


def per_token(d, op="quantize_per_token", x=None):
    return d.node(op, x or activation(d), shared=False, **d.dice.maybe(40, levels=[127.5]))


def there_and_back(d):
    x = activation(d)
    own = steps(d, x, x.dtype)
    d.node("dequantize", d.node("quantize", x, *own, shared=False), *own, dtype=x.dtype)


def integer_linear(d, op):
    x, size = activation(d), fixed_size(d, True)
    if op == "static_linear":
        rows, bias = [d.node("quantize", x, *steps(d, x, x.dtype), shared=False)], I32
    else:
        rows, bias = per_token(d, x=x), x.dtype
    weights = [stored(d, I8, size, x.shape[-1]), stored(d, F32, size)]
    d.node(op, *rows, *weights, *([stored(d, bias, size)] if d.dice.chance(50) else []), dtype=x.dtype)


def weight_only_linear(d, op):
    x, size = activation(d), fixed_size(d, True)
    bits = 4 if x.shape[-1] % 2 == 0 and d.dice.chance(60) else 8
    groups = divisor(d, x.shape[-1]) if d.dice.chance(50) else 1
    weight, scale = stored(d, I8, size, x.shape[-1] * bits // 8), stored(d, d.dice.pick((F32, x.dtype)), size, groups)
    bias = [like(d, x.dtype, size)] if d.dice.chance(40) else []
    d.node(op, x, weight, scale, stored(d, I8, size, groups), *bias, bits=bits)


RECIPES = {"quantize": quantize, "quantize_per_token": per_token, "weight_only_linear": weight_only_linear}
RECIPES |= dict.fromkeys(("static_linear", "dynamic_linear"), integer_linear)
IDIOMS = [there_and_back]
