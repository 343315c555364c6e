"""Convolution as a matrix product, each of whose rows is the patch of input behind one output pixel."""

from __future__ import annotations

from dataclasses import dataclass

from ..building.module import Tensor
from ..codegen.arrays import Array
from ..codegen.machine import CACHE_LINE, SUMS_IN_FLIGHT
from ..codegen.program import Program
from ..formulas.formula import Scope
from ..formulas.shapes import Expr, Index, Shape, ceil_div, is_known, product, ravel, simplify, smaller, unravel
from ..ops.elementwise import widened
from ..ops.movement import pad
from ..ops.windows import CACHED_IMAGE, Pair
from ..products import gemm
from ..products.blocking import DEPTH_BLOCK, gains_from_pairs, prepared
from ..products.epilogue import Epilogue, Writer
from ..products.panels import CACHED_ELEMENTS, pack
from ..products.tile import Tile, unroll_for

PIECE_TILES = 10
"""A longer row of the result is cut into pieces, so that the input of a piece stays in the cache for all panels."""


@dataclass(frozen=True)
class Geometry:
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    surplus: Pair = (0, 0)
    """How much longer the padding is after the image than before it."""

    def output_shape(self, image: Tensor, weight: Tensor) -> Shape:
        sizes = [
            simplify((size + (sum(padding) - dilation * (kernel - 1) - 1)) // stride + 1)
            for size, kernel, stride, padding, dilation in zip(
                image.shape[1:3], weight.shape[2:], self.stride, self._sides, self.dilation, strict=True
            )
        ]
        return (image.shape[0], *sizes, weight.shape[0])

    def padded(self, image: Tensor) -> Tensor:
        return image.module.store(pad(image, [(0, 0), *self._sides, (0, 0)]))

    @property
    def _sides(self) -> list[Pair]:
        return [(size, size + surplus) for size, surplus in zip(self.padding, self.surplus, strict=True)]


def convolve(image: Tensor, weight: Tensor, geometry: Geometry, epilogue: Epilogue, shape: Shape) -> Tensor:
    """`image` is channels-last and unpadded; `shape` is the result's, after any pooling."""
    module = image.module
    patches = _Patches(image, weight, geometry, epilogue, shape)
    operands = [patches.image, *patches.panels.operands, *epilogue.operands()]
    body = patches.multiply_in_place if patches.tile_pixels else patches.multiply_copies
    settings = (geometry, weight.shape, epilogue.settings)
    return module.launch("conv2d", operands, module.tensor(shape, image.dtype), body, settings)


class _Patches:
    """Rows go pixel by pixel, except that those of one pooling window are consecutive."""

    def __init__(self, image: Tensor, weight: Tensor, geometry: Geometry, epilogue: Epilogue, shape: Shape) -> None:
        self.geometry, self.epilogue, self.shape = geometry, epilogue, shape
        machine, groups = image.module.machine, geometry.groups
        filters, self.channels, height, width = weight.shape
        self.columns, self.patch = filters // groups, (height, width, self.channels)
        self.window = epilogue.pool.kernel if epilogue.pool else (1, 1)
        self.rows = simplify(product(shape[:3]) * epilogue.window)
        contiguous = self.channels * (width if groups == 1 and geometry.dilation[1] == 1 else 1)
        self.run = next(size for size in range(min(contiguous, DEPTH_BLOCK), 0, -1) if contiguous % size == 0)
        """A patch is read in runs of this many consecutive elements."""
        self.vectors = machine.tile_vectors(self.columns)
        depth = product(self.patch)
        is_small = depth <= DEPTH_BLOCK and depth * filters <= CACHED_ELEMENTS * machine.lanes
        is_paired = gains_from_pairs(machine, image.module.typical(self.rows), depth, filters, self.run)
        is_pointwise = (height, width, *geometry.stride, *self.window) == (1,) * 6
        if is_pointwise and is_known(*shape[1:3]):  # the rows of an image join into one, which fills whole tiles
            self.shape = (shape[0], 1, shape[1] * shape[2], shape[3])
        is_in_place = is_small and not (is_paired and groups == 1)
        self.tile_pixels = self._tile_pixels(machine.registers) if is_in_place else None
        if self.tile_pixels:
            image, weight = widened(image), widened(weight)
        self.image = geometry.padded(image)

        def element(scope: Scope, group: Expr, step: Expr, column: Expr) -> Expr:
            down, across, channel = unravel(step, self.patch)
            return scope.read(weight, [group * self.columns + column, channel, down, across])

        self.panels = pack(
            "pack_filters", [weight], (groups, depth, self.columns), self.vectors * machine.lanes, element
        )
        if not self.tile_pixels:
            self.panels = prepared(self.panels, self.rows, self.run)

    def _tile_pixels(self, registers: int) -> int | None:
        """How many neighbouring pixels of the result a tile should cover, if a row of it can fill one."""
        width, sums_per_pixel = self.shape[2], self.epilogue.window * self.vectors
        most = min(width, (registers - self.vectors - 2) // sums_per_pixel) if is_known(width) else 0
        if most * sums_per_pixel < SUMS_IN_FLIGHT:
            return None
        return min(
            range(most, 0, -1),
            key=lambda pixels: ceil_div(width, pixels) * (max(pixels * sums_per_pixel, SUMS_IN_FLIGHT) + self.vectors),
        )

    def _corner(self, group: Expr, position: Index) -> Expr:
        """The offset in the image of the patch at (image, y, x, y in the window, x in the window)."""
        number, y, x, window_y, window_x = position
        top = (y * self.window[0] + window_y) * self.geometry.stride[0]
        left = (x * self.window[1] + window_x) * self.geometry.stride[1]
        return ravel([number, top, left, group * self.channels], self.image.shape)

    def _within(self, step: Expr) -> Expr:
        """The offset of one element of a patch from its corner."""
        down, across, channel = unravel(step, self.patch)
        return ravel(
            [0, down * self.geometry.dilation[0], across * self.geometry.dilation[1], channel], self.image.shape
        )

    def _writer(self, program: Program, out: Array) -> Writer:
        return Writer(program, self.epilogue, out, self.rows, self.columns, self.geometry.groups)

    def multiply_copies(self, program: Program, out: Array) -> None:
        """For many weights: the blocked product, which copies each block of patches once."""

        def copy(scratch: Array, offset: Expr, group: Expr, row: Expr, first: Expr, length: Expr) -> None:
            corner = program.let(self._corner(group, unravel(row, (*self.shape[:3], *self.window))))
            with program.loop(length // self.run, "run") as part:
                start = program.let(corner + self._within(first + part * self.run))
                program.copy(scratch, offset + part * self.run, program.arrays[self.image], start, self.run)

        def locate(group: Expr, row: Expr) -> tuple[Array, Expr]:
            return program.arrays[self.image], self._corner(group, unravel(row, (*self.shape[:3], *self.window)))

        rows = gemm.Rows(self.rows, copy, self.run, locate if self.patch[:2] == (1, 1) else None)
        gemm.multiply(program, rows, self.panels, self._writer(program, out), self.geometry.groups)

    def _prefetch_input(self, program: Program, corner: Expr, panel: Expr, tiles_ahead: int) -> None:
        """Each panel fetches its share of the first image row of a later tile."""
        reach = self._corner(0, [0, 0, self.tile_pixels, 0, 0])
        share = ceil_div(reach, CACHE_LINE * self.panels.count)
        with program.loop(share, "line") as line:
            program.arrays[self.image].prefetch(corner + reach * tiles_ahead + (panel * share + line) * CACHE_LINE, 2)

    def multiply_in_place(self, program: Program, out: Array) -> None:
        """For few weights, where copying a patch would cost as much as multiplying it: tiles read the image itself."""
        panels, pixels, window = self.panels, self.tile_pixels or 1, self.epilogue.window
        image, filters = program.arrays[self.image], program.arrays[panels.data]
        width, tiles = self.shape[2], ceil_div(self.shape[2], pixels)
        pieces = ceil_div(tiles, PIECE_TILES)
        grid = (*self.shape[:2], pieces, self.geometry.groups, panels.count)
        offsets = [self._corner(0, [0, 0, *unravel(row, (pixels, *self.window))]) for row in range(pixels * window)]
        cycles = product(grid) * (width // pieces) * window * self.vectors * (panels.depth + 8) // 2
        is_large = self.image.module.typical(product(self.image.shape) + product(self.shape)) > CACHED_IMAGE

        def one_tile(number: Expr, y: Expr, x: Expr, group: Expr, panel: Expr) -> None:
            corner = program.let(self._corner(group, [number, y, x, 0, 0]))
            first_row, writer = program.let(ravel([number, y, x], self.shape[:3]) * window), self._writer(program, out)
            if is_large:
                writer.prefetch(panels.width, group, panel, first_row + 2 * len(offsets), len(offsets))
                self._prefetch_input(program, corner, panel, tiles // pieces if panels.count > 1 else 2)
            tile, unroll = Tile(program, len(offsets), self.vectors), unroll_for(self.run)
            with program.loop(panels.depth // self.run, "run") as part:
                start = program.let(corner + self._within(part * self.run))
                weights = ((group * panels.count + panel) * panels.depth + part * self.run) * panels.width
                tile.accumulate(
                    self.run, lambda at, row: image.load(start + at + offsets[row]), filters, weights, unroll
                )
            sums = program.scratch("sums", len(offsets) * panels.width)
            tile.store(sums, 0)
            writer.write(sums, 0, panels.width, group, panel, first_row, len(offsets))

        with program.tasks(product(grid), cycles) as task:
            number, y, piece, group, panel = program.unravel(task, grid)
            first = program.let(piece * tiles // pieces)
            with program.loop((piece + 1) * tiles // pieces - first, "tile") as step:
                x = program.let(smaller((first + step) * pixels, width - pixels))  # the last overlaps the one before
                one_tile(number, y, x, group, panel)
