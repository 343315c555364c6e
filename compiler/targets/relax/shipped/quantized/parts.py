"""Splits float activations into int16 parts, so that integer dot products can multiply them by integer weights.

A run of a row has a step, which is a power of two, and its first part holds the 15 bits below the run's peak. What that
leaves over gets another part, with a finer step, unless it is negligible. So an outlier costs time, and no accuracy.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import or_

from tvm import tirx

from ..building.module import Tensor
from ..codegen.arrays import Array
from ..codegen.maths import ROUNDING_SHIFT, multiply_add
from ..codegen.program import Program
from ..formulas.dtypes import convert, number_like, reinterpret, reinterpret_all, spread
from ..formulas.shapes import Expr, as_index
from .arithmetic import Arithmetic, WeightOnly

MOST_PARTS = 4
ROUNDOFF = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 2.0**-24}
NEGLIGIBLE = 3
"""A remainder of so many roundings of a typical element is dropped: the geometric mean of a row, without its zeros."""
FEWEST_TERMS = 64
"""A row is sparse if fewer elements than this are not zero. A row of weights also if fewer than a quarter are."""
IS_SPARSE, HAS_ZERO_POINTS = 0, 1
INFINITY = 0x7F800000


def weight_traits(layer: WeightOnly) -> Tensor:
    """Two flags. A sparse row of weights may read only small elements of x, so with one no remainder is dropped."""
    module, (outputs, row_bytes) = layer.x.module, layer.weight.shape
    length = row_bytes // layer.groups

    def body(program: Program, out: Array) -> None:
        for flag in (IS_SPARSE, HAS_ZERO_POINTS):
            out.store(flag, tirx.const(0, "int32"))

        def set_flag(flag: int, condition: Expr) -> None:
            with program.when(tirx.And(condition, out.load(flag) < 1)):
                out.store(flag, tirx.const(1, "int32"))

        with program.tasks(outputs, outputs * row_bytes) as output:
            terms = program.variable(tirx.const(0, "int32"))
            with program.loop(layer.groups, "group") as group:
                zero = program.read(layer.zero, [output, group])
                set_flag(HAS_ZERO_POINTS, tirx.NE(zero, number_like(0, zero)))
                with program.loop(length) as step:
                    byte = program.read(layer.weight, [output, group * length + step])
                    for shift in range(0, 8, layer.bits):
                        level = (byte << number_like(shift, byte)) >> number_like(8 - layer.bits, byte)
                        terms.value = terms.value + tirx.NE(level, zero).astype("int32")
            set_flag(IS_SPARSE, tirx.And(terms.value > 0, terms.value < max(FEWEST_TERMS, layer.depth // 4)))

    return module.launch("weight_traits", [layer.weight, layer.zero], module.tensor((2,), "int32"), body, layer.bits)


def magnitude(value: Expr) -> Expr:
    """The bits of a float32's absolute value. They are in its order, with NaN above infinity."""
    bits = reinterpret(value, "int32")
    return bits & number_like(0x7FFFFFFF, bits)


def measure_row(program: Program, layer: Arithmetic, row: Expr, traits: Tensor) -> tuple[Expr, Expr]:
    """The magnitudes of a row's peak, and of the largest remainder that may be dropped. A sparse row drops none."""
    peak, logarithms, terms = (program.variable(tirx.const(0, "int32")) for _ in range(3))
    shift = max(20, layer.depth.bit_length())
    with program.loop(layer.depth) as at:
        bits = program.let(magnitude(program.read(layer.x, [row, at])))
        peak.value, logarithms.value = tirx.max(peak.value, bits), logarithms.value + (bits >> shift)
        terms.value = terms.value + (bits > 0).astype("int32")
    typical = reinterpret(tirx.truncdiv(logarithms.value, tirx.max(terms.value, 1)) << shift, "float32")
    limit = magnitude(typical * number_like(NEGLIGIBLE * ROUNDOFF[layer.x.dtype], typical))
    is_sparse = tirx.Or(terms.value < FEWEST_TERMS, program.read(traits, [IS_SPARSE]) > 0)
    return peak.value, tirx.Select(is_sparse, number_like(0, limit), limit)


