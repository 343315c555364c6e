"""Says where each tensor of a transformers model lies in a checkpoint. It reads names and shapes, and no weight.

The library's own conversion mapping gives the answer, so no family has a table here.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ...errors import GraphcError, UnsupportedError, listing
from ...manifest import ENTRY

Shapes = Mapping[str, tuple[int, ...]]

_LAST_NUMBER = re.compile(r"(.*\.)\d+(\..*)")
_OLD_BUFFERS = r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$|\.masked_bias$|(^|\.)position_ids$"
"""Older checkpoints hold these. The library computes them afresh."""
_TEXT_PART = re.compile(r"(.*\.)?(language_model|text_model)\.")
_QUANTISED = re.compile(r"(_scale|_scale_inv|scales|qweight|qzeros|_packed|_blocks|absmax)$")


@dataclass(frozen=True)
class Place:
    """What a spec says as `from`, `stack` and `transpose`."""

    keys: tuple[str, ...]
    """They are joined along axis 0."""
    stack: bool = False
    """The keys hold `{e}`. They are joined for each expert, and the results are stacked."""
    transpose: bool = False
    """The last two axes of the result are swapped."""
    copies: tuple[str, ...] = field(default=(), compare=False)
    """The keys of tied tensors that the file holds too. The library ties them only if their values are the same."""


@dataclass
class _Found:
    """The keys that the library would read for one tensor."""

    converter: Any
    """The library's WeightConverter, or None if the key is at most renamed."""
    keys: dict[str, list[str]] = field(default_factory=dict)
    """By the converter's source pattern."""

    def all_keys(self) -> list[str]:
        return [key for keys in self.keys.values() for key in keys]


def places(model: Any, shapes: Shapes | None) -> dict[str, Place]:
    """The place of each key of `model.state_dict()`.

    `shapes` describes the checkpoint. Without it, the keys are those that `save_pretrained` would write.
    """
    tensors = model.state_dict(keep_vars=True)
    groups = _tied_groups(model, tensors)
    if shapes is None:
        shapes = _as_saved(model, {names[0]: tensors[names[0]].detach() for names in groups})
    found, left = _assign(model, tensors, shapes)
    unused = _without_ignored(model, left, [keys[0] for each in found.values() for keys in each.keys.values()])
    if quantised := [key for key in unused if _QUANTISED.search(key)]:
        raise UnsupportedError(f"the checkpoint is quantised, because it holds {listing(quantised, 2)}; dequantise it")
    own = {name: _place(name, tuple(tensors[name].shape), each, shapes) for name, each in found.items()}
    if missing := [names[0] for names in groups if own.keys().isdisjoint(names)]:
        instead = f"; the model does not use the checkpoint's {listing(unused, 3)}" if unused else ""
        raise GraphcError(f"the checkpoint lacks tensors that its config.json needs: {listing(missing)}{instead}")
    if unused:
        raise UnsupportedError(f"the checkpoint holds tensors that its config.json does not use: {listing(unused)}")
    result: dict[str, Place] = {}
    for names in groups:
        first, *others = (own[name] for name in names if name in own)
        result |= dict.fromkeys(names, replace(first, copies=tuple(key for other in others for key in other.keys)))
    return {name: result[name] for name in tensors}


def _tied_groups(model: Any, tensors: Mapping[str, Any]) -> list[list[str]]:
    """The names of each storage. The first is the one that the library saves."""
    tied = model.get_expanded_tied_weights_keys(all_submodels=True)
    groups: dict[int, list[str]] = {}
    for name in sorted(tensors, key=lambda name: name in tied):
        groups.setdefault(id(tensors.get(tied.get(name), tensors[name])), []).append(name)
    return list(groups.values())


def _as_saved(model: Any, tensors: dict[str, Any]) -> Shapes:
    from transformers.core_model_loading import revert_weight_conversion

    try:
        return {key: tuple(x.shape) for key, x in revert_weight_conversion(model, tensors).items()}
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise UnsupportedError(
            f"transformers cannot list the checkpoint keys of a {type(model).__name__} ({cause})"
        ) from None


