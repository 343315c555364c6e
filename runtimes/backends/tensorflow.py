"""Exports a tensorflow artifact's `model.pb` or SavedModel, and runs it in a session."""

from __future__ import annotations

import functools
import os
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
            return ["TF32 was off in this run. In your own process, TensorFlow uses it by default."]
        return []

    def use_full_float32(self, device: str) -> None:
        super().use_full_float32(device)
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # as the artifact would, had it imported TensorFlow first
        import tensorflow as tf

        tf.config.experimental.enable_tensor_float_32_execution(False)


@functools.cache
def _gpu_count() -> int:
    """Asked in another process, since the question fixes which devices this one can use."""
    program = "import tensorflow as tf; print(len(tf.config.list_physical_devices('GPU')))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False, cwd=sys.prefix)
    return int(done.stdout.split()[-1]) if done.returncode == 0 else 0


RUNTIME = TensorflowRuntime()
