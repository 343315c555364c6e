"""Two-dimensional convolution, channels-last: by Winograd's method, as a matrix product, depthwise or as sums."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..building.module import Tensor
from ..codegen.arrays import Array
from ..codegen.maths import multiply_add
from ..codegen.program import Program
from ..formulas.dtypes import compute_type, lanes_of
from ..formulas.formula import Reduction, Scope
from ..formulas.scalars import Activation
from ..formulas.shapes import Expr, Index, Shape, equals, is_known, product, simplify
from ..ops.elementwise import apply, widened
from ..ops.images import from_channels_last, to_channels_last, transpose
from ..ops.pooling import Pool, pool2d
from ..ops.reductions import batch_norm_scale
from ..ops.windows import Pair, Window, can_slide
from ..products.epilogue import Epilogue
from . import patches, winograd
from .patches import Geometry

LARGEST_FUSED_WINDOW = 9


@dataclass(frozen=True)
class BatchNorm:
    weight: Tensor
    bias: Tensor
    mean: Tensor
    variance: Tensor
    eps: float


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Pair = (1, 1),
    padding: Pair = (0, 0),
    dilation: Pair = (1, 1),
    groups: int = 1,
    norm: BatchNorm | None = None,
    residual: Tensor | None = None,
    activation: Activation | None = None,
    pool: Pool | None = None,
) -> Tensor:
    """pool(activation(norm(convolution + bias) + residual)), on NCHW tensors."""
    image, geometry = to_channels_last(x), Geometry(stride, padding, dilation, groups)
    shape = geometry.output_shape(image, weight)
    image, geometry = _without_padding(image, geometry)
    scale = None
    if norm is not None:
        scale = batch_norm_scale(norm.weight, norm.variance, norm.eps)
        offset = apply("sub", widened(bias) if bias else 0, widened(norm.mean))
        bias = apply("add", apply("mul", offset, scale), widened(norm.bias))
    epilogue = Epilogue(scale, bias, to_channels_last(residual) if residual else None, activation)

    is_tiled = (
        x.module.machine.is_tiled(x.dtype)
        and is_known(*weight.shape)
        and (groups == 1 or weight.shape[0] >= 4 * groups)
    )
    is_plain_3x3 = is_tiled and (weight.shape[2:], stride, dilation, groups) == ((3, 3), (1, 1), (1, 1), 1)
    tile_size = winograd.best_tile_size(x.module, shape, weight.shape[1]) if is_plain_3x3 else None
    if is_tiled and pool and residual is None and _can_fuse(pool, tile_size):
        shape = (shape[0], pool.output_size(shape[1], 0), pool.output_size(shape[2], 1), shape[3])
        epilogue, pool = replace(epilogue, pool=pool), None

    if tile_size is not None:
        result = winograd.convolve(image, weight, geometry.padding, tile_size, epilogue, shape)
    elif is_tiled:
        result = patches.convolve(image, weight, geometry, epilogue, shape)
    elif can_slide(image) and is_known(*weight.shape) and weight.shape[0] == groups == image.shape[3]:
        result = _depthwise(image, weight, geometry, epilogue, shape)
    else:
        result = epilogue.as_ops(_as_sums(geometry.padded(image), weight, geometry, shape), x.dtype)
    return pool2d(from_channels_last(result), pool) if pool else from_channels_last(result)


def _without_padding(image: Tensor, geometry: Geometry) -> tuple[Tensor, Geometry]:
    """Zeros that a `pad` put round the image become the convolution's own padding, which is seldom stored."""
    if image.padded_from is None:
        return image, geometry
    inner, (images, *sides, channels) = image.padded_from
    sizes = [size for pair in sides for size in pair]
    if not all(equals(size, 0) for size in (*images, *channels)) or not is_known(*sizes) or min(sizes) < 0:
        return image, geometry
    top, bottom, left, right = sizes
    padding = (geometry.padding[0] + top, geometry.padding[1] + left)
    return inner, replace(geometry, padding=padding, surplus=(bottom - top, right - left))


def _can_fuse(pool: Pool, tile_size: int | None) -> bool:
    is_within_tiles = tile_size is None or all(tile_size % size == 0 for size in pool.kernel)
    return pool.is_partition and is_within_tiles and product(pool.kernel) <= LARGEST_FUSED_WINDOW


def _depthwise(image: Tensor, weight: Tensor, geometry: Geometry, epilogue: Epilogue, shape: Shape) -> Tensor:
    module = image.module
    taps = module.store(widened(transpose(weight, (2, 3, 1, 0))))

    def body(program: Program, out: Array) -> None:
        def absorb(total: Expr, value: Expr, tap: Expr, channel: Expr) -> Expr:
            return multiply_add(value, program.arrays[taps].load(tap * shape[3] + channel, lanes_of(value)), total)

        def finish(total: Expr, index: Index, offset: Expr) -> Expr:
            return epilogue.finish(program, [total], index[3], offset, lanes_of(total))

        window = Window(weight.shape[2:], geometry.stride, geometry.padding, geometry.dilation, 0, absorb, finish)
        window.slide(program, image, out, shape)

    operands = [module.store(image), taps, *epilogue.operands()]
    return module.launch("depthwise", operands, module.tensor(shape, image.dtype), body, (geometry, epilogue.settings))


def _as_sums(image: Tensor, weight: Tensor, geometry: Geometry, shape: Shape) -> Tensor:
    """With the filters on the vector lanes, which suits groups of a few filters each."""
    taps = image.module.store(transpose(weight, (2, 3, 1, 0)))
    channels, per_group = weight.shape[1], simplify(weight.shape[0] // geometry.groups)

    def term(scope: Scope, index: Index, steps: Index) -> Expr:
        y, x = (index[1 + axis] * geometry.stride[axis] + steps[axis] * geometry.dilation[axis] for axis in range(2))
        first_channel = index[3] // per_group * channels if geometry.groups > 1 else 0
        return scope.read(image, [index[0], y, x, first_channel + steps[2]]) * scope.read(taps, [*steps, index[3]])

    wide = compute_type(image.dtype)
    reduction = Reduction("sum", wide, taps.shape[:3], term, contiguous=False)
    return image.module.compute("conv2d_sums", [image, taps], shape, wide, reduction, geometry)
