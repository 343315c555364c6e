"""The patterns that turn what an exporter wrote into what a person would.

A pattern is given a node whose operands are in the builder. It may add nodes, and give what stands for the node's one
output. It may rely only on what it proves for every size of the free dims.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from ...builder import rewire
from ...ir import Node, Value
from ..translate.builder import GraphBuilder
from . import attention, exported, formulas, indices, products, tidying

Pattern = Callable[[GraphBuilder, Node], Value | None]
_MOST_PASSES = 16
_PATTERNS = (
    tidying.without_no_ops,
    tidying.merged,
    tidying.roots,
    indices.uniform_values,
    indices.gather_as_slice,
    tidying.without_expand,
    tidying.without_widening,
    products.linear,
    products.with_bias,
    products.over_leading_axes,
    products.with_padding,
    formulas.activation,
    formulas.trailing_norm,
    exported.softmax,
    exported.swap_of_batches,
    exported.group_norm,
    formulas.with_affine,
    attention.from_parts,
    attention.simplified,
)


def recognised(g: GraphBuilder, more: Sequence[Pattern] = ()) -> GraphBuilder:
    """The graph once no pattern applies, with equal constants merged, and nodes that compute the same."""
    for _ in range(_MOST_PASSES):
        g, changed = _one_pass(g, (*_PATTERNS, *more))
        if not changed:
            break
    return g


def _one_pass(old: GraphBuilder, patterns: Sequence[Pattern]) -> tuple[GraphBuilder, bool]:
    g, nodes, changed = old.emptied(), old.live_nodes(), False
    read = [*(value for node in nodes for value in node.inputs), *old.outputs.values()]
    reads, seen = Counter(value.name for value in read), dict[Hashable, tuple[Value, ...]]()
    arrays = (value for value in dict.fromkeys(read) if value.is_constant and not value.is_literal)
    replaced = {value.name: seen.setdefault((value.type, value.data.tobytes()), (value,))[0] for value in arrays}
    added: dict[Hashable, list[Node]] = {}

    def rebuild(node: Node) -> tuple[Value, ...]:
        nonlocal changed
        g.path, key = node.name, (repr(node.op), *(value.name for value in node.inputs))
        changed |= key in seen
        if key not in seen:
            start = len(g.nodes)
            result = next((found for pattern in patterns if (found := pattern(g, node)) is not None), None)
            assert result is None or (result.type,) == tuple(value.type for value in node.outputs), node.op
            changed |= result is not None
            seen[key] = g.apply(node.op, *node.inputs) if result is None else (result,)
            added[key] = g.nodes[start:]
        g.keep_wide(added[key] if node.outputs[0].name in g.wide else ())
        for before, after in zip(node.outputs, seen[key], strict=True):
            if before.name in g.labels:
                g.labels.setdefault(after.name, g.labels[before.name])
            g.readers[after.name] += reads[before.name]
        return seen[key]

    rewire(nodes, rebuild, replaced)
    g.outputs = {name: replaced.get(value.name, value) for name, value in old.outputs.items()}
    return g, changed
