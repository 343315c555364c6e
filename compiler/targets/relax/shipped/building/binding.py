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
        self._seen_shapes: set[tuple[Any, ...]] = set()
        _release_pooled_memory()

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        given = [inputs[name] for name in self._inputs]
        if any(map(_is_torch, (*given, *self.state.values()))):
            return self.call_with_torch(inputs)
        state = [self._shared(self.state[name]) for name in self._state]
        results = self._run([*map(self._shared, given), *state])
        for name, written in zip(self._state, state, strict=True):
            if not (self._is_cpu and self.state[name].flags.carray):
                self.state[name] = written.numpy()
        results = [results] if len(self._outputs) == 1 else results
        return {name: self._to_numpy(result) for name, result in zip(self._outputs, results, strict=True)}

    def call_with_torch(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """TVM takes torch tensors as they are, and gives one back for a single result."""
        arguments = [self._placed(inputs[name]) for name in self._inputs]
        for name in self._state:
            tensor = self.state[name]
            if (placed := self._placed(tensor)) is not tensor:
                self.state[name] = placed
            arguments.append(placed)
        results = self._run(arguments)
        if len(self._outputs) == 1:
            return {self._outputs[0]: _to_torch(results)}
        return dict(zip(self._outputs, map(_to_torch, results), strict=True))

    def _run(self, arguments: list[Any]) -> Any:
        """One call at a time, as the virtual machine is not re-entrant."""
        shapes = tuple([tensor.shape for tensor in arguments[: len(self._inputs)]])
        with self._lock:
            if shapes not in self._seen_shapes:
                if len(self._seen_shapes) == POOLED_SHAPES:
                    self._seen_shapes.clear()
                    _release_pooled_memory()
                self._seen_shapes.add(shapes)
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
