"""Exports an onnx artifact's `model.onnx`, and runs it on onnxruntime."""

from __future__ import annotations

import contextlib
import functools
import io

from ...compiler.manifest import Manifest
from ..devices import index_of, kind_of
from .exporting import ExportingRuntime

_CUDA = "CUDAExecutionProvider"


class OnnxRuntime(ExportingRuntime):
    modules = ("onnx", "onnxruntime")

    def missing(self, device: str) -> str | None:
        if (reason := self.missing_modules()) or kind_of(device) == "cpu":
            return reason
        import onnxruntime

        if _CUDA not in onnxruntime.get_available_providers():
            return "this onnxruntime has no CUDA provider; replace it with: pip install onnxruntime-gpu"
        if not _cuda_starts(index_of(device)):
            return "its CUDA provider does not start; it needs that GPU, and the CUDA and cuDNN that it was built for"
        return None

    def caveats(self, manifest: Manifest, device: str) -> list[str]:
        if kind_of(device) == "cpu" and "float16" in manifest.data["computes_in"]:
            return [
                "onnxruntime's CPU computes float16 in float32, so this run shows nothing about half-precision "
                "rounding or overflow."
            ]
        return []


@functools.cache
def _cuda_starts(index: int) -> bool:
    """onnxruntime-gpu lists its provider on any machine, so only a session shows whether it works."""
    import onnxruntime
    import torch  # noqa: F401 - as in a run, onnxruntime may use the CUDA libraries that torch loads
    from onnx import TensorProto, helper

    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "probe", [x], [y])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):  # it prints that it takes the CPU
        return _CUDA in onnxruntime.InferenceSession(model, providers=[(_CUDA, {"device_id": index})]).get_providers()
    return False


RUNTIME = OnnxRuntime()
