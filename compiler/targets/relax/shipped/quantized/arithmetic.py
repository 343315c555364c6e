"""The two ways to multiply by integer weights. Each is given element by element, and vector by vector.

Every operand is a matrix or a vector here. The experts' rows of weights lie one after another.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from tvm import tirx

from ..building.module import Tensor
from ..codegen.arrays import ITEM_BYTES
from ..codegen.integer_dots import IntegerDot
from ..codegen.maths import multiply_add
from ..codegen.program import Program
from ..formulas.dtypes import compute_type, convert, even_and_odd_lanes, number_like, reinterpret, spread
from ..formulas.formula import Scope
from ..formulas.shapes import Expr, as_index

Unpack = Callable[[Expr], list[Expr]]
"""The vectors that hold one step of a row of weights, from the offset of its first byte."""
TWO_TO_THE_23 = 0x4B000000
"""The bits of the float32 whose last place counts ones."""


@dataclass(frozen=True)
class Arithmetic(ABC):
    """`row` counts the rows of x, `output` the rows of the weight, and `at` the columns of x."""

    x: Tensor
    weight: Tensor
    scale: Tensor
    bias: Tensor | None
    dtype: str
    """The result's."""

    @property
    @abstractmethod
    def operands(self) -> list[Tensor]: ...

    @property
    @abstractmethod
    def settings(self) -> Hashable: ...

    @property
    @abstractmethod
    def sum_type(self) -> str: ...

    @abstractmethod
    def term(self, scope: Scope, row: Expr, output: Expr, at: Expr) -> Expr: ...

    @abstractmethod
    def finish(self, scope: Scope, row: Expr, output: Expr, total: Expr) -> Expr: ...

    @property
    @abstractmethod
    def factor_type(self) -> str:
        """The type of the vectors that are multiplied."""

    @property
    @abstractmethod
    def step(self) -> int:
        """How many columns are unpacked at once."""

    @abstractmethod
    def inputs(self, program: Program, row: Expr, at: Expr) -> list[Expr]:
        """One step of x, in the order in which the weights are unpacked."""

    @abstractmethod
    def unpacker(self, program: Program, output: Expr, first: Expr) -> Unpack:
        """For the steps of the group that holds the column `first`."""

    @abstractmethod
    def add_products(self, total: Expr, weights: Expr, inputs: Expr) -> Expr: ...

    def scaled(self, program: Program, output: Expr, first: Expr) -> Callable[[Expr], Expr]:
        """Applies that group's scale to unpacked weights or to their sums, unless that is left to `finish`."""
        return lambda vector: vector

    def first_sum(self, program: Program, row: Expr, length: int) -> Expr:
        """What `add_products` must start from, to give the sum over the first `length` columns."""
        return tirx.const(0, self.sum_type)

    @property
    def depth(self) -> Expr:
        return self.x.shape[1]

    @property
    def groups(self) -> Expr:
        return 1

    @property
    def lanes(self) -> int:
        """How many factors a vector register holds."""
        return self.x.module.machine.lanes * 4 // ITEM_BYTES[self.factor_type]


