"""Exports a tensorflow artifact's `model.pb` or SavedModel, and runs it in a session."""

from __future__ import annotations

import functools
import subprocess
import sys

from ...compiler.manifest import Manifest
from ..devices import index_of, kind_of
from .exporting import ExportingRuntime


class TensorflowRuntime(ExportingRuntime):
    modules = ("tensorflow",)

    def missing(self, device: str) -> str | None:
        if (reason := self.missing_modules()) or kind_of(device) == "cpu":
            return reason
        if index_of(device) >= (count := _gpu_count()):
            hint = "" if count else "; on a machine with one, run: pip install 'tensorflow[and-cuda]'"
            return f"TensorFlow sees {count} CUDA devices{hint}"
        return None

    def caveats(self, manifest: Manifest, device: str) -> list[str]:
        if kind_of(device) == "cuda" and manifest.data["dtype"] == "float32":
            return ["On a GPU, TensorFlow may multiply float32 as TF32. NVIDIA_TF32_OVERRIDE=0 turns that off."]
        return []


@functools.cache
def _gpu_count() -> int:
    """Asked in another process, since the question fixes which devices this one can use."""
    program = "import tensorflow as tf; print(len(tf.config.list_physical_devices('GPU')))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False, cwd=sys.prefix)
    return int(done.stdout.split()[-1]) if done.returncode == 0 else 0


RUNTIME = TensorflowRuntime()
