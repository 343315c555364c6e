"""Reads what `torch.save` wrote, without running anything that the file names."""

from __future__ import annotations

import contextlib
import pickle
import tarfile
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch


class Unread:
    """Stands for an object that is no tensor. The real one is never made."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class UnreadArray(Unread):
    """Stands for a numpy array, which may be meant as a weight."""


_PATHS = ("Path", "PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")
_SETTINGS = {
    "argparse": ("Namespace",),
    "builtins": ("range", "frozenset"),
    "torch.torch_version": ("TorchVersion",),
    "types": ("SimpleNamespace",),
    "datetime": ("date", "datetime", "timedelta", "timezone"),
    "numpy": ("dtype", "ndarray"),
    **dict.fromkeys(("pathlib", "pathlib._local"), _PATHS),
}
_NUMPY = ("numpy.core.multiarray", "numpy._core.multiarray")
STAND_INS: dict[str, type[Unread]] = {
    **{f"{module}.{name}": Unread for module, names in _SETTINGS.items() for name in names},
    **{f"{module}.scalar": Unread for module in _NUMPY},
    **{f"{module}._reconstruct": UnreadArray for module in _NUMPY},
}
"""What training scripts save beside the weights: their options, scores and the state of their random numbers."""
STAND_INS_SINCE = "2.6"
"""The first torch whose safe reader takes one class in the place of another."""


def unpickle(path: Path) -> Any:
    zipped = zipfile.is_zipfile(path)
    if not zipped:
        # Before 2.6, torch unpickles anything in its oldest format, a tar file, whatever `weights_only` says.
        with contextlib.suppress(tarfile.TarError), tarfile.open(path, "r:") as archive:
            if archive.next() is not None:
                raise pickle.UnpicklingError
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # they come before a failure, and advise an unsafe way to load
        if torch.__version__ >= STAND_INS_SINCE:
            stack.enter_context(torch.serialization.safe_globals([(kind, name) for name, kind in STAND_INS.items()]))
        return torch.load(str(path), map_location="cpu", weights_only=True, mmap=zipped)  # torch 2.1 maps only a str
