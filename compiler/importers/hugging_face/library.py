"""The model in the transformers library, called with the inputs of the prefill and decode specs."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import GraphcError, TargetError, listing
from ..base import Original
from .config import FAMILIES, RUN_OPTIONS, Config
from .loading import from_pretrained, release

_FRAMEWORK = "transformers"
_OLDEST, _WITH_ROPE_PARAMETERS = (4, 51, 1), (5, 0)
"""Releases of the library. An older one would pass over that key of a configuration."""
_LENGTHS = (19, 6)
_FARTHEST = 1024
"""Far enough for Llama 3's rope scaling to show, and near enough for the library's float32 angles."""


class Library:
    """It computes in float32, and the specs are checked in that: half precision's tolerance would hide much."""

    def __init__(self, folder: Path, config: Config, weights: Mapping[str, Any] | None) -> None:
        """Without `weights` it reads those of the folder itself, so the check also covers graphc's reading of them."""
        self.folder, self.config, self.weights = folder, config, weights
        window = config.params["window"]
        self.positions = min(config.params["max_positions"], _FARTHEST, *[window] * isinstance(window, int))
        self.lengths = [min(length, self.positions) for length in _LENGTHS]

    def prefill(self) -> Original:
        """One prompt has its positions spread out, since a rope shows only in the distances."""
        spread, dense = self.lengths
        inputs = {
            "input_ids": np.random.default_rng(0).integers(self.config.params["vocab"], size=spread + dense),
            "position_ids": np.concatenate([np.linspace(0, self.positions - 1, spread, dtype=np.int64), range(dense)]),
            "seq_len": np.array(self.lengths, np.int32),
            "slots": np.arange(spread + dense, dtype=np.int32),
        }
        return Original(_FRAMEWORK, self._run_prefill, inputs, takes_samples=False, dtype="float32")

    def decode(self, blocks: int, block_size: int) -> Original:
        """The caches start as random numbers."""
        params, random = self.config.params, np.random.default_rng(0)
        lengths = np.array(self.lengths, np.int32)
        tables = random.choice(blocks, (len(lengths), -(-max(lengths) // block_size)), replace=False).astype(np.int32)
        block, offset = np.divmod(lengths - 1, block_size)
        inputs = {
            "input_ids": random.integers(params["vocab"], size=len(lengths)),
            "position_ids": np.array([self.positions - 1, lengths[1] - 1], np.int64),
            "block_tables": tables,
            "context_lens": lengths,
            "slots": tables[range(len(lengths)), block] * np.int32(block_size) + offset,
        }
        names = [name for layer in range(params["depth"]) for name in _caches(layer)]
        shape = (blocks + len(names), block_size, params["kv_heads"], params["head_dim"])
        numbers = random.standard_normal(shape, np.float32)
        inputs |= {name: numbers[start : start + blocks] for start, name in enumerate(names)}
        return Original(_FRAMEWORK, self._run_decode, inputs, takes_samples=False, dtype="float32")

    @functools.cached_property
    def _model(self) -> Any:
        import torch

        try:
            import transformers
        except ImportError:
            raise GraphcError("checking against the original needs its library: pip install transformers") from None
        given = json.loads((self.folder / "config.json").read_bytes())
        if release() < (oldest := _WITH_ROPE_PARAMETERS if "rope_parameters" in given else _OLDEST):
            needed, found = ".".join(map(str, oldest)), transformers.__version__
            raise TargetError(f"checking this model needs transformers {needed} or later, and this is {found}")
        kind = getattr(transformers, FAMILIES[self.config.model_type].architecture)
        # Only training reads the padding token, and the library refuses one that is past the vocabulary.
        config = kind.config_class(**{key: given[key] for key in given.keys() - {*RUN_OPTIONS, "pad_token_id"}})
        if self.weights is None:
            model, report = from_pretrained(kind, self.folder, config, torch.float32)
        else:
            state = {key: torch.as_tensor(self.weights[key]).float() for key in self.weights}
            model, report = from_pretrained(kind, None, config, torch.float32, state_dict=state)
        if missing := sorted(report["missing_keys"]):
            raise TargetError(f"the spec is not checked: the transformers library does not find {listing(missing)}")
        return model

    def _logits(self, ids: Any, positions: Any, cache: Any = None) -> Any:
        import torch

        # Without a mask, the library takes a jump in the positions for the start of another sequence.
        mask = torch.ones(1, len(ids) + (0 if cache is None else cache.get_seq_length()), dtype=torch.int64)
        word = "cache" if "cache" in inspect.signature(self._model.forward).parameters else "past_key_values"
        with torch.no_grad():
            done = self._model(ids[None], attention_mask=mask, position_ids=positions[None], **{word: cache})
        return done.logits[0]

    def _run_prefill(self, given: Mapping[str, Any]) -> dict[str, Any]:
        import torch

        lengths = given["seq_len"].tolist()
        prompts = zip(given["input_ids"].split(lengths), given["position_ids"].split(lengths), strict=True)
        return {"logits": torch.cat([self._logits(ids, positions) for ids, positions in prompts])}

    def _run_decode(self, given: Mapping[str, Any]) -> dict[str, Any]:
        layers, rows = range(self._model.config.num_hidden_layers), []  # first, to say if the library is missing
        import torch
        from transformers import DynamicCache

        for index, (table, length) in enumerate(zip(given["block_tables"], given["context_lens"], strict=True)):
            cache = DynamicCache()
            for layer in layers if length > 1 else ():
                k, v = (given[name][table.long()].flatten(0, 1)[: length - 1].float() for name in _caches(layer))
                cache.update(k.transpose(0, 1)[None], v.transpose(0, 1)[None], layer)
            rows.append(self._logits(given["input_ids"][index, None], given["position_ids"][index, None], cache))
        return {"logits": torch.cat(rows)}


def _caches(layer: int) -> tuple[str, str]:
    return f"layers.{layer}.k_cache", f"layers.{layer}.v_cache"
