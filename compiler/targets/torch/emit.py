"""Writes each function of the graph as one nn.Module, whose state dict has the spec's names wherever Python allows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from ...ir import Graph, Node, Value
from ...usage import Usage, analyse
from ..base import Options
from ..codegen.files import Files, constants_file, render, shipped_functions
from ..codegen.outline import Call, Function
from ..codegen.python import BUILTINS, Namer, call, class_name, listed, number, quote, wrapped
from ..codegen.writer import File, Writer
from .rules import DEVICE, RULES, dtype

_OF_RANKS = ("functools", "dist", "ranks", "all_reduce", "all_gather", "places")
_GLOBALS = (
    *("attend_in_sequence", "windowed_attention", "cached_sequences", "extend_attention", "latent_attention"),
    "latent_write",
    *("torch", "nn", "F", "Path", "Model", "load", "load_file", "parameter", "constant", "widened", "rms_norm"),
    *("batch_norm", "rope", "attend", "packed_attention", "paged_attention", "cache_write", "float", "min", "max"),
    *("read_states", "write_states", "causal_conv", "delta_rule_chunk", "gated_delta_rule"),
    *("fine_log_softmax", "route", "by_expert", "expert_linear", "expert_sum"),
    *("quantize", "dequantize", "quantize_per_token", "row_blocks", "integer_product", "static_linear"),
    *("dynamic_linear", "weight_only_linear", "expert_dynamic_linear", "expert_weight_only_linear"),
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
    class_names = Namer((*_GLOBALS, *BUILTINS))
    file, usage = File(graph, "Model", lambda name: class_names.fresh(class_name(name))), analyse(graph)
    modules = {function: _Module(file, function, usage) for function in file.functions}
    paths = {name: path for name, path in modules[file.top].paths(modules) if name not in graph.constants()}
    source = render(
        "torch",
        "model.py.j2",
        graph=graph,
        modules=modules.values(),
        used=file.helpers,
        helpers=shipped_functions("torch", file.helpers),
        renamed={name: path for name, path in paths.items() if name != path},
        arguments=[f"inputs[{quote(name)}].to(device)" for name in graph.inputs],
    )
    return {"model.py": source, **constants_file(graph)}


class _Module(Writer):
    indent = 8
    loop_variable = "layer"

    def __init__(self, file: File, function: Function, usage: Mapping[str, Usage]) -> None:
        super().__init__(file, function, (*_GLOBALS, *(_OF_RANKS if file.graph.ranks > 1 else ())))
        self.usage = usage
        self.setup: list[str] = []
        self._containers = {"": ("", Namer(_MODULE_ATTRIBUTES))}
        self._children: dict[str, str] = {}
        self._attributes: dict[str, str] = {}
        self._uses_device = False

        calls = [step for step in function.body if isinstance(step, Call)]
        for _, group in itertools.groupby(calls, lambda step: step.name):
            self._declare_child(list(group))
        for value in function.owned:
            self._declare(value)
        self.parameters = [*self.inputs, *(() if self.is_top else self.dims(function))]
        self.forward = [*(self.solve("{}.shape") if self.is_top else ()), *self.body()]
        if self._uses_device:
            self.setup.append('self.register_buffer("anchor", torch.empty(0), persistent=False)  # tells the device')

    def paths(self, modules: Mapping[Function, _Module]) -> Iterator[tuple[str, str]]:
        """The name and the attribute path of every tensor in the module."""
        yield from self._attributes.items()
        for step in self.function.body:
            if isinstance(step, Call):
                inner = list(modules[step.function].paths(modules))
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
            usage = self.usage[full_name]
            self.file.helpers.add("parameter")
            start = call("parameter", shape, type, mean=usage.mean or None, std=f"{usage.deviation:.3g}")
            self.setup.append(f"self.{path} = {start}")

    def _declare_child(self, calls: list[Call]) -> None:
        path = self._children[calls[0].name] = self._attribute(calls[0].name)
        items, count = [], 0
        for step in calls:
            made = f"{self.file.functions[step.function]}()"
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

    def handle(self, value: Value) -> str:
        if value.is_literal:
            return call("torch.tensor", number(value.data, value.dtype), dtype=dtype(value.dtype), device=DEVICE)
        return f"self.{self._attributes[value.name]}" if value.name in self._attributes else self.names(value.name)

    read = handle  # state is a buffer, which is written in place

    def node(self, node: Node) -> list[str]:
        expression = self.apply(RULES, node)
        self._uses_device |= DEVICE in expression
        if all(value.state for value in node.outputs):
            return [expression]
        targets = ", ".join("_" if value.state else self.names(value.name) for value in node.outputs)
        return [f"{targets} = {expression}"]

    def callee(self, step: Call, iteration: int | str | None) -> tuple[str, list[str]]:
        if isinstance(iteration, str):  # the loop is over the modules themselves
            return iteration, []
        return f"self.{self._children[step.name]}" + ("" if iteration is None else f"[{iteration}]"), []

    def iterable(self, step: Call, iterations: range) -> str:
        whole = sum(isinstance(other, Call) and other.name == step.name for other in self.function.body) == 1
        part = "" if whole and not iterations.start else f"[{iterations.start}:{iterations.stop}]"
        return f"self.{self._children[step.name]}{part}"
