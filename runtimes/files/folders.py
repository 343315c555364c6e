"""Chooses the files of a checkpoint folder, as the transformers library's `from_pretrained` does."""

from __future__ import annotations

import contextlib
import glob
import json
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from ...compiler.errors import GraphcError, listing

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
USUAL = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
"""The names that the library looks for, in order."""
_OTHERS = ("*.safetensors.index.json", "*.safetensors", "*.bin.index.json", "*model.bin", "*model-*-of-*.bin")
"""What a folder that the library cannot load is searched for, in order."""
MODELSLIM_DESCRIPTIONS = "quant_model_description*.json"
MODELSLIM_WEIGHTS = "quant_model_weight*.safetensors"
QUANTIZER_CONFIGS = {
    "quantize_config.json": ("gptq", "bits"),
    "quant_config.json": ("awq", "w_bit"),
    "hf_quant_config.json": ("modelopt", "quantization"),
}
"""Where some tools describe a quantised checkpoint, if not in config.json: the method, and a key that shows it."""
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_WHOLE_MODELS = ("model*.safetensors", "pytorch_model*.bin", "consolidated*.safetensors", "consolidated*.pth")

_log = logging.getLogger("graphc")


def library_names(folder: Path) -> tuple[str, ...]:
    """The usual names, unless the folder's configuration gives one."""
    name = _entry(folder / CONFIG, "transformers_weights")
    if name is None:
        return USUAL
    if not isinstance(name, str) or leaves_its_folder(name):
        raise GraphcError(
            f"{folder / CONFIG} sets transformers_weights to {name!r}, which is not a file name inside its folder"
        )
    return (name,)


def library_file(folder: Path) -> Path | None:
    """The tensor file or the index that the library would load."""
    return next((path for name in library_names(folder) if (path := folder / name).is_file()), None)


def has_checkpoint(folder: Path) -> bool:
    return library_names(folder) != USUAL or any(_visible(folder, each) for each in (*USUAL, *_OTHERS, *_ADAPTERS))


def checkpoint_files(folder: Path) -> list[Path]:
    """Tensor files, or indexes of them. A warning names the weights in the folder that they leave out."""
    names, quantized = library_names(folder), _modelslim_patterns(folder)
    if names != USUAL and not quantized and not library_file(folder):
        raise GraphcError(f"{folder / CONFIG} says that the weights are in {names[0]}, but that file is missing")
    adapters = [name for name in _ADAPTERS if (folder / name).is_file()]
    for pattern in (*quantized, *map(glob.escape, names), *_OTHERS, *_ADAPTERS):
        if paths := [path for path in _visible(folder, pattern) if path.name == pattern or path.name not in adapters]:
            break
    else:
        raise GraphcError(f"{folder} holds no checkpoint: there is no .safetensors or pytorch_model.bin file in it")

    read = {*paths, *(folder / shard for path in paths for shard in shards_of(path))}
    if others := [path.name for pattern in _WHOLE_MODELS for path in _visible(folder, pattern) if path not in read]:
        chosen = listing(path.name for path in paths)
        _log.warning("%s holds more than one checkpoint: graphc reads %s, and not %s", folder, chosen, listing(others))
    if (adapters or (folder / ADAPTER_CONFIG).is_file()) and paths[0].name not in adapters:
        advice = "to use it, merge it into the weights with peft's merge_and_unload() and save them"
        found = listing(adapters or [ADAPTER_CONFIG])
        _log.warning("%s also holds an adapter (%s), which graphc does not apply; %s", folder, found, advice)
    return paths


def modelslim_description(folder: Path) -> Path | None:
    """The file in which msModelSlim gives the type of each tensor."""
    if len(found := list(_visible(folder, MODELSLIM_DESCRIPTIONS))) > 1:
        names = listing(path.name for path in found)
        raise GraphcError(f"{folder} holds several msModelSlim checkpoints ({names}); give each a folder of its own")
    return found[0] if found else None


def _modelslim_patterns(folder: Path) -> tuple[str, ...]:
    """These come first, since msModelSlim's files are often put beside the float model's."""
    return (f"{MODELSLIM_WEIGHTS}.index.json", MODELSLIM_WEIGHTS) if modelslim_description(folder) else ()


def shards_of(path: Path) -> set[str]:
    """The files that an index names. Its reader says what is wrong with one."""
    places = _entry(path, "weight_map") if path.suffix == ".json" else None
    return {shard for shard in places.values() if isinstance(shard, str)} if isinstance(places, Mapping) else set()


def leaves_its_folder(name: str) -> bool:
    """On any system: Windows takes both kinds of slash."""
    path = PureWindowsPath(name)
    return bool(path.anchor) or ".." in path.parts or "\0" in name


def _visible(folder: Path, pattern: str) -> Iterable[Path]:
    """macOS leaves a hidden `._NAME` beside each file that it copies to another system."""
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _entry(path: Path, key: str) -> Any:
    with contextlib.suppress(OSError, ValueError, AttributeError, RecursionError):
        return json.loads(path.read_bytes()).get(key)
    return None
