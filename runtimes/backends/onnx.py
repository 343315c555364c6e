"""Exports an onnx artifact's `model.onnx`, and runs it on onnxruntime."""

from __future__ import annotations

from ...compiler.manifest import Manifest
from ..devices import kind_of
from .exporting import ExportingRuntime


class OnnxRuntime(ExportingRuntime):
    modules = ("onnx", "onnxruntime")

    def missing(self, device: str) -> str | None:
        if (reason := self.missing_modules()) or kind_of(device) == "cpu":
            return reason
        import onnxruntime

        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            return "this onnxruntime has no CUDA provider; replace it with: pip install onnxruntime-gpu"
        return None

    def caveats(self, manifest: Manifest, device: str) -> list[str]:
        if kind_of(device) == "cpu" and "float16" in manifest.data["computes_in"]:
            return [
                "onnxruntime's CPU computes float16 in float32, so this run shows nothing about half-precision "
                "rounding or overflow."
            ]
        return []


RUNTIME = OnnxRuntime()
