"""The format of msModelSlim, the quantiser for Ascend, in which a description gives the type of each tensor."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from ....compiler.errors import UnsupportedError
from .conversion import Conversion
from .packing import packed, unpacked
from .settings import Settings, model_settings
from .stored import FLOATS, ONE_VALUE, Read, Stored
from .weights import Input, Weight

_DYNAMIC = Input("dynamic")
_MIX_NOTE = "W8A8_MIX layers use dynamic per-token scales in both prefill and decode. Their static scales are not used."
_UNFOLDED = re.compile(r"\.div\.mul_scale$|rotation")
_TOWERS = re.compile(r"visual|vision|audio")
_AFTER_NORMS = {
    "input_layernorm": (
        "q_proj",
        "k_proj",
        "v_proj",
        "q_a_proj",
        "kv_a_proj_with_mqa",
        "qkv_proj",
        "W_pack",
        "query_key_value",
    ),
    "post_attention_layernorm": ("gate_proj", "up_proj", "gate_up_proj", "gate", "dense_h_to_4h"),
}


def read(conversion: Conversion, settings: Settings) -> None:
    stored, types = conversion.stored, _types(settings)
    for key in stored.tensors:
        if _UNFOLDED.search(key):
            raise UnsupportedError(
                f"'{key}' in {stored.folder} scales or rotates an input as the model runs, which graphc does not read"
            )
    stored.need(key for key, kind in types.items() if kind != "FLOAT" or key.endswith(".bias"))
    _read_norms(conversion, types)
    is_packed = settings.choice("version", ("0.0.0", "1.0.0"), "0.0.0") != "0.0.0"
    for key, kind in types.items():
        if kind != "FLOAT" and key.endswith(".weight") and key not in stored.taken:
            _LINEARS[kind](conversion, key.removesuffix(".weight"), settings, is_packed)
    listed = (key.rsplit(".", 2)[0] for key in types if key.endswith((".kv_cache_scale", ".kv_cache_offset")))
    for attention in dict.fromkeys(listed):
        _read_cache(conversion, attention)


def _types(settings: Settings) -> dict[str, str]:
    if settings.part("metadata").get("quarot"):
        settings.part("metadata").refuse("quarot", "this setting needs rotations at run time")
    for key in ("optional", "fa_quant_type", "reduce_quant_type"):
        if settings.get(key):
            settings.refuse(key)
    for key in ("kv_cache_type", "kv_quant_type"):
        if settings.get(key) not in (None, "", "C8"):
            settings.refuse(key, 'graphc reads "C8"')
    types = {key: kind for key, kind in settings.values.items() if "." in key}
    for key, kind in types.items():
        if kind not in ("FLOAT", *_LINEARS) and (kind != "C8" or ".kv_cache_" not in key):
            settings.refuse(key, f"graphc reads FLOAT, {', '.join(_LINEARS)} and C8")
    return types


def _static(conversion: Conversion, prefix: str, settings: Settings, is_packed: bool) -> None:
    stored = conversion.stored
    n, k = stored.matrix(f"{prefix}.weight")
    values = stored.take(f"{prefix}.weight", ("int8",), (n, k))
    input_scale = stored.scale(f"{prefix}.input_scale", *ONE_VALUE, divides=True)
    input = Input("static", scale=input_scale, offset=stored.zero(f"{prefix}.input_offset", *ONE_VALUE))
    key, shapes = f"{prefix}.deq_scale", ((n,), (n, 1), *ONE_VALUE)
    given = (
        stored.scale(key, *shapes)
        if stored.dtype(key) != "int64"
        else partial(_from_bits, stored, key, stored.take(key, ("int64",), *shapes))
    )
    given = stored.without_zeros(f"{prefix}.weight_offset", given, "the weights of a W8A8 layer are symmetric")
    stored.drop(prefix, "weight_scale")

    def scale() -> Tensor:
        return given().expand(n).contiguous()

    weight = Weight(n, k, 8, k, values, lambda: (scale() / input_scale())[:, None])
    conversion.add_linear(prefix, weight, input, (scale, stored.take(f"{prefix}.quant_bias", ("int32",), (n,), (n, 1))))


def _from_bits(stored: Stored, key: str, words: Read) -> Tensor:
    """A float16 model's scale is kept as its kernel takes it: the bits of a float32 in the low half of an int64."""
    return stored.finite(key, words().to(torch.int32).view(torch.float32))


