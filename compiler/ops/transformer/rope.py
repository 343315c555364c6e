"""Rotary position embedding."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Literal

from ...dtypes import F32
from ...values import TensorType, Value
from ..contract.attributes import Word
from ..contract.cases import Case, Rejects
from ..contract.checks import expect, expect_float, expect_layout, expect_shape, fixed
from ..contract.division import Division, by_heads
from ..contract.mistakes import Mistake
from ..contract.op import Builder, Op
from ..contract.roles import Angles, Role
from ..contract.tensors import Noise, Outputs, Tensor, Torch
from ..elementwise.arithmetic import Add, Mul
from ..elementwise.unary import Neg
from ..movement import Concat, Split


class Rope(Op):
    """Rotary position embedding (RoPE). Rotates each head of `q` and `k` by the tables `cos` and `sin`.

    `q` and `k` are `[T, H * D]` or `[T, H, D]`. The tables are `[T, D]`, and can be float32. With the style `half`, a
    row of a table has the layout `a b c a b c`. With `interleaved`, the layout is `a a b b c c`. In the form
    `[T, H, D]`, a head can be wider than the tables. Then only the first columns of each head are rotated, and the
    other columns stay unchanged.
    """

    name, operands, never_gathers = "rope", ("q", "k", "cos", "sin"), True
    mixes, linear_in = True, (0, 1)
    style: Annotated[Literal["half", "interleaved"], Word] = "half"
    cases = (
        Case("[n, 64]", "[n, 32]", "[n, 16]", "[n, 16]", outputs=2),
        Case("[n, 4, 16]", "[n, 2, 16]", "[n, 16]", "[n, 16]", style="interleaved", outputs=2),
        Case("[n, 2, 32]", "[n, 64]", "float32[n, 32]", "float32[n, 32]", outputs=2),
        Case("[n, 3, 6]", "[n, 2, 6]", "[n, 6]", "[n, 6]", outputs=2),
        Case("[n, 8]", "[n, 4]", "[n, 4]", "[n, 4]", style="interleaved", outputs=2),
        Case("[n, 4, 32]", "[n, 2, 32]", "[n, 16]", "[n, 16]", outputs=2),
        Case("[n, 2, 7]", "[n, 1, 4]", "[n, 4]", "[n, 4]", style="interleaved", outputs=2),
        Rejects("[n, 2, 4]", "[n, 2, 4]", "[n, 8]", "[n, 8]", outputs=2, error="at least 8"),
        Rejects("[n, 32]", "[n, 32]", "[64, 16]", "[64, 16]", outputs=2, error="gather"),
    )

    def infer(self, q: TensorType, k: TensorType, cos: TensorType, sin: TensorType) -> tuple[TensorType, ...]:
        expect_float(q=q, k=k)
        expect_float(cos=cos, sin=sin)
        expect(cos.dtype in (q.dtype, F32), "cos", f"cos and sin must be {q.dtype} or float32, and are {cos.dtype}")
        rows, width = expect_layout("cos", cos, "T", "D")
        size = fixed(width, "cos", "the head size")
        expect(size % 2 == 0, "cos", f"the head size must be even, and is {width}")
        expect_shape("sin", sin, cos.shape, "cos")
        for name, x in (("q", q), ("k", k)):
            heads = x.shape[1] % size == 0 if x.rank == 2 else x.rank == 3 and fixed(x.shape[2], name, "D") >= size
            message = f"{name} must be [T, H * {width}], or [T, H, D] with D at least {width}"
            expect(heads, name, f"{message}, and has shape {list(x.shape)}")
            message = f"{name} has {x.shape[0]} tokens, but cos has {rows} rows; gather or slice the tables first"
            expect(x.shape[0] == rows, "cos", message)
        return q, k

    @staticmethod
    def is_partial(q: TensorType | Value, k: TensorType | Value, cos: TensorType | Value, *_: object) -> bool:
        """Whether some columns of a head pass unrotated."""
        return any(x.rank == 3 and x.shape[2] != cos.shape[1] for x in (q, k))

    def _terms(self, torch: Torch, x: Tensor, cos: Tensor, sin: Tensor, passed: float = 1) -> tuple[Tensor, Tensor]:
        """The two terms of the result. The columns that are not rotated are in the first, times `passed`."""
        if x.ndim == 3 and x.shape[2] > (width := cos.shape[1]):
            straight, crossed = self._terms(torch, x[..., :width], cos, sin)
            rest = x[..., width:]
            return torch.cat((straight, rest * passed), 2), torch.cat((crossed, torch.zeros_like(rest)), 2)
        heads = x.reshape(len(x), -1, cos.shape[1])
        if self.style == "half":
            first, second = heads.chunk(2, -1)
            turned = torch.cat((-second, first), -1)
        else:
            turned = torch.stack((-heads[..., 1::2], heads[..., 0::2]), -1).flatten(-2)
        return (heads * cos[:, None]).reshape(x.shape), (turned * sin[:, None]).reshape(x.shape)

    def compute(self, torch: Torch, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Outputs:
        return tuple(torch.add(*self._terms(torch, x, cos, sin)) for x in (q, k))

    def kernel_error(
        self, torch: Torch, noise: tuple[Noise, ...], y: Outputs, q: Tensor, k: Tensor, *tables: Tensor
    ) -> Outputs:
        rounding = 1.4 * max(noise[0].store, noise[0].operand)  # the tables and both products may be rounded
        passed, (cos, sin) = noise[0].operand / (rounding or 1), tables
        return tuple(torch.hypot(*self._terms(torch, x, cos, sin, passed)) * rounding for x in (q, k))

    def decompose(self, b: Builder, q: Value, k: Value, cos: Value, sin: Value) -> list[Value]:
        tokens, width = cos.shape
        if self.is_partial(q, k, cos):
            return self._on_first_columns(b, q, k, cos, sin)
        pairs, axis = ((2, width // 2), 2) if self.style == "half" else ((width // 2, 2), 3)
        cos, sin = (b.reshape(b.cast(table, q.dtype.wide), tokens, 1, *pairs) for table in (cos, sin))
        results = []
        for x in (q, k):
            heads = b.reshape(b.widen(x), tokens, -1, *pairs)
            first, second = b.apply(Split(axis=axis, parts=2), heads)
            turned = b(Concat(axis=axis), b(Neg(), second), first)
            rotated = b(Add(), b(Mul(), heads, cos), b(Mul(), turned, sin))
            results.append(b.cast(b.reshape(rotated, *x.shape), x.dtype))
        return results

    def _on_first_columns(self, b: Builder, q: Value, k: Value, cos: Value, sin: Value) -> list[Value]:
        width = cos.shape[1]
        parts = [
            b.apply(Split(axis=2, sizes=(width, x.shape[2] - width), parts=2), x)
            if self.is_partial(x, x, cos)
            else (x,)
            for x in (q, k)
        ]
        rotated = b.apply(self, parts[0][0], parts[1][0], cos, sin)
        return [b(Concat(axis=2), x, *rest) if rest else x for x, (_, *rest) in zip(rotated, parts, strict=True)]

    def roles(self, *_: TensorType) -> Mapping[int, Role]:
        return {2: Angles("cos", self.style), 3: Angles("sin", self.style)}

    def carried(self, output: int, count: int) -> Iterable[int]:
        return (output,)

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        other = self.replace(style="interleaved" if self.style == "half" else "half")

        def with_its_tables(torch: Torch, q: Tensor, k: Tensor, *tables: Tensor) -> Outputs:
            if self.style == "half":
                return other.compute(torch, q, k, *(t.chunk(2, 1)[0].repeat_interleave(2, 1) for t in tables))
            return other.compute(torch, q, k, *(t[:, ::2].repeat(1, 2) for t in tables))

        def last_columns(torch: Torch, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Outputs:
            shifts = [cos.shape[1] if x.ndim == 3 else 0 for x in (q, k)]
            rotated = self.compute(torch, q.roll(shifts[0], -1), k.roll(shifts[1], -1), cos, sin)
            return tuple(x.roll(-shift, -1) for x, shift in zip(rotated, shifts, strict=True))

        if self.is_partial(*types):
            yield Mistake("rope part", "the last columns of each head rotated instead of the first", last_columns)
        yield Mistake("rope style", f"{other.style} rope instead of {self.style}", with_its_tables)
        yield Mistake("rope style", f"{other.style} rope, on tables laid out for {self.style}", other.compute)
        yield self.with_operands("rope sign", "rope with its sign flipped", lambda q, k, cos, sin: (q, k, cos, -sin))
        yield self.with_operands("operands", "cos and sin swapped", lambda q, k, cos, sin: (q, k, sin, cos))
        says = "each token rotated by the angles of the one before"
        yield self.with_operands("positions", says, lambda q, k, cos, sin: (q, k, cos.roll(1, 0), sin.roll(1, 0)))
        yield Mistake("skipped", "rope not applied", lambda torch, q, k, cos, sin: (q, k))

    def divisions(self, q: TensorType, k: TensorType, cos: TensorType, sin: TensorType) -> Iterator[Division]:
        queries, keys = (x.shape[1] // (cos.shape[1] if x.rank == 2 else 1) for x in (q, k))
        yield by_heads((1, 1, None, None), (1, 1), {1: keys, 5: keys}, {"query heads": queries})
