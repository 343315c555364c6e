"""A Hugging Face folder of the Llama family, as the shipped Llama specs with its params. No library is needed."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import GraphcError, UnsupportedError, listing
from ...ir import Graph
from ...spec.loader import load, shipped_specs
from ...spec.text import source as sources
from ..base import Imported, Request
from .config import read_config
from .library import STEPS, Library

_BASE, _EMBEDDING, _HEAD = "model.", "model.embed_tokens.weight", "lm_head.weight"
_BUFFERS = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
"""Older checkpoints hold these. The library computes them afresh too."""
_ROPE_BYTES, _MANY_MEGABYTES = 8, 100  # a cosine and a sine in float32


def read(folder: Path, request: Request) -> Imported:
    defaults = sources.read(shipped_specs()["llama_decode"]).data["params"]
    config = read_config(folder / "config.json", defaults["blocks"] * defaults["block_size"])
    specs = {step: _shipped(f"llama_{step}", config.stop) for step in STEPS}
    for step, spec in specs.items():
        spec["name"] = f"{request.name or config.model_type}_{step}"
        spec["params"] |= config.params
    weights = {} if request.weights is None else _used(request.weights, load(specs["prefill"]), folder)
    stored = str(weights[_EMBEDDING].dtype).removeprefix("torch.") if weights else "float32"
    for spec in specs.values():
        spec["dtype"] = config.dtype or stored

    notes, caveats, positions = [], [], config.params["max_positions"]
    if config.stop and config.stop < positions:
        positions = config.stop
        caveats.append(
            "The spec does not implement the sliding window of these layers, "
            f"so a position past the window of {positions} tokens is an error."
        )
    if (megabytes := positions * config.params["head_dim"] * _ROPE_BYTES // 10**6) >= _MANY_MEGABYTES:
        notes.append(f"The RoPE tables take {megabytes:,} MB; lower the param `max_positions` to make them smaller.")
    library = Library(folder, request, config.params["vocab"], positions, spread=True)
    return library.imported(specs, weights, notes, caveats, in_place=not weights)


def _shipped(name: str, stop: int | None) -> dict[str, Any]:
    """The spec, with the files that it calls as its own graphs. No param gives it a position from `stop` on."""
    path = shipped_specs()[name]
    spec: dict[str, Any] = sources.read(path).data
    for node in spec["nodes"]:
        if "call" in node:
            part = sources.read(path.parent / node["call"]).data
            node["call"] = part.pop("name")
            del part["graphc"]
            if stop and "max_positions" in node["params"]:
                node["params"]["max_positions"] = f"min(max_positions, {stop})"
            # A graph sees its file's params, so those that the call only hands on need not be said again.
            for param in [param for param, value in node["params"].items() if param == value]:
                del node["params"][param], part["params"][param]
            spec.setdefault("graphs", {})[node["call"]] = part
    return spec


def _used(checkpoint: Mapping[str, Any], graph: Graph, folder: Path) -> Mapping[str, Any]:
    wanted = [key for weight in graph.weights.values() for key in weight.sources]
    bare = not any(key.startswith(_BASE) for key in checkpoint)  # as saved from the decoder without its head
    places = {key: key.removeprefix(_BASE) if bare else key for key in wanted}
    if _HEAD not in places and places[_EMBEDDING] not in checkpoint and _HEAD in checkpoint:
        places[_EMBEDDING] = _HEAD  # of two tied tensors, a checkpoint may keep either
    if missing := [key for key, place in places.items() if place not in checkpoint]:
        raise GraphcError(f"the checkpoint of {folder} lacks tensors that its config.json needs: {listing(missing)}")
    taken = set(places.values())
    unused = [key for key in checkpoint if key not in taken and not key.endswith(_BUFFERS)]
    if _HEAD in unused:
        head, table = checkpoint[_HEAD], checkpoint[places[_EMBEDDING]]
        if head.shape != table.shape or not (head == table).all():
            raise GraphcError(f"{folder} has tie_word_embeddings, but its {_HEAD} differs from its {_EMBEDDING}")
        unused.remove(_HEAD)
    if unused:
        raise UnsupportedError(
            f"the checkpoint of {folder} holds tensors that its config.json does not use: {listing(unused)}"
        )
    return _Chosen(checkpoint, places)


class _Chosen(UserDict[str, Any]):
    """Some tensors of a checkpoint, still read on demand. It holds only the key of each in the checkpoint."""

    def __init__(self, checkpoint: Mapping[str, Any], places: Mapping[str, str]) -> None:
        super().__init__(places)
        self._checkpoint = checkpoint

    def __getitem__(self, key: str) -> Any:
        return self._checkpoint[self.data[key]]
