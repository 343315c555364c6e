"""Compiles and runs a relay artifact on the user's own TVM: in this interpreter, or in GRAPHC_RELAY_PYTHON."""

from __future__ import annotations

import functools
import importlib.util
import logging
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ..base import Run, Runtime, missing_c_compiler

if TYPE_CHECKING:
    from torch import Tensor

VARIABLE = "GRAPHC_RELAY_PYTHON"
HOW_TO_GET = (
    f"TVM 0.20 removed Relay. Set {VARIABLE} to a Python that has TVM 0.19 or older, or use the relax target; "
    "`make .venv-relay` in graphc's repository sets one up (see docs/targets/relay.md)"
)
# Importing TVM takes seconds, so this only looks for its files.
_PROBE = """
import importlib.util, os
spec = importlib.util.find_spec("tvm")
places = spec and spec.submodule_search_locations or ()
print("relay" if any(os.path.isdir(os.path.join(place, "relay")) for place in places) else "none")
"""


def _interpreter() -> str | None:
    """Not resolved, since a virtual environment's Python is a link that must be called by its own path."""
    named = os.path.expanduser(os.environ.get(VARIABLE, ""))
    return os.path.abspath(shutil.which(named) or named) if named else None


@functools.cache
def _lack_of_relay(python: str | None) -> str | None:
    if python is None:
        places = getattr(importlib.util.find_spec("tvm"), "submodule_search_locations", None)
        if any(Path(place, "relay").is_dir() for place in places or ()):
            return None
        return "this interpreter's TVM has no Relay" if places else "TVM is not installed"
    try:
        done = subprocess.run([python, "-c", _PROBE], stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{VARIABLE} names {python}, which does not run ({getattr(error, 'strerror', 'it hangs')})"
    return None if done.stdout.split()[-1:] == [b"relay"] else f"{VARIABLE} names {python}, which has no TVM with Relay"


class RelayRuntime(Runtime):
    """There is nothing to `finish`: shapes are static, so a model compiles when a call tells the sizes."""

    def missing(self, device: str) -> str | None:
        if reason := _lack_of_relay(_interpreter()):
            return f"{reason}. {HOW_TO_GET}"
        return missing_c_compiler()

    def export(self, folder: Path, device: str) -> None:
        if reason := self.missing(device):
            logging.getLogger("graphc").warning("Only the source is written, and no library: %s", reason)
            return
        from .connection import connect

        connect(_interpreter()).ask("export", folder=str(folder.resolve()))

    def load(self, folder: Path, weights: Mapping[str, Tensor], state: Mapping[str, Tensor], device: str) -> Run:
        from .loaded import LoadedModel

        return LoadedModel(_interpreter(), folder, weights, state, device)


RUNTIME = RelayRuntime()
