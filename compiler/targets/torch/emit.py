"""Writes each function of the graph as one nn.Module, whose state dict has the spec's names wherever Python allows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ...ir import Graph, Node, Value
from ...usage import Usage, analyse
from ..base import Options
from ..codegen.files import Files, constants_file, render, shipped_functions
from ..codegen.outline import Call, Function, outline
from ..codegen.python import BUILTINS, Namer, call, class_name, indented, listed, number, quote, returned, wrapped
from . import collectives, rules
from .rules import DEVICE, Context, dtype

RULES = {**rules.RULES, **collectives.RULES}
_OF_RANKS = ("functools", "dist", "ranks", "all_reduce", "all_gather", "places")
_GLOBALS = (
    *("torch", "nn", "F", "Path", "Model", "load", "load_file", "parameter", "constant", "widened", "rms_norm"),
    *("batch_norm", "rope", "attend", "packed_attention", "paged_attention", "cache_write", "float", "min", "max"),
    "fine_log_softmax",
)
_MODULE_ATTRIBUTES = """
    add_module anchor apply bfloat16 buffers call_super_init children compile cpu cuda double dump_patches eval
    extra_repr float forward get_buffer get_extra_state get_parameter get_submodule half ipu load_state_dict modules
    mtia named_buffers named_children named_modules named_parameters npu parameters register_backward_hook
    register_buffer register_forward_hook register_forward_pre_hook register_full_backward_hook register_module
    register_parameter set_extra_state set_submodule share_memory state_dict to to_empty train training type xpu
    zero_grad
