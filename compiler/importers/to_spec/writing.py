"""Writes a finished graph as a spec, and gathers the weights under the keys that the spec looks up."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...dtypes import DType
from ...ir import Node, Value
from ..translate.builder import GraphBuilder
from .naming import Names, numbering, output_names, weight_name
from .rolling import Loop, rolled
from .spelling import Speller


@dataclass
class _Body:
    """The whole spec, or one entry of its `graphs`."""

    fresh: Names
    names: dict[str, str] = field(default_factory=dict)
    """By the name of the builder's value."""
    weights: dict[str, Any] = field(default_factory=dict)
    nodes: list[dict[str, Any]] = field(default_factory=list)

    def name(self, value: Value, wanted: str, suits: Callable[[str], bool] = lambda name: True) -> str:
        if value.name not in self.names:
            self.names[value.name] = self.fresh(wanted, suits)
        return self.names[value.name]


class Writer:
    def __init__(self, builder: GraphBuilder, default: DType) -> None:
        self._builder, self._default = builder, default
        self.arrays: dict[str, Any] = {}
        self._items = rolled(builder)
        self._top = top = _Body(Names([*builder.inputs, *builder.outputs]))
        self._dims = {name: top.fresh(name) for name in builder.dims}
        self._spell = Speller(default, self._dims)
        self._depths = {item: top.fresh("depth") for item in self._items if isinstance(item, Loop)}
        self._graphs: dict[str, Any] = {}
        self._calls = Names(())
        self._keys = builder.checkpoint_keys | set(builder.labels.values()) if builder.keyed else frozenset()
        self._reads = {
            value.name: (node, position)
            for node in reversed(builder.live_nodes())
            for position, value in enumerate(node.inputs)
        }

    def spec(self) -> dict[str, Any]:
        builder, top = self._builder, self._top
        inputs = {value.name: name for name, value in builder.inputs.items()}
        top.names = dict(inputs)
        for name, value in builder.outputs.items():
            if builder.producer(value) and name not in builder.inputs:
                top.names.setdefault(value.name, name)
        read = [value for item in self._items for value in _reads(item)] + list(builder.outputs.values())
        for value in dict.fromkeys(value for value in read if value.name in builder.weights):
            name = top.name(value, self._weight_name(value), partial(self._suits, [value], [""]))
            top.weights[name] = self._declare([value], [name])
        plain = [item for item in self._items if isinstance(item, Node)]
        wanted = dict(zip(plain, output_names(plain, [node.name for node in plain], inputs), strict=True))
        for item in self._items:
            top.nodes.append(self._node(top, item, wanted[item]) if isinstance(item, Node) else self._call(item))
        for name, value in builder.outputs.items():
            if top.names[value.name] != name:
                top.nodes.append({"op": "identity", "in": top.names[value.name], "out": name})
        return _without_empty(
            graphc=1,
            name=Names(())(builder.name),
            dtype=self._default.value,
            params={name: len(loop.iterations) for loop, name in self._depths.items()},
            dims={self._dims[name]: size for name, size in builder.dims.items()},
            inputs={name: self._spell.declaration(value.type) for name, value in builder.inputs.items()},
            weights=top.weights,
            nodes=top.nodes,
            outputs=list(builder.outputs),
            graphs=self._graphs,
        )

    def _weight_name(self, value: Value) -> str:
        label = self._builder.labels[value.name]
        if self._builder.keyed and label:
            return label + "_t" * (value.name in self._builder.transposed)
        return weight_name(label, *self._reads.get(value.name, (None, 0)))

    def _suits(self, values: Sequence[Value], prefixes: Sequence[str], name: str) -> bool:
        """A weight is looked up by its full name first, so that must not be the key of another tensor."""
        return all(
            prefix + name not in self._keys
            or (prefix + name == self._builder.labels[value.name] and value.name not in self._builder.transposed)
            for value, prefix in zip(values, prefixes, strict=True)
        )

    def _declare(self, values: Sequence[Value], full_names: Sequence[str]) -> Any:
        """Declare a weight of each iteration. They are stored as in the model's checkpoints, if a spec can say how."""
        builder, more = self._builder, {}
        labels, keys = [builder.labels[value.name] for value in values], full_names
        swaps = {value.name in builder.transposed for value in values}
        if builder.keyed and all(labels) and labels != full_names and len(swaps) == 1 and (source := _source(labels)):
            more, keys = {"from": source} | ({"transpose": True} if True in swaps else {}), labels
        for key, value in zip(keys, values, strict=True):
            self.arrays[key] = builder.array(value).T if "transpose" in more else builder.array(value)
        return self._spell.declaration(values[0].type, **more)

    def _node(self, body: _Body, node: Node, wanted: str) -> dict[str, Any]:
        operands = [self._number(body, v, node) if v.is_literal else body.names[v.name] for v in node.inputs]
        several = len(node.outputs) > 1
        outs = [body.name(value, f"{wanted}_{i}" if several else wanted) for i, value in enumerate(node.outputs)]
        ends = {"in": _one_or_all(operands)} if operands else {}
        return {"op": node.op.name, **ends, "out": _one_or_all(outs), **self._spell.attributes(node)}

    def _number(self, body: _Body, value: Value, node: Node) -> Any:
        spelled = self._spell.number(value.data, value.dtype, node)
        while spelled in body.fresh.taken:  # a tensor may be called `inf`
            spelled = f"({spelled})"
        return spelled

    def _call(self, loop: Loop) -> dict[str, Any]:
        top, count = self._top, len(loop.iterations)
        weight_names = [[self._weight_name(value) for value in values] for values in loop.weights]
        paths = [[node.name for node in alike] for alike in zip(*loop.iterations, strict=True)]
        call, own = self._call_name([*weight_names, *paths])
        prefixes = [f"{call}.{index}." for index in range(count)]

        def local(texts: Sequence[str]) -> str:
            if (found := numbering(texts)) and found.before == own:
                return found.after.lstrip("._") or own.rstrip("._").rpartition(".")[2]
            return found.before.rstrip("._") + found.after if found else re.sub(r"[._]\d+\b", "", texts[0])

        def is_free(name: str) -> bool:
            return not any(prefix + name in top.fresh.taken for prefix in prefixes)

        body = _Body(Names(["i", *self._dims.values(), *self._depths.values()], is_free))
        for values, texts in zip(loop.weights, weight_names, strict=True):
            name = body.name(values[0], local(texts), partial(self._suits, values, prefixes))
            body.weights[name] = self._declare(values, [prefix + name for prefix in prefixes])
        inputs = {body.name(values[0], "x"): values[0] for values in loop.carried}
        inputs |= {body.name(value, self._role(value)): value for value in loop.shared}
        local_paths = [local(texts) if _inside(texts, own) else "" for texts in paths]
        for node, wanted in zip(loop.iterations[0], output_names(loop.iterations[0], local_paths, {}), strict=True):
            body.nodes.append(self._node(body, node, wanted))
        top.fresh.taken.update(prefix + name for prefix in prefixes for name in body.fresh.taken)
        graph = Names(self._graphs)(call.removesuffix(".rest").replace(".", "_").removesuffix("s"))
        self._graphs[graph] = _without_empty(
            inputs={name: self._spell.declaration(value.type) for name, value in inputs.items()},
            weights=body.weights,
            nodes=body.nodes,
            outputs=[body.names[values[1].name] for values in loop.carried],
        )
        passed = _one_or_all([top.names[value.name] for value in inputs.values()])
        outs = _one_or_all([top.name(values[-1], f"{call}.out") for values in loop.carried])
        return {"call": graph, "name": call, "repeat": self._depths[loop], "in": passed, "out": outs}

    def _call_name(self, slots: Sequence[Sequence[str]]) -> tuple[str, str]:
        """The call's name, and what the names of its iterations start with in the source."""
        numbered = Counter((each.before, each.first, each.step) for each in map(numbering, slots) if each)
        if not numbered:
            return self._calls("blocks"), ""
        (before, first, step), _ = numbered.most_common(1)[0]
        if not (stem := before.rstrip("._")):
            return self._calls("blocks"), before
        # Iteration 0 must not take the names of a module 0 that it is not.
        return self._calls(stem if (first, step) == (0, 1) else f"{stem}.rest"), before

    def _role(self, value: Value) -> str:
        node, position = self._reads[value.name]
        is_mask = node.op.name == "sdpa" and position == 3
        return "mask" if is_mask else self._top.names[value.name].rpartition(".")[2]


def _source(labels: Sequence[str]) -> str:
    """The `from` that gives the label of each iteration, if there is one."""
    if len(labels) == 1:
        return "" if set(labels[0]) & set("{}") else labels[0]
    found = numbering(labels)
    return found.template if found else ""


def _inside(paths: Sequence[str], own: str) -> bool:
    found = numbering(paths)
    return found is not None and (found.before != own or bool(found.after))


def _reads(item: Node | Loop) -> Sequence[Value]:
    return item.inputs if isinstance(item, Node) else [*(values[0] for values in item.carried), *item.shared]


def _one_or_all(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items


def _without_empty(**sections: Any) -> dict[str, Any]:
    return {key: section for key, section in sections.items() if section != {}}