def _mixed(conversion: Conversion, prefix: str, settings: Settings, is_packed: bool) -> None:
    conversion.stored.drop(prefix, "input_scale", "input_offset", "deq_scale", "quant_bias")
    conversion.note(_MIX_NOTE)
    _eight_bits(_DYNAMIC, conversion, prefix, settings, is_packed)


def _eight_bits(input: Input, conversion: Conversion, prefix: str, settings: Settings, is_packed: bool) -> None:
    stored = conversion.stored
    n, k = stored.matrix(f"{prefix}.weight")
    group_size, scales, zeros = _scales(stored, prefix, "", n, k, settings)
    if input is _DYNAMIC and group_size == k:
        scales, zeros = (
            stored.without_zeros(f"{prefix}.weight_offset", scales, "the weights of a dynamic layer are symmetric"),
            None,
        )
    values = stored.take(f"{prefix}.weight", ("int8",), (n, k))
    conversion.add_linear(prefix, Weight(n, k, 8, group_size, values, scales, zeros), input)


def _four_bits(input: Input, conversion: Conversion, prefix: str, settings: Settings, is_packed: bool) -> None:
    """Version 1.0.0 packs pairs of rows, except in a W4A16 layer with one group, which has pairs of columns."""
    stored, key = conversion.stored, f"{prefix}.weight"
    n, k = shape = stored.matrix(key)
    if not is_packed:
        values: Read = partial(_packed, stored.zero(key, shape, bits=4))
    elif input is not _DYNAMIC and _groups(stored, f"{key}_scale") == 1:
        values, k = stored.take(key, ("int8",), shape), 2 * k
    else:
        values, n = partial(_from_row_pairs, stored.take(key, ("int8",), shape)), 2 * n
    group_size, scales, zeros = _scales(stored, prefix, "", n, k, settings)
    if f"{key}_scale_second" in stored or f"{key}_offset_second" in stored:
        first = stored.without_zeros(
            f"{key}_offset", stored.scale(f"{key}_scale", (n, 1), (n,)), "the first stage is symmetric"
        )
        group_size, second, zeros = _scales(stored, prefix, "_second", n, k, settings)
        scales = partial(_product, first, second)
    stored.drop(prefix, "scale_bias")  # it undoes a shift that the vendor's kernel gives the activations
    conversion.add_linear(prefix, Weight(n, k, 4, group_size, values, scales, zeros), input)


def _packed(values: Read) -> Tensor:
    return packed(values(), 4)


def _from_row_pairs(pairs: Read) -> Tensor:
    return packed(unpacked(pairs().T, 4).T, 4)


def _product(first: Read, second: Read) -> Tensor:
    return first() * second()


def _groups(stored: Stored, key: str) -> int:
    return max(1, shape[1]) if len(shape := stored.shape(key)) == 2 else 1


