"""A built graph, in either of ATB's modes: run as a single operation, or split and run node by node."""

import re
import weakref
from collections import Counter
from collections.abc import Sequence

from . import recorder
from .descriptors import Descriptor
from .errors import AtbRefusalError, AtbUncheckedError, located, require, require_unchecked, warn
from .plan import Launch, Native, Operand, Storage, run
from .wiring import Node, Variable, Wiring

_MAX_TENSORS = 256
_MAX_NODES = 1024
_MAX_NODES_IN_SETUP = 256
_MAX_NESTED_INPUTS = 64
_GRAPH_NAME = re.compile(r"[A-Za-z0-9_]{0,128}")


class SingleGraph(Native):
    """`execute_as_single=True`: validated when built, and set up as a whole before anything is launched."""

    def __init__(self, wiring: Wiring) -> None:
        _check_declaration(wiring)
        _check_limits(wiring)
        _check_data_flow(wiring)
        _check_nested_graphs(wiring)
        for native in _claim_operations(wiring):
            native.owner = weakref.ref(self)
        self.wiring = wiring
        self.input_count = len(wiring.inputs)
        self.output_count = len(wiring.outputs)
        self._last_setup: tuple[list[Descriptor], list[Descriptor]] | None = None

    def set_up(
        self, inputs: Sequence[Operand], outputs: Sequence[Storage], path: tuple[str, ...], is_direct: bool
    ) -> list[Launch]:
        if (count := len(self.wiring.nodes)) > _MAX_NODES_IN_SETUP:
            with located(*path):
                raise AtbRefusalError(f"a graph can be set up with at most 256 nodes; this one has {count}")
        given = [storage.descriptor for storage in outputs]
        storages = {variable: Storage() for variable in self.wiring.internals.values()}
        storages.update(zip(self.wiring.outputs, outputs, strict=True))
        storages.update(zip(self.wiring.inputs, (operand.storage for operand in inputs), strict=True))
        # Shapes go by name, not by storage: the parent may pass one storage twice, in two shapes.
        current = dict(zip(self.wiring.inputs, inputs, strict=True))

        launches = []
        for node in self.wiring.nodes:
            with located(*path, node.label):
                operands = _node_inputs(node, current)
            written = [storages[variable] for variable in node.outputs]
            own = node.checked_native().set_up(operands, written, (*path, node.label), is_direct=False)
            current.update(zip(node.outputs, map(Operand.of, written), strict=True))
            recorder.name_tensors(self.wiring, node, _graph_name(node), own, current)
            launches += own

        for variable, storage, before in zip(self.wiring.outputs, outputs, given, strict=True):
            storage.descriptor = result = current[variable].descriptor
            with located(*path):
                require_unchecked(
                    not (is_direct and storage.is_external) or before == result,
                    f"output '{variable.name}' must be {result}, but the tensor given is {before}",
                )
        if len(path) > 1:
            with located(*path):
                results = [current[variable].descriptor for variable in self.wiring.outputs]
                self._check_cached_shapes([operand.descriptor for operand in inputs], results)
        return launches

    def _check_cached_shapes(self, inputs: list[Descriptor], outputs: list[Descriptor]) -> None:
        """A parent keeps a nested graph's output shapes until its input shapes change."""
        if self._last_setup is not None and self._last_setup[0] == inputs:
            for variable, before, now in zip(self.wiring.outputs, self._last_setup[1], outputs, strict=True):
                require_unchecked(
                    before == now,
                    f"a nested graph's output shapes must follow from its input shapes; with the same input shapes, "
                    f"'{variable.name}' was {before} and is now {now}, so a reshape function reads other state",
                )
        self._last_setup = inputs, outputs


class SplitGraph:
    """`execute_as_single=False`: each node is checked only when its turn comes. It has no native half."""

    def __init__(self, wiring: Wiring) -> None:
        _check_declaration(wiring)
        _check_nested_graphs(wiring, shares_workspace=False)
        _claim_operations(wiring)
        self.wiring = wiring
        self._last_use = {variable: node for node in wiring.nodes for variable in node.variables()}

    def run(self, inputs: Sequence[Operand], outputs: Sequence[Storage], label: str) -> None:
        current = dict(zip(self.wiring.inputs, inputs, strict=True))
        unwritten = dict(zip(self.wiring.outputs, outputs, strict=True))
        leaked: set[Variable] = set()
        for node in self.wiring.nodes:
            with located(label, node.label):
                native = self._checked_child(node)
                for name in {use.name for use in node.inputs if use.variable in leaked}:
                    warn(f"{label} > {node.label}: '{name}' has the shape that an earlier reshape left behind")
                operands = _node_inputs(node, current)
            for variable in node.outputs:
                if variable not in current:
                    unwritten.setdefault(variable, Storage())
            written = [current[item].storage if item in current else unwritten[item] for item in node.outputs]
            launches = native.set_up(operands, written, (label, node.label), is_direct=True)
            with located(label, node.label):
                leaked |= _leak_reshapes(node, current)
            results = dict(zip(node.outputs, map(Operand.of, written), strict=True))
            recorder.name_tensors(self.wiring, node, _graph_name(node), launches, results)
            run(launches, recorder.around, keep=[*(operand.storage for operand in operands), *written])

            for variable, storage in zip(node.outputs, written, strict=True):
                current[variable] = Operand.of(storage)
                unwritten.pop(variable, None)
                leaked.discard(variable)
            for variable in node.variables():
                if self._last_use[variable] is node:
                    del current[variable]
        for variable in unwritten:
            with located(label):
                raise AtbUncheckedError(self.wiring.why_unwritten(variable))

    @staticmethod
    def _checked_child(node: Node) -> Native:
        require_unchecked(
            node.python_object() is not None,
            "the operation has been freed; with execute_as_single=False the caller must keep every operation alive",
        )
        if len(node.outputs) > len(node.inputs):
            raise IndexError(
                f"{node.label}: ATB refuses this: with execute_as_single=False a node cannot have more outputs "
                f"({len(node.outputs)}) than inputs ({len(node.inputs)}); put it in a nested graph with enough inputs"
            )
        return node.checked_native()


