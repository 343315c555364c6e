"""The GEMM version of the AWQ format, which AutoAWQ writes."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from .conversion import Conversion
from .packing import packed, values_of_words
from .settings import Settings
from .stored import Read, Stored
from .weights import Input, Weight

_NIBBLE_OF_ROW = [0, 4, 1, 5, 2, 6, 3, 7]
"""A word holds eight rows of one column: the even ones, and then the odd ones."""


def read(conversion: Conversion, settings: Settings) -> None:
    stored = conversion.stored
    settings.choice("version" if settings.get("version") else "format", ("gemm",), "gemm")
    settings.choice("w_bit" if settings.get("w_bit") else "bits", (4,), 4)
    settings.choice("zero_point", (True,), True)
    if str(settings.get("backend")).lower() == "llm-awq":
        settings.refuse("backend")
    key = "q_group_size" if settings.get("q_group_size") else "group_size"
    group_size = None if settings.get(key) == -1 else settings.size(key)
    for prefix in dict.fromkeys([*stored.prefixes(".qweight"), *stored.prefixes(".qzeros")]):
        conversion.add_linear(prefix, _weight(stored, prefix, group_size), Input())


def _weight(stored: Stored, prefix: str, group_size: int | None) -> Weight:
    k, count = stored.matrix(f"{prefix}.qweight")
    groups = -(-k // (group_size or k))
    words = stored.take(f"{prefix}.qweight", ("int32",), (k, count))
    zeros = partial(_by_row, stored.take(f"{prefix}.qzeros", ("int32",), (groups, count)))
    scales = stored.scale(f"{prefix}.scales", (groups, 8 * count))
    return Weight(8 * count, k, 4, group_size or k, lambda: packed(_by_row(words), 4), lambda: scales().T, zeros)


def _by_row(words: Read) -> Tensor:
    return torch.unflatten(values_of_words(words(), 4), 1, (-1, 8))[..., _NIBBLE_OF_ROW].flatten(1).T
