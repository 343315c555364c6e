"""Recognises `sdpa`, and moves what it can say itself into its attributes."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from ...dtypes import BOOL, F16
from ...ir import Node, Value
from ...ops import Add, Expand, LogicalAnd, Matmul, Op, Reshape, Sdpa, Softmax, Transpose, Where
from ..translate.builder import GraphBuilder
from .indices import uniform
from .masks import HIDES, Mask, is_causal, negated, read_mask

_EMPTY_NOTE = (
    "If a sequence's attention mask is all zeros, the spec's sdpa returns zeros. "
    "The original model returns a mean of the values."
)
_HIDDEN_NOTE = (
    "If the keys of a query are all masked, the result of the spec's sdpa may differ from that of the original model."
)


class _Masking(NamedTuple):
    """A node between the product and the softmax. It adds `operand`, or with `fill` keeps scores where that is true."""

    scores: Value
    operand: Value
    fill: Value | None = None


def from_parts(g: GraphBuilder, node: Node) -> Value | None:
    if not isinstance(node.op, Matmul) or not (softmax := _softmax_under(g, node.inputs[0])):
        return None
    scores, v = softmax.inputs[0], node.inputs[1]
    if softmax.op.axis != scores.rank - 1 or not 2 <= scores.rank <= 4:
        return None
    maskings: list[_Masking] = []
    scale = 1.0
    while (inner := g.producer(scores)) and not isinstance(inner.op, Matmul):
        unscaled, factor = _unscaled(g, scores)
        if unscaled is not scores:
            scores, scale = unscaled, scale * factor
        elif isinstance(inner.op, Reshape) and inner.inputs[0].shape[-2:] == scores.shape[-2:]:
            scores = inner.inputs[0]
        elif scale == 1 and (masking := _masking(g, inner)):
            maskings.append(masking)
            scores = masking.scores
        else:
            return None
    if not inner:
        return None
    (q, q_scale), (keys, k_scale) = (_unscaled(g, operand) for operand in inner.inputs)
    scale *= q_scale * k_scale
    layouts = {value.shape[:-2] for value in (q, softmax.inputs[0], *(each.scores for each in maskings))}
    leading = max(layouts, key=len)
    batch, heads = (*leading, 1, 1)[:2]
    alike = q.shape[:-2] == keys.shape[:-2] == scores.shape[:-2] and v.shape[:-2] == node.inputs[0].shape[:-2]
    if not alike or min(q.rank, keys.rank, v.rank) < 2 or any(len(each) > 1 for each in layouts - {leading}):
        return None
    if len(leading) > 2 or not isinstance(heads, int) or not isinstance(q.shape[-1], int) or not math.isfinite(scale):
        return None

    def by_head(x: Value) -> Value:
        return g.reshape(x, batch, heads, *x.shape[-2:])

    mask = None
    for masked, operand, fill in reversed(maskings):
        if masked.rank == 3 and operand.rank == 3:
            operand = by_head(g.expand(operand, masked.shape[0], *operand.shape[1:]))
        if fill is not None:
            mask = g(Where(), operand, mask or 0, fill)
        else:
            mask = g(Add(), mask, operand) if mask else operand
    if not _agrees_on_hidden_rows(g, maskings):
        g.note(_HIDDEN_NOTE)
    attended = g(Sdpa(scale=scale), by_head(q), by_head(g.swap(keys, -1, -2)), by_head(v), *filter(None, [mask]))
    return g.reshape(attended, *node.outputs[0].shape)


def _agrees_on_hidden_rows(g: GraphBuilder, maskings: list[_Masking]) -> bool:
    """sdpa adds a finite fill where the original put it in a score's place. That shows in a row with no key left."""
    filled = [each for each in maskings if each.fill is not None and each.fill.data != -math.inf]
    if not filled or len(maskings) > 1:
        return not filled
    scores, keep, _ = filled[0]
    return scores.dtype is not F16 or is_causal(g, keep, *scores.shape[-2:])


def _softmax_under(g: GraphBuilder, weights: Value) -> Any:
    """The softmax that gives these weights, if nothing else reads it. Exporters may zero its NaN, as sdpa does."""
    while (node := g.made_by(weights, Reshape)) and node.inputs[0].shape[-2:] == weights.shape[-2:]:
        weights = node.inputs[0]
    if (node := g.made_by(weights, Where)) and uniform(g, node.inputs[1]) == 0:
        test = g.made_by(node.inputs[0], Op)
        if test and test.op.name == "not_equal" and test.inputs[0] is test.inputs[1] is node.inputs[2]:
            return g.made_by(node.inputs[2], Softmax)
    return g.made_by(weights, Softmax) if g.readers[weights.name] <= 1 else None


