"""The ops that carry a state through each sequence."""

from random_graphs.operands import FLOATS, any_size, fixed_size, index_dtype, is_fixed, like, special, subject
from random_graphs.recipes.attention import SCALES, head_size, heads, lengths_of

from graphc.compiler.dtypes import F32
from graphc.compiler.ir import TensorType


def _add(d, op, operands, dtype, entry, **attributes):
    """The node, with its state and the operands that say where each sequence's entry is."""
    tokens, block_size = operands[0].shape[0], d.dice.pick((2, 1, 3, 16))
    state = d.declare("inputs" if d.dice.chance(15) else "state", TensorType(dtype, (d.dice.between(4, 24), *entry)))
    places = [special(d, index_dtype(d), tokens), lengths := lengths_of(d, tokens)]
    if d.dice.chance(50):
        width = tokens // block_size + d.dice.between(1, 3) if is_fixed(tokens) else tokens
        places += [special(d, index_dtype(d), *lengths.shape, width), d.declare("inputs", lengths.type, False)]
    in_place = state.is_state and not d.dice.chance(15)
    d.node(op, *operands, state, *places, into=[state] * in_place, block_size=block_size, **attributes)


def causal_conv(d, op):
    x = subject(d, FLOATS, [2], lambda x: is_fixed(x.shape[1]), lambda: (any_size(d, True, 70), fixed_size(d)))
    taps = d.dice.between(2, 5)
    _add(d, op, (x, like(d, x.dtype, x.shape[1], taps)), x.dtype, (taps - 1, x.shape[1]))


def gated_delta_rule(d, op):
    q, normalize = heads(d), d.dice.chance(60)
    tokens, count = q.shape[0], q.shape[1] * d.dice.between(1, 2)
    k = (like if normalize else special)(d, q.dtype, *q.shape)  # with long keys, the state diverges
    v = like(d, q.dtype, tokens, count, head_size(d))
    log_decay, beta = (special(d, d.dice.pick((q.dtype, F32)), tokens, count) for _ in range(2))
    attributes = {"normalize": normalize, **d.dice.maybe(30, scale=SCALES)}
    entry = count, q.shape[2], v.shape[2]
    _add(d, op, (q, k, v, log_decay, beta), d.dice.pick((q.dtype, F32)), entry, **attributes)


RECIPES = {recipe.__name__: recipe for recipe in (causal_conv, gated_delta_rule)}
