"""Sample data: seeded values for each tensor, shaped by its `init` or else by what it is used for."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ..compiler import dims
from ..compiler.dtypes import BOOL
from ..compiler.errors import GraphcError
from ..compiler.ir import Declaration, Graph, Init
from ..compiler.ops.contract.roles import (
    Angles,
    Between,
    BlockTable,
    Choices,
    Codes,
    ContextLengths,
    Index,
    Lengths,
    Mask,
    Repeats,
    Role,
    Slots,
    Step,
    WeightStep,
)
from ..compiler.usage import Usage, analyse
from . import blocks
from .interpreter import torch_dtype

_STATE_PERIOD = 1_000_003
"""Large state repeats after this many values. It is prime, so no two rows of a cache are alike."""


class Sampler(Mapping[str, Tensor]):
    """As a mapping, the weights. A tensor's values depend on the seed and its name, and not on the other tensors."""

    def __init__(self, graph: Graph, seed: int) -> None:
        self._graph = graph
        self._seed = seed
        self._usage = analyse(graph.unmixed or graph)  # casts must not change the data

    def __iter__(self) -> Iterator[str]:
        return iter(self._graph.weights)

    def __len__(self) -> int:
        return len(self._graph.weights)

    def __contains__(self, name: object) -> bool:
        return name in self._graph.weights

    def __getitem__(self, name: str) -> Tensor:
        weight = self._graph.weights[self._graph.weights[name].tied_to or name]
        if blocks.elements(weight.value) > blocks.LARGE and self._is_plain(weight):
            return blocks.joined(self.blocks(name), dims.concrete(weight.type.shape, {}))
        return self._make(weight, self._graph.dims)

    def blocks(self, name: str) -> Iterator[Tensor]:
        """A weight's rows, in order."""
        weight = self._graph.weights[self._graph.weights[name].tied_to or name]
        shape = dims.concrete(weight.type.shape, {})
        draw, step = _Draw(shape, self._graph.dims, self._seed, weight.value.name), blocks.rows_at_once(shape)
        if not self._is_plain(weight):
            yield from torch.split(self._make(weight, self._graph.dims), step)
            return
        for start in range(0, shape[0], step):
            draw.shape = (min(step, shape[0] - start), *shape[1:])
            usage, dtype = self._usage[weight.value.name], weight.type.dtype
            made = draw.floats_for(usage) if dtype.is_float else draw.integers_for(usage, int(dtype.largest))
            yield made.to(torch_dtype(dtype))

    def _is_plain(self, weight: Declaration) -> bool:
        """Whether its elements are drawn one after another, whatever their places."""
        usage = self._usage[weight.value.name]
        if not weight.type.dtype.is_float:
            return weight.init is None and bool(usage.uses) and isinstance(usage.uses[0].role, Codes)
        return weight.init is None and not (usage.has(Mask) or usage.has(Angles))

    def inputs(self, sizes: Mapping[str, int], *, negative: bool = False, ragged: bool = False) -> dict[str, Tensor]:
        """With `negative`, one index counts from the end and one slot is skipped. `ragged` makes lengths extreme."""
        inputs = {name: self._make(declaration, sizes) for name, declaration in self._graph.inputs.items()}
        for name in self.with_lengths() if ragged else ():
            inputs[name] = self._ragged(name, inputs[name], sizes)
        self._count_new_tokens(inputs, sizes)
        self._keep_sequences_apart(inputs, sizes)
        self._write_where_attention_reads(inputs)
        for name, declaration in self._graph.inputs.items() if negative else ():
            uses = self._usage[name].uses
            signed = uses and all(use.whole and isinstance(use.role, Index | Slots) for use in uses)
            if signed and declaration.init is None and inputs[name].numel() > 1:
                inputs[name].view(-1)[1] = -1
        return inputs

    def with_lengths(self) -> list[str]:
        """The inputs that say how long sequences are."""
        return [
            name
            for name, input in self._graph.inputs.items()
            if self._is_padding_mask(name) or (input.init.kind == "lengths" if input.init else self._length_role(name))
        ]

    def _is_padding_mask(self, name: str) -> bool:
        input, usage = self._graph.declarations()[name], self._usage[name]
        if input.init:
            return input.init.kind == "padding_mask"
        return input.type.dtype.is_integer and input.type.rank > 0 and usage.has(Mask) and not usage.has(Index)

    def _length_role(self, name: str) -> Role | None:
        return next((u.role for u in self._usage[name].uses if isinstance(u.role, Lengths | ContextLengths)), None)

    def _ragged(self, name: str, usual: Tensor, sizes: Mapping[str, int]) -> Tensor:
        """The first sequence as short as it can be, and the last as long."""
        role, ragged = self._length_role(name), usual.clone()
        if self._is_padding_mask(name):
            rows = ragged.view(-1, usual.shape[-1])
            rows[-1], rows[0, 1:] = 1, 0
        elif isinstance(role, ContextLengths):
            ragged[-1], ragged[0] = dims.substitute(role.limit, sizes), 1
        else:
            ragged.fill_(1).view(-1)[-1] += usual.sum() - usual.numel()
        return ragged

    def state(self, name: str) -> Tensor:
        """Random contents, since reading the wrong block of zeros shows nothing."""
        return self._make(self._graph.state[name], self._graph.dims)

    def _make(self, declaration: Declaration, sizes: Mapping[str, int]) -> Tensor:
        value = declaration.value
        draw = _Draw(dims.concrete(value.shape, sizes), sizes, self._seed, value.name)
        usage, dtype = self._usage[value.name], torch_dtype(value.dtype)
        try:
            if declaration.init is not None:
                made = draw.from_init(declaration.init)
                for extreme in (made.min(), made.max()):
                    value.dtype.round(extreme.item())  # refuses what the dtype cannot hold
            elif self._is_padding_mask(value.name):
                made = draw.from_init(Init("padding_mask", None))
            elif value.dtype is BOOL:
                made = draw.uniform(0, 1) < (0.75 if usage.has(Mask) else 0.5)
            elif value.state and draw.count > _STATE_PERIOD and (value.dtype.is_float or usage.has(Codes)):
                once = _Draw((_STATE_PERIOD,), sizes, self._seed, value.name)
                period = once.floats_for(usage) if value.dtype.is_float else once.integers_for(usage, 127)
                return period.to(dtype).repeat(draw.count // _STATE_PERIOD + 1)[: draw.count].view(draw.shape)
            elif value.dtype.is_integer:
                made = draw.integers_for(usage, int(value.dtype.largest))
            else:
                made = draw.floats_for(usage)
            return made.to(dtype)
        except GraphcError as error:
            message = f"cannot make sample data for '{value.name}': {error.message}"
            raise GraphcError(message, declaration.span) from None

    def _count_new_tokens(self, inputs: dict[str, Tensor], sizes: Mapping[str, int]) -> None:
        """The new tokens of a sequence fit in its block table, and its context is at least as long as they are."""
        for name, declaration in self._graph.inputs.items():
            for use in self._usage[name].uses:
                if isinstance(use.role, ContextLengths) and (new := use.operand(Lengths)) and new.name in inputs:
                    limit, lengths = int(dims.substitute(use.role.limit, sizes)), inputs[new.name]
                    if self._graph.inputs[new.name].init is None:
                        room = (limit - lengths).clamp(min=0)
                        left = (lengths - limit).clamp(min=0).sum() - (room.cumsum(0) - room)
                        lengths.copy_(lengths.clamp(max=limit) + left.clamp(min=0).minimum(room))
                    if declaration.init is None and inputs[name].shape == lengths.shape:
                        inputs[name].copy_(lengths + (inputs[name].long() - 1) * (limit - lengths) // max(limit - 1, 1))
                    break

    def _keep_sequences_apart(self, inputs: dict[str, Tensor], sizes: Mapping[str, int]) -> None:
        """Where an op asks for it, each sequence fills blocks of its own. When they run out, slots are skipped."""
        for name, declaration in self._graph.inputs.items():
            for use in self._usage[name].uses if declaration.init is None else ():
                if not isinstance(use.role, Slots) or not use.role.apart or not (new := use.operand(Lengths)):
                    continue
                blocks, size = dims.concrete((use.role.blocks, use.role.block_size), sizes)
                count = inputs[name].numel()
                lengths = inputs.get(new.name, torch.ones(count)).long()
                if lengths.min() > 0 and lengths.sum() == count:
                    places = torch.arange(count) - (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
                    order = _Draw((count,), sizes, self._seed, name).shuffled(blocks, -1)
                    slots = order[(places % size == 0).cumsum(0) - 1] * size + places % size
                    inputs[name] = slots.clamp(min=-1).view_as(inputs[name]).to(inputs[name].dtype)
                break

    def _write_where_attention_reads(self, inputs: dict[str, Tensor]) -> None:
        """As in decoding, the new tokens go to the last rows of their context, so that a stale read shows."""
        for name, tables in inputs.items():
            for use in self._usage[name].uses:
                if not isinstance(use.role, BlockTable) or not isinstance(size := use.role.block_size, int):
                    continue
                table, context, new = (use.operand(kind) for kind in (BlockTable, ContextLengths, Lengths))
                if not (
                    table and table.name == name and context and all(x.name in inputs for x in (context, new) if x)
                ):
                    continue
                counts = inputs[new.name].long().clamp(min=0) if new else torch.ones(len(tables), dtype=torch.int64)
                owners = torch.repeat_interleave(counts)
                places = torch.arange(len(owners)) + (inputs[context.name] - counts.cumsum(0))[owners]
                places = places.clamp(0, tables.shape[1] * size - 1)
                slots = tables[owners, places // size] * size + places % size
                for other, declaration in self._graph.inputs.items():
                    writes = any(u.role == Slots(use.role.blocks, size) for u in self._usage[other].uses)
                    distinct = inputs[other].shape == slots.shape == torch.unique(slots).shape
                    if writes and distinct and declaration.init is None:
                        inputs[other] = slots.to(inputs[other].dtype)
                return


class _Draw:
    def __init__(self, shape: tuple[int, ...], sizes: Mapping[str, int], seed: int, name: str) -> None:
        self.shape, self.count = shape, math.prod(shape)
        self.sizes, self.seed = sizes, seed
        digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
        self.generator = torch.Generator().manual_seed(int.from_bytes(digest[:7], "little"))

    def size(self, size: dims.Size) -> int:
        return int(dims.substitute(size, self.sizes))

    def normal(self, mean: float, deviation: float) -> Tensor:
        return torch.empty(self.shape, dtype=torch.float32).normal_(mean, deviation, generator=self.generator)

    def uniform(self, low: float, high: float) -> Tensor:
        return torch.empty(self.shape, dtype=torch.float64).uniform_(low, high, generator=self.generator)

    def integers(self, low: int, high: int) -> Tensor:
        if not -(2**63) <= low < high < 2**63:
            raise GraphcError(f"there is no int64 from {low} up to, but without, {high}")
        return torch.randint(low, high, self.shape, generator=self.generator)

    def lengths(self, total: int) -> Tensor:
        if total < self.count:
            raise GraphcError(f"{total} tokens cannot fill {self.count} sequences")
        cuts = (torch.randperm(total - 1, generator=self.generator)[: self.count - 1] + 1).sort().values
        return cuts.diff(prepend=torch.tensor([0]), append=torch.tensor([total])).view(self.shape)

    def shuffled(self, limit: int, filler: int | None) -> Tensor:
        """Distinct integers below the limit. When they run out: the filler, or without one the same again."""
        order, places = torch.randperm(limit, generator=self.generator), torch.arange(self.count)
        picked = order[places % limit]
        return (picked if filler is None else picked.masked_fill(places >= limit, filler)).view(self.shape)

    def choices(self, count: int) -> Tensor:
        """Rows of distinct integers below the count, as far as there are enough."""
        order = torch.rand((*self.shape[:-1], count), generator=self.generator).argsort(-1)
        return order[..., torch.arange(self.shape[-1]) % count]

    def from_init(self, init: Init) -> Tensor:
        match init.kind:
            case "uniform":
                return self.uniform(*init.arguments)
            case "normal":
                return self.normal(*init.arguments)
            case "integers":
                return self.integers(*map(self.size, init.arguments))
            case "lengths":
                return self.lengths(self.size(init.arguments))
            case "padding_mask":
                return torch.arange(self.shape[-1]) <= self.integers(0, self.shape[-1])[..., :1]
        values = torch.tensor(init.arguments)
        exact = torch.tensor(init.arguments, dtype=torch.float64) if values.is_floating_point() else values
        return exact.expand(self.shape).clone()

    def floats_for(self, usage: Usage) -> Tensor:
        # A role that rules values out goes before one that only prefers some.
        for use in sorted(usage.uses, key=lambda use: not isinstance(use.role, Between | Angles))[:1]:
            match use.role:
                case Between(low, high):
                    return self.uniform(low, high)
                case Step() | WeightStep():
                    return self.uniform(usage.mean - 2 * usage.deviation, usage.mean + 2 * usage.deviation)
                case Repeats():
                    return (self.normal(0, 2).round() / 2).clamp(-2, 2)
                case Mask() if self.shape:
                    blocked = (self.uniform(0, 1) < 0.25) & (torch.arange(self.shape[-1]) > 0)
                    return self.normal(0, 1).masked_fill(blocked, -math.inf)
                case Angles(function, style) if self.shape and self.shape[-1] % 2 == 0:
                    half = _Draw((*self.shape[:-1], self.shape[-1] // 2), self.sizes, self.seed, "\nangles")
                    angles = half.uniform(-math.pi, math.pi)
                    table = torch.cat([angles, angles], -1) if style == "half" else angles.repeat_interleave(2, -1)
                    return table.cos() if function == "cos" else table.sin()
        return self.normal(usage.mean, usage.deviation)

    def integers_for(self, usage: Usage, largest: int) -> Tensor:
        for use in usage.uses:
            match use.role:
                case Codes(low, high):
                    return self.integers(max(low, -largest - 1), min(high, largest) + 1)
                case Lengths(total):
                    return self.lengths(self.size(total))
                case Slots(blocks, block_size):
                    return self.shuffled(self.size(blocks * block_size), -1)
                case BlockTable(blocks, _):
                    return self.shuffled(self.size(blocks), None)
                case Choices(count) if self.shape:
                    return self.choices(self.size(count))
                case ContextLengths(limit):
                    return self.integers(1, self.size(limit) + 1)
        if limits := [self.size(use.role.size) for use in usage.uses if isinstance(use.role, Index)]:
            return self.integers(0, min(*limits, largest))
        if usage.has(Between):
            return self.integers(1, 5)
        return self.integers(-3, 4) if usage.has(Repeats) else self.integers(-9, 10)
