"""The compressed-tensors format, which llm-compressor writes."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ....compiler.errors import GraphcError, UnsupportedError
from . import float8
from .conversion import Conversion
from .description import Activations
from .packing import from_words, packed, values_of_words, words_for
from .settings import Settings, model_settings
from .stored import FLOAT8, ONE_VALUE, Read, Stored
from .weights import Input, Weight, column_order

_FORMATS = ("int-quantized", "pack-quantized", "float-quantized", "naive-quantized")
_LEVELS = 127.5
_SYMMETRIC = "the scheme is symmetric"
_EMBEDDING = re.compile(r"(embed_tokens|embeddings?|embed_in|wte|wpe)$")


@dataclass(frozen=True)
class _Scheme:
    is_float8: bool
    bits: int
    packed: bool
    strategy: str
    group_size: int | None
    block: tuple[int, int] | None
    symmetric: bool
    needs_index: bool
    activations: Activations
    symmetric_input: bool


def is_only_float8(settings: Settings) -> bool:
    cache = settings.part("kv_cache_scheme")
    return all(each.is_float8 for each in _schemes(settings).values()) and not (cache.values and _is_int8(cache))


def read(conversion: Conversion, settings: Settings) -> None:
    stored, schemes = conversion.stored, _schemes(settings)
    if any(each.is_float8 for each in schemes.values()):
        conversion.note(float8.NOTE)
    narrow = [prefix for prefix in stored.prefixes(".weight") if stored.dtype(f"{prefix}.weight") in ("int8", *FLOAT8)]
    widths: dict[tuple[str, int, int], int] = {}
    for prefix in dict.fromkeys([*narrow, *stored.prefixes(".weight_packed"), *stored.prefixes(".weight_scale")]):
        scheme = _scheme_of(prefix, schemes, settings)
        if scheme.is_float8:
            k = stored.matrix(f"{prefix}.weight")[1]
            block = scheme.block or (scheme.group_size and (1, min(k, scheme.group_size))) or None
            float8.widen(conversion, f"{prefix}.weight", f"{prefix}.weight_scale", block)
            stored.drop(prefix, *float8.ACTIVATION_SCALES)
        elif _EMBEDDING.search(prefix):
            raise UnsupportedError(
                f"{stored.folder} quantises the embedding {prefix}; graphc reads quantisation only for linear layers"
            )
        else:
            conversion.add_linear(prefix, _weight(stored, prefix, scheme, widths), _input(stored, prefix, scheme))
    if (cache := settings.part("kv_cache_scheme")).values:
        _read_caches(conversion, cache)


def _schemes(settings: Settings) -> dict[str, _Scheme]:
    """By target, in the order in which the library tries them: plain names, and then patterns."""
    settings.part("sparsity_config").choice("format", ("dense",), "dense")
    if settings.get("transform_config"):
        settings.refuse("transform_config", "this setting needs rotations at run time")
    groups = settings.part("config_groups")
    found: dict[str, _Scheme] = {}
    for name in groups.values:
        group = groups.part(name)
        if not isinstance(targets := group.get("targets"), list) or not all(isinstance(each, str) for each in targets):
            group.wrong("targets", "a list of names")
        for pattern in (target[3:] for target in targets if target.startswith("re:")):
            try:
                re.compile(pattern)
            except re.error:
                group.wrong("targets", "a list of names and regular expressions")
        found |= dict.fromkeys(targets, _scheme(group, settings))
    return {target: found[target] for target in sorted(found, key=lambda target: (target.startswith("re:"), target))}


def _scheme(group: Settings, settings: Settings) -> _Scheme:
    format = (group if group.get("format") else settings).choice("format", _FORMATS)
    weights, inputs = group.part("weights"), group.part("input_activations")
    if group.get("output_activations"):
        group.refuse("output_activations")
    if not weights.values:
        group.refuse("targets", "that group quantises activations, such as attention's queries, and no weights")
    is_float8 = weights.choice("type", ("int", "float"), "int") == "float"
    strategies = ("tensor", "channel", "group", *(("block",) if is_float8 else ()))
    strategy = weights.choice("strategy", strategies, "group" if weights.get("group_size") else "tensor")
    activations: Activations = "float"
    if inputs.values:
        inputs.choice("type", ("float" if is_float8 else "int",), "int")
        inputs.choice("num_bits", (8,), 8)
    if inputs.values and not is_float8:
        activations = "dynamic" if inputs.choice("dynamic", (False, True), False) else "static"
        inputs.choice("strategy", ("token" if activations == "dynamic" else "tensor",), "tensor")
        inputs.choice("symmetric", (True,) if activations == "dynamic" else (True, False), True)
    return _Scheme(
        is_float8=is_float8,
        bits=weights.choice("num_bits", (8,) if is_float8 else (4, 8), 8),
        packed=format == "pack-quantized",
        strategy=strategy,
        group_size=weights.size("group_size") if strategy == "group" else None,
        block=weights.block("block_structure") if strategy == "block" else None,
        symmetric=weights.choice("symmetric", (True,) if is_float8 else (True, False), True),
        needs_index=strategy == "group" and weights.get("actorder") in (True, "group", "dynamic"),
        activations=activations,
        symmetric_input=inputs.get("symmetric", True),
    )


def _scheme_of(prefix: str, schemes: dict[str, _Scheme], settings: Settings) -> _Scheme:
    """A file does not give a module's class, so a target that is a class is known by its capital letter."""
    if prefix in schemes:
        return schemes[prefix]
    for target, scheme in schemes.items():
        if target.startswith("re:") and re.match(target[3:], prefix):
            return scheme
    classes = {scheme for target, scheme in schemes.items() if target[:1].isupper()}
    if len(candidates := {schemes["Linear"]} if "Linear" in schemes else classes or set(schemes.values())) != 1:
        raise UnsupportedError(
            f"{prefix} is stored quantised, but no target in {settings.path} gives its quantisation scheme"
        )
    return candidates.pop()


