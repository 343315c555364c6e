"""The products of the chosen experts, and their weighted sum."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from ... import dims
from ...dims import Size
from ...dtypes import I32
from ...values import TensorType, Value
from ..contract.cases import Case, Rejects
from ..contract.checks import expect, expect_float, expect_index, expect_layout, expect_shape, fixed
from ..contract.division import Division
from ..contract.mistakes import Mistake
from ..contract.op import Builder, Op, Product
from ..contract.roles import Around, Choices, Role
from ..contract.tensors import Noise, Tensor, Torch
from ..creation import Arange
from ..elementwise.arithmetic import Add, Div, Minimum, Mul, Sub
from ..elementwise.logic import Equal, LessEqual
from ..indexing import Gather, TakeAlong
from ..products import Linear, Matmul
from ..reductions import Argmax, Cumsum, Sum


class ExpertLinear(Op):
    """Applies `linear` with each expert that `ids` `[T, k]` chooses for a token. The result is `[T, k, N]`.

    `weight` is `[E, N, K]`, and `bias` is `[E, N]`. An id is from 0 to E - 1. `x` is `[T, K]`, or `[T, k, K]` with one
    row for each chosen expert.
    """

    name, operands, mixes, linear_in = "expert_linear", ("x", "weight", "ids", "bias?"), True, (0,)
    read_in_part = (1,)
    cases = (
        Case("[n, 32]", "weight [4, 48, 32]", "int64[n, 2]"),
        Case("[n, 3, 16]", "weight [24, 32, 16]", "int32[n, 3]", "weight [24, 32]"),
        Rejects("[n, 8]", "[4, 8, 6]", "int64[n, 2]", error="must be [4, 8, 8]"),
        Rejects("[n, 3, 8]", "[4, 6, 8]", "int64[n, 2]", error="must be [n, 2, 8]"),
        Rejects("[n, 8]", "[4, 6, 8]", "[n, 2]", error="int32 or int64"),
    )

    def infer(self, x: TensorType, weight: TensorType, ids: TensorType, bias: TensorType | None = None) -> TensorType:
        expect_float(x=x, weight=weight, bias=bias)
        expect_index(ids=ids)
        experts, rows, _ = expect_layout("weight", weight, "E", "N", "K")
        tokens, k = expect_layout("ids", ids, "T", "k")
        fixed(experts, "weight", "the number of experts")
        expect(x.rank in (2, 3), "x", f"x must be [T, K] or [T, k, K], and has shape {list(x.shape)}")
        expect_shape("x", x, (*ids.shape[: x.rank - 1], x.shape[-1]), "ids")
        expect_shape("weight", weight, (experts, rows, x.shape[-1]), "the last axis of x")
        expect_shape("bias", bias, (experts, rows), "weight")
        return x.with_shape(tokens, k, rows)

    def compute(self, torch: Torch, x: Tensor, weight: Tensor, ids: Tensor, bias: Tensor | None = None) -> Tensor:
        return _each_expert(Linear().compute, torch, x, weight, ids, bias)

    def kernel_error(
        self, torch: Torch, noise: Noise, y: Tensor, x: Tensor, weight: Tensor, ids: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        error = torch.zeros_like(y)
        for places, operands in _by_expert(x, weight, ids, bias):
            error[places] = Linear().kernel_error(torch, noise, y[places], *operands)
        return error

    def decompose(self, b: Builder, x: Value, weight: Value, ids: Value, bias: Value | None = None) -> Value:
        """The choices are sorted by expert into tiles of one size, and each tile is multiplied by its expert's matrix.

        That is about twice the needed work, and it copies at most twice as many matrices as there are experts.
        """

        def product(tiles: Value, owners: Value) -> Value:
            return times_matrices(b, tiles, b.widen(b(Gather(), weight, owners)))

        y = in_tiles(b, x, ids, weight.shape[0], product)
        return b.cast(y if bias is None else b(Add(), y, b.widen(b(Gather(), bias, ids))), x.dtype)

    def as_product(self, x: TensorType, *_: TensorType) -> Product:
        return Product(x.shape[-1], (-1, -1), bias_operand=3, bias_by_row=True)

    def roles(self, *types: TensorType) -> Mapping[int, Role]:
        return {**super().roles(*types), 2: Choices(types[1].shape[0])}

    def mistakes(self, x: TensorType, weight: TensorType, ids: TensorType, *bias: TensorType) -> Iterator[Mistake]:
        for mistake in Linear().mistakes(x, *(each.with_shape(*each.shape[1:]) for each in (weight, *bias))):
            yield replace(mistake, compute=partial(_each_expert, mistake.compute))
        yield from expert_mistakes(self, x, weight, ids, *bias)

    def divisions(self, x: TensorType, *others: TensorType) -> Iterator[Division]:
        count = 1 + len(others)
        yield Division((None, 1, None, 1)[:count], (2,))
        yield Division((x.rank - 1, 2, None, None)[:count], (None,), summed=True)


def in_tiles(b: Builder, x: Value, ids: Value, experts: Size, product: Callable[[Value, Value], Value]) -> Value:
    """`[T, k, N]`. From tiles `[count, length, K]` and each tile's expert, `product` gives `[count, length, N]`."""
    (tokens, k), (owners, choices, places) = ids.shape, _tiles(b, b.cast(ids, I32), experts)
    if x.rank == 2:
        choices = b(Div(rounding="floor"), choices, _number(b, k))
    products = product(b(Gather(), b.reshape(x, tokens * k, x.shape[2]) if x.rank == 3 else x, choices), owners)
    return b(Gather(), b.reshape(products, choices.type.numel, products.shape[2]), places)


