"""The GPTQ format, which GPTQModel and AutoGPTQ write."""

from __future__ import annotations

import re
from functools import partial

import torch
from torch import Tensor

from .conversion import Conversion
from .packing import from_words, values_of_words, words_for
from .settings import Settings
from .stored import Read, Stored
from .weights import Input, Weight, column_order


def read(conversion: Conversion, settings: Settings) -> None:
    stored = conversion.stored
    settings.choice("is_marlin_format", (False,), False)
    settings.choice("pack_dtype", ("int32",), "int32")
    for key in ("rotation", "adapter"):
        if settings.get(key):
            settings.refuse(key)
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    one_less = settings.choice(key, ("gptq", "gptq_v2"), "gptq") == "gptq"
    exceptions = _exceptions(settings)
    for prefix in dict.fromkeys([*stored.prefixes(".qweight"), *stored.prefixes(".qzeros")]):
        own = next((each for pattern, each in exceptions if pattern.match(prefix)), settings)
        conversion.add_linear(prefix, _weight(stored, prefix, own, one_less), Input())


def _exceptions(settings: Settings) -> list[tuple[re.Pattern[str], Settings]]:
    """GPTQModel's `dynamic` gives other settings to the layers that match a pattern. One with `-:` stays float."""
    dynamic, found = settings.part("dynamic"), []
    for pattern in (pattern for pattern in dynamic.values if not pattern.startswith("-:")):
        own = dynamic.part(pattern)
        try:
            found.append(
                (
                    re.compile(pattern.removeprefix("+:")),
                    Settings(own.path, {**settings.values, **own.values}, own.trail),
                )
            )
        except re.error:
            settings.wrong("dynamic", "an object whose keys are regular expressions")
    return found


def _weight(stored: Stored, prefix: str, settings: Settings, one_less: bool) -> Weight:
    bits = int(settings.choice("bits", (4, 8)))
    rows, n = stored.matrix(f"{prefix}.qweight")
    k = rows * 32 // bits
    group_size = k if settings.get("group_size", -1) == -1 else settings.size("group_size")
    groups = -(-k // group_size)
    words = stored.take(f"{prefix}.qweight", ("int32",), (rows, n))
    scales = stored.scale(f"{prefix}.scales", (groups, n))
    zeros = partial(
        _zeros, stored.take(f"{prefix}.qzeros", ("int32",), (groups, words_for(n, bits))), bits, n, one_less
    )
    ordered = groups > 1 and bool(settings.get("desc_act")) and not settings.get("static_groups")
    index = f"{prefix}.g_idx"
    order = column_order(stored, index, k, group_size) if ordered or index in stored else None

    def values() -> Tensor:
        if order and not ordered and not torch.equal(order().long(), torch.arange(k)):
            stored.fail(index, f"reorders the columns, and {settings.path} does not ask for that with desc_act")
        return from_words(words().T, bits)

    return Weight(n, k, bits, group_size, values, lambda: scales().T, zeros, order if ordered else None)


def _zeros(words: Read, bits: int, n: int, one_less: bool) -> Tensor:
    """The first version of the format stores each zero point less one, and the sum wraps round."""
    half = 1 << (bits - 1)
    unsigned = values_of_words(words(), bits)[:, :n].T.int() + half + int(one_less)
    return (unsigned % (2 * half) - half).to(torch.int8)
