"""Ops that rearrange elements."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar

from .. import dims
from ..dims import Dim
from ..values import Guard, TensorType, Value
from .contract.attributes import Bound, Count, Int, Ints, Size
from .contract.cases import Case, Rejects
from .contract.checks import at_least, equal_sizes, expect, expect_one_dtype, normal_axis
from .contract.division import Division, elementwise, first_only, other_axes, windows_of
from .contract.mistakes import Mistake
from .contract.op import Builder, Op
from .contract.tensors import Array, Numpy, Tensor, Torch

MAX_REPEATS = 256
"""A reshape that scatters a rank's slice into more runs than this takes the whole tensor."""


class Movement(Op):
    operands: ClassVar[tuple[str, ...]] = ("x",)
    exact = True

    def carried(self, output: int, count: int) -> Iterable[int]:
        return (0,)


class Identity(Movement):
    """`x` under another name."""

    name, view, takes_numbers = "identity", True, True
    cases = (Case("[n, 3]"), Case("int64[n]"), Case("bool[2]"), Case("weight [3]"))

    def infer(self, x: TensorType) -> TensorType:
        return x

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        return x

    def fold(self, np: Numpy, x: Array) -> Array:
        return x

    def moves_axis(self, axis: int) -> int:
        return axis

    def divisions(self, x: TensorType) -> Iterable[Division]:
        return elementwise(x)


class _Reshaping(Movement):
    view = True

    def division(self, position: int, axis: int, taken_apart: Callable[[int], bool], x: TensorType) -> Division | None:
        """The sharding moves to the outermost axis that shares elements with the old one, and is not taken apart.

        In the flat tensor, an axis starts over every `period` elements and moves on every `step`. Where the two periods
        differ, the longer axis holds the pattern of the shorter one several times over.
        """
        _, (y,) = self.typed([x])
        period, step = dims.product(x.shape[axis:]), dims.product(x.shape[axis + 1 :])
        for place, size in enumerate(y.shape):
            inner = dims.product(y.shape[place + 1 :])
            if size == 1 or dims.exact_quotient(inner, period) is not None:
                continue  # it lies outside the old axis
            if dims.exact_quotient(step, size * inner) is not None:
                break  # it lies inside
            if taken_apart(place) and dims.exact_quotient(step, inner) is None:
                continue
            if (own := size * inner) == period:
                return Division((axis,), (place,))
            for piece, repeats in enumerate((dims.exact_quotient(own, period), dims.exact_quotient(period, own))):
                if isinstance(repeats, int) and repeats <= MAX_REPEATS:
                    return Division((axis,), (place,), windows={piece: windows_of([1] * repeats) or ()})
            break
        return None


