"""`torch_atb.Operation`: one kernel or a built graph, which takes a list of tensors and returns new ones."""

import threading
from collections.abc import Sequence

import torch

from .. import recorder
from ..descriptors import Descriptor
from ..device import NpuTensor, as_device, fill_with_garbage
from ..errors import AtbRefusalError, AtbUncheckedError, located, require, require_unchecked
from ..feeds import device_memory
from ..graph import SingleGraph
from ..plan import Kernel, Launch, Native, Operand, Storage, run
from .kernels import create_op, kind_of
from .params import PARAMS
from .structs import Struct, items_of

_TAKEN = "a builder has taken this Operation over; make a new one for each use"


class Operation:
    __slots__ = ("__weakref__", "_label", "_name", "_native", "_thread")

    def __init__(self, param: Struct | SingleGraph, /) -> None:
        self._native: Native | None
        self._thread: threading.Thread | None = None
        if isinstance(param, SingleGraph):
            self._name, self._label, self._native = param.wiring.name, f"graph '{param.wiring.name}'", param
        elif isinstance(param, PARAMS):
            self._name = self._label = f"{kind_of(param)}Operation"
            with located(self._label):
                self._native = Kernel(create_op(param))
        else:
            raise TypeError(f"Operation takes the param of an operation, not {type(param).__name__}")

    @property
    def name(self) -> str:
        self._inspected()
        return self._name

    @property
    def input_num(self) -> int:
        return self._inspected().input_count

    @property
    def output_num(self) -> int:
        return self._inspected().output_count

    def __repr__(self) -> str:
        return f"<torch_atb.Operation {self._name}>"

    def forward(self, tensors: Sequence[torch.Tensor], /) -> list[torch.Tensor]:
        for tensor in items_of(tensors, "the argument of forward"):
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"forward takes a list of tensors, and got a {type(tensor).__name__} in it")
        with torch._C.DisableTorchFunction():
            with located(self._label):
                native = self._owned()
                self._check_first_thread()
                count = native.input_count
                require(len(tensors) == count, f"forward takes {count} tensors, and got {len(tensors)}")
                input_names, output_names = _names(native)
                operands = [_operand(x, f"input '{name}'") for name, x in zip(input_names, tensors, strict=True)]
            storages = [Storage() for _ in output_names]
            launches = native.set_up(operands, storages, (self._label,), is_direct=True)
            _check_sides(launches)
            results = [as_device(fill_with_garbage(Operand.of(storage).tensor())) for storage in storages]
            inputs, outputs = zip(input_names, operands, strict=True), zip(output_names, results, strict=True)
            recorded = recorder.forward(self._name, dict(inputs), dict(outputs))
            with torch.inference_mode(), torch.autocast("cpu", enabled=False), recorded:
                run(launches, recorder.around, keep=storages)
        return results

    def _check_first_thread(self) -> None:
        """Kernels such as Rope take their runner from the context of the first thread, which ends with that thread."""
        self._thread = self._thread or threading.current_thread()
        require_unchecked(
            self._thread is threading.main_thread() or self._thread.is_alive(),
            "the thread that first called this Operation has ended, and has freed memory that the Operation uses; "
            "make the first call on a thread that outlives the Operation",
        )

    def _owned(self) -> Native:
        if self._native is None:
            raise AtbRefusalError(_TAKEN)
        return self._native

    def _inspected(self) -> Native:
        if self._native is None:
            raise AtbUncheckedError(f"{_TAKEN}; reading its properties crashes the process")
        return self._native


def take_over(operation: Operation) -> tuple[str, Native]:
    """The operation's label and its native half, which it then no longer has."""
    with located(operation._label):
        native, operation._native = operation._owned(), None
    return operation._label, native


def _names(native: Native) -> tuple[list[str], list[str]]:
    if isinstance(native, SingleGraph):
        return [each.name for each in native.wiring.inputs], [each.name for each in native.wiring.outputs]
    return [f"in{index}" for index in range(native.input_count)], [f"out{n}" for n in range(native.output_count)]


def _operand(tensor: torch.Tensor, role: str) -> Operand:
    """A CPU tensor is host data alone, and an NPU tensor is device data alone."""
    if isinstance(tensor, NpuTensor):
        return Operand.of(Storage(device_memory(tensor, role)))
    Descriptor.of(tensor).check(role)
    values = tensor.detach().clone(memory_format=torch.contiguous_format)
    return Operand.of(Storage(values, host=values.view(-1)))


def _check_sides(launches: Sequence[Launch]) -> None:
    for launch in launches:
        for role, operands in (("input", launch.inputs), ("output", launch.outputs)):
            for position, operand in enumerate(operands):
                if operand.storage.host is not None:
                    with located(*launch.path):
                        require_unchecked(
                            role == "input" and position in launch.op.host_inputs,
                            f"{role} {position} is a CPU tensor, which has no address on the device; "
                            "a tensor that is read on both sides needs two inputs",
                        )
