"""FP8 weights with a scale for each block, row or tensor. They are widened to float32."""

from __future__ import annotations

import torch
from torch import Tensor

from .conversion import Conversion
from .settings import Settings
from .stored import FLOAT8, ONE_VALUE

NOTE = (
    "The checkpoint's FP8 weights are widened to floats, and the activations and caches are not quantised. "
    "The model takes the float model's memory, and its results differ a little from those of FP8 kernels."
)
ACTIVATION_SCALES = ("input_scale", "input_zero_point", "activation_scale")
CACHE_SCALES = ("k_scale", "v_scale", "kv_scale", "k_zero_point", "v_zero_point")


def read(conversion: Conversion, settings: Settings) -> None:
    stored = conversion.stored
    block = settings.block("weight_block_size") if settings.get("weight_block_size") else None
    conversion.note(NOTE)
    for key in stored.tensors:
        if stored.dtype(key) in FLOAT8:
            usual, other = (f"{key}_scale_inv", f"{key}_scale")[:: 1 if block else -1]
            widen(conversion, key, other if other in stored and usual not in stored else usual, block)
        elif key.rpartition(".")[2] in (*ACTIVATION_SCALES, *CACHE_SCALES):
            stored.taken.add(key)


def widen(conversion: Conversion, key: str, scale_key: str, block: tuple[int, int] | None) -> None:
    """The scale multiplies, whatever its name. Axes before the last two are those of stacked experts."""
    stored = conversion.stored
    if len(shape := stored.shape(key)) < 2:
        stored.fail(key, f"must be a matrix, and has the shape {list(shape)}")
    *experts, n, k = shape
    rows, columns = block or (1, k)
    grid = (*experts, -(-n // rows), -(-k // columns))
    others = () if block else ((*experts, n), (*experts, 1, 1), *ONE_VALUE)
    values, scales = stored.take(key, FLOAT8, shape), stored.scale(scale_key, grid, *others)

    def widened() -> Tensor:
        wide, scale = values().float(), scales().expand(grid)
        if rows == 1:
            return wide.mul_(scale if columns >= k else scale.repeat_interleave(columns, -1)[..., :k])
        for band, factors in zip(torch.split(wide, rows, -2), torch.split(scale, 1, -2), strict=True):
            band.mul_(factors.repeat_interleave(min(columns, k), -1)[..., :k])
        return wide

    conversion.add_float(key, shape, widened)
