"""Writes the graph that a plan describes, with a cast wherever a node needs a tensor in another dtype."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from ..dtypes import DType
from ..errors import GraphcError
from ..ir import Declaration, Frame, Graph, Node, TensorType, Value
from ..ops import Cast
from .plan import Plan

Scope = tuple[Frame, ...]


def with_casts(plan: Plan) -> Graph:
    """Nodes and tensors keep their names, and the graph's inputs and outputs keep their dtypes."""
    return _Rewriter(plan).run()


class _Rewriter:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.graph = plan, plan.graph
        self.nodes: list[Node] = []
        self.taken = {*self.graph.tensor_names(), *(node.name for node in self.graph.nodes)}
        self.values = {name: self._as_held(each.value) for name, each in self.graph.declarations().items()}
        """What stands for each tensor of the spec."""
        self.casts: dict[tuple[str, DType, Scope], Value] = {}
        self.entering: dict[tuple[Frame, str], Value] = {}
        """What stands for a tensor within the first iteration of a repeat."""
        self.aliases: dict[str, list[str]] = {}
        """The new names that the calls must know by the local name of an old one."""
        self.members: dict[Frame, list[Node]] = {}
        for node in self.graph.nodes:
            for frame in node.scope:
                self.members.setdefault(frame, []).append(node)
        self.frames = {frame.prefix: frame for frame in self.members}

    def run(self) -> Graph:
        graph = self.graph
        for node in graph.nodes:
            for depth, frame in enumerate(node.scope):
                if frame.iteration == 0 and self.members[frame][0] is node:
                    self._enter_repeat(frame, node.scope[:depth])
            try:
                self._add(node)
            except GraphcError as error:
                raise GraphcError(f"{node}: {error.message}", node.span) from None
        outputs = {name: self.values[value.name] for name, value in graph.outputs.items()}
        for node in graph.nodes:
            for old in (value for value in node.outputs if value.name in outputs):
                if (new := self.values[old.name]).name != old.name:
                    outputs[old.name] = self._cast(new, old, self._fresh(f"{node.name}.{old.dtype}"), node, ())
        frames = {frame: self._with_aliases(frame) for frame in self.members}
        return replace(
            graph,
            weights=self._declared(graph.weights),
            state=self._declared(graph.state),
            nodes=tuple(replace(node, scope=tuple(frames[frame] for frame in node.scope)) for node in self.nodes),
            outputs=outputs,
            updates={name: self.values[value.name] for name, value in graph.updates.items()},
        )

    def _add(self, node: Node) -> None:
        op, inputs = node.op, tuple(self._operand(node, value) for value in node.inputs)
        if (dtype := self.plan.chosen.get(node)) or not inputs:  # the loader has left a constant unrounded
            op = node.written or op
            op, _ = (op.in_dtype(dtype) if dtype else op).typed([value.type for value in inputs])
        outputs, narrowed = [], []
        for old in node.outputs:
            new = held = self._as_held(old)
            dtype = self.plan.given(node, old)
            if dtype is not held.dtype:  # the writers of a state tensor differ
                if old in node.in_place:
                    way_out = "give the same precision to every node that writes it"
                    raise GraphcError(f"it would run in {dtype}, but '{old.state}' stays {held.dtype}; {way_out}")
                new = self._new_value(f"{old.name}.{dtype}", old, dtype)
                narrowed.append((new, held))
            elif dtype is not old.dtype and old.name in self.graph.outputs and not old.state:
                new = held = self._new_value(f"{old.name}.{dtype}", old, dtype)
                self.aliases.setdefault(old.name, []).append(new.name)
            self.values[old.name] = held
            outputs.append(new)
        self.nodes.append(replace(node, op=op, inputs=inputs, outputs=tuple(outputs)))
        for new, held in narrowed:
            self._cast(new, held, self._fresh(f"{node.name}.{held.dtype}"), node, node.scope)

    def _operand(self, node: Node, old: Value) -> Value:
        dtype = self.plan.taken(node, old)
        if old.is_literal and old.dtype.is_float and abs(old.data) == old.dtype.largest > dtype.largest:
            # A fill of the dtype's end. A wider node keeps the number, which may be a bound for a later cast.
            return node.op.number(math.copysign(dtype.largest, old.data), dtype)
        if old.is_literal:
            return node.op.number(old.data if old.written is None else old.written, dtype)
        value = self._seen_from(node.scope, old.name)
        if value.dtype is dtype or (isinstance(node.op, Cast) and node.op.to.is_float):
            return value
        if (key := (value.name, dtype, node.scope)) not in self.casts:
            local = node.scope[-1].local_names.get(old.name) if node.scope else None
            result = self._new_value(f"{node.name}.{local or old.name.rpartition('.')[2]}_{dtype}", old, dtype)
            self.casts[key] = self._cast(value, result, result.name, node, node.scope)
        return self.casts[key]

    def _seen_from(self, scope: Scope, name: str) -> Value:
        inside = (self.entering[frame, name] for frame in reversed(scope) if (frame, name) in self.entering)
        return next(inside, self.values[name])

    def _enter_repeat(self, first: Frame, outside: Scope) -> None:
        """Give the first iteration the dtypes that it hands to the second, so that one loop can run them all."""
        call = first.prefix.removesuffix("0.")
        second, nodes, chosen = self.frames.get(f"{call}1."), self.members[first], self.plan.chosen
        if second is None or [*map(chosen.get, nodes)] != [*map(chosen.get, self.members[second])]:
            return
        written = {value.name: value for node in nodes for value in node.outputs if not value.state}
        carried = {local: written[name] for name, local in second.local_names.items() if name in written}
        for name, local in first.local_names.items():
            readers = [(node, value) for node, value in self.plan.readers.get(name, ()) if first in node.scope]
            if local not in carried or name in written or not readers or readers[0][1].state:
                continue
            old, value, dtype = readers[0][1], self._seen_from(outside, name), self.plan.held(carried[local])
            stays_wide = value.dtype is not old.dtype and any(self.plan.taken(*each) is value.dtype for each in readers)
            if value.dtype is not dtype and not stays_wide:
                result = self._new_value(f"{call}{local}_{dtype}", old, dtype)
                self.entering[first, name] = self._cast(value, result, result.name, readers[0][0], outside)
                self.aliases.setdefault(name, []).append(result.name)

    def _cast(self, x: Value, result: Value, name: str, near: Node, scope: Scope) -> Value:
        self.nodes.append(Node(name, Cast(to=result.dtype), (x,), (result,), scope, near.span))
        return result

    def _fresh(self, wanted: str) -> str:
        name, count = wanted, 1
        while name in self.taken:
            count += 1
            name = f"{wanted}_{count}"
        self.taken.add(name)
        return name

    def _new_value(self, name: str, like: Value, dtype: DType) -> Value:
        return Value(self._fresh(name), TensorType(dtype, like.shape))

    def _as_held(self, value: Value) -> Value:
        dtype = self.plan.held(value)
        return value if dtype is value.dtype else replace(value, type=TensorType(dtype, value.shape))

    def _declared(self, section: Mapping[str, Declaration]) -> dict[str, Declaration]:
        return {name: replace(declaration, value=self.values[name]) for name, declaration in section.items()}

    def _with_aliases(self, frame: Frame) -> Frame:
        pairs = frame.local_names.items()
        return replace(frame, local_names={n: local for old, local in pairs for n in (old, *self.aliases.get(old, ()))})
