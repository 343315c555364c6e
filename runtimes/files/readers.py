"""Reads the tensors of a file or a checkpoint folder as they are stored."""

from __future__ import annotations

import contextlib
import errno
import json
import logging
import os
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from torch import Tensor

from ...compiler.errors import GraphcError, listing
from .complaints import complaint
from .folders import checkpoint_files, leaves_its_folder
from .lazy import Headers, Lazy, merged, picked
from .pickles import Unread, UnreadArray, unpickle
from .safetensors_format import Reader

_PICKLED = (".pt", ".pth", ".bin", ".ckpt", ".pth.tar", ".pt.tar")
_WRAPPERS = ("state_dict", "model_state_dict", "model", "module")
_NPZ_READ_AT_ONCE = 32 << 20
"""A larger archive stays open, and each array is read when it is asked for."""

_log = logging.getLogger("graphc")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (GraphcError, MemoryError):
        raise
    except Exception as error:  # zip, zlib, pickle, numpy and torch each fail on a damaged file in ways of their own
        if isinstance(error, OSError) and error.errno == errno.ENOMEM:
            raise MemoryError from None
        raise GraphcError(complaint(path, _format(path), error)) from None


def _format(path: Path) -> str:
    """The usual suffix of the format that the file's name stands for."""
    return ".pt" if path.name.lower().endswith(_PICKLED) else path.suffix.lower()


def _lazy(path: Path, names: Iterable[str], read: Callable[[str], Any], headers: Headers | None = None) -> Lazy:
    def checked(name: str) -> Any:
        with reading(path):
            return read(name)

    return Lazy({name: partial(checked, name) for name in names}, headers)


def read_file(path: Path) -> Mapping[str, Any]:
    suffix = _format(path)
    with reading(path):
        if suffix == ".safetensors":
            reader = Reader(path)
            return _lazy(path, reader.entries, reader.tensor, reader.headers())
        if suffix == ".npz":
            return _read_npz(path)
        if suffix == ".json":
            content = json.loads(path.read_bytes(), object_pairs_hook=partial(_without_repeats, path))
            if isinstance(content, dict) and isinstance(content.get("weight_map"), dict):
                return _read_shards(path, content["weight_map"])
        elif suffix == ".pt":
            content = unpickle(path)
        else:
            raise GraphcError(f"{path} is not a tensor file: graphc reads .safetensors, .npz, .pt, .pth and .json")
    if not isinstance(content, dict):
        raise GraphcError(f"{path} must map names to tensors, and holds a {type(content).__name__}")
    return unwrapped(content, str(path))


def unwrapped(content: dict[Any, Any], label: str) -> Mapping[str, Any]:
    """A training checkpoint holds the state dict under a usual key, or else as its only mapping of tensors."""

    def are_tensors(values: Iterable[Any]) -> set[bool]:
        return {isinstance(value, Tensor | np.ndarray) for value in values}

    for _ in _WRAPPERS:  # bounded, since a dict may hold itself
        inner = [key for key in _WRAPPERS if isinstance(content.get(key), dict)][:1]
        if not inner and True not in are_tensors(content.values()):
            inner = [
                k for k, held in content.items() if isinstance(held, dict) and are_tensors(held.values()) == {True}
            ]
        elif not inner and not _is_from_a_module(content):  # a loss or a random state may lie beside it
            inner = [key for key, held in content.items() if _is_from_a_module(held) and "_extra_state" not in str(key)]
            inner = inner if len(inner) == 1 else []
        if len(inner) > 1:
            raise GraphcError(f"{label} holds several state dicts ({listing(map(str, inner))}); give only one of them")
        if not inner:
            break
        content = content[inner[0]]
    if arrays := [str(name) for name, value in content.items() if isinstance(value, UnreadArray)]:
        raise GraphcError(f"{label} holds {listing(arrays)} as numpy arrays, which graphc does not unpickle")
    tensors: Any = OrderedDict((str(name), value) for name, value in content.items() if not isinstance(value, Unread))
    tensors._metadata = getattr(content, "_metadata", None)  # the versions of a torch module's parts, for its loader
    return cast(Mapping[str, Any], tensors)


def _is_from_a_module(held: object) -> bool:
    return isinstance(held, dict) and bool(held) and getattr(held, "_metadata", None) is not None


def _read_npz(path: Path) -> Mapping[str, Any]:
    with zipfile.ZipFile(path) as archive:
        if archive.namelist() and not any(name.endswith(".npy") for name in archive.namelist()):
            raise ValueError("it is a zip file with no array in it")
        size = sum(entry.file_size for entry in archive.infolist())
    arrays = np.load(path, allow_pickle=False)

    def read(name: str) -> Any:
        try:
            return arrays[name]
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            way_out = "graphc does not unpickle; save each array under a name of its own"
            raise GraphcError(f"'{name}' in {path} holds Python objects, which {way_out}") from None

    if size > _NPZ_READ_AT_ONCE:
        return _lazy(path, arrays.files, read)
    with arrays:
        return {name: read(name) for name in arrays.files}


def _without_repeats(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise GraphcError(f"{path} gives '{repeated[0]}' more than once")
    return dict(pairs)


def _read_shards(index: Path, places: Mapping[str, Any]) -> Mapping[str, Any]:
    """A shard may be a link, as in the Hub's cache, but its name must not lead out of the index's folder."""
    for name, shard in places.items():
        if not isinstance(shard, str) or leaves_its_folder(shard) or shard.lower().endswith(".json"):
            raise GraphcError(f"{index} puts '{name}' in {shard!r}, which is not a tensor file inside its folder")
    names = sorted(set(places.values()))
    if missing := [name for name in names if not os.path.isfile(index.parent / name)]:
        raise GraphcError(f"{len(missing)} of the {len(names)} shards of {index} are missing: {listing(missing)}")
    shards = {name: read_file(index.parent / name) for name in names}
    placed = [name for name, shard in places.items() if name in shards[shard]]
    last = {name: shard for shard, tensors in shards.items() for name in tensors}
    if twice := [name for name in placed if last[name] != places[name]]:
        other = "graphc follows the index, and the transformers library takes the last shard"
        _log.warning("several shards of %s hold %s: %s", index, listing(twice), other)
    return merged(*shards.values(), *(picked(shards[places[name]], {name: name}) for name in twice))


def read_folder(folder: Path) -> Mapping[str, Any]:
    parts = [read_file(path) for path in checkpoint_files(folder)]
    if len(whole := merged(*parts)) < sum(map(len, parts)):
        raise GraphcError(f"several files in {folder} hold the same tensors; name the one to read")
    return parts[0] if len(parts) == 1 else whole
