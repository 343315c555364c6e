"""PagedAttention's TYPE_DEQUANT_FUSION: caches of int8, with a scale and perhaps an offset for each channel."""

from dataclasses import dataclass

import torch

from ...descriptors import BF16, F32, I8, I32, I64, Descriptor
from ...errors import require, require_unchecked
from ..base import Descriptors, Tensors, require_dtype, require_one_dtype
from ..params import Params
from ..quantized.integers import scale_values


@dataclass(frozen=True)
class Int8Cache:
    """Its inputs follow the mask: kScale, (kOffset), vScale, (vOffset)."""

    has_offsets: bool

    @classmethod
    def read(cls, params: Params) -> "Int8Cache | None":
        has_offsets = params.flag("hasQuantOffset", False)
        return cls(has_offsets) if params.raw("quantType", None) == "TYPE_DEQUANT_FUSION" else None

    @property
    def input_count(self) -> int:
        return 4 if self.has_offsets else 2

    def check(self, q: Descriptor, keys: Descriptor, values: Descriptor, factors: Descriptors) -> None:
        for cache in (keys, values):
            require_dtype(cache, (I8,), "with TYPE_DEQUANT_FUSION, a cache")
        (_, block_size, heads, size), found = keys.shape, f"got {keys} and {values}"
        require(size == values.shape[3] <= 256, f"int8 caches need equal head sizes of at most 256; {found}")
        require(size * block_size <= 16384, f"with int8 caches, head size times blockSize is at most 16384; {found}")
        scales = factors[:: 1 + self.has_offsets]
        require_dtype(scales[0], (F32, I64), "kScale")
        require_one_dtype(scales, "kScale and vScale")
        for offset in factors[1::2] if self.has_offsets else ():
            require_dtype(offset, (I32,), "an offset")
        for factor in factors:
            require(factor.shape == (heads * size,), f"a scale or an offset must be [{heads * size}]; got {factor}")
        if scales[0].dtype == I64:
            require_unchecked(q.dtype != BF16, "with bfloat16, int64 scales select a kernel that does not dequantise")
            require(
                block_size <= size <= 128,
                f"int64 scales need a head size of at most 128, and a blockSize of at most the head size; {found}",
            )

    def dequantised(self, k: torch.Tensor, v: torch.Tensor, factors: Tensors) -> list[torch.Tensor]:
        """In float32. The offset is added."""
        middle, results = len(factors) // 2, []
        for rows, (scale, *offset) in ((k, factors[:middle]), (v, factors[middle:])):
            results.append((sum(offset, rows.flatten(1).int()) * scale_values(scale)).view(rows.shape))
        return results
