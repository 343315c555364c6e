"""The right-hand side of a product, packed into panels: strips one register tile wide, each contiguous in depth."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from tvm import tirx

from ..building.module import Tensor
from ..codegen.arrays import Array
from ..codegen.program import Program
from ..formulas.dtypes import number_like, reinterpret, scalar
from ..formulas.formula import Reduction, Scope
from ..formulas.shapes import Expr, Index, ceil_div, product, unravel

CACHED_ELEMENTS = 4096
"""For each lane of the machine's vectors, how many weights stay in cache from one task to the next."""


@dataclass(frozen=True)
class Panels:
    """`data` is `[batches, panels, depth, width]`.

    If `lost_bits` is there and holds zero, every float32 value is exactly a bfloat16, as in a checkpoint saved in
    that type, and `data` holds them so, in its first half. That halves the memory traffic and changes no result.
    """

    data: Tensor
    lost_bits: Tensor | None = None

    @property
    def operands(self) -> list[Tensor]:
        return [self.data, *([self.lost_bits] if self.lost_bits else [])]

    @property
    def count(self) -> Expr:
        return self.data.shape[1]

    @property
    def depth(self) -> Expr:
        return self.data.shape[2]

    @property
    def width(self) -> int:
        return int(self.data.shape[3])

    @property
    def is_plain(self) -> bool:
        return self.data.dtype == "float32" and self.lost_bits is None

    @property
    def stay_in_cache(self) -> bool:
        module = self.data.module
        return module.typical(self.count * self.depth) * self.width <= CACHED_ELEMENTS * module.machine.lanes

    def with_array(self, program: Program, visit: Callable[[Array], None]) -> None:
        """Call `visit` on the data in whichever type it turns out to have."""
        _in_stored_type(program, program.arrays[self.data], self.lost_bits, visit)


def is_compact(program: Program, lost_bits: Tensor | None) -> Expr:
    return lost_bits is not None and tirx.EQ(program.read(lost_bits, []), tirx.const(0, "int32"))


def _in_stored_type(program: Program, array: Array, lost_bits: Tensor | None, visit: Callable[[Array], None]) -> None:
    program.either(is_compact(program, lost_bits), lambda: visit(array.viewed_as("bfloat16")), lambda: visit(array))


def pack(
    name: str,
    sources: Sequence[Tensor],
    sizes: tuple[Expr, Expr, Expr],
    width: int,
    element: Callable[[Scope, Expr, Expr, Expr], Expr],
    settings: Hashable = (),
    compact: bool = False,
) -> Panels:
    """Pack `element(scope, batch, step, column)`, for `sizes` of (batches, depth, columns), padding with zeros."""
    module, dtype = sources[0].module, sources[0].dtype
    batches, depth, columns = sizes

    def definition(scope: Scope, index: Index) -> Expr:
        batch, panel, step, lane = index
        column = scope.let(panel * width + lane)
        return scope.choose(column < columns, lambda: element(scope, batch, step, column), lambda: scalar(0, dtype))

    shape = (batches, ceil_div(columns, width), depth, width)
    lost_bits = find_lost_bits(sources) if compact and dtype == "float32" else None
    data = module.compute(name, sources, shape, dtype, definition, settings, reads_once=True)
    if lost_bits is None:
        return Panels(module.store(data))

    def body(program: Program, out: Array) -> None:
        def write(array: Array) -> None:
            with program.tasks(product(shape[:3])) as row, program.loop(width) as lane:
                array.store(row * width + lane, program.read(data, [*unravel(row, shape[:3]), lane]))

        _in_stored_type(program, out, lost_bits, write)

    return Panels(module.launch(name, [data, lost_bits], module.tensor(shape, dtype), body), lost_bits)


def find_lost_bits(sources: Sequence[Tensor]) -> Tensor:
    """Nonzero if narrowing tensors of one shape to bfloat16 would change a value."""

    def term(scope: Scope, index: Index, steps: Index) -> Expr:
        bits = tirx.const(0, "int32")
        for source in sources:
            bits = bits | reinterpret(scope.read(source, steps), "int32")
        return bits & number_like(0xFFFF, bits)

    reduction = Reduction("max", "int32", sources[0].shape, term, contiguous=True)
    return sources[0].module.compute("lost_bits", sources, (), "int32", reduction)
