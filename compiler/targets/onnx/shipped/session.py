"""Runs the exported file on onnxruntime. It is the same for every model."""

import ctypes
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from builder import Arrays, Signature
from numpy.typing import NDArray
from onnx import TensorProto


def open_session(path: Path, device: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # an error is raised, so it need not be logged too
    # The file's order. The default one can keep every version of a cache alive at once.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    if os.environ.get("OMP_NUM_THREADS", "").isdecimal():
        options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    kind, _, index = device.partition(":")
    if kind not in ("cpu", "cuda"):
        raise ValueError(f"the device must be cpu or cuda, and is {device}")
    provider = "CUDAExecutionProvider" if kind == "cuda" else "CPUExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise RuntimeError(f"this onnxruntime has no {provider}; install onnxruntime-gpu")
    settings = {"device_id": int(index or 0), "use_tf32": 0} if kind == "cuda" else {}
    session = onnxruntime.InferenceSession(str(path), options, providers=[(provider, settings)])
    session.disable_fallback()
    if session.get_providers()[0] != provider:
        raise RuntimeError(f"onnxruntime could not start its {provider} on {device}")
    return session


def load(export: Callable[..., Signature], weights: Arrays, state: Arrays, device: str) -> Callable[[Arrays], Arrays]:
    folder = tempfile.mkdtemp(prefix="graphc-onnx-")
    try:
        signature = export(weights, folder)
        session = open_session(signature.path, device)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    if os.path.exists(folder):  # Windows cannot remove external data while it is mapped
        weakref.finalize(session, shutil.rmtree, folder, ignore_errors=True)
    fetched = [*signature.outputs.values(), *signature.updates.values()]
    has_bfloat16 = any(port.type == "tensor(bfloat16)" for port in (*session.get_inputs(), *session.get_outputs()))

    def run(inputs: Arrays) -> Arrays:
        feeds = {**inputs, **state}
        if in_place := {name for name in signature.in_place if state[name].flags.carray}:
            return run_in_place(feeds, in_place)
        if has_bfloat16:
            values = session.run_with_ort_values(fetched, {name: _to_value(array) for name, array in feeds.items()})
            results = [_to_array(value) for value in values]
        else:
            results = session.run(fetched, feeds)
        for name, result in zip(signature.updates, results[len(signature.outputs) :], strict=True):
            state[name][...] = result
        return dict(zip(signature.outputs, results, strict=False))

    def run_in_place(feeds: Arrays, in_place: set[str]) -> Arrays:
        """A cache is both an input and an output, so onnxruntime writes only its new rows."""
        binding, values = session.io_binding(), {name: _to_value(array) for name, array in feeds.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        copied = [name for name in signature.updates if name not in in_place]
        for port in (*signature.outputs.values(), *(signature.updates[name] for name in copied)):
            binding.bind_output(port)
        for name in in_place:
            binding.bind_ortvalue_output(signature.updates[name], values[name])
        session.run_with_iobinding(binding)
        results = map(_to_array, binding.get_outputs())
        outputs = {name: next(results) for name in signature.outputs}
        for name in copied:
            state[name][...] = next(results)
        return outputs

    return run


# onnxruntime neither takes nor gives numpy arrays of bfloat16.
def _to_value(array: NDArray[Any]) -> onnxruntime.OrtValue:
    if array.dtype == "bfloat16":
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), TensorProto.BFLOAT16)
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


def _to_array(value: onnxruntime.OrtValue) -> Any:
    if value.data_type() != "tensor(bfloat16)":
        return value.numpy().copy()
    array = np.empty(value.shape(), "bfloat16")
    ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
