"""SelfAttention with calcType PA_ENCODER: packed sequences that attend within themselves."""

from ...descriptors import BF16, F16, F32, HALVES, Descriptor
from ...errors import NotSimulatedError, require, require_unchecked
from ..base import Descriptors, Op, Tensors, host_lengths, require_dtype, require_one_dtype, require_rank
from ..params import Params
from .checks import Heads, expect_plain_attention
from .masks import MASK_TYPES, Masking


class SelfAttention(Op):
    def __init__(self, params: Params) -> None:
        self.heads = Heads.read(params)
        form = params.choice("calcType", ("UNDEFINED", "ENCODER", "DECODER", "PA_ENCODER"))
        mask_type = params.choice("maskType", [f"MASK_TYPE_{kind}" for kind in MASK_TYPES]).removeprefix("MASK_TYPE_")
        has_mask = mask_type != "UNDEFINED"
        is_causal = params.integer("isTriuMask", 0)
        require(is_causal in (0, 1), f"isTriuMask must be 0 or 1, not {is_causal}")
        require(has_mask or not is_causal, "isTriuMask 1 needs a maskType")
        kernel = params.choice("kernelType", ("KERNELTYPE_DEFAULT", "KERNELTYPE_HIGH_PRECISION"))
        cache_use = params.choice("kvcacheCfg", ("K_CACHE_V_CACHE", "K_BYPASS_V_BYPASS"))
        # These are parsed, and PA_ENCODER applies none of them.
        params.choice("clampType", ("CLAMP_TYPE_UNDEFINED", "CLAMP_TYPE_MIN_MAX"))
        for key in ("qScale", "clampMin", "clampMax"):
            params.number(key, 0.0)
        if form != "PA_ENCODER":
            raise NotSimulatedError(f"calcType {form}, which uses a contiguous cache; only PA_ENCODER is simulated")
        require(cache_use == "K_CACHE_V_CACHE", "kvcacheCfg K_BYPASS_V_BYPASS does not go with PA_ENCODER")
        require(not (has_mask and params.raw("inputLayout", None) == "TYPE_BNSD"), "TYPE_BNSD takes no mask")
        expect_plain_attention(params)
        if params.integer("mlaVHeadSize", 0):
            raise NotSimulatedError("SelfAttention with mlaVHeadSize set")

        self.is_high_precision = kernel == "KERNELTYPE_HIGH_PRECISION"
        self.masking = Masking(mask_type, bool(is_causal)) if has_mask else None
        self.has_slopes = self.masking is not None and self.masking.has_slopes
        self.lengths_position = 4 if has_mask else 3
        self.host_inputs = (self.lengths_position,)
        self.input_count = self.lengths_position + 1 + self.has_slopes

    def infer(self, inputs: Descriptors) -> Descriptors:
        q, k, v = inputs[:3]
        require_dtype(q, HALVES, "q")
        require_one_dtype(inputs[: self.lengths_position], "q, k, v and any mask")
        value_size = self._check_heads(q, k, v)

        lengths = inputs[self.lengths_position]
        require(
            lengths.rank == 1 or (lengths.rank == 2 and lengths.shape[0] == 2),
            f"seqLen must be [B] or [2, B]; got {lengths}",
        )
        values, sequences = host_lengths(lengths, "seqLen"), lengths.shape[-1]
        query_lengths, key_lengths = values[:sequences], values[-sequences:]
        for role, tensor, parts in (("q", q, query_lengths), ("k", k, key_lengths)):
            require_unchecked(
                min(parts) >= 0 and sum(parts) == tensor.shape[0],
                f"seqLen must hold lengths that sum to the {tensor.shape[0]} tokens of {role}; got {parts}",
            )
        require_unchecked(
            all(keys or not queries for queries, keys in zip(query_lengths, key_lengths, strict=True)),
            f"a sequence with queries needs at least one key; got key lengths {key_lengths}",
        )

        if self.masking is not None:
            head_size = q.count // q.shape[0] // self.heads.query
            self.masking.check(inputs[3], sequences, self.heads.query, head_size, max(values))
        if self.has_slopes:
            require(
                self.is_high_precision or q.dtype == BF16,
                "in float16, a compressed ALiBi mask needs KERNELTYPE_HIGH_PRECISION",
            )
            require_dtype(inputs[-1], (F32,), "slopes")
            require(inputs[-1].count == self.heads.query, f"slopes needs one entry per head; got {inputs[-1]}")
        tail = (self.heads.query, value_size) if q.rank == 3 else (self.heads.query * value_size,)
        return [Descriptor((q.shape[0], *tail), q.dtype)]

    def _check_heads(self, q: Descriptor, k: Descriptor, v: Descriptor) -> int:
        """Return v's head size."""
        require_rank(q, (2, 3), "q")
        require(q.rank == k.rank == v.rank, f"q, k and v must have the same rank; got {q}, {k} and {v}")
        require(k.shape[:-1] == v.shape[:-1], f"k and v must agree on every axis but the last; got {k} and {v}")
        sizes = []
        for role, tensor, key, heads in (
            ("q", q, "headNum", self.heads.query),
            ("k", k, "kvHeadNum", self.heads.key),
            ("v", v, "kvHeadNum", self.heads.key),
        ):
            require_unchecked(
                tensor.shape[1] == heads if tensor.rank == 3 else tensor.shape[1] % heads == 0,
                f"{role} must have {key} ({heads}) heads; got {tensor}",
            )
            sizes.append(tensor.count // tensor.shape[0] // heads)
        query_size, key_size, value_size = sizes
        require(
            max(key_size, value_size) <= (576 if key_size == value_size else 1024),
            f"the head size is at most 576, or 1024 where k's and v's differ; got {key_size} and {value_size}",
        )
        require_unchecked(
            query_size == key_size, f"q and k must have the same head size; got {query_size} and {key_size}"
        )
        return value_size

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        q, output = (tensor.view(len(tensor), self.heads.query, -1) for tensor in (inputs[0], outputs[0]))
        k, v = (tensor.view(len(tensor), self.heads.key, -1) for tensor in inputs[1:3])
        lengths = inputs[self.lengths_position]
        table = lengths.view(-1, lengths.shape[-1]).tolist()
        is_wide = self.is_high_precision or q.dtype == BF16
        slopes = inputs[-1] if self.has_slopes else None
        query_start = key_start = 0
        for sequence, (query_count, key_count) in enumerate(zip(table[0], table[-1], strict=True)):
            queries, keys = slice(query_start, query_start + query_count), slice(key_start, key_start + key_count)
            query_start, key_start = queries.stop, keys.stop
            if query_count == 0:
                continue
            bias = None
            if self.masking is not None:
                bias = self.masking.bias(inputs[3], slopes, sequence, (query_count, key_count), is_binary=is_wide)
            self.heads.attend(q[queries], k[keys], v[keys], bias, output[queries], F32 if is_wide else F16)
