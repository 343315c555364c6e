"""PagedAttention: new queries attend to keys and values that are already in the paged caches."""

import torch

from ...descriptors import F32, HALVES, I32, Descriptor
from ...errors import require, require_unchecked
from ..base import (
    Descriptors,
    Op,
    Tensors,
    host_lengths,
    require_dtype,
    require_matching_caches,
    require_one_dtype,
    require_rank,
)
from ..params import Params
from .checks import BLOCKED, Bias, Heads, expect_plain_attention
from .int8_cache import Int8Cache


class PagedAttention(Op):
    def __init__(self, params: Params) -> None:
        self.heads = Heads.read(params)
        mask_types = [f"MASK_TYPE_{kind}" for kind in ("UNDEFINED", "NORM", "ALIBI", "SPEC")]
        self.mask_type = params.choice("maskType", mask_types).removeprefix("MASK_TYPE_")
        self.has_mask = self.mask_type != "UNDEFINED"
        self.has_query_lengths = (
            params.choice("calcType", ("CALC_TYPE_UNDEFINED", "CALC_TYPE_SPEC")) == "CALC_TYPE_SPEC"
        )
        require(
            not self.has_query_lengths or self.mask_type in ("NORM", "SPEC"),
            "CALC_TYPE_SPEC needs MASK_TYPE_NORM or MASK_TYPE_SPEC",
        )
        self.int8_cache = Int8Cache.read(params)
        params.expect_off("compressType", ("COMPRESS_TYPE_UNDEFINED",), ("COMPRESS_TYPE_KVHEAD",))
        expect_plain_attention(params, dequantises=bool(self.int8_cache))
        # With a latent size there is one cache, and a row's value is the first columns of its key.
        self.latent_size = params.integer("mlaVHeadSize", 0)
        require(0 <= self.latent_size <= 576, f"mlaVHeadSize must be from 0 to 576; got {self.latent_size}")
        if self.latent_size:
            require(self.heads.key == 1, f"mlaVHeadSize needs kvHeadNum 1; got {self.heads.key} key heads")
            require(self.mask_type != "ALIBI", "mlaVHeadSize does not go with MASK_TYPE_ALIBI")
        contexts = 3 if self.latent_size else 4
        self.input_count = contexts + 1 + self.has_mask + self.has_query_lengths
        if self.int8_cache:
            require(
                not (self.has_query_lengths or self.latent_size),
                "TYPE_DEQUANT_FUSION goes with neither CALC_TYPE_SPEC nor mlaVHeadSize",
            )
            self.input_count += self.int8_cache.input_count
        self.host_inputs = (contexts, contexts + 2) if self.has_query_lengths else (contexts,)

    def infer(self, inputs: Descriptors) -> Descriptors:
        if self.latent_size:
            cache = inputs[1]
            require(self.latent_size <= cache.shape[-1], f"mlaVHeadSize is more than the head size of {cache}")
            inputs = [*inputs[:2], Descriptor((*cache.shape[:-1], self.latent_size), cache.dtype), *inputs[2:]]
        q, key_cache, value_cache, tables, contexts = inputs[:5]
        require_dtype(q, HALVES, "q")
        masks = inputs[5 : 5 + self.has_mask]
        if self.int8_cache:
            require_one_dtype([q, *masks], "q and the mask")
        else:
            require_one_dtype([q, key_cache, value_cache, *masks], "q, the caches and any mask")
        self._check_heads(q, key_cache, value_cache)
        if self.int8_cache:
            self.int8_cache.check(q, key_cache, value_cache, inputs[5 + self.has_mask :])
        _check_block_size(key_cache.shape[1], key_cache.shape[3], value_cache.shape[3])
        require_dtype(tables, (I32,), "blockTables")
        require_rank(tables, (2,), "blockTables")
        require_rank(contexts, (1,), "contextLens")
        sequences = tables.shape[0]
        require(contexts.count == sequences, f"contextLens needs one entry per row of blockTables; got {contexts}")
        lengths = host_lengths(contexts, "contextLens")
        reach = tables.shape[1] * key_cache.shape[1]
        require_unchecked(
            min(lengths) >= 0 and max(lengths) <= reach,
            f"contextLens must lie in 0 to maxBlocks * blockSize, which is {reach}; got {lengths}",
        )
        counts = [1] * sequences
        if self.has_query_lengths:
            require(inputs[-1].shape == (sequences,), f"qLens needs one entry per sequence; got {inputs[-1]}")
            _check_several_queries(key_cache, value_cache)
            counts = host_lengths(inputs[-1], "qLens")
            require_unchecked(
                all(count <= length for count, length in zip(counts, lengths, strict=True)),
                f"contextLens counts the new tokens, so it cannot be below qLens; got {lengths} and {counts}",
            )
            require_unchecked(
                min(counts) >= 0 and sum(counts) == q.shape[0],
                f"qLens must hold lengths that sum to the {q.shape[0]} tokens of q; got {counts}",
            )
        else:
            require(q.shape[0] == sequences, f"q needs one query for each of the {sequences} sequences; got {q}")
        if self.has_mask:
            self._check_mask(inputs[5], lengths, counts)
        return [Descriptor((*q.shape[:2], value_cache.shape[3]), q.dtype)]

    def _check_heads(self, q: Descriptor, key_cache: Descriptor, value_cache: Descriptor) -> None:
        require_rank(q, (3,), "q")
        require_rank(key_cache, (4,), "keyCache")
        require_rank(value_cache, (4,), "valueCache")
        require(q.shape[1] == self.heads.query, f"q must have headNum ({self.heads.query}) heads; got {q}")
        require(
            key_cache.shape[2] == self.heads.key,
            f"keyCache must have kvHeadNum ({self.heads.key}) heads; got {key_cache}",
        )
        require(
            q.shape[2] == key_cache.shape[3], f"q and keyCache must have the same head size; got {q} and {key_cache}"
        )
        require_matching_caches(key_cache, value_cache)

    def _check_mask(self, mask: Descriptor, lengths: list[int], counts: list[int]) -> None:
        sequences, heads = len(lengths), self.heads.query
        if self.mask_type == "ALIBI":
            fits = mask.shape[:-2] in ((heads,), (1, heads), (sequences, heads), (sequences, 1))
            wanted = f"[{heads}, 1, L] or [{sequences}, {heads}, 1, L]"
        elif self.mask_type == "SPEC":
            fits = mask.rank == 2 and mask.shape[0] >= sum(counts)
            wanted = f"[{sum(counts)}, L], a row for each query"
        else:
            fits = mask.rank >= 2 and mask.shape[:-2] in ((), (sequences,))
            wanted = f"[1 or more, L] or [{sequences}, 1 or more, L]"
        require(fits, f"a MASK_TYPE_{self.mask_type} mask must be {wanted}; got {mask}")
        require(mask.shape[-1] >= max(lengths), f"the mask must cover the longest context, {max(lengths)}; got {mask}")
        if mask.rank > 2 and not self.has_query_lengths:
            require_unchecked(mask.shape[-2] == 1, f"a decoding mask has one row for each sequence; got {mask}")
        if self.mask_type == "NORM":
            require_unchecked(
                mask.shape[-2] == 1 or mask.shape[-2] >= max(counts),
                f"the mask needs one row, or a row for each of a sequence's {max(counts)} queries; got {mask}",
            )

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        if self.latent_size:
            inputs = [*inputs[:2], inputs[1][..., : self.latent_size], *inputs[2:]]
        q, key_cache, value_cache, tables, contexts = inputs[:5]
        block_count, block_size = key_cache.shape[:2]
        counts = inputs[-1].tolist() if self.has_query_lengths else [1] * len(q)
        queries = slice(0, 0)
        for sequence, (length, count) in enumerate(zip(contexts.tolist(), counts, strict=True)):
            queries = slice(queries.stop, queries.stop + count)
            if length == 0 or count == 0:
                outputs[0][queries] = torch.nan  # nothing to attend to, so these rows are garbage
                continue
            blocks = tables[sequence, : -(-length // block_size)]
            require_unchecked(
                blocks.min() >= 0 and blocks.max() < block_count,
                f"block ids must lie in 0 to {block_count - 1}; sequence {sequence} uses {blocks.tolist()}",
            )
            k, v = (cache.index_select(0, blocks).flatten(0, 1)[:length] for cache in (key_cache, value_cache))
            if self.int8_cache:
                k, v = self.int8_cache.dequantised(k, v, inputs[5 + self.has_mask :])
            bias = self._bias(inputs[5], sequence, queries, length) if self.has_mask else None
            self.heads.attend(q[queries], k, v, bias, outputs[0][queries], F32)

    def _bias(self, mask: torch.Tensor, sequence: int, queries: slice, length: int) -> Bias:
        count = queries.stop - queries.start
        if mask.dim() == (4 if self.mask_type == "ALIBI" else 3):
            mask = mask[sequence if len(mask) > 1 else 0]
        if self.mask_type == "SPEC":
            mask = mask[queries]
        elif self.has_query_lengths and mask.shape[-2] == mask.shape[-1]:
            mask = mask[length - count : length]  # a row per position, and the queries are the last positions
        chosen = mask[..., :count, :length].expand(*mask.shape[:-2], count, length)
        if self.has_query_lengths:
            future = torch.ones(count, length, dtype=torch.bool).triu(length - count + 1)
            require_unchecked(
                (chosen[future] <= BLOCKED).all(),
                "CALC_TYPE_SPEC skips keys that come after a query, so the mask must block them with a large "
                f"negative value, in bfloat16 too; it does not in sequence {sequence}",
            )
        return lambda rows: chosen[..., rows, :]


def _check_several_queries(key_cache: Descriptor, value_cache: Descriptor) -> None:
    block_size, size, found = key_cache.shape[1], key_cache.shape[3], f"got {key_cache} and {value_cache}"
    require(size == value_cache.shape[3] <= 256, f"CALC_TYPE_SPEC needs equal head sizes of at most 256; {found}")
    require(size * block_size <= 16384, f"with CALC_TYPE_SPEC, head size times blockSize is at most 16384; {found}")


def _check_block_size(block_size: int, key_size: int, value_size: int) -> None:
    found = f"got blockSize {block_size} with head sizes {key_size} and {value_size}"
    largest = max(key_size, value_size)
    require(block_size % 16 == 0, f"blockSize must be a multiple of 16; {found}")
    require(largest <= 576, f"the head size is at most 576; {found}")
    if largest > 256:
        require(block_size <= 128, f"above head size 256, blockSize is at most 128; {found}")
    elif key_size == 256:
        require(
            block_size <= 64 or block_size % 128 == 0,
            f"at head size 256, blockSize is at most 64 or a multiple of 128; {found}",
        )
    elif key_size == value_size:
        require(key_size * block_size <= 16384, f"head size times blockSize is at most 16384; {found}")
