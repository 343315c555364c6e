"""Turns the weights and the dictionaries given to `forward` into checked storages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .descriptors import Descriptor
from .device import NpuTensor, as_device, as_host
from .errors import AtbRefusalError, AtbUncheckedError, require, require_unchecked
from .formats import ND, format_of
from .plan import Operand, Storage

Tensors = Mapping[str, torch.Tensor]


class Weight:
    """An address, a shape and a dtype. As in ATB, it does not keep the memory alive."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self._role = f"weight '{name}'"
        _require_on_device(tensor, self._role)
        require_unchecked(tensor.is_contiguous(), f"{self._role} must be contiguous; its strides are ignored")
        self._descriptor = Descriptor.of(tensor)
        self._offset = int(tensor.storage_offset())
        self._address = tensor.untyped_storage().data_ptr()
        self._memory = StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]

    def read(self) -> torch.Tensor:
        memory = torch.UntypedStorage._new_with_weak_ptr(self._memory.cdata)
        if memory is None or memory.data_ptr() != self._address:
            raise AtbUncheckedError(
                f"{self._role} has been freed; set_weights keeps only its address, so the caller must keep it alive"
            )
        self._descriptor.check(self._role)
        flat = torch.empty(0, dtype=self._descriptor.dtype).set_(memory, self._offset, (self._descriptor.count,), (1,))
        return flat.view(self._descriptor.shape)


@dataclass
class Feeds:
    """What an operation remembers between calls. All of it wins over the arguments of `forward`."""

    weights: dict[str, Weight] = field(default_factory=dict)
    inputs: Tensors = field(default_factory=dict)
    outputs: Tensors = field(default_factory=dict)
    binds: Tensors = field(default_factory=dict)

    def set_weights(self, weights: Tensors, input_names: Sequence[str]) -> None:
        known = set(input_names)
        for name, tensor in weights.items():
            require(name in known, f"weight '{name}' is not one of this operation's own inputs")
            self.weights[name] = Weight(name, tensor)

    def resolve_inputs(self, names: Sequence[str], inputs: Tensors, binds: Tensors) -> list[Operand]:
        operands = []
        for name in names:
            if name in self.weights:
                tensor = self.weights[name].read()
            elif name in inputs:
                tensor = device_memory(inputs[name], f"input '{name}'")
            else:
                raise AtbRefusalError(f"input '{name}' is missing; every input must be given or be a weight")
            host = _host_copy(name, binds[name], inputs.get(name), tensor) if name in binds else None
            operands.append(Operand.of(Storage(tensor, host)))
        return operands


def resolve_outputs(names: Sequence[str], outputs: Tensors) -> tuple[list[Storage], dict[str, torch.Tensor]]:
    """Return the storages to write, and the dictionary that `forward` returns."""
    storages, results = [], {}
    for name in names:
        require(name in outputs, f"output '{name}' is missing; forward never allocates, so pass every output tensor")
        memory = device_memory(outputs[name], f"output '{name}'")
        storages.append(Storage(memory))
        results[name] = outputs[name] if outputs[name].is_contiguous() else as_device(memory)
    return storages, results


def _require_on_device(tensor: torch.Tensor, role: str) -> None:
    require(isinstance(tensor, NpuTensor), f"{role} is a host tensor; it must be on the NPU")
    require(
        format_of(tensor) == ND,
        f"{role} reached the NPU with rank 5, so its format is NCDHW, and so is that of its views; "
        "flatten it on the host, and reshape it inside the graph",
    )


def device_memory(tensor: torch.Tensor, role: str) -> torch.Tensor:
    """The tensor's own memory, or a copy if it is not contiguous."""
    _require_on_device(tensor, role)
    Descriptor.of(tensor).check(role)
    return as_host(tensor).detach().contiguous()


def _host_copy(name: str, copy: torch.Tensor, given: torch.Tensor | None, used: torch.Tensor) -> torch.Tensor:
    role = f"the host copy bound to '{name}'"
    if given is None:
        raise AtbRefusalError(f"{role} needs its device tensor in `input`; a weight cannot be bound")
    require(
        copy.dtype == given.dtype, f"{role} is {Descriptor.of(copy)}, and must have the dtype of {Descriptor.of(given)}"
    )
    require_unchecked(copy.is_cpu and not isinstance(copy, NpuTensor), f"{role} must be a CPU tensor")
    require_unchecked(copy.is_contiguous(), f"{role} must be contiguous")
    require_unchecked(copy.numel() == used.numel(), f"{role} must have the device tensor's length, {used.numel()}")
    values = copy.detach().view(-1).clone()
    require_unchecked(
        values.dtype == used.dtype and torch.allclose(values, used.view(-1), rtol=0, atol=0, equal_nan=True),
        f"{role} must hold the same values as the device tensor",
    )
    return values
