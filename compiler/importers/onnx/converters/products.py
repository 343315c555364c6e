"""Matrix products."""

from __future__ import annotations

from .... import ops
from ....ir import Value
from ...translate.einsum import einsum
from ..builder import OnnxBuilder
from .elementwise import added, scaled
from .table import converts, require


@converts("MatMul", 1, 13)
def matmul(g: OnnxBuilder, a: Value, b: Value) -> Value:
    return g(ops.Matmul(), a, b)


@converts("Gemm", 7, 13)
def gemm(
    g: OnnxBuilder,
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
    a = g.swap(a, -1, -2) if transA else a
    c = None if c is None or beta == 0 else scaled(g, c, beta)
    if transB and alpha == 1 and c is not None and c.shape == b.shape[:1]:
        return g(ops.Linear(), a, b, c)
    return added(g, scaled(g, g(ops.Linear() if transB else ops.Matmul(), a, b), alpha), c)


@converts("Einsum", 12, 28)
def einsum_(g: OnnxBuilder, *operands: Value, equation: str) -> Value:
    return einsum(g, equation, *operands)