class Reshape(_Reshaping):
    """The elements of `x` in the new `shape`. One size can be -1, and is then inferred."""

    name = "reshape"
    shape: tuple[Size, ...]
    cases = (
        Case("[n, 12]", shape=["n", 3, -1]),
        Case("[b, n, 4]", shape=["b * n", 4]),
        Case("[b, n, 4]", shape=["n", "2 * b", 2]),
        Case("[2, 3, 1, 2, n]", shape=[-1]),
        Case("[1, 1]", shape=[]),
        Case("int32[n, 2]", shape=[2, "n"]),
        Rejects("[n, 12]", shape=["n", 5], error="elements"),
        Rejects("[4, 4]", shape=[-1, -1], error="only one"),
    )

    def resolve(self, x: TensorType) -> Op:
        expect(self.shape.count(-1) < 2, "shape", "only one size may be -1")
        known = [size for size in self.shape if size != -1]
        expect(all(isinstance(size, Dim) or size > 0 for size in known), "shape", "a size must be positive, or -1")
        return self.replace(shape=tuple(x.numel // dims.product(known) if size == -1 else size for size in self.shape))

    def infer(self, x: TensorType) -> TensorType:
        self.guards(x)
        return x.with_shape(*self.shape)

    def guards(self, x: TensorType) -> Iterable[Guard]:
        count = dims.product(self.shape)
        if count == x.numel:
            return ()
        message = f"{list(x.shape)} has {x.numel} elements, but {list(self.shape)} has {count}"
        return equal_sizes(x.numel, count, "shape", message)

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        return x.reshape(dims.concrete(self.shape, {}))

    def fold(self, np: Numpy, x: Array) -> Array:
        return x.reshape(self.shape)

    def on_one_rank(self, own: Division, outputs: Sequence[TensorType]) -> Op:
        return self.replace(shape=outputs[0].shape)


class Flatten(_Reshaping):
    """Merges `start_axis` and all later axes into one axis."""

    name = "flatten"
    start_axis: Int = 1
    cases = (Case("[n, 2, 3]"), Case("[n, 2, 3]", start_axis=0), Case("[n, 2, b, 3]", start_axis=-2))

    def resolve(self, x: TensorType) -> Op:
        return self.replace(start_axis=normal_axis(self.start_axis, x, "start_axis"))

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(*x.shape[: self.start_axis], dims.product(x.shape[self.start_axis :]))

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        return x.flatten(self.start_axis)

    def decompose(self, b: Builder, x: Value) -> Value:
        return b.reshape(x, *self.infer(x.type).shape)

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        if x.rank - self.start_axis > 1:
            says = f"flattened channels-last, with axis {self.start_axis} moved to the end"
            yield self.with_operands("layout", says, lambda x: (x.movedim(self.start_axis, -1),))


class Expand(Movement):
    """`x` broadcast to `shape`. A size of -1 keeps the size that `x` has."""

    name, view, repeats_elements = "expand", True, True
    shape: tuple[Size, ...]
    cases = (
        Case("[n, 1]", shape=[2, -1, 3]),
        Case("[n, 1, 2]", shape=["n", "n", 2]),
        Case("int64[1]", shape=[4]),
        Rejects("[2, 3]", shape=[4, 3], error="cannot be expanded"),
    )

    def resolve(self, x: TensorType) -> Op:
        padded = (None,) * (len(self.shape) - x.rank) + x.shape
        fits = len(padded) == len(self.shape) and all(
            new != -1 if old is None else old == 1 or new in (old, -1)
            for old, new in zip(padded, self.shape, strict=True)
        )
        expect(fits, "shape", f"{list(x.shape)} cannot be expanded to {list(self.shape)}")
        return self.replace(shape=tuple(old if new == -1 else new for old, new in zip(padded, self.shape, strict=True)))

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(*self.shape)

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        return x.expand(dims.concrete(self.shape, {}))

    def fold(self, np: Numpy, x: Array) -> Array:
        return np.broadcast_to(x, self.shape)

    def divisions(self, x: TensorType) -> Iterable[Division]:
        return (Division((axis,), (axis + len(self.shape) - x.rank,)) for axis in range(x.rank))

    def on_one_rank(self, own: Division, outputs: Sequence[TensorType]) -> Op:
        return self.replace(shape=outputs[0].shape)


class Transpose(Movement):
    """Axis i of the result is axis `perm[i]` of `x`."""

    name, view = "transpose", True
    perm: Ints
    cases = (
        Case("[n, 3]", perm=[1, 0]),
        Case("[2, n, 3, 4]", perm=[0, -1, 1, 2]),
        Case("int64[2, n]", perm=[1, 0]),
        Rejects("[2, 3, 4]", perm=[1, 0], error="each of the 3 axes"),
    )

    def resolve(self, x: TensorType) -> Op:
        perm = tuple(normal_axis(axis, x, "perm") for axis in self.perm)
        expect(sorted(perm) == list(range(x.rank)), "perm", f"perm must name each of the {x.rank} axes once")
        return self.replace(perm=perm)

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(*(x.shape[axis] for axis in self.perm))

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        return x.permute(self.perm)

    def fold(self, np: Numpy, x: Array) -> Array:
        return x.transpose(self.perm)

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        def like_it(y: Tensor, x: Tensor) -> Tensor:
            return y.reshape([x.shape[axis] for axis in self.perm])

        inverse = [self.perm.index(axis) for axis in range(x.rank)]
        yield Mistake("layout", "reshaped instead of transposed", lambda torch, x: like_it(x, x))
        yield Mistake("layout", "the inverse permutation", lambda torch, x: like_it(x.permute(inverse), x))

    def moves_axis(self, axis: int) -> int:
        return self.perm.index(axis)

    def divisions(self, x: TensorType) -> Iterable[Division]:
        return (Division((axis,), (place,)) for place, axis in enumerate(self.perm))


class Slice(Movement):
    """`x[start:stop:step]` along `axis`. A bound with a free dim must be in range. Each call checks this."""

    name, view, internal = "slice", True, ("resolved",)
    resolved: bool = False
    """Both bounds count from the front and are in range. A `stop` of -1 then means through the first element."""
    axis: Int = 0
    start: Bound | None = None
    stop: Bound | None = None
    step: Int = 1
    cases = (
        Case("[n, 9]", axis=1, start=2, stop=-3),
        Case("[n, 9]", axis=-1, start=1, stop=100, step=3),
        Case("[n, 9]", axis=1, step=-2),
        Case("[n, 3]", start=-1),
        Case("[n, 3]", start=1),
        Case("[n, 3]", stop=4),
        Case("[n, 3]", step=-1),
        Case("[n, 16]", axis=1, stop="n"),
        Case("int64[2, 5]", axis=1, start=1),
        Rejects("[4]", start=3, stop=1, error="empty"),
    )

    @property
    def span(self) -> tuple[dims.Size, dims.Size]:
        """The resolved start and stop."""
        assert isinstance(self.start, int | Dim) and isinstance(self.stop, int | Dim)
        return self.start, self.stop

    def resolve(self, x: TensorType) -> Op:
        if self.resolved:
            return self
        expect(self.step != 0, "step", "step must not be 0")
        axis = normal_axis(self.axis, x)
        size = x.shape[axis]
        first, last = (0, size) if self.step > 0 else (-1, size - 1)

        def place(bound: dims.Size | float | None, default: dims.Size, *, is_start: bool) -> dims.Size:
            if bound is None or isinstance(bound, float):
                return default if bound is None else last if bound > 0 else first
            if isinstance(bound, Dim):
                return bound + size if dims.bounds(bound)[1] < 0 else bound
            if isinstance(size, Dim) and self.step > 0 and is_start == (bound >= 0):
                return bound if is_start else bound + size  # out of range, it would leave nothing, which is refused
            return dims.maximum(bound + size, first) if bound < 0 else dims.minimum(bound, last)

        start, stop = (first, last) if self.step > 0 else (last, first)
        start, stop = place(self.start, start, is_start=True), place(self.stop, stop, is_start=False)
        step = max(-(2**40), min(self.step, 2**40))  # no axis is that long, and a larger one overflows a stride
        return self.replace(axis=axis, start=start, stop=stop, step=step, resolved=True)

    def infer(self, x: TensorType) -> TensorType:
        start, stop = self.span
        length = stop - start if self.step > 0 else start - stop
        return x.with_axis(self.axis, (length + abs(self.step) - 1) // abs(self.step))

    def guards(self, x: TensorType) -> Iterable[Guard]:
        start, stop = self.span
        low, high = (start, stop) if self.step > 0 else (stop + 1, start + 1)
        size = x.shape[self.axis]
        message = f"the slice {start}:{stop} must lie within an axis of {size}"
        return at_least(low, 0, "start", message) + at_least(size, high, "stop", message)

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        return x.index_select(self.axis, torch.arange(self.start, self.stop, self.step))

    def fold(self, np: Numpy, x: Array) -> Array:
        return x.take(np.arange(self.start, self.stop, self.step), self.axis)

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        yield self.with_operands("offset", "the slice one element late", lambda x: (x.roll(-1, self.axis),))

    def as_written(self) -> Op:
        return self.replace(stop=None) if self.stop == -1 else self

    @property
    def picks_along(self) -> int:
        return self.axis

    def _deals(self, x: TensorType) -> bool:
        """It takes one element of every `step`, as from a gate and an up projection that are interleaved."""
        size, start = x.shape[self.axis], self.span[0]
        fixed = isinstance(size, int) and isinstance(start, int) and start < self.step
        return self.step > 1 and fixed and self.infer(x).shape[self.axis] * self.step == size

    def divisions(self, x: TensorType) -> Iterator[Division]:
        start, stop = self.span
        if self.step == 1 and (runs := windows_of([start, stop - start, x.shape[self.axis] - stop])):
            yield Division((self.axis,), (self.axis,), windows={1: [runs[1]]}, edges=self.span)
        if self._deals(x):
            yield Division((self.axis,), (self.axis,), edges=[x.shape[self.axis] // self.step])
        yield from first_only(other_axes(x, self.axis))

    def on_one_rank(self, own: Division, outputs: Sequence[TensorType]) -> Op:
        if own.edges and self.step > 1:
            return self.replace(stop=own.edges[0] * self.step)
        return self.replace(start=own.edges[0], stop=own.edges[1]) if own.edges else self


class Split(Movement):
    """Splits `x` along `axis` into parts of `sizes`. By default, each output gets an equal part."""

    name, view, internal = "split", True, ("parts",)
    axis: Int = 0
    sizes: tuple[Size, ...] | None = None
    parts: Count | None = None
    """The number of outputs, which the loader fills in."""
    cases = (
        Case("[n, 12]", axis=-1, outputs=3),
        Case("[n, 12]", axis=1, sizes=[8, 3, 1], outputs=3),
        Case("[10, n]", outputs=5),
        Case("[2 * n, 3]", outputs=2),
        Case("[n + 2, 3]", sizes=[2, "n"], outputs=2),
        Case("int32[n, 2]", axis=1, outputs=2),
        Rejects("[7]", outputs=2, error="2 equal parts"),
        Rejects("[7]", sizes=[3, 3], outputs=2, error="add up to 6"),
    )

    def resolve(self, x: TensorType) -> Op:
        axis = normal_axis(self.axis, x)
        if self.sizes is not None:
            return self.replace(axis=axis, parts=len(self.sizes))
        assert self.parts is not None
        size, part = x.shape[axis], x.shape[axis] // self.parts
        equal_sizes(size, part * self.parts, "x", f"an axis of {size} does not split into {self.parts} equal parts")
        return self.replace(axis=axis, sizes=(part,) * self.parts)

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        self.guards(x)
        return tuple(x.with_axis(self.axis, size) for size in self.sizes or ())

    def guards(self, x: TensorType) -> Iterable[Guard]:
        size, total = x.shape[self.axis], sum(self.sizes or ())
        return equal_sizes(size, total, "sizes", f"the parts add up to {total}, but the axis has {size}")

    def compute(self, torch: Torch, x: Tensor) -> tuple[Tensor, ...]:
        return torch.split(x, self.sizes, self.axis)

    def decompose(self, b: Builder, x: Value) -> list[Value]:
        edges = itertools.accumulate(self.sizes or (), initial=0)
        return [b(Slice(axis=self.axis, start=i, stop=j, resolved=True), x) for i, j in itertools.pairwise(edges)]

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        sizes = self.sizes or ()
        yield Mistake("order", "the parts in reverse order", lambda torch, x: x.split(sizes[::-1], self.axis)[::-1])
        if len(set(sizes)) == 1:
            dealt = (sizes[0], len(sizes))
            yield Mistake(
                "order", "the parts interleaved", lambda _, x: x.unflatten(self.axis, dealt).unbind(self.axis + 1)
            )

    @property
    def picks_along(self) -> int:
        return self.axis

    def divisions(self, x: TensorType) -> Iterator[Division]:
        count = len(self.sizes or ())
        if runs := windows_of(self.sizes or ()):
            yield Division((self.axis,), (self.axis,) * count, windows={1 + i: [run] for i, run in enumerate(runs)})
        yield from first_only(other_axes(x, self.axis), 1, count)

    def on_one_rank(self, own: Division, outputs: Sequence[TensorType]) -> Op:
        return self.replace(sizes=tuple(y.shape[self.axis] for y in outputs))


class Concat(Movement):
    """The operands, concatenated along `axis`."""

    name, operands = "concat", ("x...",)
    axis: Int = 0
    cases = (
        Case("[n, 2]", "[n, 3]", axis=-1),
        Case("[n, 2]", "[b, 2]", "[1, 2]", "[n, 2]"),
        Case("[n]"),
        Case("int64[n]", "int64[2]"),
        Rejects("[2, 3]", "[2, 4]", error="every axis but 0"),
    )

    def resolve(self, *parts: TensorType) -> Op:
        return self.replace(axis=normal_axis(self.axis, parts[0]))

    def infer(self, *parts: TensorType) -> TensorType:
        first = parts[0]
        expect_one_dtype(**{f"operand {position + 1}": part for position, part in enumerate(parts)})
        for position, part in enumerate(parts):
            alike = part.rank == first.rank and part.with_axis(self.axis, 1) == first.with_axis(self.axis, 1)
            message = f"{list(first.shape)} and {list(part.shape)} must agree on every axis but {self.axis}"
            expect(alike, f"operand {position + 1}", message)
        return first.with_axis(self.axis, sum(part.shape[self.axis] for part in parts))

    def compute(self, torch: Torch, *parts: Tensor) -> Tensor:
        return torch.cat(parts, self.axis)

    def fold(self, np: Numpy, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def carried(self, output: int, count: int) -> Iterable[int]:
        return range(count)

    def mistakes(self, *_: TensorType) -> Iterator[Mistake]:
        yield self.with_operands("order", "the parts in reverse order", lambda *parts: parts[::-1])

    def divisions(self, *parts: TensorType) -> Iterator[Division]:
        if runs := windows_of([part.shape[self.axis] for part in parts]):
            yield Division((self.axis,) * len(parts), (self.axis,), windows={i: [run] for i, run in enumerate(runs)})
        yield from (Division((axis,) * len(parts), (axis,)) for axis in other_axes(parts[0], self.axis))
