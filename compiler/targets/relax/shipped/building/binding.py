"""A loaded library with its weights and state. On a CPU, no input, output or state tensor is copied."""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy
import tvm
import tvm_ffi

POOLED_SHAPES = 4
"""TVM keeps each buffer it has used for a later one of the same size, so its pool is emptied after this many shapes."""


class Binding:
    """Call it with a dict of inputs: torch tensors give torch tensors, and numpy arrays give numpy arrays."""

    def __init__(
        self,
        machine: Any,
        device: Any,
        record: Mapping[str, Any],
        weights: Mapping[str, Any],
        state: MutableMapping[str, Any],
    ) -> None:
        self.state = state
        self._device, self._is_cpu = device, device == tvm.cpu()
        self._inputs, self._state, self._outputs = record["inputs"], record["state"], record["outputs"]
        self._main = machine["main"]
        self._prepared = machine["prepare"](*(self._shared(weights[name]) for name in record["weights"]))
        self._lock = threading.Lock()
        self._seen_shapes: list[list[Any]] = []
        _release_pooled_memory()

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        given = [inputs[name] for name in self._inputs]
        if any(map(_is_torch, (*given, *self.state.values()))):
            return self.call_with_torch({name: self._placed(inputs[name]) for name in self._inputs})
        state = [self._shared(self.state[name]) for name in self._state]
        results = self._run([*map(self._shared, given), *state], [numpy.shape(each) for each in given])
        for name, written in zip(self._state, state, strict=True):
            if not (self._is_cpu and self.state[name].flags.carray):
                self.state[name] = written.numpy()
        results = [results] if len(self._outputs) == 1 else results
        return {name: self._to_numpy(result) for name, result in zip(self._outputs, results, strict=True)}

    def call_with_torch(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs must be contiguous, and have no gradients. TVM gives back a torch tensor for a single result.

        A small model runs in microseconds, so this does as little as it can.
        """
        arguments, shapes = [], []
        for name in self._inputs:
            tensor = inputs[name]
            arguments.append(tensor if self._is_cpu and tensor.is_cpu else self._placed(tensor))
            shapes.append(tensor.shape)
        for name in self._state:
            tensor = self.state[name]
            if (placed := self._placed(tensor)) is not tensor:
                self.state[name] = placed
            arguments.append(placed)
        results = self._run(arguments, shapes)
        if len(self._outputs) != 1:
            return dict(zip(self._outputs, map(_to_torch, results), strict=True))
        return {self._outputs[0]: results if arguments else _to_torch(results)}

    def _run(self, arguments: list[Any], shapes: list[Any]) -> Any:
        """One call at a time, as the virtual machine is not re-entrant."""
        with self._lock:
            if shapes not in self._seen_shapes:
                if len(self._seen_shapes) == POOLED_SHAPES:
                    self._seen_shapes.clear()
                    _release_pooled_memory()
                self._seen_shapes.append(shapes)
            return self._main(*arguments, self._prepared)

    def _placed(self, tensor: Any) -> Any:
        tensor = tensor.detach() if tensor.requires_grad else tensor
        if self._is_cpu:
            return (tensor if tensor.is_cpu else tensor.cpu()).contiguous()
        tensor = tensor.to(f"cuda:{self._device.index}").contiguous()
        return tensor.clone() if tensor.data_ptr() % 64 else tensor

    def _shared(self, tensor: Any) -> Any:
        """A TVM tensor over the same memory, where that can be."""
        if _is_torch(tensor):
            return _from_dlpack(self._placed(tensor))
        array = numpy.require(tensor, requirements=["C", "ALIGNED", "WRITEABLE"])
        if not self._is_cpu:
            return tvm.runtime.tensor(array, self._device)
        if array.dtype.name == "bfloat16":  # numpy's DLPack export does not know the type
            return _from_dlpack(array.view("uint16"))._create_view(array.shape, "bfloat16")
        return _from_dlpack(array)

    def _to_numpy(self, tensor: Any) -> Any:
        return numpy.from_dlpack(tensor) if self._is_cpu and str(tensor.dtype) != "bfloat16" else tensor.numpy()


def _release_pooled_memory() -> None:
    tvm.get_global_func("vm.builtin.memory_manager.clear")()


def _from_dlpack(tensor: Any) -> Any:
    return tvm_ffi.from_dlpack(tensor, require_contiguous=True)


def _is_torch(tensor: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


def _to_torch(tensor: Any) -> Any:
    return tensor if _is_torch(tensor) else sys.modules["torch"].from_dlpack(tensor)
