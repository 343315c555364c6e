"""Writes a traced decoder as a spec: what comes before the layers, one `repeat`, and what comes after."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .... import ops
from ....dtypes import F32
from ....errors import UnsupportedError
from ....ir import Node, Value, leading_to
from ...to_spec.naming import Names, output_names
from ...to_spec.precision import is_wide
from ...to_spec.spelling import Speller
from ...translate.builder import GraphBuilder
from ..keys import Place
from . import layers
from .across import ACROSS_TOKENS
from .editing import depending_on
from .steps import PARAMS, RESERVED, Step
from .tracing import TOKENS, Trace
from .weights import Weight

_TABLES = {2: "cos", 3: "sin"}
"""The names of a rope's operands."""
_RESULTS: dict[type[ops.Op], tuple[str, str]] = {ops.Rope: ("q", "k"), ops.Route: ("weights", "ids")}
_FORM = re.compile(r"\.(heads|flat|wide|reshape|transpose|cast|expand)(_\d+)?$")


@dataclass
class _Body:
    """The top of the spec, or one kind of layer."""

    fresh: Names
    layers: Sequence[int] = ()
    names: dict[str, str] = field(default_factory=dict)
    """By the name of the builder's value."""
    weights: dict[str, Any] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)
    nodes: list[dict[str, Any]] = field(default_factory=list)


