"""The functions that `model.py` gets if its host tables need them."""

from collections.abc import Sequence

import torch

Pair = Sequence[int]
"""A size for the height, and one for the width."""


def taps(image: Pair, out: Pair, kernel: Pair, stride: Pair, padding: Pair, dilation: Pair) -> list[torch.Tensor]:
    """The row and the column of each tap of each window, as [windows, taps]. They may lie outside the image."""
    rows, columns = (
        torch.arange(count)[:, None] * step - border + torch.arange(size) * gap
        for count, size, step, border, gap in zip(out, kernel, stride, padding, dilation)
    )
    grids = torch.broadcast_tensors(rows[:, None, :, None], columns[None, :, None, :])  # type: ignore[no-untyped-call]
    return [grid.reshape(out[0] * out[1], -1) for grid in grids]


def windows(channels: int, image: Pair, **geometry: Pair) -> torch.Tensor:
    """Where each tap is in a flattened image, as [windows, channels * taps]. Padding reads one past its end."""
    (rows, columns), (height, width) = taps(image, **geometry), image
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    places = (rows * width + columns)[:, None] + torch.arange(channels)[:, None] * height * width
    return torch.where(inside[:, None], places, channels * height * width).flatten(1).int()


def clamped_windows(image: Pair, **geometry: Pair) -> torch.Tensor:
    """Where each tap is in a flattened plane. Padding repeats a tap of the same window, which no maximum notices."""
    (rows, columns), (height, width) = taps(image, **geometry), image
    return (rows.clamp(0, height - 1) * width + columns.clamp(0, width - 1)).int()


def window_sizes(count_padding: bool, image: Pair, padding: Pair, **geometry: Pair) -> torch.Tensor:
    """The number of taps that each window's average is over."""
    inside = True
    for places, size, border in zip(taps(image, padding=padding, **geometry), image, padding):
        margin = border if count_padding else 0
        inside = (places >= -margin) & (places < size + margin) & inside  # type: ignore[assignment]
    return inside.sum(1).float()  # type: ignore[attr-defined, no-any-return]


def share(count: int) -> float:
    """A power of two near 1 / count. Scaling by it is exact, and keeps a half-precision sum from overflowing."""
    return 2.0 ** -min((count - 1).bit_length(), 14)


def adaptive_places(image: Pair, out: Pair) -> torch.Tensor:
    """Where each tap is in a flattened plane, as [windows, taps]. A window's spare taps read one past its end."""
    places, inside = [], []
    for size, count in zip(image, out):
        edges = torch.arange(count + 1)[:, None] * size
        places.append(edges[:-1] // count + torch.arange(size // count + 2))
        inside.append(places[-1] * count < edges[1:])
    flat = places[0][:, None, :, None] * image[1] + places[1][:, None]
    used = inside[0][:, None, :, None] & inside[1][:, None]
    return torch.where(used, flat, image[0] * image[1]).reshape(out[0] * out[1], -1).int()


def nearest_places(size: int, count: int, offset: float) -> torch.Tensor:
    return ((torch.arange(count, dtype=torch.float32) + offset) * (size / count)).int().clamp(max=size - 1)


def resize_tap(size: int, count: int, tap: int, mode: str, align_corners: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """For each place of a resized axis: the element that lies `tap` past it, and the weight of that."""
    places = torch.arange(count, dtype=torch.float64)
    places = places * (size - 1) / max(count - 1, 1) if align_corners else (places + 0.5) * size / count - 0.5
    read = places.floor() + tap
    gap = (places - read).abs()
    cubic = (gap - 1) * torch.where(gap < 1, (1.25 * gap - 1) * gap - 1, -0.75 * (gap - 2) ** 2)
    return read.clamp(0, size - 1).int(), (1 - gap if mode == "bilinear" else cubic).float()
