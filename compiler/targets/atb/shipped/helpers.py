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


Tables = tuple[torch.Tensor, ...]


def query_spans(seq_len: torch.Tensor, context_lens: torch.Tensor, window: int, causal: bool = True) -> Tables:
    """For each new token: its sequence, and the first and the last key that it sees. A window of 0 is none."""
    counts, lengths = seq_len.reshape(-1).long(), context_lens.reshape(-1).long()
    owners = torch.arange(len(counts)).repeat_interleave(counts)
    last = torch.arange(len(owners)) + (lengths - counts.cumsum(0))[owners] if causal else lengths[owners] - 1
    return owners, (last - window + 1).clamp(min=0) if window else last * 0, last


def first_tokens(seq_len: torch.Tensor) -> torch.Tensor:
    counts = seq_len.reshape(-1).long()
    return counts.cumsum(0) - counts


def mask_limits(first: torch.Tensor, last: torch.Tensor, columns: int, sink: bool) -> Tables:
    """A row of a mask is blocked where `upper < first` or `lower > last`. A sink is in column 0, which stays open."""
    lower = torch.arange(columns) - int(sink)
    upper = lower.where(lower >= 0, columns)
    return first.reshape(-1, 1).float(), last.reshape(-1, 1).float(), lower[None].float(), upper[None].float()


def band_limits(seq_len: torch.Tensor, window: int, sink: bool) -> Tables:
    """The limits of a square causal mask that covers the longest sequence."""
    side = int(seq_len.max()) + sink
    side += side == 128  # ATB takes a mask of that size for a compressed one
    last = torch.arange(side) - int(sink)
    return mask_limits(last - window + 1 if window else last * 0, last, side, sink)


def sink_tokens(seq_len: torch.Tensor) -> Tables:
    """For one more token before each sequence: the old token in each place, the new lengths, and the new places.

    Those are the places of the added tokens, and then those of the old ones.
    """
    owners, _, _ = query_spans(seq_len, seq_len, 0)
    added = first_tokens(seq_len) + torch.arange(seq_len.numel())
    places = torch.arange(len(owners)) + owners + 1
    tokens = torch.zeros(len(added) + len(places), dtype=torch.int64).index_put((places,), torch.arange(len(places)))
    return tokens[:, None].int(), (seq_len.reshape(-1) + 1).int(), added.int(), places.int()


def token_contexts(seq_len: torch.Tensor, context_lens: torch.Tensor) -> Tables:
    """The sequence of each new token, and the length of its own context."""
    owners, _, last = query_spans(seq_len, context_lens, 0)
    return owners.int(), (last + 1).int()


def seen_blocks(
    seq_len: torch.Tensor, context_lens: torch.Tensor, block_tables: torch.Tensor, block_size: int, window: int
) -> Tables:
    """Block tables and lengths without the blocks that no window reaches, and the limits of each token's mask."""
    owners, first, last = query_spans(seq_len, context_lens, window)
    dropped = first[first_tokens(seq_len)] // block_size
    lengths = context_lens.reshape(-1) - dropped * block_size
    tables, width = block_tables.reshape(len(lengths), -1), -(-int(lengths.max()) // block_size)
    tables = tables.gather(1, (dropped[:, None] + torch.arange(width)).clamp(max=tables.shape[1] - 1))
    starts = dropped[owners] * block_size
    return tables.int(), lengths.int(), *mask_limits(first - starts, last - starts, width * block_size, False)


def cache_rows(tables: torch.Tensor, block_size: int, owners: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """Where keys are in a flattened cache. Each row of `keys` has positions in the sequence that `owners` names."""
    return (tables[owners[:, None], keys // block_size] * block_size + keys % block_size).int()


def copied_blocks(
    seq_len: torch.Tensor,
    context_lens: torch.Tensor,
    block_tables: torch.Tensor,
    block_size: int,
    window: int,
    sink: bool,
) -> Tables:
    """A new cache of the keys that are seen, in blocks of 16. With `sink`, each sequence starts with a spare row.

    It gives the old row for each new one, the block tables, the lengths, the first slots, and the limits of the mask.
    """
    owners, first, last = query_spans(seq_len, context_lens, window)
    starts, stops = first[first_tokens(seq_len)], context_lens.reshape(-1).long()
    lengths = stops - starts + int(sink)
    counts = (lengths + 15) // 16
    holders, ranks, _ = query_spans(counts, counts, 1)
    keys = (ranks[:, None] * 16 + torch.arange(16) - int(sink)).clamp(min=0) + starts[holders, None]
    keys = keys.minimum(stops[holders, None] - 1)  # the rows after a context may hold anything
    rows = cache_rows(block_tables.reshape(len(stops), -1), block_size, holders, keys)
    blocks, width = first_tokens(counts), int(counts.max())
    tables = (blocks[:, None] + torch.arange(width)).clamp(max=len(rows) - 1)
    limits = mask_limits(first - starts[owners], last - starts[owners], width * 16, sink)
    return rows, tables.int(), lengths.int(), (blocks * 16).int(), *limits


def query_tiles(
    seq_len: torch.Tensor,
    context_lens: torch.Tensor,
    *block_tables: torch.Tensor,
    block_size: int,
    window: int,
    causal: bool,
    sink: bool,
) -> Tables:
    """Cuts each sequence's queries into tiles of one height, and gives each tile the keys that it sees.

    It gives the queries and the rows of keys of each tile, each tile's first slot, the place of each token among the
    tiles, and the limits of the mask. Spare places repeat a query or a key. With `sink`, a tile's first row is spare.
    """
    owners, first, last = query_spans(seq_len, context_lens, window, causal)
    counts, starts = seq_len.reshape(-1).long(), first_tokens(seq_len)
    height = min(256, -(-len(owners) // len(counts)))  # above the mean length, most of the tiles could be empty
    tiles = (counts + height - 1) // height
    holders, ranks, _ = query_spans(tiles, tiles, 1)
    within = (ranks[:, None] * height + torch.arange(height)).minimum(counts[holders, None] - 1)
    queries = starts[holders, None] + within
    low, high = first[queries[:, :1]], last[queries[:, -1:]]
    width = int((high - low).max()) + 1 + sink
    keys = (low + (torch.arange(width) - int(sink)).clamp(min=0)).minimum(high)
    if block_tables:
        rows = cache_rows(block_tables[0].reshape(len(counts), -1), block_size, holders, keys)
    else:
        rows = (starts[holders, None] + keys).int()
    places = torch.arange(len(owners)) + (first_tokens(tiles) * height - starts)[owners]
    limits = mask_limits(first[queries] - low, last[queries] - low, width, sink)
    return queries.int(), rows, (torch.arange(len(rows)) * width).int(), places.int(), *limits
