"""A quantised layer on a few rows, as in decoding. The weights are unpacked in registers, with vectors along a row.

A core draws the most bandwidth from several long streams. So the task's rows of weights are cut into `STREAMS` ranges,
and a tile takes the next row of each.
"""

from __future__ import annotations

import math
from functools import reduce
from operator import add

from tvm import tirx

from ..codegen.arrays import Array
from ..codegen.maths import multiply_add
from ..codegen.program import Program, joined
from ..formulas.dtypes import convert, pick, spread
from ..formulas.shapes import Expr, ceil_div, smaller
from .arithmetic import WeightOnly
from .parts import HAS_ZERO_POINTS, Parts, inputs
from .task import Task, whole_steps

STREAMS = 4
PREFETCH_BYTES = 256
MOST_STEPS = 4


class FewRows:
    """A step is one vector of words of weights. A run is a few steps, and lies in one group or holds whole groups."""

    def __init__(self, task: Task, most_rows: int, most_columns: int) -> None:
        self.task, self.program, self.layer = task, task.program, task.layer
        self.most_rows, self.stride = most_rows, ceil_div(most_columns, STREAMS) * STREAMS
        layer, depth = task.layer, whole_steps(task.layer)
        self.group = group = depth // layer.groups
        self.lanes = layer.lanes_within(depth if group.bit_count() == 1 else group)
        self.step = step = self.lanes * layer.in_word
        sizes = range(step, MOST_STEPS * step + 1, step)
        self.run = max(size for size in sizes if depth % size == 0 and not (size % group and group % size))
        self.runs, self.dot = depth // self.run, layer.dot(self.lanes)
        self.in_step = layer.in_word // self.dot.factors
        """How many vectors of factors a step makes."""

    def multiply(self) -> None:
        program, task, layer = self.program, self.task, self.layer
        vectors = self.run // self.step * self.in_step
        self.parts = Parts(program, layer, self.lanes, vectors, self._slots, self.most_rows, self.runs)
        self.group_sums = program.scratch("group_sums", self.most_rows * layer.groups)
        with program.loop(task.rows, "row") as row:
            self._split(row)
        sums = program.scratch("sums", self.most_rows * self.stride, layer.sum_type)
        length = program.let(ceil_div(task.columns, STREAMS))
        with program.loop(length, "tile") as tile, program.loop(task.rows, "row") as row:
            columns = [tile + stream * length for stream in range(STREAMS)]
            outputs = [program.let(task.first_output + smaller(column, task.columns - 1)) for column in columns]
            totals = self._tile(row, outputs)
            for stream, column in enumerate(columns):
                sums.store(row * self.stride + column, pick([stream], totals))
        with program.loop(task.rows, "row") as row:
            task.finish(row, 0, task.columns, sums, row * self.stride)

    def _slots(self, vector: Expr) -> list[Expr]:
        first = vector // self.in_step * self.layer.in_word + vector % self.in_step
        return [first + factor * self.in_step for factor in range(self.dot.factors)]

    def _split(self, row: Expr) -> None:
        """A lane holds the elements of x that meet one word. Zero points meet the sum of what the parts kept."""
        program, layer, lanes, parts = self.program, self.layer, self.lanes, self.parts
        source, steps = program.let(self.task.source(row)), self.run // self.step
        kept = program.scratch("kept", self.runs * steps * lanes)
        with program.loop(self.runs, "run") as run:
            with program.loop(steps, "step") as step:
                first = run * self.run + step * self.step
                values = [inputs(program, layer, source, first + at, lanes) for at in range(0, self.step, lanes)]
                values = _dealt(program, values, lanes)
                for slot, vector in enumerate(values):
                    parts.values.store((step * layer.in_word + slot) * lanes, vector)
                kept.store((run * steps + step) * lanes, reduce(add, values))
            parts.add(run, spread(self.task.limits.load(row), lanes))
            if self.task.traits:
                with program.when(self._has_zero_points()), program.loop(steps, "step") as step:
                    rests = [parts.values.load((step * layer.in_word + s) * lanes, lanes) for s in range(layer.in_word)]
                    place = program.let((run * steps + step) * lanes)
                    kept.store(place, kept.load(place, lanes) - reduce(add, rests))
        parts.end_set(row)
        if self.task.traits:
            length = self.group // layer.in_word
            width = math.gcd(length, lanes)
            with program.when(self._has_zero_points()), program.loop(layer.groups, "group") as group:
                total = program.variable(program.constant(0, width))
                with program.loop(length // width) as piece:
                    total.value = total.value + kept.load(group * length + piece * width, width)
                self.group_sums.store(row * layer.groups + group, program.fold_lanes(total.value, add))

    def _has_zero_points(self) -> Expr:
        assert self.task.traits
        return self.program.read(self.task.traits, [HAS_ZERO_POINTS]) > 0

    def _tile(self, row: Expr, outputs: list[Expr]) -> Expr:
        """A vector with the sum for each output."""
        program, layer = self.program, self.layer
        totals = [program.variable(spread(tirx.const(0, layer.sum_type), self.lanes)) for _ in outputs]
        with self.parts.of_set(row) as (part, run):
            ahead = run * (self.run * layer.bits // 8) + PREFETCH_BYTES
            for output in outputs:
                for line in range(0, self.run * layer.bits // 8, 64):
                    program.arrays[layer.weight].prefetch(output * layer.weight.shape[1] + ahead + line, 1)
            if isinstance(layer, WeightOnly):
                self._add_scaled(totals, outputs, part, run)
            else:
                self._add_products(totals, outputs, part, run, range(0, self.run, self.step))
        sums = program.variable(program.each_sum(totals))
        if isinstance(layer, WeightOnly):
            with program.when(self._has_zero_points()):
                sums.value = sums.value - self._of_zero_points(layer, row, outputs)
        return sums.value

    def _add_products(self, sums: list[Array], outputs: list[Expr], part: Expr, run: Expr, steps: range) -> None:
        for at in steps:
            first = at // self.step * self.in_step
            factors = [self.parts.factors_of(part, first + each, 0, self.lanes) for each in range(self.in_step)]
            for total, output in zip(sums, outputs, strict=True):
                weights = self.layer.unpacked(self.program, output, run * self.run + at, self.lanes)
                for pair in zip(weights, factors, strict=True):
                    total.value = self.dot.add_to(total.value, *pair)

    def _add_scaled(self, totals: list[Array], outputs: list[Expr], part: Expr, run: Expr) -> None:
        program, layer, lanes = self.program, self.layer, self.lanes
        length, count = min(self.run, max(self.group, self.step)), ceil_div(self.step, self.group)
        group = run * (self.run // self.group) if self.run >= self.group else run // (self.group // self.run)
        group = program.let(group if layer.groups > 1 else 0)
        scaled: dict[int, Expr] = {}
        for at in range(0, self.run, length):
            sums = [program.variable(spread(tirx.const(0, "int32"), lanes)) for _ in outputs]
            self._add_products(sums, outputs, part, run, range(at, at + length, self.step))
            for number, (output, total) in enumerate(zip(outputs, sums, strict=True)):
                scales = program.arrays[layer.scale].load(output * layer.groups + group + at // self.group, count)
                scales = (
                    joined(*(spread(pick([n], scales), lanes // count) for n in range(count)))
                    if count > 1
                    else spread(scales, lanes)
                )
                value = convert(total.value, "float32")
                scaled[number] = program.let(multiply_add(value, scales, scaled[number]) if at else value * scales)
        step = self.parts.step_of(part, 0, lanes)
        for number, total in enumerate(totals):
            total.value = multiply_add(scaled[number], step, total.value)

    def _of_zero_points(self, layer: WeightOnly, row: Expr, outputs: list[Expr]) -> Expr:
        program = self.program
        totals = [program.variable(program.constant(0, program.lanes)) for _ in outputs]

        def visit(at: Expr, lanes: int) -> None:
            sums = program.let(self.group_sums.load(row * layer.groups + at, lanes))
            for output, total in zip(outputs, totals, strict=True):
                zero, scale = (
                    program.arrays[each].load(output * layer.groups + at, lanes) for each in (layer.zero, layer.scale)
                )
                terms = convert(zero, "float32") * scale * sums
                if lanes < program.lanes:
                    terms = joined(terms, program.constant(0, program.lanes - lanes))
                total.value = total.value + terms

        program.each_vector(layer.groups, visit)
        return program.each_sum(totals)


def _dealt(program: Program, vectors: list[Expr], lanes: int) -> list[Expr]:
    """Consecutive elements, dealt out to as many vectors in turn."""
    for _ in range(len(vectors).bit_length() - 1):
        pairs = [(program.let(a), program.let(b)) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
        vectors = [pick(range(first, 2 * lanes, 2), *pair) for first in (0, 1) for pair in pairs]
    return [program.let(vector) for vector in vectors]