def times_matrices(b: Builder, tiles: Value, matrices: Value) -> Value:
    """Each tile by its own matrix `[N, K]`. The matrices come first, so that no target transposes them."""
    return b.transpose(b(Matmul(), matrices, b.transpose(b.widen(tiles), 0, 2, 1)), 0, 2, 1)


def expert_mistakes(op: Op, *types: TensorType) -> Iterator[Mistake]:
    """Those of choosing the experts. The ids are the operand before the bias, and the one before them is stacked."""
    place = op.operands.index("ids")

    def by_other_ids(says: str, change: Callable[[Tensor], Tensor]) -> Mistake:
        return op.with_operands(
            "expert", says, lambda *x: (*x[:place], change(x[place]) % len(x[place - 1]), *x[place + 1 :])
        )

    yield by_other_ids("the wrong expert: each id one too high", lambda ids: ids + 1)
    yield by_other_ids("the wrong expert: each id one too low", lambda ids: ids - 1)
    yield by_other_ids("expert 0 for every token", lambda ids: ids * 0)
    if types[place].shape[1] != 1:
        yield by_other_ids("a token's first expert for all its choices", lambda ids: ids[:, :1].expand_as(ids))
        yield by_other_ids("a token's experts in ascending order, not that of ids", lambda ids: ids.sort().values)
        yield by_other_ids("the ids read as [k, T]", lambda ids: ids.reshape(ids.shape[::-1]).T)
    if len(types) > place + 1:
        says = "the bias of expert 0 for every expert"
        yield op.with_operands("bias", says, lambda *x: (*x[:-1], x[-1][:1].expand_as(x[-1])))


def _each_expert(
    linear: Callable[..., Tensor], torch: Torch, x: Tensor, weight: Tensor, ids: Tensor, bias: Tensor | None = None
) -> Tensor:
    y = x.new_zeros((*ids.shape, weight.shape[1]))
    for places, operands in _by_expert(x, weight, ids, bias):
        y[places] = linear(torch, *operands).to(y.dtype)
    return y


def _by_expert(
    x: Tensor, weight: Tensor, ids: Tensor, bias: Tensor | None
) -> Iterator[tuple[tuple[Tensor, ...], list[Tensor]]]:
    """For each expert that was chosen: the places of its choices, and the operands of its `linear`."""
    for expert in sorted(set(ids.flatten().tolist())):
        expect(0 <= expert < len(weight), "ids", f"expert {expert} is outside 0 to {len(weight) - 1}")
        places = (ids == expert).nonzero().unbind(1)
        own = [each[expert].to(x.dtype) for each in (weight, bias) if each is not None]
        yield places, [x[places[: x.ndim - 1]], *own]


def _number(b: Builder, size: Size) -> Value | int:
    return size if isinstance(size, int) else b(Arange(start=size, stop=size + 1, dtype=I32))


