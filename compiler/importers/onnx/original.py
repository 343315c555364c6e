"""Runs the imported part of a model on onnxruntime, as it is written."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from ...dtypes import BF16, DType
from ...errors import TargetError
from .model import Model
from .tensors import CODES, is_external

_NEWEST_IR = 10
"""Later ones add only dtypes that a spec lacks, and onnxruntime refuses a number that it has not heard of."""


class Runner:
    def __init__(self, model: Model, dtypes: Mapping[str, DType]) -> None:
        self._model, self._dtypes = model, dtypes
        self._held: dict[str, Any] = {}

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            import onnxruntime
        except ImportError:
            raise TargetError("the check needs onnxruntime: pip install 'graphc-compiler[onnx]'") from None
        import torch
        from torch.utils.dlpack import from_dlpack

        feeds = {}
        for name, dtype in self._dtypes.items():
            tensor = torch.as_tensor(inputs[name]).detach().to("cpu", getattr(torch, dtype.value)).contiguous()
            feeds[name] = _value((tensor.view(torch.int16) if dtype is BF16 else tensor).numpy(), CODES[dtype])
        quiet = onnxruntime.RunOptions()
        quiet.log_severity_level = 4
        results = self._session.run_with_ort_values(self._model.outputs, feeds, quiet)
        return {
            name: from_dlpack(value).clone() if value.element_type() == CODES[BF16] else value.numpy().copy()
            for name, value in zip(self._model.outputs, results, strict=True)
        }

    @cached_property
    def _session(self) -> Any:
        import onnxruntime

        # No shape is declared, since --input may have freed what the file fixes.
        inputs = [helper.make_tensor_value_info(name, CODES[dtype], None) for name, dtype in self._dtypes.items()]
        proto = self._model.with_nodes(inputs, self._model.nodes)
        proto.graph.output.extend(ValueInfoProto(name=name) for name in self._model.outputs)
        proto.ir_version = min(proto.ir_version, _NEWEST_IR)
        for tensor in filter(is_external, proto.graph.initializer):
            array = self._model.store.raw(self._model.initializers[tensor.name])
            self._held[tensor.name] = _value(array, tensor.data_type)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        if self._held:
            options.add_external_initializers(list(self._held), list(self._held.values()))
        try:
            return onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors share no base class
            raise TargetError(f"onnxruntime cannot load the original, so the spec is unchecked: {error}") from None


def _value(array: Any, code: int) -> Any:
    from onnxruntime import OrtValue

    if code == TensorProto.BFLOAT16:
        return OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), code)
    return OrtValue.ortvalue_from_numpy(array)
