"""Attention and the paged caches. A fused kernel is used wherever one can be made to fit."""

from __future__ import annotations

from ..... import ops
from .....dtypes import I8
from ...lowering import HALF, Rule, only
from .int8_cache import lower_int8_attention
from .packed import lower_attention
from .padded import lower_sdpa
from .paged import lower_cache_write, lower_extend_attention, lower_latent_attention, lower_paged_attention

RULES: dict[type[ops.Op], Rule] = {
    ops.Attention: only(HALF, lower_attention),
    ops.Sdpa: only(HALF, lower_sdpa, "attention"),
    ops.CacheWrite: only((*HALF, I8), lower_cache_write),
    ops.LatentWrite: only(HALF, lower_cache_write),
    ops.PagedAttention: only(HALF, lower_paged_attention),
    ops.ExtendAttention: only(HALF, lower_extend_attention),
    ops.Int8Attention: only(HALF, lower_int8_attention),
    ops.LatentAttention: only(HALF, lower_latent_attention),
}