class Writer:
    def __init__(
        self, g: GraphBuilder, trace: Trace, step: Step, weights: Mapping[str, Weight], places: Mapping[str, Place]
    ) -> None:
        self._g, self._trace, self._step, self._weights, self._places = g, trace, step, weights, places
        self._spell, self._nodes = Speller(F32, {TOKENS: step.tokens}), g.live_nodes()
        self._declared: dict[str, Any] = {}
        """The weights and the state of all kinds of layer."""
        self._varying = depending_on(g, (value.name for value in g.inputs.values()))
        self._sharded = depending_on(g, (name for name, weight in weights.items() if weight.shard == 0))

    def spec(self, name: str, dtype: str) -> dict[str, Any]:
        g, trace, step = self._g, self._trace, self._step
        parts = [self._nodes_of(kind[0], f"into {kind[0] + 1}") for kind in trace.kinds]
        tail = self._nodes_of(trace.depth, "logits")
        inside = {node for part in (*parts, tail) for node in part}
        made = {value.name for node in inside for value in node.outputs}
        made |= {value.name for name, value in g.inputs.items() if name.isdigit()}

        def from_the_head(nodes: Sequence[Node]) -> list[Value]:
            read = (value for node in nodes for value in node.inputs if value.name not in made)
            return list({v.name: v for v in read if not v.is_literal and v.name not in g.weights}.values())

        shared, first = from_the_head([node for part in parts for node in part]), g.outputs["into 0"]
        top = _Body(Names([*RESERVED, "input_ids", "position_ids", "logits", "decoded"]))
        top.names = {g.inputs[name].name: name for name in ("input_ids", "position_ids")}
        top.names |= {g.inputs[str(trace.depth)].name: "decoded", g.outputs["logits"].name: "logits"}
        for node in (node for node in self._nodes if isinstance(node.op, ops.Rope)):
            for place, word in _TABLES.items():
                if node.inputs[place].name not in (*top.names, *made):
                    top.names[node.inputs[place].name] = top.fresh(word)
        needed = (value.name for value in (first, *shared, *from_the_head(tail)))
        self._write(top, leading_to(self._nodes, needed))

        inputs = {"x": self._spell.declaration(first.type)}
        inputs |= {top.names[value.name]: self._spell.declaration(value.type) for value in shared} | step.inputs
        passed = [top.names[first.name], *list(inputs)[1:]]
        top.nodes.append({"call": "layer", "name": "layers", "repeat": "depth", "in": passed, "out": "decoded"})
        layer = self._layer(parts, inputs, {value.name: top.names[value.name] for value in shared})
        self._write_tail(top, tail, [g.inputs[str(trace.depth)], *from_the_head(tail)])
        ids = {"shape": [step.tokens], "dtype": "int64"}
        return {
            "graphc": 1,
            "name": f"{Names(())(name)}_{step.name}",
            "dtype": dtype,
            "params": {"depth": trace.depth, **PARAMS},
            "dims": dict(step.dims),
            "inputs": {"input_ids": ids, "position_ids": dict(ids), **step.inputs},
            "weights": top.weights,
            **({"state": top.state} if top.state else {}),
            "nodes": top.nodes,
            "outputs": ["logits"],
            "graphs": {"layer": layer},
        }

    def _nodes_of(self, layer: int, output: str) -> list[Node]:
        """Those that depend on the layer's input or on a weight. The rest are the same for every layer."""
        start = self._g.inputs[str(layer)].name
        own = depending_on(self._g, [start, *(name for name in self._g.weights if self._layer_of(name) == layer)])
        nodes = leading_to(self._nodes, [self._g.outputs[output].name])
        return [node for node in nodes if node.outputs[0].name in own]

    def _layer_of(self, weight: str) -> int | None:
        found = re.match(rf"{re.escape(self._trace.stack)}\.(\d+)\.", self._g.labels[weight])
        return int(found[1]) if found else None

    def _layer(self, parts: Sequence[list[Node]], inputs: dict[str, Any], shared: dict[str, str]) -> dict[str, Any]:
        bodies, kinds = [], self._trace.kinds
        for kind, nodes in zip(kinds, parts, strict=True):
            x, y = self._g.inputs[str(kind[0])], self._g.outputs[f"into {kind[0] + 1}"]
            bodies.append(body := _Body(Names([*RESERVED, *inputs, "y"]), kind, {y.name: "y", x.name: "x", **shared}))
            self._write(body, nodes)
            if body.names[y.name] != "y":
                body.nodes.append({"op": "identity", "in": body.names[y.name], "out": "y"})
        lines = layers.merged(kinds, [body.nodes for body in bodies])
        sections = {
            "inputs": inputs,
            "weights": layers.merged_declarations(kinds, [body.weights for body in bodies]),
            "state": layers.merged_declarations(kinds, [body.state for body in bodies]),
            "nodes": [node | {"when": when} if when else node for node, when in lines],
            "outputs": ["y"],
        }
        return {key: section for key, section in sections.items() if section}

    def _write_tail(self, top: _Body, nodes: list[Node], read: list[Value]) -> None:
        if "seq_len" in self._step.inputs:
            top.nodes += self._step.last_places()
            for value in (value for value in read if value.name in self._varying):
                name, top.names[value.name] = top.names[value.name], top.fresh(f"{top.names[value.name]}.kept")
                top.nodes += self._step.last_rows(name, top.names[value.name])
            self._spell = Speller(F32, {TOKENS: "(batch if last_logits else tokens)"})
        self._write(top, nodes)

    def _local(self, body: _Body, path: str) -> str:
        """The path within the layer, or within the module that holds the layers."""
        stack = self._trace.stack
        inside = f"{path}.".removeprefix(f"{stack}.{body.layers[0]}." if body.layers else f"{stack}.")
        return inside.removeprefix(stack[: stack.rfind(".") + 1]).removesuffix(".")

    def _write(self, body: _Body, nodes: Sequence[Node]) -> None:
        paths = [self._local(body, node.name) for node in nodes]
        for node, wanted in zip(nodes, output_names(nodes, paths, {}), strict=True):
            operands = [self._operand(body, value, node) for value in node.inputs]
            for place, value in enumerate(node.outputs):
                if value.name not in body.names:
                    body.names[value.name] = body.fresh(self._wanted(body, node, place, wanted))
            outs = [body.names[value.name] for value in node.outputs]
            if isinstance(node.op, ACROSS_TOKENS):
                declare = functools.partial(self._declare, body, body.state)
                body.nodes += self._step.nodes(node, operands, outs[0], declare, node.inputs[1].name in self._sharded)
                continue
            named = {"name": body.fresh(wanted)} if len(outs) > 1 else {}
            ends = {"in": operands[0] if len(operands) == 1 else operands} if operands else {}
            out = outs[0] if len(outs) == 1 else outs
            body.nodes.append({"op": node.op.name, **named, **ends, "out": out, **self._spell.attributes(node)})

    def _wanted(self, body: _Body, node: Node, place: int, by_module: str) -> str:
        """What is only another form of a tensor is named after that tensor."""
        op, y = node.op, node.outputs[place]
        if label := self._g.labels.get(y.name):
            return self._local(body, label)
        if words := _RESULTS.get(type(op)):
            return f"{by_module}.{words[place]}"
        if isinstance(op, ops.Add) and by_module == "add" and body.layers:
            return "residual"
        if not isinstance(op, ops.Reshape | ops.Transpose | ops.Cast | ops.Split | ops.Slice | ops.Expand):
            return f"{by_module}_{place}" if len(node.outputs) > 1 else by_module
        stem = _FORM.sub("", body.names[node.inputs[0].name])
        if isinstance(op, ops.Reshape) and node.inputs[0].name in self._varying:
            word = {(2, 3): "heads", (3, 2): "flat"}.get((node.inputs[0].rank, y.rank), op.name)
        else:
            word = "wide" if isinstance(op, ops.Cast) and is_wide(y) else op.name
        return f"{stem}.part_{place}" if isinstance(op, ops.Split) else f"{stem}.{word}"

    def _operand(self, body: _Body, value: Value, node: Node) -> Any:
        if value.is_literal:
            return self._spell.number(value.data, value.dtype, node)
        if value.name not in body.names:
            weight = self._weights[value.name]
            form = self._spell.declaration(value.type, **self._source(body, weight))
            # A weight is looked up by its full name first, and a checkpoint's tensor of that name is not transposed.
            wanted = self._local(body, self._g.labels[value.name]) + "_t" * ("transpose" in form)
            body.names[value.name] = self._declare(body, body.weights, wanted, form)
        return body.names[value.name]

    def _declare(self, body: _Body, section: dict[str, Any], wanted: str, form: dict[str, Any]) -> str:
        name = body.fresh(wanted, lambda name: not body.layers or self._declared.get(name, form) == form)
        section[name] = form
        self._declared |= {name: form} if body.layers else {}
        return name

    def _source(self, body: _Body, weight: Weight) -> dict[str, Any]:
        def places_in(layer: int) -> list[Place]:
            own, other = (f"{self._trace.stack}.{each}." for each in (*body.layers[:1], layer)) if body.layers else "  "
            return [self._places[key.replace(own, other, 1)] for key in weight.members]

        first = body.layers[0] if body.layers else -1
        is_own = weight.members[0].startswith(f"{self._trace.stack}.{first}.")
        keys = [key for place in places_in(first) for key in place.keys]
        keys = [re.sub(rf"(?<![^.]){first}(?![^.])", "{i}", key, count=1) for key in keys] if is_own else keys
        for layer in body.layers:
            found = [key for place in places_in(layer) for key in place.keys]
            if found != [key.replace("{i}", str(layer)) for key in keys]:
                raise UnsupportedError(
                    f"the checkpoint key {found[0]} does not follow the naming pattern of layer {first}"
                )
        place = places_in(first)[0]
        more = {"shard": weight.shard, "stack": place.stack, "transpose": place.transpose != weight.transpose}
        given = {key: value for key, value in more.items() if value is not None and value is not False}
        return given | {"from": keys[0] if len(keys) == 1 else keys}
