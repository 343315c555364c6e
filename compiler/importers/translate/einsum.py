"""An einsum as transposes, sums and matrix products."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ... import dims, ops
from ...errors import GraphcError
from ...ir import Value
from .builder import GraphBuilder

_Term = tuple[Value, list[str]]
"""A tensor, and a label for each of its axes."""


def einsum(g: GraphBuilder, equation: str, *operands: Value) -> Value:
    """Contracts the operands from left to right."""
    terms, result = _parse(equation.replace(" ", ""), operands)
    terms = [_diagonal(g, *term) for term in terms]
    current = terms[0]
    for index, term in enumerate(terms[1:], 2):
        current = _contract(g, current, term, {*result, *(label for _, labels in terms[index:] for label in labels)})
    x, labels = _summed(g, current, set(result))
    return g.transpose(x, *map(labels.index, result))


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[_Term], list[str]]:
    """The axes of an ellipsis are labelled by their distance from its end, so that they broadcast."""
    term = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
    left, arrow, right = equation.partition("->")
    written = left.split(",")
    well_formed = re.fullmatch(rf"{term}(,{term})*(->{term})?", equation) and len(written) == len(operands)
    if not well_formed:
        raise GraphcError(f"'{equation}' is not a valid einsum equation for {len(operands)} operands")

    def labels(text: str, unnamed: int) -> list[str]:
        before, dots, after = text.partition("...")
        return [*before, *(f".{back}" for back in range(unnamed if dots else 0, 0, -1)), *after]

    counts = [x.rank - len(text.replace("...", "")) for x, text in zip(operands, written, strict=True)]
    terms = [(x, labels(text, count)) for x, text, count in zip(operands, written, counts, strict=True)]
    once = "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    result = labels(right if arrow else f"...{once}", max(counts))
    used = {label for _, each in terms for label in each}
    fits = all(x.rank == len(each) for x, each in terms) and len(used.intersection(result)) == len(result)
    if not fits:
        raise GraphcError(f"'{equation}' does not fit {', '.join(str(x.type) for x in operands)}")
    return terms, result


def _diagonal(g: GraphBuilder, x: Value, labels: list[str]) -> _Term:
    while twice := [label for label in labels if labels.count(label) > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == twice[0]][:2]
        rest, size = [axis for axis in range(x.rank) if axis not in pair], x.shape[pair[0]]
        x = g.transpose(x, *rest, *pair)
        flat = g.reshape(x, *x.shape[:-2], size * size)
        x = g(ops.Gather(axis=-1), flat, g(ops.Mul(), g(ops.Arange(stop=size)), g.constant(size + 1)))
        labels = [*(labels[axis] for axis in rest), twice[0]]
    return x, labels


def _summed(g: GraphBuilder, term: _Term, kept: set[str]) -> _Term:
    x, labels = term
    axes = tuple(axis for axis, label in enumerate(labels) if label not in kept)
    return g(ops.Sum(axes=axes), x) if axes else x, [label for label in labels if label in kept]


def _contract(g: GraphBuilder, first: _Term, second: _Term, kept: set[str]) -> _Term:
    for label in set(first[1]) & set(second[1]) - kept:  # an axis of 1 broadcasts, so the other is summed alone
        sizes = [x.shape[labels.index(label)] for x, labels in (first, second)]
        if sizes.count(1) == 1:
            first, second = (_summed(g, term, set(term[1]) - {label}) for term in (first, second))
    first, second = _summed(g, first, kept | set(second[1])), _summed(g, second, kept | set(first[1]))
    batch = [label for label in first[1] if label in second[1] and label in kept]
    inner = [label for label in first[1] if label in second[1] and label not in kept]
    rows, columns = ([label for label in labels if label not in batch + inner] for _, labels in (first, second))

    def matrices(term: _Term, *groups: list[str]) -> tuple[Value, dict[str, dims.Size]]:
        x, labels = term
        sizes = dict(zip(labels, x.shape, strict=True))
        ordered = g.transpose(x, *map(labels.index, batch + groups[0] + groups[1]))
        merged = (dims.product(sizes[label] for label in group) for group in groups)
        return g.reshape(ordered, *ordered.shape[: len(batch)], *merged), sizes

    (a, a_sizes), (b, b_sizes) = matrices(first, rows, inner), matrices(second, inner, columns)
    product = g(ops.Matmul() if inner else ops.Mul(), a, b)
    shape = (*product.shape[:-2], *(a_sizes[label] for label in rows), *(b_sizes[label] for label in columns))
    return g.reshape(product, *shape), batch + rows + columns
