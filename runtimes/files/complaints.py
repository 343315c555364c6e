"""Says why a tensor file could not be read, where its reader's own error would mislead."""

from __future__ import annotations

import contextlib
import json
import pickle
import re
import zipfile
from pathlib import Path

from .pickles import STAND_INS, STAND_INS_SINCE


def complaint(path: Path, suffix: str, error: Exception) -> str:
    """`suffix` stands for the format that the file was read as."""
    try:
        with path.open("rb") as file:
            start = file.read(40)
    except OSError as refusal:
        return f"cannot read {path}: {refusal.strerror}"
    if not start:
        return f"{path} is empty"
    if start.startswith(b"version https://git-lfs"):
        return f"{path} is only a Git LFS pointer; `git lfs pull` fetches the file"
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return f"{path} is a web page, which a download may have saved in place of the file"
    entries = _entries(path)
    if "constants.pkl" in entries:
        return f"{path} is a TorchScript program; save its state dict instead"
    if (real := _real_suffix(start, entries)) not in (None, suffix):
        return f"{path} is a {real} file with the wrong extension; rename it to end in {real}"
    if isinstance(error, pickle.UnpicklingError):
        return _refused_pickle(path, str(error))
    if isinstance(error, json.JSONDecodeError):
        rest = error.doc[error.pos :].strip()
        found = f"it has {rest.splitlines()[0][:20]!r}" if rest else "it ends, and may be cut short"
        return f"{path}:{error.lineno}:{error.colno}: this is not valid JSON: {error.msg.lower()}, where {found}"
    return f"cannot read {path}, which may be damaged or cut short: {str(error) or type(error).__name__}"


def _entries(path: Path) -> set[str]:
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
        return {name.rpartition("/")[2] for name in archive.namelist()}
    return set()


def _real_suffix(start: bytes, entries: set[str]) -> str | None:
    if start[4:10] == b'\0\0\0\0{"':
        return ".safetensors"
    if "data.pkl" in entries:
        return ".pt"
    return ".npz" if any(name.endswith(".npy") for name in entries) else None


def _refused_pickle(path: Path, reason: str) -> str:
    if found := re.search(r"(?:GLOBAL|Unsupported class) ([\w.]+)", reason):
        newer = f", or use torch {STAND_INS_SINCE} or later" if found[1] in STAND_INS else ""
        return f"{path} holds more than plain tensors, such as {found[1]}; save a state dict instead{newer}"
    if f"Unsupported operand {pickle.FRAME[0]}" in reason:
        return f"{path} has a pickle protocol that torch cannot read safely; use the default protocol of torch.save"
    return f"{path} holds more than plain tensors, or is damaged; save a state dict instead"
