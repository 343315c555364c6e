"""SelfAttention's masks: the shapes each type takes, and what each adds to the scores."""

from dataclasses import dataclass

import torch

from ...descriptors import Descriptor
from ...errors import NotSimulatedError, require, require_unchecked, warn
from ..base import require_rank
from .checks import BLOCKED, Bias

MASK_TYPES = ("UNDEFINED", "NORM", "ALIBI", "NORM_COMPRESS", "ALIBI_COMPRESS", "ALIBI_COMPRESS_SQRT")

_TILE = 128
_ALIBI_TILE = 256
_BLOCKING_FACTOR = -3e38


@dataclass(frozen=True)
class Masking:
    kind: str
    is_causal: bool

    @property
    def has_slopes(self) -> bool:
        return self.kind.startswith("ALIBI_COMPRESS")

    def check(self, mask: Descriptor, sequences: int, heads: int, head_size: int, longest: int) -> None:
        if self.has_slopes:
            require(head_size <= _TILE, f"a compressed ALiBi mask needs a head size of at most 128; got {head_size}")
            per_head = mask.rank == 3 and mask.shape[0] == heads and mask.shape[1] >= longest
            require(
                mask.shape == (_ALIBI_TILE, _ALIBI_TILE) or (per_head and mask.shape[2] >= min(longest, _TILE)),
                f"a compressed ALiBi mask must be [256, 256], or [{heads}, S, 128] with S at least {longest}; "
                f"got {mask}",
            )
            return
        if self.kind == "NORM_COMPRESS":
            require(mask.shape == (_TILE, _TILE), f"MASK_TYPE_NORM_COMPRESS needs a [128, 128] mask; got {mask}")
            require(
                self.is_causal or longest <= _TILE,
                f"beyond 128 tokens MASK_TYPE_NORM_COMPRESS needs isTriuMask 1; the longest sequence has {longest}",
            )
        elif self.kind == "NORM":
            require_rank(mask, (2, 3), "a MASK_TYPE_NORM mask")
            require(
                mask.shape[:-2] in ((), (sequences,)),
                f"a rank-3 mask needs one entry for each of the {sequences} sequences; got {mask}",
            )
        else:  # the kernel does not broadcast it
            require(
                mask.shape[:-2] in ((heads,), (sequences, heads)) or mask.shape == (_ALIBI_TILE, _ALIBI_TILE),
                f"an ALiBi mask must be [{heads}, S, S], [{sequences}, {heads}, S, S] or [256, 256]; got {mask}",
            )
        rows, columns = mask.shape[-2:]
        if self.is_causal and self.kind != "ALIBI" and columns == _TILE and rows >= _TILE:
            require_unchecked(
                longest <= _TILE or not 128 < head_size <= 192,
                f"at head sizes from 129 to 192 the 128 x 128 causal tile lets some queries see later keys, so a "
                f"sequence of {longest} tokens needs a full mask; the head size is {head_size}",
            )
            if longest > _TILE and head_size > 192 and head_size != 256:
                raise NotSimulatedError(f"the causal tile beyond 128 tokens, at head size {head_size}")
            return  # the causal tile serves any length
        require_unchecked(rows == columns, f"the mask must be square; got {mask}")
        require(columns >= longest, f"the mask must cover the longest sequence, of {longest} tokens; got {mask}")

    def bias(
        self, mask: torch.Tensor, slopes: torch.Tensor | None, sequence: int, size: tuple[int, int], is_binary: bool
    ) -> Bias:
        """The bias of one sequence of `size` queries and keys. `is_binary` says that the kernel takes 0/1 masks."""
        queries, keys = size
        if slopes is not None:
            return lambda rows: self._expand_alibi(mask, slopes, rows, keys)
        if mask.dim() == (4 if self.kind == "ALIBI" else 3):
            mask = mask[sequence]
        corner = mask[..., :queries, :keys]
        factor = _BLOCKING_FACTOR if is_binary and self.kind != "ALIBI" else 1.0
        if self.is_causal:
            self._check_causal(corner.float() * factor, factor)
        elif self.kind != "ALIBI":
            _warn_of_other_convention(corner, is_binary)
        if corner.shape[-2:] == size:
            return lambda rows: corner[..., rows, :].float() * factor
        return lambda rows: _expand_tile(mask.float() * factor, rows, keys)

    def _check_causal(self, bias: torch.Tensor, factor: float) -> None:
        future = torch.ones(bias.shape[-2:], dtype=torch.bool).triu(1)
        past_is_kept = (bias == 0) | (self.kind == "ALIBI")
        blocking = "-inf or a large negative value" if factor == 1.0 else "1 (bfloat16 and high precision take 0/1)"
        require_unchecked(
            torch.where(future, bias <= BLOCKED, past_is_kept).all(),
            f"isTriuMask 1 promises a causal mask, which blocks just the entries above the diagonal with {blocking}",
        )

    def _expand_alibi(self, mask: torch.Tensor, slopes: torch.Tensor, rows: slice, keys: int) -> torch.Tensor:
        """A compressed ALiBi mask is causal, and its bias depends only on the distance from query to key."""
        query, key = torch.arange(rows.start, rows.stop)[:, None], torch.arange(keys)
        if mask.dim() == 3:  # the first columns of the full bias
            shift = key - key % mask.shape[2]
            bias = mask[:, (query - shift).clamp(min=0), key - shift].float()
        else:  # a tile of distances, which the slopes scale
            distance = (query - key).clamp(min=0)
            beyond = distance.float().sqrt() if self.kind == "ALIBI_COMPRESS_SQRT" else distance.float()
            within = mask[distance.clamp(max=_ALIBI_TILE - 1), 0].float()
            bias = slopes.view(-1, 1, 1) * torch.where(distance < _ALIBI_TILE, within, beyond)
        return bias.masked_fill(key > query, -torch.inf)


def _expand_tile(tile: torch.Tensor, rows: slice, keys: int) -> torch.Tensor:
    """The tile serves the blocks on the diagonal. Blocks below it are kept, and blocks above it are skipped."""
    query, key = torch.arange(rows.start, rows.stop)[:, None], torch.arange(keys)
    bias = tile[query % _TILE, key % _TILE]
    return bias.masked_fill_(key // _TILE < query // _TILE, 0).masked_fill_(key // _TILE > query // _TILE, -torch.inf)


def _warn_of_other_convention(mask: torch.Tensor, is_binary: bool) -> None:
    if is_binary and mask.min() < 0:
        warn("SelfAttention: this kernel multiplies the mask by -3e38, so it takes 0/1, but the mask has negatives")
    if not is_binary and mask.max() == 1 and ((mask == 0) | (mask == 1)).all():
        warn("SelfAttention: the default float16 kernel adds the mask to the scores, so a 0/1 mask blocks nothing")
