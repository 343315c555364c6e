"""Fetches a checkpoint from the Hugging Face Hub."""

from __future__ import annotations

import functools
import glob
import os
from pathlib import Path

from ...compiler.errors import GraphcError
from .folders import (
    ADAPTER_CONFIG,
    CONFIG,
    MODELSLIM_DESCRIPTIONS,
    MODELSLIM_WEIGHTS,
    QUANTIZER_CONFIGS,
    USUAL,
    library_names,
    modelslim_description,
    shards_of,
)

GENERATION_CONFIG = "generation_config.json"
VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
"""A tokenizer has at least one of these files."""
_TOKENIZER = (*VOCABULARIES, "tokenizer_config.json", "merges.txt", "*_tokens*.json", "chat_template.*")
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


def located(source: str | os.PathLike[str]) -> Path:
    """The path itself, or for `hf:OWNER/MODEL[@REVISION]` the folder that it is fetched to."""
    return download(str(source)[3:]) if str(source).startswith("hf:") else Path(source)


def download(model: str) -> Path:
    """A folder with the model's configuration and one checkpoint: the one that the transformers library would take.

    Files that are in the local cache are not fetched again.
    """
    fetch = functools.cache(functools.partial(_fetch, model))
    if modelslim_description(folder := fetch(USUAL[0])):
        return fetch(f"{MODELSLIM_WEIGHTS}*")
    for name in library_names(folder):
        if (path := fetch(glob.escape(name)) / name).is_file():
            return fetch(*map(glob.escape, (name, *sorted(shards_of(path)))))
    if any((folder := fetch("model*.safetensors*")).glob("model*.safetensors")):
        return folder
    if any((folder / name).is_file() for name in QUANTIZER_CONFIGS) and any(
        fetch("*.safetensors").glob("*.safetensors")
    ):
        return folder  # early GPTQ and AWQ tools put their settings into the file's name
    if (folder / ADAPTER_CONFIG).is_file():
        raise GraphcError(f"hf:{model} holds only an adapter; merge it into its base model with peft, and save that")
    raise GraphcError(f"hf:{model} holds no checkpoint: it has none of {', '.join(library_names(folder))}")


def download_config(model: str) -> Path:
    """The model's config.json."""
    if not (path := _fetch(model) / CONFIG).is_file():
        raise GraphcError(f"hf:{model} has no {CONFIG}, so it is not a model of the transformers library")
    return path


def download_settings(model: str, *, with_tokenizer: bool) -> Path:
    """A folder with the model's configuration and its settings for generation."""
    return _fetch(model, GENERATION_CONFIG, *(_TOKENIZER if with_tokenizer else ()))


def _fetch(model: str, *patterns: str) -> Path:
    try:
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
    except ImportError:
        raise GraphcError(f"reading hf:{model} needs the Hub's client: pip install huggingface_hub") from None
    repo, at, revision = model.partition("@")
    if at and not revision:
        raise GraphcError(f"hf:{model} has no branch, tag or commit after its @")
    try:
        wanted = [CONFIG, ADAPTER_CONFIG, MODELSLIM_DESCRIPTIONS, *QUANTIZER_CONFIGS, *patterns]
        return Path(snapshot_download(repo, revision=revision or None, allow_patterns=wanted))
    except GatedRepoError:
        reason = f"the model is gated; ask for access on its page on the Hub, and then {_LOG_IN}"
    except RepositoryNotFoundError:
        reason = f"there is no such model, or it is private; check the name, and for a private one {_LOG_IN}"
    except RevisionNotFoundError:
        reason = f"{repo} has no branch, tag or commit '{revision or 'main'}'"
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
    raise GraphcError(f"cannot fetch hf:{model}: {reason}")
