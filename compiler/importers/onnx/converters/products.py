"""Matrix products."""

from __future__ import annotations

from .... import ops
from ....ir import Value
from ...translate.einsum import einsum
from ..draft import OnnxDraft
from .elementwise import added, scaled
from .table import require, rule


@rule("MatMul", 1, 13)
def matmul(d: OnnxDraft, a: Value, b: Value) -> Value:
    return d(ops.Matmul(), a, b)


@rule("Gemm", 7, 13)
def gemm(
    d: OnnxDraft,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    require(a.rank == b.rank == 2, f"A and B must be matrices, and are {a.type} and {b.type}")
    a = d.swap(a, -1, -2) if transA else a
    c = None if c is None or beta == 0 else scaled(d, c, beta)
    if transB and alpha == 1 and c is not None and c.shape == b.shape[:1]:
        return d(ops.Linear(), a, b, c)
    return added(d, scaled(d, d(ops.Linear() if transB else ops.Matmul(), a, b), alpha), c)


@rule("Einsum", 12, 28)
def einsum_(d: OnnxDraft, *operands: Value, equation: str) -> Value:
    return einsum(d, equation, *operands)
