"""Gives a module its weights by its framework's own loader, so that load hooks and renamed keys apply."""

from __future__ import annotations

import copy
import logging
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ...errors import GraphcError, listing, suggest
from ..common.pretrained import from_pretrained

_WRAPPERS = ("module", "_orig_mod")
"""What DataParallel and torch.compile put before every key."""
_BASE = "model."
"""What a training wrapper, or a model with a head, puts before the keys of the model that it holds."""
_REFUSAL = "Error(s) in loading state_dict"
_SIZE_MISMATCH = re.compile(r"size mismatch for (.+?): copying a param with shape \D*([\d, ]*)\]\).* is \D*([\d, ]*)\]")

_log = logging.getLogger("graphc")


def with_weights(module: nn.Module, weights: Mapping[str, Any]) -> nn.Module:
    """The module, which now has them. Every one that is missing, misshapen or unused is listed."""
    own = {*module.state_dict(), *dict(module.named_buffers())}
    children = dict(module.named_children())

    def unwrapped(key: str) -> str:
        first, _, rest = key.partition(".")
        is_wrapper = first in _WRAPPERS and key not in own and (first not in children or rest in own)
        return unwrapped(rest) if is_wrapper else key

    def without_base(key: str) -> str:
        return unwrapped(unwrapped(key).removeprefix(_BASE))

    def under_base(key: str) -> str:
        return _BASE + unwrapped(key)

    def hits(rename: Callable[[str], str]) -> int:
        return len(own.intersection(map(rename, weights)))

    problems = _load(module, weights, unwrapped)
    library = sys.modules.get("transformers.modeling_utils")
    if problems and library and isinstance(module, library.PreTrainedModel):
        problems = _load(module, _converted(module, _renamed(weights, unwrapped)), str)
    elif problems:
        rename = max(without_base, under_base, key=hits)
        problems = _load(module, weights, rename) if hits(rename) > hits(unwrapped) else problems
    if problems:
        raise GraphcError("the weights do not fit the module:\n  " + "\n  ".join(problems))
    return module


def _renamed(weights: Mapping[str, Any], rename: Callable[[str], str]) -> Any:
    """A state dict. Its `_metadata` has the version of each module that was saved, which a hook may go by."""
    state: Any = OrderedDict()
    for key, value in weights.items():
        is_array = isinstance(value, list | int | float) or hasattr(value, "__array__")
        state[rename(key)] = torch.as_tensor(value) if is_array and not key.endswith("_extra_state") else value
    if isinstance(versions := getattr(weights, "_metadata", None), Mapping):
        state._metadata = {rename(f"{path}.".lstrip(".")).removesuffix("."): each for path, each in versions.items()}
    return state


def _load(module: nn.Module, weights: Mapping[str, Any], rename: Callable[[str], str]) -> list[str]:
    """Returns the problems. torch reports the keys only when every shape fits, so a hook takes them before that."""
    reports: list[Any] = []
    problems = []
    with module.register_load_state_dict_post_hook(lambda _, keys: reports.append(keys)):  # type: ignore[no-untyped-call]
        try:
            module.load_state_dict(_renamed(weights, rename), strict=False)
            if not reports:  # the module has a loader of its own, which alone can tell what is missing
                module.load_state_dict(_renamed(weights, rename))
        except RuntimeError as error:
            if not reports and not str(error).startswith(_REFUSAL):
                raise
            problems = [_reworded(line.strip()) for line in str(error).splitlines()[1:] if line.strip()]
    own, buffers = module.state_dict(keep_vars=True), dict(module.named_buffers())
    missing = {name for report in reports for name in report.missing_keys}
    unused = [name for report in reports for name in report.unexpected_keys if name not in buffers]
    given = {id(tensor) for name, tensor in own.items() if name not in missing}  # a tied tensor needs only one key
    for name, tensor in own.items():
        if id(tensor) not in given and not name.endswith("num_batches_tracked"):
            problems.append(f"'{name}' is missing" + suggest(name, unused))
    keys = {rename(key): key for key in weights}
    return problems + [f"the module has no {listing(keys.get(name, name) for name in unused)}"] * bool(unused)


def _reworded(line: str) -> str:
    found = _SIZE_MISMATCH.match(line)
    return f"'{found[1]}' must be [{found[3]}], and is [{found[2]}]" if found else line


def _converted(module: Any, state: dict[str, Any]) -> dict[str, Any]:
    """The transformers library renames, joins and splits the tensors of a checkpoint, and drops another task's head."""
    config, own = copy.deepcopy(module.config), module.state_dict()
    loaded, report = from_pretrained(
        type(module), None, config, module.dtype, state_dict=dict(state), ignore_mismatched_sizes=True
    )
    converted = {key: value for key, value in loaded.state_dict().items() if key not in report["missing_keys"]}
    converted |= {key: torch.empty(shape, device="meta") for key, shape, _ in report["mismatched_keys"]}
    if unused := sorted(key for key in report["unexpected_keys"] if key not in own):
        _log.warning("%s does not use the weights %s; they are left out", type(module).__name__, listing(unused))
    return converted | {key: state[key] for key in report["unexpected_keys"] if key in own and key in state}