def _weight(stored: Stored, prefix: str, scheme: _Scheme, widths: dict[tuple[str, int, int], int]) -> Weight:
    bits, zero_key, index_key = scheme.bits, f"{prefix}.weight_zero_point", f"{prefix}.weight_g_idx"
    if scheme.packed:
        n, k, values = _packed_values(stored, prefix, bits, widths)
    else:
        n, k = stored.matrix(key := f"{prefix}.weight")
        values = stored.take(key, ("int8",), (n, k)) if bits == 8 else partial(_pack, stored.zero(key, (n, k), bits=4))
    group_size = scheme.group_size or k
    groups = -(-k // group_size)
    shapes = ONE_VALUE[::-1] if scheme.strategy == "tensor" else ((n, groups), *([(n,)] if groups == 1 else []))
    scales, order = stored.scale(f"{prefix}.weight_scale", *shapes), None
    zeros: Read | None = None
    if scheme.symmetric:
        scales = stored.without_zeros(zero_key, scales, _SYMMETRIC)
    elif (
        scheme.packed and scheme.strategy != "tensor" and not (zero_key in stored and stored.dtype(zero_key) == "int8")
    ):
        zeros = partial(_zeros_of_words, stored.take(zero_key, ("int32",), (words_for(n, bits), groups)), bits, n)
    else:
        zeros = stored.zero(zero_key, *shapes)
    if scheme.needs_index or index_key in stored:
        order = column_order(stored, index_key, k, group_size)
    return Weight(n, k, bits, group_size, values, scales, zeros, order if groups > 1 else None)


def _packed_values(
    stored: Stored, prefix: str, bits: int, widths: dict[tuple[str, int, int], int]
) -> tuple[int, int, Read]:
    """The last word may be part full. One linear of each kind is asked for its width, and the rest are held to it."""
    n, count = stored.matrix(key := f"{prefix}.weight_packed")
    words = stored.take(key, ("int32",), (n, count))
    shape = stored.take(shape_key := f"{prefix}.weight_shape", ("int64", "int32"), (2,))

    def width(expected: int | None = None) -> int:
        rows, k = map(int, shape().tolist())
        if rows != n or words_for(k, bits) != count or expected not in (None, k):
            stored.fail(
                shape_key, f"is {[rows, k]}, which does not fit '{key}' (shape {[n, count]}, packed {bits}-bit values)"
            )
        return k

    if (kind := (prefix.rpartition(".")[2], count, bits)) not in widths:
        widths[kind] = width()
    k = widths[kind]
    return n, k, lambda: from_words(words(), bits)[:, : width(k) * bits // 8]


def _pack(values: Read) -> Tensor:
    return packed(values(), 4)


def _zeros_of_words(words: Read, bits: int, n: int) -> Tensor:
    return values_of_words(words().T, bits)[:, :n].T


def _input(stored: Stored, prefix: str, scheme: _Scheme) -> Input:
    if scheme.activations != "static":
        return Input(scheme.activations, _LEVELS)
    scale, zero_key = stored.scale(f"{prefix}.input_scale", *ONE_VALUE, divides=True), f"{prefix}.input_zero_point"
    if scheme.symmetric_input:
        return Input("static", _LEVELS, stored.without_zeros(zero_key, scale, _SYMMETRIC))
    return Input("static", _LEVELS, scale, stored.zero(zero_key, *ONE_VALUE))


def _is_int8(cache: Settings) -> bool:
    cache.choice("num_bits", (8,), 8)
    return bool(cache.choice("type", ("int", "float"), "int") == "int")


def _read_caches(conversion: Conversion, cache: Settings) -> None:
    stored = conversion.stored
    attentions = dict.fromkeys([*stored.prefixes(".k_scale"), *stored.prefixes(".v_scale")])
    if not _is_int8(cache):
        conversion.note("The checkpoint's FP8 cache is kept in floats, and its scales are not used.")
        for attention in attentions:
            stored.drop(attention, *float8.CACHE_SCALES)
        return
    cache.choice("dynamic", (False,), False)
    heads, width = 1, 1
    if cache.choice("strategy", ("tensor", "attn_head"), "tensor") == "attn_head":
        config = model_settings(stored.folder)
        heads = config.size("num_key_value_heads" if config.get("num_key_value_heads") else "num_attention_heads")
        width = config.get("head_dim") or config.size("hidden_size") // config.size("num_attention_heads")
    shapes = ((heads, 1, 1), (heads,), *(ONE_VALUE if heads == 1 else ()))
    kinds = {re.sub(r"\d+", "0", attention) for attention in attentions}
    owners = {key.rsplit(".", 2)[0] for key in stored.tensors if ".k_proj." in key}
    attentions |= dict.fromkeys(owner for owner in owners if re.sub(r"\d+", "0", owner) in kinds)  # may lack both
    if not attentions:
        raise GraphcError(f"{cache.path} asks for an int8 cache, and the checkpoint has no k_scale and no v_scale")
    for attention in sorted(attentions):
        parts: dict[str, Read] = {}
        for side in "kv":
            scale, key = (
                stored.scale(f"{attention}.{side}_scale", *shapes, divides=True),
                f"{attention}.{side}_zero_point",
            )
            zero: Read = partial(torch.zeros, heads, dtype=torch.int8)
            if cache.get("symmetric", True):
                scale = stored.without_zeros(key, scale, _SYMMETRIC)
            else:
                zero = stored.zero(key, *shapes)
            parts |= {
                f"{side}_scale": partial(_by_channel, scale, width),
                f"{side}_zero": partial(_by_channel, zero, width),
            }
        conversion.add_cache(attention, heads * width, parts)


def _by_channel(by_head: Read, width: int) -> Tensor:
    return by_head().flatten().repeat_interleave(width)[None]
