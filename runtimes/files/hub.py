"""Fetches a checkpoint from the Hugging Face Hub."""

from __future__ import annotations

import os
from pathlib import Path

from ...compiler.errors import GraphcError


def located(source: str | os.PathLike[str]) -> Path:
    """The path itself, or for `hf:OWNER/MODEL` the folder that it is fetched to."""
    return download(str(source)[3:]) if str(source).startswith("hf:") else Path(source)


def download(model: str) -> Path:
    """The folder of the model's safetensors weights and configuration, from the local cache if they are there."""
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise GraphcError(f"reading hf:{model} needs the Hub's client: pip install huggingface_hub") from None
    try:
        return Path(snapshot_download(model, allow_patterns=["model*.safetensors*", "config.json"]))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise GraphcError(f"cannot fetch hf:{model}: {str(error).strip().splitlines()[0]}") from None