def _tiles(b: Builder, ids: Value, experts: Size) -> tuple[Value, Value, Value]:
    """Each tile's expert, the flat choice in each place of each tile, and the flat place of each choice.

    A place that is left over gets any choice.
    """
    tokens, k = ids.shape
    count, length = dims.minimum(tokens * k, 2 * experts), (tokens * k + experts - 1) // experts
    tile = _number(b, length)

    def up_to(stop: Size) -> Value:
        return b(Arange(stop=stop, dtype=I32))

    def search(ascending: Value, wanted: Value) -> Value:
        """The first position on the last axis that holds more than is wanted, or else the last."""
        passed = b(Sum(axes=(-1,)), b.cast(b(LessEqual(), ascending, wanted), I32))
        return b(Minimum(), passed, _number(b, ascending.shape[-1] - 1))

    flat = b.reshape(ids, tokens * k, 1)
    hits = b.cast(b(Equal(), flat, up_to(experts)), I32)
    so_far = b(Cumsum(axis=0), hits)
    needed = b(Div(rounding="floor"), b(Add(), b(Sum(axes=(0,)), hits), _number(b, length - 1)), tile)
    ends = b(Cumsum(axis=0), needed)
    starts = b(Mul(), b(Sub(), ends, needed), tile)
    reached = b(Add(), so_far, starts)
    places = b.reshape(b(Sub(), b(TakeAlong(axis=1), reached, flat), 1), tokens, k)

    owners = search(ends, b.reshape(up_to(count), count, 1))
    by_token = b.reshape(b.narrow(b.reshape(reached, tokens, k, experts), 1, k - 1, 1), tokens, experts)
    numbers = b.reshape(up_to(count * length), count, length, 1)
    token = search(b.reshape(b(Gather(), b.transpose(by_token, 1, 0), owners), count, 1, tokens), numbers)
    which = b(Argmax(), b.cast(b(Equal(), b(Gather(), places, token), numbers), I32))
    return owners, b(Add(), b(Mul(), token, _number(b, k)), b.cast(which, I32)), places


class ExpertSum(Op):
    """The weighted sum of `y` `[T, k, N]` over the k experts of each token. `weights` is `[T, k]`."""

    name, operands, mixes, linear_in = "expert_sum", ("y", "weights"), True, (0,)
    takes_partial_sums = True
    cases = (
        Case("[n, 4, 32]", "[n, 4]"),
        Rejects("[n, 2, 8]", "[n, 3]", error="must be [n, 2]"),
        Rejects("float16[n, 2, 8]", "float32[n, 2]", error="add a cast"),
    )

    def infer(self, y: TensorType, weights: TensorType) -> TensorType:
        expect_float(y=y, weights=weights)
        tokens, k, size = expect_layout("y", y, "T", "k", "N")
        expect_shape("weights", weights, (tokens, k), "y")
        return y.with_shape(tokens, size)

    def compute(self, torch: Torch, y: Tensor, weights: Tensor) -> Tensor:
        return (y * weights[..., None]).sum(1)

    def kernel_error(self, torch: Torch, noise: Noise, result: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        """A kernel may round each term, and the running total after each but the last."""
        terms, k = (y * weights[..., None]).square_().sum(1).sqrt_(), y.shape[1]
        totals = torch.maximum(terms, result.abs()) * (noise.of_sum(k) + noise.store * (max(k - 2, 0) / 2) ** 0.5)
        return torch.hypot(totals, terms * (noise.store**2 * (k > 1) + noise.operand**2) ** 0.5)

    def decompose(self, b: Builder, y: Value, weights: Value) -> Value:
        terms = b(Mul(), b.widen(y), b.reshape(b.widen(weights), *weights.shape, 1))
        return b.cast(b(Sum(axes=(1,)), terms), y.dtype)

    def roles(self, y: TensorType, weights: TensorType) -> Mapping[int, Role]:
        return {1: Around(0.5, 0.2)}

    def magnitude(self, y: float, weights: float) -> float:
        return y * weights

    def mistakes(self, y: TensorType, weights: TensorType) -> Iterator[Mistake]:
        def weighted(says: str, change: Callable[[Tensor], Tensor]) -> Mistake:
            return self.with_operands("weights", says, lambda y, weights: (y, change(weights)))

        yield weighted("the weights left out", lambda w: w.new_ones(w.shape))
        yield weighted("the weights applied twice", lambda w: w.square())
        if y.shape[1] != 1:
            yield weighted("the mean of the experts, without their weights", lambda w: w * 0 + 1 / w.shape[1])
            yield weighted("the weights in reverse order", lambda w: w.flip(1))
            yield self.with_operands("tail", "a token's last expert left out", lambda y, w: (y[:, :-1], w[:, :-1]))
            says = "a token's last expert alone: each overwrites the one before"
            yield self.with_operands("tail", says, lambda y, w: (y[:, -1:], w[:, -1:]))

    def divisions(self, y: TensorType, weights: TensorType) -> Iterator[Division]:
        yield Division((2, None), (1,))