def _assign(model: Any, tensors: dict[str, Any], keys: Iterable[str]) -> tuple[dict[str, _Found], dict[str, str]]:
    """The keys of each tensor, and the keys that are left, each with the name that the library gives it."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    transforms = get_model_conversion_mapping(model)
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    found: dict[str, _Found] = {}
    unused: dict[str, str] = {}
    experts: dict[str, list[str]] = {}  # the library's patterns are slow, so only one expert of a stack meets them
    for key in sorted(keys):
        if (template := _template(key)) in experts:
            experts[template].append(key)
            continue
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, tensors)
        if name not in tensors and key in tensors:
            name, pattern = key, None
        if name not in tensors:
            unused[key] = name
            continue
        converter = by_pattern[pattern] if pattern else None
        entry = found.setdefault(name, _Found(converter))
        if entry.converter is not converter or (entry.keys and converter is None):
            raise GraphcError(f"the checkpoint holds '{name}' twice: as '{entry.all_keys()[0]}' and as '{key}'")
        alike = entry.keys.setdefault(pattern or "", [])
        alike.append(key)
        if pattern and "*" in pattern and template != key:
            experts[template] = alike
    return found, unused


def _template(key: str) -> str:
    """The key with `{e}` for its last number."""
    return f"{match[1]}{ENTRY}{match[2]}" if (match := _LAST_NUMBER.fullmatch(key)) else key


def _place(name: str, shape: tuple[int, ...], found: _Found, shapes: Shapes) -> Place:
    from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose, dot_natural_key

    if found.converter is None:
        return _checked(name, shape, Place(tuple(found.all_keys())), shapes)
    steps, patterns = list(found.converter.operations), found.converter.source_patterns

    def take(kind: type, axes: set[int]) -> Any:
        """The next step, if it is of that kind and works on those axes."""
        given = [value for key, value in vars(steps[0]).items() if key in ("dim", "dim0", "dim1")] if steps else []
        return steps.pop(0) if given and type(steps[0]) is kind and {a % len(shape) for a in given} == axes else None

    stack = bool(take(MergeModulelist, {0}))
    joined = take(Concatenate, {int(stack)})
    swap = len(shape) >= 2 + stack and take(Transpose, {len(shape) - 2, len(shape) - 1})
    if steps or len(found.converter.target_patterns) > 1 or (len(patterns) > 1 and not joined):
        how = " and ".join(type(step).__name__ for step in found.converter.operations)
        raise UnsupportedError(
            f"transformers makes '{name}' from {listing(found.all_keys(), 3)} by {how}, and a spec can only join, "
            "stack and transpose whole tensors; save the model again with save_original_format=False"
        )
    parts = [found.keys[pattern] for pattern in patterns if pattern in found.keys]
    if stack:
        keys = tuple(_template(part[0]) for part in parts)
        for key, part in zip(keys, parts, strict=True):
            before, _, after = key.partition(ENTRY)
            wanted = [f"{before}{e}{after}" for e in range(shape[0])]
            if missing := [each for each in wanted if each not in shapes]:
                raise GraphcError(f"the checkpoint lacks tensors that its config.json needs: {listing(missing)}")
            if extra := sorted(set(part).difference(wanted), key=dot_natural_key):
                raise GraphcError(f"'{name}' has {shape[0]} experts, but the checkpoint also holds {listing(extra)}")
    else:
        keys = tuple(key for part in parts for key in sorted(part, key=dot_natural_key))
    place = Place(keys, stack)
    if swap and not (swap.check_dims and _misfit(shape, place, shapes) is None):
        place = replace(place, transpose=True)
    return _checked(name, shape, place, shapes)


def _checked(name: str, shape: tuple[int, ...], place: Place, shapes: Shapes) -> Place:
    if (problem := _misfit(shape, place, shapes)) is not None:
        raise GraphcError(f"config.json gives '{name}' the shape {list(shape)}, but in the checkpoint {problem}")
    return place


def _misfit(shape: tuple[int, ...], place: Place, shapes: Shapes) -> str | None:
    """The first keys that do not give the shape, in words."""
    stored = (*shape[:-2], *shape[-2:][::-1]) if place.transpose else shape
    wanted, first = stored[place.stack :], None
    for e in range(shape[0] if place.stack else 1):
        keys = [key.replace(ENTRY, str(e)) for key in place.keys]
        if (found := [shapes[key] for key in keys]) == first:
            continue
        joins = all(s and tuple(s[1:]) == wanted[1:] for s in found) and (sum(s[0] for s in found),) == wanted[:1]
        if first is not None or not (joins or [tuple(s) for s in found] == [wanted]):
            return " and ".join(f"'{key}' is {list(s)}" for key, s in zip(keys, found, strict=True))
        first = found
    return None


def _without_ignored(model: Any, unused: Mapping[str, str], used: Iterable[str]) -> list[str]:
    """Leaves out old buffers, layers that predict further tokens, and the other parts of a multimodal model."""
    patterns = [_OLD_BUFFERS, *(model._keys_to_ignore_on_load_unexpected or ())]
    config = model.config.get_text_config()
    further = getattr(config, "num_nextn_predict_layers", None) or getattr(config, "num_mtp_layers", None)
    if isinstance(further, int):
        patterns += [rf"(^|\.)layers\.{config.num_hidden_layers + index}\." for index in range(further)]
    ignored = re.compile("|".join(f"({pattern})" for pattern in patterns))
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    text_parts = tuple({match[0] for key in used if (match := _TEXT_PART.match(key))})
    return [
        key
        for key, name in unused.items()
        if not ignored.search(name)
        and buffers.isdisjoint((name, f"{model.base_model_prefix}.{name}"))
        and (not text_parts or key.startswith(text_parts))
    ]
