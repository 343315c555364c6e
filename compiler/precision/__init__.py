"""`--precision`: runs some nodes in another dtype than the spec gives them.

`plan` says which dtype each node and each tensor gets, and `rewrite` adds the casts between them. The result is an
ordinary graph, which the golden and every target take as it is.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ..dtypes import DType, parse_dtype
from ..errors import GraphcError
from ..ir import Graph
from .plan import Plan
from .rewrite import with_casts

Precision = Mapping[str, object] | Sequence[str] | str
"""A dtype for each pattern of nodes, as a mapping or as `PATTERN=DTYPE`. Where two match a node, the later one wins."""


def with_precision(graph: Graph, precision: Precision | None) -> Graph:
    """The graph with these choices after any that it has already."""
    added = () if precision is None else tuple(_choices(precision, graph.dtype))
    if not added:
        return graph
    plain, choices = replace(graph.unmixed or graph, ranks=graph.ranks), graph.precision + added
    spec_hash = hashlib.sha256(json.dumps([plain.spec_hash, choices]).encode()).hexdigest()
    return replace(with_casts(Plan(plain, choices)), precision=choices, unmixed=plain, spec_hash=spec_hash)


def _choices(precision: Precision, default: DType) -> Iterator[tuple[str, DType]]:
    if isinstance(precision, Mapping):
        pairs = list(precision.items())
    else:
        is_list = isinstance(precision, Sequence) and not isinstance(precision, str)
        pairs = [_pair(text) for text in (precision if is_list else [precision])]
    for pattern, word in pairs:
        if not isinstance(pattern, str):
            raise GraphcError(f"a pattern of nodes in a precision must be text, and not {pattern!r}")
        if not (dtype := parse_dtype(str(word).strip(), default)).is_float:
            raise GraphcError(f"the precision of '{pattern}' must be a float dtype, and is {dtype}")
        yield pattern, dtype


def _pair(text: object) -> tuple[str, object]:
    pattern, _, word = text.rpartition("=") if isinstance(text, str) else ("", "", "")
    if not pattern.strip() or not word.strip():
        raise GraphcError(f"a precision is PATTERN=DTYPE, as in 'layers.*.mlp_out=bfloat16', and not {text!r}")
    return pattern.strip(), word