def _unscaled(g: GraphBuilder, value: Value) -> tuple[Value, float]:
    node = g.made_by(value, Op)
    if node and node.op.name in ("mul", "div") and not node.op.decides:
        for x, number in (node.inputs, node.inputs[::-1]) if node.op.name == "mul" else (node.inputs,):
            if x.type == value.type and (factor := uniform(g, number)):
                return x, factor if node.op.name == "mul" else 1 / factor
    if node and isinstance(node.op, Transpose):
        x, factor = _unscaled(g, node.inputs[0])
        return (value, 1) if x is node.inputs[0] else (g(node.op, x), factor)
    return value, 1


def _masking(g: GraphBuilder, node: Node) -> _Masking | None:
    result = node.outputs[0]
    if isinstance(node.op, Add):
        for scores, bias in (node.inputs, node.inputs[::-1]):
            if scores.type == result.type and _leads_to_product(g, scores):
                return _Masking(scores, bias)
    if isinstance(node.op, Where):
        flags, if_true, if_false = node.inputs
        for scores, other, hides in ((if_true, if_false, False), (if_false, if_true, True)):
            if scores.type == result.type and (fill := uniform(g, other)) is not None and fill <= HIDES:
                # Added to a score, the lowest value leaves nothing of it, in any dtype but float16.
                as_it_is = result.dtype is F16 or fill == -math.inf
                added = g.constant(fill if as_it_is else result.dtype.lowest, result.dtype)
                return _Masking(scores, negated(g, flags) if hides else flags, added)
    return None


def _leads_to_product(g: GraphBuilder, value: Value, depth: int = 6) -> bool:
    node = g.made_by(value, Op)
    if not node or not depth or node.op.name not in ("matmul", "add", "mul", "div", "where", "reshape"):
        return False
    return node.op.name == "matmul" or any(_leads_to_product(g, operand, depth - 1) for operand in node.inputs)


def simplified(g: GraphBuilder, node: Node) -> Value | None:
    """Shared kv heads as they were before they were repeated, and the least mask that says the same."""
    if not isinstance(op := node.op, Sdpa):
        return None
    q, k, v, *given = node.inputs
    fewer_k, fewer_v = _unrepeated(g, k), _unrepeated(g, v)
    if fewer_k is not k and fewer_k.shape[1] == fewer_v.shape[1]:
        return g(op, q, fewer_k, fewer_v, *given)
    if not given or (mask := read_mask(g, given[0])) is None:
        return None
    keeps = [keep for keep in mask.keeps if uniform(g, keep) != 1]
    rest = [keep for keep in keeps if not is_causal(g, keep, q.shape[2], k.shape[2])]
    causal = op.causal or len(rest) < len(keeps)
    if given[0].dtype is BOOL and len(rest) == len(mask.keeps) and not g.made_by(given[0], Expand):
        return None
    if rest and not _may_be_bool(g, Mask(tuple(rest), mask.fill), causal):
        return None
    joined = [functools.reduce(lambda a, b: g(LogicalAnd(), a, b), rest)] if rest else []
    return g(op.replace(causal=causal), q, k, v, *joined)


def _may_be_bool(g: GraphBuilder, mask: Mask, causal: bool) -> bool:
    """A finite fill differs from a bool mask in the rows that have no key left.

    Padding alone leaves such rows only in an empty sequence. That is given up where half precision could not hold the
    fill, so that the spec can run in it.
    """
    if mask.fill == -math.inf:
        return True
    if causal or mask.fill >= -F16.largest or any(keep.shape[-2:-1] not in ((), (1,)) for keep in mask.keeps):
        return False
    g.note(_EMPTY_NOTE)
    return True


def _unrepeated(g: GraphBuilder, heads: Value) -> Value:
    if (merge := g.made_by(heads, Reshape)) and (repeat := g.made_by(merge.inputs[0], Expand)):
        once, repeated = repeat.inputs[0], merge.inputs[0]
        batch, _, *rows = heads.shape
        if (
            once.rank == 5
            and once.shape == (batch, *once.shape[1:2], 1, *rows)
            and repeated.shape[:-3] == once.shape[:-3]
        ):
            return g.reshape(once, *once.shape[:2], *once.shape[3:])
    return heads