""".split()  # noqa: SIM905


def emit(graph: Graph, options: Options) -> Files:
    functions = outline(graph, in_place=True)
    file = _File(analyse(graph), _OF_RANKS if graph.ranks > 1 else ())
    for function in functions:
        name = "Model" if function is functions[-1] else file.class_names.fresh(class_name(function.name))
        file.modules[function] = _Module(file, function, name, graph if function is functions[-1] else None)
    top = file.modules[functions[-1]]
    paths = {name: path for name, path in top.paths() if name not in graph.constants()}
    source = render(
        "torch",
        "model.py.j2",
        graph=graph,
        modules=file.modules.values(),
        used=file.helpers,
        helpers=shipped_functions("torch", "helpers.py", file.helpers),
        renamed={name: path for name, path in paths.items() if name != path},
        arguments=[f"inputs[{quote(name)}].to(device)" for name in graph.inputs],
    )
    return {"model.py": source, **constants_file(graph)}


@dataclass
class _File:
    usage: Mapping[str, Usage]
    reserved: tuple[str, ...]
    """Global names beside those that every file has."""
    class_names: Namer = field(default_factory=lambda: Namer((*_GLOBALS, *BUILTINS)))
    modules: dict[Function, _Module] = field(default_factory=dict)
    helpers: set[str] = field(default_factory=set)


class _Module:
    def __init__(self, file: _File, function: Function, name: str, graph: Graph | None) -> None:
        self.file, self.function, self.name = file, function, name
        self.names = Namer((*_GLOBALS, *file.reserved))
        self.setup: list[str] = []
        self.forward: list[str] = []
        self._containers = {"": ("", Namer(_MODULE_ATTRIBUTES))}
        self._children: dict[str, str] = {}
        self._attributes: dict[str, str] = {}
        self._uses_device = False

        self.parameters = [self.names(value.name) for value in function.inputs]
        calls = [step for step in function.body if isinstance(step, Call)]
        for _, group in itertools.groupby(calls, lambda step: step.name):
            self._declare_child(list(group))
        for value in function.owned:
            self._declare(value)
        if graph is None:
            self.parameters += map(self.names.dim, function.dims)
        else:
            shapes = [(f"{self.names(value.name)}.shape", value.shape) for value in function.inputs]
            self.forward += self.names.solve(shapes, function.dims)
        for step in function.body:
            self.forward += self._call(step) if isinstance(step, Call) else self._node(step)
        results = [self._read(value) for value in function.outputs]
        if graph is not None:
            self.forward += wrapped("return {", map("{}: {}".format, map(quote, graph.outputs), results), "}")
        elif results:
            self.forward += returned(results)
        if self._uses_device:
            self.setup.append('self.register_buffer("anchor", torch.empty(0), persistent=False)  # tells the device')

    def paths(self) -> Iterator[tuple[str, str]]:
        """The name and the attribute path of every tensor in the module."""
        yield from self._attributes.items()
        for step in self.function.body:
            if isinstance(step, Call):
                inner = list(self.file.modules[step.function].paths())
                for prefix in step.prefixes():
                    path = self._children[step.name] + prefix.removeprefix(step.name)
                    yield from ((prefix + name, path + attribute) for name, attribute in inner)

    def _attribute(self, name: str) -> str:
        """A new attribute path. `conv1.weight` goes into a plain module `conv1`."""
        *folders, last = name.split(".")
        key = ""
        for folder in folders:
            path, names = self._containers[key]
            key += f"{folder}."
            if key not in self._containers:
                self._containers[key] = f"{path}{names.fresh(folder)}.", Namer(_MODULE_ATTRIBUTES)
                self.setup.append(f"self.{self._containers[key][0][:-1]} = nn.Module()")
        path, names = self._containers[key]
        return path + names.fresh(last)

    def _declare(self, value: Value) -> None:
        full_name = self.function.full_names[value.name]
        path = self._attributes[value.name] = self._attribute(
            value.name.replace(".", "_") if value.is_constant else value.name
        )
        shape, type = listed(value.shape), dtype(value.dtype)
        if value.state or value.is_constant:
            if value.is_constant:
                self.file.helpers.add("constant")
            tensor = call("torch.zeros", shape, dtype=type) if value.state else call("constant", quote(full_name), type)
            holder, _, attribute = f"self.{path}".rpartition(".")
            self.setup.append(f"{holder}.register_buffer({quote(attribute)}, {tensor}, persistent=False)")
        else:
            usage = self.file.usage[full_name]
            self.file.helpers.add("parameter")
            start = call("parameter", shape, type, mean=usage.mean or None, std=f"{usage.deviation:.3g}")
            self.setup.append(f"self.{path} = {start}")

    def _declare_child(self, calls: list[Call]) -> None:
        path = self._children[calls[0].name] = self._attribute(calls[0].name)
        items, count = [], 0
        for step in calls:
            made = f"{self.file.modules[step.function].name}()"
            if step.iterations is None:
                self.setup.append(f"self.{path} = {made}")
                return
            items += ["nn.Identity()"] * (step.iterations.start - count)  # iterations that compute nothing
            items.append(made if len(step.iterations) == 1 else f"*({made} for _ in range({len(step.iterations)}))")
            count = step.iterations.stop
        if len(items) == 1 and count > 1:
            self.setup.append(f"self.{path} = nn.ModuleList{items[0][1:]}")
        else:
            self.setup += wrapped(f"self.{path} = nn.ModuleList([", items, "])")

    def _read(self, value: Value) -> str:
        if value.is_literal:
            return call("torch.tensor", number(value.data, value.dtype), dtype=dtype(value.dtype), device=DEVICE)
        return f"self.{self._attributes[value.name]}" if value.name in self._attributes else self.names(value.name)

    def _node(self, node: Node) -> list[str]:
        context = Context(node, self.names, self.file.helpers)
        expression = RULES[type(node.op)](context, node.op, *map(self._read, node.inputs))
        self._uses_device |= DEVICE in expression
        if all(value.state for value in node.outputs):
            return [expression]
        return [
            ", ".join("_" if value.state else self.names(value.name) for value in node.outputs) + f" = {expression}"
        ]

    def _call(self, step: Call) -> list[str]:
        child = f"self.{self._children[step.name]}"
        arguments = [*map(self._read, step.inputs), *map(self.names.dim, step.function.dims)]
        results = [self.names(value.name) for value in step.outputs]
        assign = ", ".join(results) + " = " if results else ""
        if step.iterations is None or len(step.iterations) == 1:
            return wrapped(
                f"{assign}{child}{'' if step.iterations is None else listed(step.iterations)}(", arguments, ")"
            )
        starts, arguments = step.threaded(arguments, results)
        layer = self.names.fresh("layer")
        whole = sum(isinstance(other, Call) and other.name == step.name for other in self.function.body) == 1
        iterations = "" if whole and not step.iterations.start else f"[{step.iterations.start}:{step.iterations.stop}]"
        return [
            *starts,
            f"for {layer} in {child}{iterations}:",
            *indented(wrapped(f"{assign}{layer}(", arguments, ")", 12)),
        ]
