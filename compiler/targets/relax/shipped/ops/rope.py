"""Rotary position embedding."""

from __future__ import annotations

from tvm import tirx

from ..building.module import Tensor
from ..formulas.dtypes import compute_type
from ..formulas.formula import Scope
from ..formulas.shapes import Expr, Index, as_index, equals, simplify
from .movement import concat, split


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate the heads of `x`, which is `[tokens, heads * size]` or `[tokens, heads, size]`.

    In the second form the tables may be narrower than a head, whose other columns then pass unchanged.
    """
    module = x.module
    tokens, size = cos.shape
    if x.rank == 3 and not equals(rest := simplify(x.shape[2] - size), 0):
        rotated, passed = split(x, 2, [size, rest])
        return concat([rope(rotated, cos, sin, interleaved), passed], 2)
    heads = x.shape[1] if x.rank == 3 else simplify(x.shape[1] // size)
    wide = compute_type(x.dtype)

    def definition(scope: Scope, index: Index) -> Expr:
        # Within a head the index is (which of the pair, pair) or (pair, which of the pair), so memory is read in order.
        token, head, major, minor = index
        side, pair = (minor, major) if interleaved else (major, minor)

        def column(member: Expr) -> Expr:
            return pair * 2 + member if interleaved else member * (size // 2) + pair

        def read(member: Expr) -> Expr:
            return scope.read(
                x, [token, head, column(member)] if x.rank == 3 else [token, head * size + column(member)]
            )

        cosine, sine = (scope.read(table, [token, column(side)]).astype(wide) for table in (cos, sin))
        sign = tirx.Select(tirx.EQ(as_index(side), as_index(0)), tirx.const(-1, wide), tirx.const(1, wide))
        return scope.rounded(read(side) * cosine + read(1 - side) * sign * sine, x.dtype)

    shape = (tokens, heads, size // 2, 2) if interleaved else (tokens, heads, 2, size // 2)
    return module.view(module.compute("rope", [x, cos, sin], shape, x.dtype, definition, interleaved), x.shape)
