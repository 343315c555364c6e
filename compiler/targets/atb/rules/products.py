"""Matrix products. Linear takes rank 2 or 3, and does not broadcast."""

from __future__ import annotations

from .... import dims, ops
from ....ir import Value
from ....ops.contract.checks import broadcast
from ....ops.internal import MatmulAdd
from ..lowering import HALF, Lowering, Rule, only


def linear(b: Lowering, x: Value, weight: Value, bias: Value | None = None, *, transposed: bool = True) -> Value:
    """`x` of any rank times a matrix, which is `[out, in]` if `transposed`; or a batch times a batch of them."""
    b.need("matrix product", x, HALF)  # its float32 kernel is made for routing gates, and not for every size
    columns = weight.shape[-2 if transposed else -1]
    rows = x if x.rank in (2, 3) else b.reshape(x, dims.product(x.shape[:-1]), x.shape[-1])
    params = {"hasBias": bias is not None, **({} if transposed else {"transposeB": False})}
    y = b.kernel("Linear", params, [rows, weight, *([bias] if bias else [])], rows.type.with_axis(-1, columns))
    return b.reshape(y, *x.shape[:-1], columns)


def lower_matmul(b: Lowering, op: ops.Matmul, x: Value, y: Value) -> Value:
    if y.rank <= 2:
        return linear(b, x, y if y.rank == 2 else b.reshape(y, -1, 1), transposed=False)
    x = x if x.rank > 1 else b.reshape(x, 1, -1)
    batch = broadcast("b", x.shape[:-2], y.shape[:-2])
    x, rank = b(ops.Expand(shape=(*batch, *x.shape[-2:])), x), len(batch)
    # Where `y` is the same along an axis, that axis gives more rows of `x`. So `y`, often a weight, is never copied.
    own = (1,) * (rank + 2 - y.rank) + y.shape[:-2]
    order = [*sorted(range(rank), key=lambda axis: own[axis] != batch[axis]), rank, rank + 1]
    x, count = b.transpose(x, *order), dims.product(own)
    rows = b.reshape(x, count, dims.product(x.shape[:-1]) // count, x.shape[-1])
    product = linear(b, rows, b.reshape(y, count, *y.shape[-2:]), transposed=False)
    return b.transpose(b.reshape(product, *x.shape[:-1], y.shape[-1]), *map(order.index, range(rank + 2)))


RULES: dict[type[ops.Op], Rule] = {
    ops.Linear: lambda b, op, *operands: linear(b, *operands),
    MatmulAdd: lambda b, op, *operands: linear(b, *operands, transposed=False),
    ops.Matmul: only(HALF, lower_matmul, "matrix product"),
}
