"""The two kinds of layer with integer weights: what each element is, and how a vector of weights is unpacked.

Every operand is a matrix or a vector here. The experts' rows of weights lie one after another.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass

from ..building.module import Tensor
from ..codegen.integer_dots import IntegerDot
from ..codegen.program import Program
from ..formulas.dtypes import compute_type, number_like, reinterpret_all
from ..formulas.formula import Scope
from ..formulas.shapes import Expr, as_index

FEWEST_LANES = 4


@dataclass(frozen=True)
class Arithmetic(ABC):
    """`row` counts the rows of x, `output` the rows of the weight, and `at` the columns of x."""

    x: Tensor
    weight: Tensor
    scale: Tensor
    bias: Tensor | None
    dtype: str
    """The result's."""
    bits: int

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

    @abstractmethod
    def dot(self, lanes: int) -> IntegerDot:
        """The instruction for sums of so many lanes."""

    @abstractmethod
    def lanes_within(self, columns: int) -> int:
        """The most lanes whose words of weights divide so many columns, or 0 if that is too few."""

    @property
    def depth(self) -> Expr:
        return self.x.shape[1]

    @property
    def groups(self) -> Expr:
        return 1

    @property
    def in_word(self) -> int:
        """How many weights 32 bits hold."""
        return 32 // self.bits

    def unpacked(self, program: Program, output: Expr, at: Expr, lanes: int) -> list[Expr]:
        """So many words of weights from the column `at`, as vectors of factors. No weight moves to another lane.

        Of n vectors, number j has the weights j, j + n and so on of each word.
        """
        offset = output * self.weight.shape[1] + at // (8 // self.bits)
        levels, dot = program.arrays[self.weight].load(offset, 4 * lanes), self.dot(lanes)
        if dot.dtype == "int8":
            return [levels ^ number_like(-128, levels) if dot.is_unsigned else levels]
        halves = program.let(reinterpret_all(levels, "int16"))
        on_top = [halves << number_like(shift, halves) for shift in range(16 - self.bits, -1, -self.bits)]
        return [each >> number_like(16 - self.bits, halves) for each in on_top]


@dataclass(frozen=True)
class WeightOnly(Arithmetic):
    """Float inputs times `(weight - zero) * scale`. With 4 bits, a byte's low half is the even column."""

    zero: Tensor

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
        group = [output, at // (self.depth // self.groups)]
        level = (level - scope.read(self.zero, group).astype("int32")).astype(self.sum_type)
        return scope.read(self.x, [row, at]) * (level * scope.read(self.scale, group).astype(self.sum_type))

    def finish(self, scope: Scope, row: Expr, output: Expr, total: Expr) -> Expr:
        return total + scope.read(self.bias, [output]).astype(self.sum_type) if self.bias else total

    def dot(self, lanes: int) -> IntegerDot:
        return self.x.module.machine.integer_dot.of_int16(lanes)

    def lanes_within(self, columns: int) -> int:
        lanes = self.x.module.machine.lanes
        while lanes >= FEWEST_LANES and columns % (lanes * self.in_word):
            lanes //= 2
        return lanes if lanes >= FEWEST_LANES else 0


@dataclass(frozen=True)
class Integers(Arithmetic):
    """`(x @ weight.T + int_bias) * scale * token_scale + bias`, where x is int8 and the sum is exact."""

    int_bias: Tensor | None = None
    token_scale: Tensor | None = None

    @property
    def _options(self) -> tuple[Tensor | None, ...]:
        return self.bias, self.int_bias, self.token_scale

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

    def dot(self, lanes: int) -> IntegerDot:
        return self.x.module.machine.integer_dot

    def lanes_within(self, columns: int) -> int:
        lanes = self.x.module.machine.lanes
        return 0 if columns % (lanes * self.in_word) else lanes
