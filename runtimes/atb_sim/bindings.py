"""The classes of `_libatb_torch`, with the signatures and argument checks of the native module."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import torch

from . import recorder
from .errors import AtbRefusalError, located, require_unchecked
from .feeds import Feeds, Tensors, resolve_outputs
from .graph import SingleGraph, SplitGraph
from .ops import create_op
from .plan import Kernel, Native, run
from .wiring import Hook, Wiring

_NOTHING: Tensors = MappingProxyType({})


@dataclass
class _State:
    """Everything an operation holds, under one attribute, so that subclasses are free to name theirs."""

    kind: str
    name: str = ""
    parameters: str = ""
    input_names: list[str] = field(default_factory=list)
    output_names: list[str] = field(default_factory=list)
    feeds: Feeds = field(default_factory=Feeds)
    wiring: Wiring = field(default_factory=Wiring)
    execute_as_single: bool = True
    built: Native | SplitGraph | None = None

    @property
    def label(self) -> str:
        return f"{self.kind} '{self.name}'"


class _NeedsBaseConstructor(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        instance = super().__call__(*args, **kwargs)
        _state(instance)
        return instance


class Operation(metaclass=_NeedsBaseConstructor):
    """What single operations and graphs have in common."""

    _simulator_state: _State

    def __init__(self) -> None:
        raise TypeError("Operation has no constructor; make a BaseOperation or a GraphOperation")

    @property
    def op_name(self) -> str:
        return _state(self).name

    @op_name.setter
    def op_name(self, name: str) -> None:
        _state(self).name = _text(name, "op_name") or f"Operation_{id(self):#x}"

    @property
    def input_names(self) -> list[str]:
        return list(_state(self).input_names)

    @property
    def output_names(self) -> list[str]:
        return list(_state(self).output_names)

    def set_weights(self, weights: Tensors = _NOTHING) -> None:
        state = _state(self)
        with located(state.label), torch._C.DisableTorchFunction():
            state.feeds.set_weights(_tensors(weights, "weights"), state.input_names)

    def pre_input(self, tensors: Tensors, /) -> None:
        _state(self).feeds.inputs = _tensors(tensors, "pre_input")

    def pre_output(self, tensors: Tensors, /) -> None:
        _state(self).feeds.outputs = _tensors(tensors, "pre_output")

    def pre_bind(self, tensors: Tensors, /) -> None:
        _state(self).feeds.binds = _tensors(tensors, "pre_bind")

    def forward(self, input: Tensors, output: Tensors = _NOTHING, bind: Tensors = _NOTHING) -> dict[str, torch.Tensor]:
        state = _state(self)
        inputs = {**_tensors(input, "input"), **state.feeds.inputs}
        outputs = {**_tensors(output, "output"), **state.feeds.outputs}
        binds = {**_tensors(bind, "bind"), **state.feeds.binds}
        with torch._C.DisableTorchFunction():
            with located(state.label):
                built = _runnable(state)
                _check_names(state, "input", inputs, state.input_names)
                _check_names(state, "output", outputs, state.output_names)
                _check_names(state, "bind", binds, state.input_names)
                operands = state.feeds.resolve_inputs(state.input_names, inputs, binds)
                storages, results = resolve_outputs(state.output_names, outputs)
            # Like the device, kernels ignore autograd and autocast, and can write tensors made for inference.
            recorded = recorder.forward(state.name, dict(zip(state.input_names, operands, strict=True)), results)
            with torch.inference_mode(), torch.autocast("cpu", enabled=False), recorded:
                if isinstance(built, SplitGraph):
                    built.run(operands, storages, state.label)
                else:
                    run(built.set_up(operands, storages, (state.label,), is_direct=True), recorder.around)
        return results


class BaseOperation(Operation):
    """One ATB operation, described by its type and JSON parameters."""

    def __init__(self, op_type: str, op_param: str, op_name: str) -> None:
        state = self._simulator_state = _State(_text(op_type, "op_type"), parameters=_text(op_param, "op_param"))
        self.op_name = op_name
        with located(state.label):
            op = create_op(op_type, op_param, state.label)
        state.built = Kernel(op)
        state.input_names = [f"in{index}" for index in range(op.input_count)]
        state.output_names = [f"out{index}" for index in range(op.output_count)]

    @property
    def op_type(self) -> str:
        return _state(self).kind

    @property
    def op_param(self) -> str:
        return _state(self).parameters


class GraphOperation(Operation):
    """A graph of operations that are connected by tensor names."""

    def __init__(self, op_name: str = "") -> None:
        self._simulator_state = _State("graph")
        self.op_name = op_name

    @property
    def execute_as_single(self) -> bool:
        return _state(self).execute_as_single

    @execute_as_single.setter
    def execute_as_single(self, value: bool) -> None:
        if not hasattr(value, "__bool__"):
            raise TypeError(f"execute_as_single must be a bool, not {type(value).__name__}")
        _state(self).execute_as_single = bool(value)

    def add_input_output(self, input: Sequence[str], output: Sequence[str]) -> int:
        state = _unbuilt_state(self)
        state.input_names, state.output_names = _names(input, "input"), _names(output, "output")
        state.wiring.declare(state.name, state.input_names, state.output_names)
        return 0

    def add_operation(self, operation: Operation | None, input: Sequence[str], output: Sequence[str]) -> int:
        inputs, outputs = _names(input, "input"), _names(output, "output")
        if operation is None:
            return -1
        if not isinstance(operation, Operation):
            raise TypeError(f"operation must be an Operation, not {type(operation).__name__}")
        child = _state(operation)
        native = child.built if isinstance(child.built, Native) else None
        _unbuilt_state(self).wiring.add_node(child.label, native, operation, inputs, outputs)
        return 0

    def add_reshape(self, input: str, ouput: str, func: Hook | None) -> int:  # ATB's own spelling of the keyword
        if func is not None and not callable(func):
            raise TypeError(f"func must be callable, not {type(func).__name__}")
        _unbuilt_state(self).wiring.add_reshape(_text(input, "input"), _text(ouput, "ouput"), func)
        return 0

    def build(self) -> None:
        state = _unbuilt_state(self)
        with located(state.label):
            state.built = SingleGraph(state.wiring) if state.execute_as_single else SplitGraph(state.wiring)


def _state(operation: Operation) -> _State:
    try:
        return operation._simulator_state
    except AttributeError:
        raise TypeError(f"{type(operation).__name__}.__init__ must call the base class's constructor first") from None


def _unbuilt_state(graph: GraphOperation) -> _State:
    state = _state(graph)
    with located(state.label):
        require_unchecked(state.built is None, "a graph is built once, and cannot be changed afterwards")
    return state


def _runnable(state: _State) -> Native | SplitGraph:
    if state.built is None:
        raise AtbRefusalError("build must be called before forward")
    require_unchecked(
        isinstance(state.built, Native) == state.execute_as_single, "execute_as_single must be set before build"
    )
    if isinstance(state.built, Native):
        state.built.check_alive()
    return state.built


def _check_names(state: _State, argument: str, tensors: Tensors, declared: list[str]) -> None:
    unknown = sorted(set(tensors).difference(declared))
    if unknown:
        raise ValueError(f"{state.label}: ATB refuses this: `{argument}` has names that are not declared: {unknown}")


def _text(value: object, argument: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{argument} must be a str, not {type(value).__name__}")
    return value


def _names(value: object, argument: str) -> list[str]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise TypeError(f"{argument} must be a list of names, not {type(value).__name__}")
    return [_text(name, f"each name in {argument}") for name in value]


def _tensors(value: Mapping[str, torch.Tensor], argument: str) -> dict[str, torch.Tensor]:
    if value is not _NOTHING and not isinstance(value, dict):
        raise TypeError(f"{argument} must be a dict of name to tensor, not {type(value).__name__}")
    for name, tensor in value.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{argument}[{name!r}] must be a tensor, not {type(tensor).__name__}")
    return {_text(name, f"each key of {argument}"): tensor for name, tensor in value.items()}