class Parts:
    """A list of parts, for several sets of runs. A part is `vectors` vectors of words, and each lane has its own step.

    The caller puts a run into `values`, a vector for each slot, and calls `add`. `slots(number)` says which slots make
    the factors of the vector with that number. Activations that are int8 already have one part, and no step.
    """

    def __init__(
        self,
        program: Program,
        layer: Arithmetic,
        lanes: int,
        vectors: int,
        slots: Callable[[Expr], Sequence[Expr]],
        sets: int,
        runs: int,
    ) -> None:
        self.program, self.lanes, self.vectors, self.slots = program, lanes, vectors, slots
        self.dtype, self.factor_type = layer.x.dtype, layer.dot(program.lanes).dtype
        self.factors = layer.dot(program.lanes).factors
        capacity = sets * runs * (1 if self.dtype == "int8" else MOST_PARTS)
        self.values = program.scratch("values", vectors * self.factors * lanes)
        self._words = program.scratch("words", capacity * vectors * lanes, "int32")
        self._steps = program.scratch("steps", capacity * lanes)
        self._runs = program.scratch("runs", capacity, "int64")
        self._starts = program.scratch("starts", sets + 1, "int64")
        self._count = program.variable(as_index(0))
        self._starts.store(0, as_index(0))

    def end_set(self, number: Expr) -> None:
        self._starts.store(number + 1, self._count.value)

    @contextmanager
    def of_set(self, number: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loop over a set's parts, giving (part, run)."""
        start = self.program.let(self._starts.load(number))
        with self.program.loop(self._starts.load(number + 1) - start, "part") as step:
            yield start + step, self.program.let(self._runs.load(start + step))

    def factors_of(self, part: Expr, vector: Expr, first: int, lanes: int) -> Expr:
        words = self._words.load((part * self.vectors + vector) * self.lanes + first, lanes)
        return self.program.let(reinterpret_all(words, self.factor_type))

    def step_of(self, part: Expr, first: int, lanes: int) -> Expr:
        return self.program.let(self._steps.load(part * self.lanes + first, lanes))

    def add(self, run: Expr, limits: Expr) -> None:
        """Afterwards `values` holds the remainders, whose magnitudes are within each lane's limit."""
        program, lanes = self.program, self.lanes
        shift = program.constant(ROUNDING_SHIFT, lanes)
        if self.dtype == "int8":
            self._append(run, lambda offset: reinterpret(self.values.load(offset, lanes) + shift, "int32"))
            return
        zero = spread(tirx.const(0, "int32"), lanes)
        peak = program.variable(zero)
        with program.loop(self.vectors * self.factors, "slot") as slot:
            peak.value = tirx.max(peak.value, magnitude(self.values.load(slot * lanes, lanes)))
        excess = program.variable(tirx.const(1, "int32"))
        with program.loop(MOST_PARTS, "attempt"), program.when(excess.value > 0):
            exponent = program.let(tirx.max(peak.value & number_like(INFINITY, zero), number_like(15 << 23, zero)))
            step = program.let(exponent - number_like(14 << 23, zero))
            inverse = program.let(reinterpret(number_like(254 << 23, zero) - step, "float32"))
            step, peak.value = reinterpret(step, "float32"), zero
            self._steps.store(self._count.value * lanes, step)

            def rounded(offset: Expr) -> Expr:
                value = program.let(self.values.load(offset, lanes))
                level = program.let(reinterpret(multiply_add(value, inverse, shift), "int32"))
                if self.dtype == "float32":  # only its mantissa is long enough to round up to 2 ** 15
                    level = program.let(tirx.min(level, reinterpret(shift, "int32") + number_like(0x7FFF, level)))
                rest = program.let(multiply_add(shift - reinterpret(level, "float32"), step, value))
                self.values.store(offset, rest)
                peak.value = tirx.max(peak.value, magnitude(rest))
                return level

            self._append(run, rounded)
            excess.value = program.fold_lanes(peak.value - limits, tirx.max)

    def _append(self, run: Expr, level: Callable[[Expr], Expr]) -> None:
        """`level` gives a whole number in the low bits of each lane, from its offset in `values`."""
        program, lanes, bits = self.program, self.lanes, 32 // self.factors
        with program.loop(self.vectors, "vector") as vector:
            levels = [program.let(level(program.let(slot * lanes))) for slot in self.slots(vector)]
            masked = [each & number_like((1 << bits) - 1, each) for each in levels]
            word = reduce(or_, (each << number_like(bits * place, each) for place, each in enumerate(masked)))
            self._words.store((self._count.value * self.vectors + vector) * lanes, word)
        self._runs.store(self._count.value, as_index(run))
        self._count.value = self._count.value + 1


def inputs(program: Program, layer: Arithmetic, row: Expr, at: Expr, lanes: int) -> Expr:
    return convert(program.arrays[layer.x].load(row * layer.depth + at, lanes), "float32")
