"""Rules for matrix products. One with a stored matrix is a `linear`, and takes in the bias that follows it."""

from __future__ import annotations

import re
import string

from ... import dims, ops
from ...dims import Size
from ...errors import GraphcError
from ...ir import Value
from .call import Call, rule
from .tensors import Computed, Stored, Tensor, before_reshape, reshape


@rule("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _matmul(c: Call, a: Tensor, b: Tensor) -> Tensor:
    flags = ("transpose_a", "transpose_b") if c.node.op == "MatMul" else ("adj_x", "adj_y")
    if c.node.op == "BatchMatMulV3" and c.dtype("Tout") is not a.dtype:
        raise GraphcError("a result in another dtype is not implemented")
    a, b = (
        x.transposed(*range(x.rank - 2), x.rank - 1, x.rank - 2) if c[flag] else x
        for x, flag in zip((a, b), flags, strict=True)
    )
    if isinstance(b, Stored) and b.rank == 2:
        return c.held(_linear(c, a.plain, b.laid((1, 0), "weight")))
    return c.held(c.draft(ops.Matmul(), a.plain, b.plain))


def _linear(c: Call, x: Value, weight: Value) -> Value:
    """tensordot merges the leading axes of `x` and parts them again, which `linear` has no need of."""
    earlier = before_reshape(c.draft, x)
    merged = earlier.rank > x.rank and earlier.shape[-1] == x.shape[-1] and earlier.shape[0] != x.shape[0]
    y = c.draft(ops.Linear(), earlier if merged else x, weight)
    return reshape(c.draft, y, (*x.shape[:-1], y.shape[-1]))


@rule("Einsum")
def _einsum(c: Call, *operands: Tensor) -> Tensor:
    terms, result = _letters(c["equation"], operands)
    parts = [
        _summed(c, x, term, result + "".join(terms[:index] + terms[index + 1 :]))
        for index, (x, term) in enumerate(zip(operands, terms, strict=True))
    ]
    if len(parts) == 2 and isinstance(parts[0][0], Stored):
        parts.reverse()
    product, letters = parts[0] if len(parts) == 1 else _contracted(c, *parts[0], *parts[1], result)
    return product.transposed(*map(letters.index, result))


def _letters(equation: str, operands: tuple[Tensor, ...]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with unused ones standing in for `...`."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    counts = [x.rank - len(term) + 3 if "..." in term else 0 for x, term in zip(operands, terms, strict=False)]
    most = max([0, *counts])
    terms = [term.replace("...", spare[most - count : most]) for term, count in zip(terms, counts, strict=False)]
    result = result.replace("...", spare[:most])
    fits = arrow and [*map(len, terms)] == [x.rank for x in operands] and set(result) <= set("".join(terms))
    if not fits or not 0 < len(terms) < 3 or any(re.search(r"[^a-zA-Z]|(.).*\1", term) for term in (*terms, result)):
        raise GraphcError(f"the equation {equation} is not implemented")
    return terms, result


def _summed(c: Call, x: Tensor, term: str, needed: str) -> tuple[Tensor, str]:
    if axes := tuple(axis for axis, letter in enumerate(term) if letter not in needed):
        return c.held(c.draft(ops.Sum(axes=axes), x.plain)), "".join(letter for letter in term if letter in needed)
    return x, term


def _contracted(c: Call, a: Tensor, first: str, b: Tensor, second: str, result: str) -> tuple[Tensor, str]:
    batch = [letter for letter in result if letter in first and letter in second]
    rows = [letter for letter in first if letter not in second]
    columns = [letter for letter in second if letter not in first]
    inner = [letter for letter in first if letter in second and letter not in result]

    def grouped(x: Tensor, term: str, *groups: list[str], role: str = "") -> Value:
        """Each group of letters as one axis."""
        x = x.transposed(*(term.index(letter) for group in groups for letter in group))
        sizes = iter(x.shape)
        return x.reshaped(*(dims.product([next(sizes) for _ in group]) for group in groups)).laid(
            range(len(groups)), role
        )

    apart = [[letter] for letter in batch]
    if isinstance(b, Stored) and not batch:
        x = grouped(a, first, *([letter] for letter in rows), inner)
        y = _linear(c, x, grouped(b, second, columns, inner, role="weight"))
    else:
        y = c.draft(ops.Matmul(), grouped(a, first, *apart, rows, inner), grouped(b, second, *apart, inner, columns))
    shape: list[Size] = [*y.shape[: len(batch)], *a.sizes(map(first.index, rows)), *b.sizes(map(second.index, columns))]
    return c.held(y).reshaped(*shape), "".join(batch + rows + columns)


def with_bias(c: Call, x: Tensor, bias: Tensor) -> Tensor | None:
    """`x + bias`, if `x` comes from a product or a convolution that can take that bias as its own."""
    if not isinstance(x, Computed) or not isinstance(bias, Stored) or bias.rank > x.rank:
        return None
    draft, crops = c.draft, list[ops.Op]()
    result = value = before_reshape(draft, x.value)
    while (node := draft.producer(value)) and isinstance(node.op, ops.Slice) and node.op.axis > 1:
        crops.insert(0, node.op)
        value = node.inputs[0]
    kinds = (ops.Conv1d, ops.Conv2d, ops.ConvTranspose2d, *[ops.Linear] * (not crops))
    if node is None or not isinstance(node.op, kinds) or len(node.inputs) != 2:
        return None
    axis = value.rank - 1 if isinstance(node.op, ops.Linear) else 1
    bias = bias.with_rank(x.rank).transposed(*x.order)
    if bias.type.numel != value.shape[axis]:
        return None
    # In memory, the axes that the bias covers must be just the features.
    if covered := [index for index, size in enumerate(bias.shape) if size != 1]:
        sizes, start, stop = x.sizes(x.order), covered[0], covered[-1] + 1
        inside = dims.product(result.shape[axis + 1 :])
        if bias.shape[start:stop] != sizes[start:stop] or dims.product(sizes[stop:]) != inside:
            return None
    path, draft.path = draft.path, node.name
    value = draft(node.op, *node.inputs, bias.reshaped(-1).laid([0], "bias"))
    for crop in crops:
        value = draft(crop, value)
    draft.path = path
    return Computed(draft, x.type, x.order, reshape(draft, value, x.value.shape))
