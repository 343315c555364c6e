"""The two ways to build a graph: `GraphBuilder` wires by name, and `Builder` names each node's outputs itself."""

from collections.abc import Sequence

from ..errors import AtbUncheckedError, NotSimulatedError, located, require, require_unchecked
from ..graph import SingleGraph
from ..plan import Native
from ..wiring import Hook, Wiring
from .kernels import kind_of
from .operation import Operation, take_over
from .structs import Struct, items_of, whole

_MAX_TENSORS = 256
_ONCE = "build is called once, and the builder is not used afterwards; each operation would have two owners"


def _name(value: object, role: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{role} must be a str, not {type(value).__name__}")
    return value


def _names(values: object, role: str) -> list[str]:
    return [_name(value, f"each name in {role}") for value in items_of(values, role)]


def _check_reshape(source: object, func: object, alias: object) -> None:
    if not callable(func):
        raise TypeError(f"the second argument of reshape is the function, not a {type(func).__name__}")
    _names([source, alias], "the arguments of reshape")


class GraphBuilder:
    def __init__(self, name: str, /) -> None:
        self._name, self._wiring, self._is_built = _name(name, "a graph's name"), Wiring(), False
        self._label = f"graph '{name}'"

    def set_input_output(self, inputs: Sequence[str], outputs: Sequence[str], /) -> "GraphBuilder":
        inputs, outputs = _names(inputs, "inputs"), _names(outputs, "outputs")
        with located(self._label):
            count = max(len(inputs), len(outputs))
            require(count <= _MAX_TENSORS, f"a graph has at most 256 inputs and 256 outputs; got {count}")
            self._open().declare(self._name, inputs, outputs)
            require_unchecked(self._wiring.is_declared_in_order, "set_input_output must be called first, and once")
        return self

    def add_operation(self, operation: Operation, inputs: Sequence[str], outputs: Sequence[str], /) -> "GraphBuilder":
        if not isinstance(operation, Operation):
            raise TypeError(f"add_operation takes an Operation, not {type(operation).__name__}")
        inputs, outputs = _names(inputs, "inputs"), _names(outputs, "outputs")
        with located(self._label):
            self._open().add_node(*take_over(operation), operation, inputs, outputs)
            require(len(self._wiring.internals) <= _MAX_TENSORS, "a graph holds at most 256 internal tensors")
        return self

    def reshape(self, source: str, func: Hook, alias: str, /) -> "GraphBuilder":
        _check_reshape(source, func, alias)
        with located(self._label):
            self._open().add_reshape(source, alias, func)
        return self

    def build(self) -> Operation:
        with located(self._label):
            require(self._open().is_declared, "set_input_output must be called before build")
            if not self._wiring.outputs:
                raise NotSimulatedError("a graph with no outputs, for which ATB's behaviour is not known")
            graph = SingleGraph(self._wiring)
        self._is_built = True
        return Operation(graph)

    def _open(self) -> Wiring:
        require_unchecked(not self._is_built, _ONCE)
        return self._wiring


class Node:
    """Every stream runs its launches at once, so a stream id changes nothing."""

    def __init__(self, outputs: Sequence[str]) -> None:
        self._outputs, self._stream = outputs, 0

    def get_output(self, index: int, /) -> str:
        if not 0 <= whole(index, "the index") < len(self._outputs):
            raise IndexError(f"the node has {len(self._outputs)} outputs, so there is no output {index}")
        return self._outputs[index]

    def set_stream_id(self, stream: int, /) -> None:
        self._stream = whole(stream, "the stream id")

    def get_stream_id(self) -> int:
        return self._stream


class Builder:
    """It collects the steps, and hands them to a GraphBuilder once the inputs and outputs are known."""

    def __init__(self, name: str, /) -> None:
        self._graph = GraphBuilder(name)
        self._inputs: list[str] = []
        self._outputs: list[str] = []
        self._written: set[str] = set()
        self._aliases: dict[str, tuple[str, Hook] | None] = {}
        """None once it has been read."""
        self._nodes: list[tuple[tuple[str, Native], list[str], list[str], dict[str, tuple[str, Hook]]]] = []

    def add_input(self, name: str, /) -> str:
        with located(self._graph._label):
            require_unchecked(not self._outputs, "add_input after mark_output misnumbers the outputs")
        self._inputs.append(_name(name, "an input's name"))
        return name

    def add_node(self, inputs: Sequence[str], operation: Operation | Struct, /) -> Node:
        inputs = _names(inputs, "inputs")
        if isinstance(operation, Struct) and kind_of(operation) == "PagedAttention":
            raise TypeError("add_node takes no PagedAttentionParam; wrap it in an Operation")
        with located(self._graph._label):
            label, native = take_over(operation if isinstance(operation, Operation) else Operation(operation))
            views = {name: self._read(name) for name in inputs if name in self._aliases}
        outputs = [f"{len(self._nodes)}_{index}" for index in range(native.output_count)]
        self._nodes.append(((label, native), inputs, outputs, views))
        self._written.update(outputs)
        return Node(outputs)

    def reshape(self, source: str, func: Hook, alias: str, /) -> "Builder":
        _check_reshape(source, func, alias)
        self._aliases[alias] = source, func
        return self

    def mark_output(self, name: str, /) -> None:
        with located(self._graph._label):
            require(_name(name, "an output's name") in self._written, f"'{name}' is not the output of a node")
            require(name not in self._outputs, f"'{name}' is marked as an output already")
        self._outputs.append(name)

    def set_execute_streams(self, streams: Sequence[int], /) -> None:
        for stream in items_of(streams, "the streams"):
            whole(stream, "a stream")

    def build(self) -> Operation:
        wiring = self._graph.set_input_output(self._inputs, self._outputs)._wiring
        for (label, native), inputs, outputs, views in self._nodes:
            for alias, (source, func) in views.items():
                wiring.add_reshape(source, alias, func)
            wiring.add_node(label, native, self, inputs, outputs)
        return self._graph.build()

    def _read(self, alias: str) -> tuple[str, Hook]:
        view, self._aliases[alias] = self._aliases[alias], None
        if view is None:
            raise AtbUncheckedError(f"the alias '{alias}' is read twice; in a Builder, make one alias for each use")
        return view
