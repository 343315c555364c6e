"""ReshapeAndCache: writes each token's key and value into its slot of the paged caches."""

import torch

from ...descriptors import HALVES, I8, I32
from ...errors import require, require_unchecked
from ..base import Descriptors, Op, Tensors, require_dtype, require_matching_caches, require_one_dtype, require_rank
from ..params import Params


class ReshapeAndCache(Op):
    def __init__(self, params: Params) -> None:
        keys_only = params.choice("kvCacheCfg", ("K_CACHE_V_CACHE", "K_CACHE_V_BYPASS")) == "K_CACHE_V_BYPASS"
        params.expect_off("compressType", ("COMPRESS_TYPE_UNDEFINED",), ("COMPRESS_TYPE_KVHEAD",))
        self.roles = ("key",) if keys_only else ("key", "value")
        self.output_count = len(self.roles)
        self.input_count = 2 * self.output_count + 1
        self.updated_inputs = tuple(range(self.output_count, 2 * self.output_count))

    def infer(self, inputs: Descriptors) -> Descriptors:
        rows, caches, slots = inputs[: self.output_count], inputs[self.output_count : -1], inputs[-1]
        require_dtype(rows[0], (*HALVES, I8), "key")
        require_one_dtype(inputs[:-1], "the new rows and the caches")
        require_dtype(slots, (I32,), "slots")
        require_rank(slots, (1,), "slots")
        for role, new, cache in zip(self.roles, rows, caches, strict=True):
            require_rank(new, (3,), role)
            require_rank(cache, (4,), f"{role}Cache")
            require(new.shape[0] == slots.count, f"{role} needs one row per slot; got {new} and {slots}")
            require(
                new.shape[1:] == cache.shape[2:],
                f"{role} and {role}Cache must agree on head count and head size; got {new} and {cache}",
            )
        require_matching_caches(caches[0], caches[-1])
        return caches

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        capacity = outputs[0].shape[0] * outputs[0].shape[1]
        # Where tokens share a slot the device lets any of them win; here the last does.
        token_of = {slot: token for token, slot in enumerate(inputs[-1].tolist()) if slot >= 0}
        highest = max(token_of, default=0)
        require_unchecked(highest < capacity, f"slot {highest} is beyond the cache, which has {capacity} slots")
        slots = torch.tensor(list(token_of), dtype=torch.int64)
        tokens = torch.tensor(list(token_of.values()), dtype=torch.int64)
        for new, cache in zip(inputs[: self.output_count], outputs, strict=True):
            cache.flatten(0, 1).index_copy_(0, slots, new.index_select(0, tokens))

    def may_overwrite(self, input_position: int, output_position: int) -> bool:
        return input_position == self.updated_inputs[output_position]
