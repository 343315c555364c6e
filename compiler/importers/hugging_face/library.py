"""The model in the transformers library, to check the prefill, extend and decode specs against."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import GraphcError, TargetError, listing
from ..base import Imported, Original, Request
from ..common.pretrained import from_pretrained, release
from .config import read_settings
from .loading import library_config

STEPS = ("prefill", "extend", "decode")
_OLDEST, _WITH_ROPE_PARAMETERS = (4, 51, 1), (5, 0)
"""Releases of the library. An older one would pass over that key of a configuration."""
_LENGTHS, _NEW_TOKENS = (19, 6), {"extend": (5, 2), "decode": (1, 1)}
_FARTHEST = 1024
"""Far enough for Llama 3's rope scaling to show, and near enough for the library's float32 angles."""
_BYTES_FOR_A_WEIGHT = 5
"""float32, and a little to compute with."""


class Library:
    """It computes in float32, and the specs are checked in that: half precision's tolerance would hide much.

    The library always runs whole sequences. So extend and decode are right only if the caches are.
    """

    def __init__(
        self, folder: Path, request: Request, vocabulary: int, positions: Any, weights: int = 0, *, spread: bool = False
    ) -> None:
        """With `spread`, one sequence has its positions far apart, since a rope shows only in the distances.

        `weights` is their number, where the model may be too large to load.
        """
        self._memory = _BYTES_FOR_A_WEIGHT * weights
        self._folder, self._request, random = folder, request, np.random.default_rng(0)
        farthest = min(positions, _FARTHEST) if isinstance(positions, int) and positions > 0 else _FARTHEST
        lengths = [min(length, farthest) for length in _LENGTHS]
        self._ids = [random.integers(vocabulary, size=length) for length in lengths]
        self._positions = [np.arange(length) for length in lengths]
        if spread:
            self._positions[0] = np.linspace(0, farthest - 1, lengths[0], dtype=np.int64)

    def imported(
        self,
        specs: Mapping[str, dict[str, Any]],
        weights: Mapping[str, Any],
        notes: Sequence[str],
        caveats: Sequence[str],
        *,
        in_place: bool,
        unfit: str = "",
    ) -> Imported:
        blocks, size = (specs["prefill"]["params"][name] for name in ("blocks", "block_size"))
        notes = [f"The KV cache holds {blocks * size} tokens in all. For more, raise the param `blocks`.", *notes]
        tables = np.random.default_rng(0).choice(blocks, (len(_LENGTHS), -(-max(_LENGTHS) // size)), replace=False)
        lengths, each = [len(ids) for ids in self._ids], {}
        for step, spec in specs.items():
            starts = [max(whole - new, 0) for whole, new in zip(lengths, _NEW_TOKENS.get(step, lengths), strict=True)]
            inputs = self._inputs(spec, tables, size, starts, lengths)
            prompts = self._inputs(specs["prefill"], tables, size, [0] * len(starts), starts) if any(starts) else None
            run = functools.partial(self._run, starts)
            original = Original("transformers", run, inputs, False, "float32", prompts, self._memory, unfit)
            each[step] = Imported(spec, weights, original, [*notes, *caveats], in_place=in_place, caveats=caveats)
        return replace(each.pop("prefill"), companions=each)

    def _inputs(self, spec: Any, tables: Any, size: int, starts: list[int], stops: list[int]) -> dict[str, Any]:
        runs = [(index, np.arange(*ends)) for index, ends in enumerate(zip(starts, stops, strict=True))]
        runs = [(index, run) for index, run in runs if len(run)]
        inputs = {
            "input_ids": np.concatenate([self._ids[index][run] for index, run in runs]),
            "position_ids": np.concatenate([self._positions[index][run] for index, run in runs]),
            "slots": np.concatenate([tables[index, run // size] * size + run % size for index, run in runs]),
            "seq_len": np.array([len(run) for _, run in runs]),
            "block_tables": tables,
            "context_lens": np.array(stops),
        }
        return {name: inputs[name] for name in spec["inputs"]}

    def _run(self, starts: list[int], _: Mapping[str, Any]) -> dict[str, Any]:
        import torch

        return {"logits": torch.cat([logits[start:] for logits, start in zip(self._logits, starts, strict=True)])}

    @functools.cached_property
    def _logits(self) -> list[Any]:
        import torch

        model, found = self._model(), []
        for ids, positions in zip(self._ids, self._positions, strict=True):
            # Without a mask, the library takes a jump in the positions for the start of another sequence.
            jumps = {"position_ids": torch.tensor(positions)[None], "attention_mask": torch.ones(1, len(ids)).long()}
            with torch.no_grad():
                given = jumps if positions[-1] >= len(ids) else {}
                found.append(model(input_ids=torch.tensor(ids)[None], **given, use_cache=False).logits[0])
        return found

    def _model(self) -> Any:
        """It reads the weights of the folder itself if it can, so the check also covers graphc's reading of them."""
        import torch

        try:
            import transformers
        except ImportError:
            raise GraphcError("checking against the original needs its library: pip install transformers") from None
        settings = read_settings(self._folder / "config.json")
        if release() < (oldest := _WITH_ROPE_PARAMETERS if "rope_parameters" in settings else _OLDEST):
            needed, found = ".".join(map(str, oldest)), transformers.__version__
            raise TargetError(f"checking this model needs transformers {needed} or later, and this is {found}")
        config, weights = library_config(self._folder), self._request.float_weights or self._request.weights or {}
        vars(config).pop("quantization_config", None)
        kind: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        config = config if kind.config_class is type(config) else config.get_text_config()
        options: dict[str, Any] = {"attn_implementation": "eager"}  # the faster ones leave out a soft cap
        if not (own := self._request.own_weights and not self._request.quantization):
            options["state_dict"] = {key: torch.as_tensor(weights[key]).float() for key in weights}
        model, report = from_pretrained(kind, self._folder if own else None, config, torch.float32, **options)
        if missing := sorted(report["missing_keys"]):
            raise TargetError(f"the spec is not checked: the transformers library does not find {listing(missing)}")
        return model