def _scales(
    stored: Stored, prefix: str, stage: str, n: int, k: int, settings: Settings
) -> tuple[int, Read, Read | None]:
    """The size of a group, the scales and the zero points. Layers may differ in their groups, so the shape decides."""
    key, given = f"{prefix}.weight_scale{stage}", settings.get("group_size")
    groups = _groups(stored, key)
    if groups > 1 and type(given) is int and given > 0 and (k % groups or -(-k // given) == groups):
        group_size, groups = given, -(-k // given)
    elif k % groups:
        stored.fail(key, f"has the shape {list(stored.shape(key))}, and {k} columns do not make {groups} equal groups")
    else:
        group_size = k // groups
    shapes = ((n, groups), *(((n,), *ONE_VALUE[::-1]) if groups == 1 else ()))
    return group_size, stored.scale(key, *shapes), stored.zero(f"{prefix}.weight_offset{stage}", *shapes)


_LINEARS: dict[str, Callable[[Conversion, str, Settings, bool], None]] = {
    "W8A8": _static,
    "W8A8_DYNAMIC": partial(_eight_bits, _DYNAMIC),
    "W8A8_MIX": _mixed,
    "W8A16": partial(_eight_bits, Input()),
    "W4A16": partial(_four_bits, Input()),
    "W4A8_DYNAMIC": partial(_four_bits, _DYNAMIC),
}


def _read_cache(conversion: Conversion, attention: str) -> None:
    """An offset may have a fraction. It is rounded, which is safe since writing and reading use the same one."""
    stored, parts = conversion.stored, {}
    width = max(stored.shape(f"{attention}.k_proj.kv_cache_scale"), default=1)
    shapes = ((1, width), (width,), (width, 1), *([()] if width == 1 else []))
    for side in "kv":
        parts[f"{side}_scale"] = stored.scale(f"{attention}.{side}_proj.kv_cache_scale", *shapes, divides=True)
        parts[f"{side}_zero"] = stored.zero(f"{attention}.{side}_proj.kv_cache_offset", *shapes, rounded=True)
    conversion.add_cache(attention, width, parts)


def _read_norms(conversion: Conversion, types: Mapping[str, str]) -> None:
    """Smoothing changes a norm's weight and may give it a bias. The older writer keeps both under NORM.module."""
    stored, config = conversion.stored, model_settings(conversion.stored.folder)
    has_rms_norms = bool(config.get("rms_norm_eps") or config.get("rmsnorm"))
    readers: dict[str, set[str]] = defaultdict(set)
    for key, kind in types.items():
        if found := re.fullmatch(r"(.*?\.\d+)\..*\.(\w+)\.weight", key):
            for name in (name for name, linears in _AFTER_NORMS.items() if found[2] in linears):
                readers[f"{found[1]}.{name}"].add(kind)
    wrapped = [key.rsplit(".", 2)[0] for key in stored.tensors if key.endswith((".module.weight", ".module.bias"))]
    for norm in dict.fromkeys(wrapped):
        shape = stored.shape(f"{norm}.module.weight")
        weight = stored.take(f"{norm}.module.weight", FLOATS, shape)
        bias = stored.take(f"{norm}.module.bias", FLOATS, shape) if f"{norm}.module.bias" in stored else None
        if "FLOAT" in readers[norm] and _keeps_original(stored, norm, weight):
            if len(readers[norm]) > 1:
                raise UnsupportedError(
                    f"{norm} in {stored.folder} has one weight for its float linears and another for its quantised "
                    "ones; export the checkpoint with a recent msModelSlim"
                )
            continue
        stored.drop(norm, "weight", *(["bias"] if bias else []))
        conversion.add_float(f"{norm}.weight", shape, weight)
        if bias and has_rms_norms:
            conversion.add_norm_bias(norm, bias)
        elif bias:
            conversion.add_float(f"{norm}.bias", shape, bias)
    biased = [key.removesuffix(".bias") for key in stored.tensors if key.endswith(".bias") and key not in stored.taken]
    for norm in dict.fromkeys(biased if has_rms_norms else ()):
        key = f"{norm}.weight"
        if key in stored and len(shape := stored.shape(key)) == 1 and not _TOWERS.search(norm):
            conversion.add_norm_bias(norm, stored.take(f"{norm}.bias", FLOATS, shape))


def _keeps_original(stored: Stored, norm: str, smoothed: Read) -> bool:
    """Early exports keep the weight from before smoothing too, for the linears that stayed float."""
    key = f"{norm}.weight"
    return key in stored and not torch.equal(torch.as_tensor(stored.tensors[key]).float(), smoothed().float())
