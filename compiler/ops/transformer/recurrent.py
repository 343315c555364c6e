"""What the ops share that carry a state through each sequence, and the causal convolution."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

from ...dims import Size
from ...values import Guard, TensorType
from ..contract.attributes import Count
from ..contract.cases import Case, Rejects
from ..contract.checks import at_least, expect, expect_float, expect_index, expect_layout, expect_shape, fixed
from ..contract.division import Division
from ..contract.mistakes import Mistake
from ..contract.op import Op
from ..contract.roles import BlockTable, ContextLengths, Factor, Lengths, Role, Slots
from ..contract.tensors import Noise, Tensor, Torch
from .attending import checked_lengths

Advance: TypeAlias = Callable[..., tuple[Tensor, Tensor]]
"""From torch, the state before a sequence and its own operands, to its result and the state after it."""

PLACES = ("state", "slots", "seq_len", "block_tables?", "context_lens?")
"""The last operands of a recurrent op."""


class Recurrent(Op):
    """Its state has an entry for each block of the paged caches, so the inputs of attention say where each is kept.

    To the golden the state is a cache, in which an entry is as many rows as the state's second axis is long.
    """

    block_size: Count
    mixes, never_gathers = True, True
    way_out = "run it on the torch target, or judge a dump of it with `verify --against`"
    for_all_tokens: ClassVar[tuple[int, ...]] = ()
    """The operands before the state that have no row for each token."""

    def _advance(self, torch: Torch, start: Tensor, /, *own: Any, **_: Any) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _check_places(self, tokens: Size, slots: TensorType, seq_len: TensorType, *context: TensorType) -> None:
        expect_index(slots=slots, seq_len=seq_len)
        expect_shape("slots", slots, (tokens,), self.operands[0])
        (batch,) = expect_layout("seq_len", seq_len, "B")
        if context:
            expect(len(context) == 2, "block_tables", "block_tables needs context_lens, to find a sequence's state")
            tables, lengths = context
            expect_index(block_tables=tables, context_lens=lengths)
            expect_shape("block_tables", tables, (batch, expect_layout("block_tables", tables, "B", "n")[1]), "seq_len")
            expect_shape("context_lens", lengths, (batch,), "seq_len")

    def guards(self, *types: TensorType) -> Iterator[Guard]:
        for tables in types[self.caches[0] + 3 :][:1]:
            tokens, rows = types[0].shape[0], tables.numel * self.block_size
            message = f"the {tokens} new tokens must fit in the {rows} rows that block_tables names"
            yield from at_least(rows, tokens, "block_tables", message)

    def compute(self, torch: Torch, *operands: Any) -> tuple[Tensor, Any]:
        return self._run(torch, operands, self._advance)

    def _run(self, torch: Torch, operands: Sequence[Any], advance: Advance) -> tuple[Tensor, Any]:
        """Every sequence reads its state before any writes one."""
        pairs = zip(self._starts(torch, operands), self._sequences(torch, operands), strict=True)
        results, ends = zip(*(advance(torch, start, *own) for start, own in pairs), strict=True)
        return torch.cat(results), self._stored(torch, operands, ends)

    def _sequences(self, torch: Torch, operands: Sequence[Any]) -> Iterator[list[Tensor]]:
        at = self.caches[0]
        lengths = checked_lengths(operands[at + 2], len(operands[0]))
        for start, stop in itertools.pairwise(itertools.accumulate(lengths, initial=0)):
            yield [x if place in self.for_all_tokens else x[start:stop] for place, x in enumerate(operands[:at])]

    def _starts(self, torch: Torch, operands: Sequence[Any]) -> Iterator[Tensor]:
        state, _, seq_len, *context = operands[self.caches[0] :]
        for index, new in enumerate(seq_len.tolist()):
            cached = int(context[1][index]) - new if context else 0
            if context:
                limit = context[0].shape[1] * self.block_size
                message = f"a context length counts the new tokens, so it must be from {new} to {limit}"
                expect(0 <= cached <= limit - new, "context_lens", f"{message}, not {cached + new}")
            if not cached:
                yield operands[0].new_zeros(state.shape[1:])
                continue
            block = context[0][index, (cached - 1) // self.block_size].long()
            expect(0 <= block < state.shape[0], "block_tables", f"a block is outside 0 to {state.shape[0] - 1}")
            yield state.read(_rows(torch, state, block[None])).to(operands[0].dtype)

    def _stored(self, torch: Torch, operands: Sequence[Any], ends: Sequence[Tensor]) -> Any:
        state, slots, seq_len = operands[self.caches[0] :][:3]
        last, capacity = slots.long()[seq_len.long().cumsum(0) - 1], state.shape[0] * self.block_size
        expect(slots.max() < capacity, "slots", f"slot {int(slots.max())} is beyond the {capacity} that state is for")
        kept = last >= 0
        return state.write(_rows(torch, state, last[kept] // self.block_size), torch.stack(ends)[kept].flatten(0, 1))

    def _on_written_rows(self, torch: Torch, operands: Sequence[Any], after: Any, found: Any) -> Tensor:
        """The rows that `_run` added to the state in `found`, for each row that `after` holds as written."""
        before, at = operands[self.caches[0]], self.caches[0]
        slots, seq_len = operands[at + 1 : at + 3]
        last = slots.long()[seq_len.long().cumsum(0) - 1]
        own = torch.isin(after.slots, _rows(torch, before, last[last >= 0] // self.block_size))
        rows: Tensor = found.read(after.slots)
        return rows.where(own.view(-1, *[1] * (rows.ndim - 1)), 0)

    def roles(self, *types: TensorType) -> Mapping[int, Role]:
        at = self.caches[0]
        blocks, size = types[at].shape[0], self.block_size
        roles: list[Role] = [Slots(blocks, size, apart=True), Lengths(types[0].shape[0])]
        if len(types) > at + 3:
            roles += [BlockTable(blocks, size), ContextLengths(types[at + 3].shape[1] * size)]
        return dict(enumerate(roles, at + 1))

    def carried(self, output: int, count: int) -> tuple[int, ...]:
        return self.caches * output

    def _advancing(self, kind: str, says: str, advance: Advance) -> Mistake:
        """The mistake of running each sequence in another way."""
        return Mistake(kind, says, lambda torch, *operands: self._run(torch, operands, advance))

    def _stored_as(self, says: str, change: Callable[[Tensor], Tensor]) -> Mistake:
        """The mistake of reading and writing the state in another layout. `change` is its own inverse."""

        def advance(torch: Torch, start: Tensor, *own: Tensor) -> tuple[Tensor, Tensor]:
            y, end = self._advance(torch, change(start), *own)
            return y, change(end)

        return self._advancing("state", says, advance)

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        at = self.caches[0]

        def run_together(torch: Torch, *operands: Any) -> tuple[Tensor, Any]:
            ends: list[Tensor] = []

            def advance(torch: Torch, start: Tensor, *own: Tensor) -> tuple[Tensor, Tensor]:
                y, end = self._advance(torch, ends[-1] if ends else start, *own)
                ends.append(end)
                return y, end

            return self._run(torch, operands, advance)

        def from_own_block(torch: Torch, *operands: Any) -> tuple[Tensor, Any]:
            slots, seq_len = operands[at + 1 : at + 3]
            blocks = slots.long()[seq_len.long().cumsum(0) - 1].clamp(min=0) // self.block_size
            starts = (operands[at].read(_rows(torch, operands[at], block[None])) for block in blocks)
            return self._run(torch, operands, lambda _, old, *own: self._advance(torch, next(starts).to(old), *own))

        def unwritten(*given: Any) -> tuple[Any, ...]:
            return *given[: at + 1], given[at + 1] * 0 - 1, *given[at + 2 :]

        yield self.with_operands("state", "the state left as it was", unwritten)
        if types[at + 2].numel != 1:
            yield Mistake("state", "each sequence going on from the state of the one before it", run_together)
        if len(types) > at + 3:
            yield self.with_operands("state", "each sequence started from zeros", lambda *given: given[: at + 3])
            yield Mistake("state", "the state read from the block that it is written to", from_own_block, rare=True)
        else:
            yield Mistake("state", "a new sequence started from the old state of its block", from_own_block)


def _rows(torch: Torch, state: Any, blocks: Tensor) -> Tensor:
    """The rows of the cache that hold the entries of these blocks."""
    rows: Tensor = blocks[:, None] * state.shape[1] + torch.arange(state.shape[1])
    return rows.flatten()


class CausalConv(Recurrent):
    """Causal depthwise convolution of `x` `[T, C]` with `weight` `[C, W]`, over the last W tokens of each sequence.

    The last column of `weight` multiplies the newest token. `state` `[blocks, W - 1, C]` holds the last rows of `x`,
    with the oldest row first. A sequence reads the state at the block of its last cached token. It starts from zeros if
    it has no cached token, or if there is no `block_tables`. A sequence writes the state at the block of its last slot,
    unless that slot is negative.
    """

    name, operands = "causal_conv", ("x", "weight", *PLACES)
    caches = overwritten = (2,)
    for_all_tokens, linear_in, cost = (1,), (0,), 4
    cases = (
        Case("[n, 8]", "weight [8, 4]", "state [9, 3, 8]", "int32[n]", "int32[b]", writes=True, block_size=4),
        Case(
            "[n, 5]",
            "[5, 3]",
            "state [12, 2, 5]",
            "int64[n]",
            "int32[b]",
            "int32[b, 4]",
            "int32[b]",
            writes=True,
            block_size=2,
        ),
        Case("[n, 5]", "[5, 2]", "[9, 1, 5]", "int32[n]", "int64[b]", outputs=2, block_size=16),
        Rejects(
            "[n, 8]",
            "[8, 4]",
            "state [9, 4, 8]",
            "int32[n]",
            "int32[b]",
            writes=True,
            block_size=4,
            error="must be [9, 3, 8]",
        ),
        Rejects(
            "[n, 8]",
            "[8, 1]",
            "state [9, 1, 8]",
            "int32[n]",
            "int32[b]",
            writes=True,
            block_size=4,
            error="at least 2 taps",
        ),
        Rejects(
            *("[n, 8]", "[8, 2]", "state [9, 1, 8]", "int32[n]", "int32[b]", "int32[b, 2]"),
            writes=True,
            block_size=4,
            error="block_tables needs context_lens",
        ),
    )

    def infer(
        self, x: TensorType, weight: TensorType, state: TensorType, *places: TensorType
    ) -> tuple[TensorType, ...]:
        expect_float(x=x, weight=weight, state=state)
        tokens, channels = expect_layout("x", x, "T", "C")
        taps = fixed(expect_layout("weight", weight, "C", "W")[1], "weight", "the number of taps")
        expect(taps > 1, "weight", "weight must have at least 2 taps; with one, use mul")
        expect_shape("weight", weight, (channels, taps), "x")
        blocks = expect_layout("state", state, "blocks", "W - 1", "C")[0]
        expect_shape("state", state, (blocks, taps - 1, channels), "weight")
        self._check_places(tokens, *places)
        return x, state

    def _advance(self, torch: Torch, start: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        rows = torch.cat([start, x])
        return (rows.unfold(0, weight.shape[1], 1) * weight).sum(-1), rows[len(x) :]

    def kernel_error(self, torch: Torch, noise: tuple[Noise, ...], y: Any, *operands: Any) -> tuple[Any, ...]:
        """Kernels multiply in the stored dtype, or in a wider one. The state is a copy, with no error of its own."""
        own = noise[0]

        def squares(torch: Torch, start: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
            return self._advance(torch, start.square(), x.square(), weight.square())

        terms, kept = self._run(torch, operands, squares)
        share = (max(own.store, own.operand, own.factor) ** 2 + own.of_sum(operands[1].shape[1]) ** 2) ** 0.5
        copied = None if own.store else self._on_written_rows(torch, operands, y[1], kept).sqrt() * own.operand
        return terms.sqrt() * share, copied

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        def late(torch: Torch, start: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
            return self._advance(torch, start, x, weight)[0], torch.cat([start, x])[len(x) - 1 : -1]

        yield from super().mistakes(*types)
        yield self.with_operands("layout", "the taps in reverse order", lambda x, w, *rest: (x, w.flip(1), *rest))
        yield self._advancing("state", "the state kept without the newest token", late)
        if types[2].shape[1] != 1:
            yield self._stored_as("the state kept with the newest token first", lambda rows: rows.flip(0))

    def roles(self, *types: TensorType) -> Mapping[int, Role]:
        return {**super().roles(*types), **dict.fromkeys((0, 1), Factor(types[1].shape[1]))}

    def divisions(self, *types: TensorType) -> Iterator[Division]:
        yield Division((1, 0, 2, *[None] * (len(types) - 3)), (1, 2))
