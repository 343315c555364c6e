"""A Hugging Face checkpoint that stands where a spec does."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .compiler.errors import GraphcError, printable
from .compiler.spec.loader import shipped_specs
from .runtimes.files import hub
from .runtimes.files.folders import CONFIG
from .runtimes.plugins import import_torch

STEPS = ("prefill", "extend", "decode")
_POSITIONS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
"""The names that configurations have for the number of positions."""


def is_checkpoint(spec: object) -> bool:
    if not isinstance(spec, str | os.PathLike) or not os.fspath(spec) or str(spec) in shipped_specs():
        return False
    return _is_on_the_hub(spec) or os.path.isfile(Path(spec, CONFIG))


def _is_on_the_hub(source: object) -> bool:
    return isinstance(source, str) and source.startswith("hf:")


class Pretrained:
    """It is imported once, here. Without `with_weights`, only the configuration is fetched from the Hub.

    The tensors of a quantised model are fetched all the same, where they decide its specs.
    """

    def __init__(self, source: str | os.PathLike[str], *, with_weights: bool, traced: bool = False) -> None:
        import_torch()
        from ._import import translated
        from .runtimes.files.quantized import needs_tensors

        self.source = source
        self._folder = None if _is_on_the_hub(source) else Path(source).absolute()
        with tempfile.TemporaryDirectory(prefix="graphc-") as scratch:
            bare = _is_on_the_hub(source) and not with_weights
            if bare:  # apart from the Hub's cache, which may hold some shards of the model
                shutil.copyfile(config := hub.download_config(str(source)[3:]), Path(scratch, CONFIG))
                bare = not needs_tensors(config.parent)
            imported = translated(scratch if bare else source, None, {}, None, (), (), traced=traced)
        each = {"prefill": imported, **imported.companions}
        self.specs = {step: each[step].spec for step in STEPS if step in each}
        self.name: str = imported.spec["name"].removesuffix("_prefill")
        if bare:
            self.name = str(source)[3:].partition("@")[0].rpartition("/")[2]
            self.specs = {step: {**spec, "name": f"{self.name}_{step}"} for step, spec in self.specs.items()}
        self.title = self.name if self._folder is None else f"{printable(self._folder.resolve().name)} ({self.name})"
        """For errors. A folder's specs are named after its model type, which many folders share."""
        self.weights: Mapping[str, Any] | None = imported.weights or None
        self.notes = list(dict.fromkeys(note for one in each.values() for note in one.notes))
        self.caveats = imported.caveats

    def weights_for_ranks(self) -> Path | Mapping[str, Any] | None:
        """The checkpoint's folder if it has each weight under its own key, so that a rank reads only its slices."""
        from .runtimes.files.tensor_files import read_tensors

        if self.weights is None:
            return None
        folder = hub.located(self.source) if _is_on_the_hub(self.source) else self.folder()
        return folder if self.weights.keys() <= read_tensors(folder).keys() else self.weights

    def folder(self, *, with_tokenizer: bool = False) -> Path:
        """Where its small files are."""
        if self._folder is None or (with_tokenizer and _is_on_the_hub(self.source)):
            self._folder = hub.download_settings(str(self.source)[3:], with_tokenizer=with_tokenizer)
        return self._folder

    def config(self) -> dict[str, Any]:
        return self._settings(CONFIG)

    def positions(self) -> tuple[str, int] | None:
        """The key of the configuration that says how long a sequence may be, and its value."""
        config = self.config()
        return next(((key, config[key]) for key in _POSITIONS if type(config.get(key)) is int), None)

    def end_tokens(self) -> set[int]:
        """As in the transformers library, those of generation_config.json come before those of config.json."""
        for name in (hub.GENERATION_CONFIG, CONFIG):
            if (found := self._settings(name).get("eos_token_id")) is not None:
                tokens = found if isinstance(found, list) else [found]
                if not all(type(token) is int for token in tokens):
                    raise GraphcError(f"eos_token_id in the {name} of {self.source} must hold token ids: {found!r}")
                return set(tokens)
        return set()

    def _settings(self, name: str) -> dict[str, Any]:
        """A model with several parts keeps those of its decoder under `text_config`."""
        if not (path := self.folder() / name).is_file():
            return {}
        try:
            found = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise GraphcError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
        if not isinstance(found, dict):
            raise GraphcError(f"{path} must hold a JSON object")
        inner = found.get("text_config")
        return (inner if isinstance(inner, dict) else {}) | {k: v for k, v in found.items() if v is not None}