@dataclass(frozen=True)
class WeightOnly(Arithmetic):
    """Float inputs times `(weight - zero) * scale`. With 4 bits, a byte's low half is the even column."""

    zero: Tensor
    bits: int

    @property
    def operands(self) -> list[Tensor]:
        return [self.x, self.weight, self.scale, self.zero, *filter(None, [self.bias])]

    @property
    def settings(self) -> Hashable:
        return self.bits

    @property
    def sum_type(self) -> str:
        return compute_type(self.dtype)

    @property
    def groups(self) -> Expr:
        return self.scale.shape[1]

    def term(self, scope: Scope, row: Expr, output: Expr, at: Expr) -> Expr:
        level = scope.let(scope.read(self.weight, [output, at // (8 // self.bits)]).astype("int32"))
        if self.bits == 4:
            level = (level << (28 - 4 * (as_index(at) % 2)).astype("int32")) >> number_like(28, level)
        group = self._group(output, at)
        level = (level - scope.read(self.zero, group).astype("int32")).astype(self.sum_type)
        return scope.read(self.x, [row, at]) * (level * scope.read(self.scale, group).astype(self.sum_type))

    def finish(self, scope: Scope, row: Expr, output: Expr, total: Expr) -> Expr:
        return total + scope.read(self.bias, [output]).astype(self.sum_type) if self.bias else total

    @property
    def factor_type(self) -> str:
        return "float32"

    @property
    def step(self) -> int:
        return self.lanes * 8 // self.bits

    def inputs(self, program: Program, row: Expr, at: Expr) -> list[Expr]:
        values = program.let(program.arrays[self.x].load(row * self.depth + at, self.step))
        if self.bits == 8:
            return [values]
        even, odd = even_and_odd_lanes(values)
        return [even, odd * number_like(1 / 16, odd)]

    def unpacker(self, program: Program, output: Expr, first: Expr) -> Unpack:
        """A nibble is masked where it lies, in the last bits of a float. So the high one comes out 16 times too big."""
        weights = program.arrays[self.weight]
        zero = program.let(spread(program.read(self.zero, self._group(output, first)).astype("float32"), self.lanes))
        if self.bits == 8:
            return lambda offset: [convert(weights.load(offset, self.lanes), "float32") - zero]
        # With its sign bit flipped, a nibble is unsigned, and 8 too high.
        low, high = (program.let(zero * number_like(n, zero) + number_like(2**23 + 8 * n, zero)) for n in (1, 16))

        def unpack(offset: Expr) -> list[Expr]:
            byte = convert(reinterpret(weights.load(offset, self.lanes), "uint8"), "int32")
            bits = program.let(byte ^ number_like(TWO_TO_THE_23 | 0x88, byte))
            pairs = ((~0xF0, low), (~0x0F, high))
            return [reinterpret(bits & number_like(mask, bits), "float32") - middle for mask, middle in pairs]

        return unpack

    def scaled(self, program: Program, output: Expr, first: Expr) -> Callable[[Expr], Expr]:
        scale = program.let(spread(program.read(self.scale, self._group(output, first)), self.lanes))
        return lambda vector: vector * scale

    def _group(self, output: Expr, at: Expr) -> list[Expr]:
        return [output, at // (self.depth // self.groups)]

    def add_products(self, total: Expr, weights: Expr, inputs: Expr) -> Expr:
        return multiply_add(weights, inputs, total)


@dataclass(frozen=True)
class Integers(Arithmetic):
    """`(x @ weight.T + int_bias) * scale * token_scale + bias`, where x is int8 and the sum is exact."""

    int_bias: Tensor | None = None
    token_scale: Tensor | None = None

    @property
    def _options(self) -> tuple[Tensor | None, ...]:
        return self.bias, self.int_bias, self.token_scale

    @property
    def _dot(self) -> IntegerDot:
        return self.x.module.machine.integer_dot

    @property
    def operands(self) -> list[Tensor]:
        return [self.x, self.weight, self.scale, *filter(None, self._options)]

    @property
    def settings(self) -> Hashable:
        return tuple(map(bool, self._options))

    @property
    def sum_type(self) -> str:
        return "int32"

    def term(self, scope: Scope, row: Expr, output: Expr, at: Expr) -> Expr:
        return scope.read(self.x, [row, at]).astype("int32") * scope.read(self.weight, [output, at]).astype("int32")

    def finish(self, scope: Scope, row: Expr, output: Expr, total: Expr) -> Expr:
        wide = compute_type(self.dtype)
        if self.int_bias:
            total = total + scope.read(self.int_bias, [output])
        value = total.astype(wide) * scope.read(self.scale, [output]).astype(wide)
        if self.token_scale:
            value = value * scope.read(self.token_scale, [row]).astype(wide)
        return value + scope.read(self.bias, [output]).astype(wide) if self.bias else value

    @property
    def factor_type(self) -> str:
        return self._dot.dtype

    @property
    def step(self) -> int:
        return self.lanes

    def inputs(self, program: Program, row: Expr, at: Expr) -> list[Expr]:
        return [convert(program.arrays[self.x].load(row * self.depth + at, self.lanes), self.factor_type)]

    def unpacker(self, program: Program, output: Expr, first: Expr) -> Unpack:
        def unpack(offset: Expr) -> list[Expr]:
            levels = convert(program.arrays[self.weight].load(offset, self.lanes), self.factor_type)
            return [levels ^ number_like(-128, levels) if self._dot.is_unsigned else levels]

        return unpack

    def add_products(self, total: Expr, weights: Expr, inputs: Expr) -> Expr:
        return self._dot.add_to(total, weights, inputs)

    def first_sum(self, program: Program, row: Expr, length: int) -> Expr:
        """Weights that were made unsigned are each 128 too high."""
        total = program.variable(tirx.const(0, "int32"))
        if self._dot.is_unsigned:
            with program.loop(length) as at:
                total.value = total.value + program.read(self.x, [row, at]).astype("int32")
        return program.let(total.value * -128)