def _graph_name(node: Node) -> str | None:
    return node.native.wiring.name if isinstance(node.native, SingleGraph) else None


def _node_inputs(node: Node, current: dict[Variable, Operand]) -> list[Operand]:
    operands = []
    for use in node.inputs:
        if use.variable not in current:
            raise AtbRefusalError(_read_before_write(use.variable))
        stored = current[use.variable]
        operands.append(Operand(stored.storage, use.seen_as(stored.descriptor)))
    return operands


def _leak_reshapes(node: Node, current: dict[Variable, Operand]) -> set[Variable]:
    """Split mode's defect: the reshapes that lead a node's inputs also change the stored shapes."""
    changed = set()
    for use in node.inputs:
        if use.hook is None:
            break
        stored = current[use.variable]
        current[use.variable] = Operand(stored.storage, use.seen_as(stored.descriptor))
        if current[use.variable] != stored:
            changed.add(use.variable)
    return changed


def _read_before_write(variable: Variable) -> str:
    return f"it reads '{variable.name}', which is not a graph input and which no earlier node has written"


def _check_declaration(wiring: Wiring) -> None:
    require(wiring.is_declared, "add_input_output must be called before build")
    require_unchecked(wiring.is_declared_in_order, "add_input_output must be called once, before anything else")
    for kind, variables in (("input", wiring.inputs), ("output", wiring.outputs)):
        for name, count in Counter(variable.name for variable in variables).items():
            require_unchecked(count == 1, f"the {kind} list has the duplicate name '{name}'")


def _check_limits(wiring: Wiring) -> None:
    require(
        _GRAPH_NAME.fullmatch(wiring.name),
        f"a graph name has at most 128 characters, all from A-Z, a-z, 0-9 and _; got {wiring.name!r}",
    )
    for kind, count, limit in (
        ("inputs, weights included", len(wiring.inputs), _MAX_TENSORS),
        ("outputs", len(wiring.outputs), _MAX_TENSORS),
        ("internal tensors", len(wiring.internals), _MAX_TENSORS),
        ("nodes", len(wiring.nodes), _MAX_NODES),
    ):
        require(count <= limit, f"a graph holds at most {limit} {kind}; this one has {count}")


def _check_data_flow(wiring: Wiring) -> None:
    available = set(wiring.inputs)
    last_reader = {use.variable: index for index, node in enumerate(wiring.nodes) for use in node.inputs}
    for node in wiring.nodes:
        with located(node.label):
            node.checked_native()
            for use in node.inputs:
                require(use.variable in available, _read_before_write(use.variable))
        available.update(node.outputs)
    for output in wiring.outputs:
        require(output in available, wiring.why_unwritten(output))
    internals = set(wiring.internals.values())
    for index, node in enumerate(wiring.nodes):
        with located(node.label):
            for variable in internals.intersection(node.outputs):
                require_unchecked(
                    index <= last_reader.get(variable, index),
                    f"it writes '{variable.name}' after its last reader, when its memory has been released",
                )


def _check_nested_graphs(wiring: Wiring, shares_workspace: bool = True) -> None:
    internals = set(wiring.internals.values()) if shares_workspace else set()
    for node in wiring.nodes:
        if isinstance(node.native, SingleGraph):
            with located(node.label):
                require_unchecked(
                    node.native.input_count <= _MAX_NESTED_INPUTS,
                    f"a nested graph takes at most 64 inputs, weights included; this one has {node.native.input_count}",
                )
                for variable, count in Counter(use.variable for use in node.inputs).items():
                    require_unchecked(
                        count == 1 or variable not in internals,
                        f"a nested graph gets the internal tensor '{variable.name}' as {count} of its inputs; "
                        "the memory is released after the last reader of either input",
                    )


def _claim_operations(wiring: Wiring) -> set[Native]:
    """Mark the nodes' operations as used, or none of them if one is used already."""
    claimed: set[Native] = set()
    for node in wiring.nodes:
        if node.native is not None:
            with located(node.label):
                require_unchecked(
                    node.native not in claimed and not node.native.is_in_graph,
                    "an operation object can be added only once, to one graph; it would be freed twice",
                )
            claimed.add(node.native)
    for native in claimed:
        native.is_in_graph = True
    return claimed
