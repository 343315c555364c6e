"""The builder that rules write kernels with. Any ordinary op that a rule adds is lowered in its turn."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, TypeVar

from ...builder import Builder, Values
from ...dims import Dim, Shape, Size, symbol
from ...dtypes import BF16, F16, F32, F64, I32, DType, Scalar
from ...errors import UnsupportedError
from ...ir import Graph, Node, TensorType, Value
from ...ops import Cast, Flatten, Identity, Op, Reshape
from ...parallel.ops import OwnSlice
from .interfaces import LIBATB_TORCH, Interface
from .ops import MAX_RANK, Host, Kernel, Param, Params

HALF = (F16, BF16)
FLOAT = (F16, BF16, F32)

Rule = Callable[..., Values]
"""Takes the Lowering, the op and its operands. The Lowering reshapes the results to the shapes of the outputs."""

_Made = TypeVar("_Made")


@dataclass
class Common:
    """What the rules of one graph share."""

    interface: Interface = LIBATB_TORCH
    suits_load: Callable[[Node], bool] = lambda _: False
    """Whether the host should compute a node at load, if it holds the operands by then."""
    made: dict[Hashable, Any] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    """The tensors that `Lowering.once` made. Their nodes have to be moved before every call."""
    dims: list[str] = field(default_factory=list)
    """The dims that `Lowering.measured` made."""


class Lowering(Builder):
    def __init__(
        self,
        node: Node,
        taken: set[str],
        graph: Graph,
        rules: Mapping[type[Op], Rule],
        writers: Mapping[str, Node],
        common: Common | None = None,
    ) -> None:
        super().__init__(node, taken)
        self.graph, self._rules, self.writers, self._common = graph, rules, writers, common or Common()

    def add(self, node: Node) -> tuple[Value, ...]:
        if isinstance(node.op, Kernel | Host | Reshape):
            return super().add(node)
        if self._belongs_at_load(node):
            return (self._on_host_at_load(node),)
        results: Values | None
        if rule := self._rules.get(type(node.op)):
            results = rule(self, node.op, *node.inputs)
        elif (results := node.op.decompose(self, *node.inputs)) is None:
            self.refuse(f"ATB has no {node.op.name}")
        values = (results,) if isinstance(results, Value) else results
        return tuple(self.reshape(new, *old.shape) for new, old in zip(values, node.outputs, strict=True))

    def refuse(self, cause: str, way_out: str = "compute it outside this graph, or use another target") -> NoReturn:
        raise UnsupportedError(f"{self.node}: {cause}; {way_out}", self.node.span)

    def has(self, kernel: str) -> bool:
        """Whether the Python interface reaches a kind of kernel, or one of its params, written `Kind.key`."""
        return kernel not in self._common.interface.lacks

    def need(self, what: str, x: Value | TensorType, dtypes: Collection[DType]) -> None:
        if x.dtype in dtypes:
            return
        cause = f"ATB has no {x.dtype} {what}, only {' and '.join(dtypes)}"
        if x.dtype in (F32, F64) and F16 in dtypes:
            if x.dtype is self.graph.dtype:
                self.refuse(cause, "use --dtype float16 or bfloat16")
            self.refuse(cause, "run this node in one of those dtypes with --precision")
        self.refuse(cause)

    def fixed(self, size: Size, what: str) -> int:
        if not isinstance(size, int):
            self.refuse(f"ATB needs a fixed {what}, and {size} is free at run time", "make it a param")
        return size

    def kernels(
        self, kind: str, params: Params, inputs: Sequence[Value], results: Sequence[TensorType], **more: Any
    ) -> tuple[Value, ...]:
        """Add a kernel whose outputs have exactly these types."""
        if max(type.rank for type in (*results, *(value.type for value in inputs))) > MAX_RANK:
            self.refuse(f"ATB takes tensors of at most {MAX_RANK} axes", "merge axes with a reshape")
        for kernel in itertools.filterfalse(self.has, (kind, *(f"{kind}.{key}" for key in params))):
            self.refuse(f"{self._common.interface.name} has no {kernel}", "use the other --atb-api")
        inputs = list(inputs)
        for place in () if self._common.interface.binds else more.get("bound", ()):
            inputs[place] = self.host("host_lengths", "host_copy", inputs[place].type, inputs[place], each_call=True)
        more.setdefault("label", kind.lower())
        op = Kernel(kind=kind, params=params, results=tuple(results), **more)
        return self.apply(op, *map(self.tensor, inputs))

    def kernel(self, kind: str, params: Params, inputs: Sequence[Value], result: TensorType, **more: Any) -> Value:
        """Add a kernel with one output, which may have rank 0."""
        (output,) = self.kernels(kind, params, inputs, [result if result.rank else result.with_shape(1)], **more)
        return self.reshape(output, *result.shape)

    def tensor(self, x: Value) -> Value:
        """The operand as ATB can take it: no Python number, and no rank 0."""
        return self.full((1,), x.data, x.dtype) if x.is_literal else x if x.rank else self.reshape(x, 1)

    def reshape(self, x: Value, *shape: Any) -> Value:
        return super().reshape(self.tensor(x) if x.is_literal and shape else x, *shape)

    def host(
        self, label: str, kind: str, result: TensorType, *operands: Value, each_call: bool = False, **params: Param
    ) -> Value:
        """Add a table of that kind. One that depends on a free dim is made on each call."""
        groups = (result.shape, *(value if isinstance(value, tuple) else (value,) for value in params.values()))
        each_call = each_call or any(isinstance(size, Dim) for group in groups for size in group)
        return self(Host(kind=kind, params=params, results=(result,), label=label, each_call=each_call), *operands)

    def tables(self, kind: str, types: Mapping[str, TensorType], *operands: Value, **params: Param) -> dict[str, Value]:
        """Add the tables that one function makes on each call, by their labels. A size may be `measured`."""
        outputs = {label: Value(self.fresh_name(label), type) for label, type in types.items()}
        op = Host(kind=kind, params=params, results=tuple(types.values()), label=kind, each_call=True)
        self.add(replace(self.node, op=op, inputs=operands, outputs=tuple(outputs.values())))
        return outputs

    def measured(self, word: str) -> Dim:
        """A new dim for a size that depends on the values of inputs. It is read from an axis of one of `tables`."""
        names = itertools.chain([word], (f"{word}_{number}" for number in itertools.count(2)))
        self._common.dims.append(next(n for n in names if n not in self.graph.dims and n not in self._common.dims))
        return symbol(self._common.dims[-1])

    def once(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        """What `make` gave at the first use of the key. It runs in the outermost graph, before every call and write."""
        if key not in self._common.made:
            node, start = self.node, len(self.nodes)
            self.node = replace(node, name="common", scope=())  # so the first user's names stay like the others'
            self._common.made[key] = make()
            self.node = node
            self._common.names.update(value.name for each in self.nodes[start:] for value in each.outputs)
        made: _Made = self._common.made[key]
        return made

    def shared_by_layers(self, x: Value, key: Hashable, make: Callable[[], _Made]) -> _Made:
        """`once`, for what is made of `x` alone. It is made in place if `x` comes from a call or from state."""
        pending, seen = [x], {x.name}
        while pending:
            writer = self.writers.get((value := pending.pop()).name)
            if value.state or (writer and writer.scope):
                return make()
            pending += (each for each in (writer.inputs if writer else ()) if each.name not in seen)
            seen.update(each.name for each in (writer.inputs if writer else ()))
        return self.once((x.name, key), make)

    def named(self, x: Value, word: str) -> Value:
        """Name the result of the last node for what it is. Any other tensor keeps its name."""
        if not self.nodes or self.nodes[-1].outputs != (x,):
            return x
        self.nodes[-1] = replace(self.nodes[-1], outputs=(replace(x, name=self.fresh_name(word)),))
        return self.nodes[-1].outputs[0]

    def full(self, shape: Shape, value: Scalar, dtype: DType, label: str = "number") -> Value:
        return self.host(label, "full", TensorType(dtype, shape), fill=value)

    def is_stored(self, x: Value) -> bool:
        return x.is_constant or x.name in self.graph.weights

    def at_load(self, x: Value) -> Value | None:
        """A tensor that the host holds once the weights are loaded, with the elements of `x` in any shape."""
        if self.is_stored(x):
            return x
        writer = self.writers.get(x.name) or next((node for node in self.nodes if x in node.outputs), None)
        match writer and writer.op:
            case Host(each_call=False):
                return x
            case Identity() | Reshape() | Flatten() | OwnSlice() as op if writer:
                source = self.at_load(writer.inputs[0])
                return x if source and isinstance(op, OwnSlice) else source
        return None

    def on_host_as(self, source: Value, shape: Shape) -> Value:
        """What `at_load` gave, as a host tensor of that shape."""
        return source if source.shape == shape else self._at_load(self.typed_node(Reshape(shape=shape), source))

    def prepared(self, op: Op, *operands: Value | Scalar) -> Value:
        """The result of a simple op. It is made once, at load, if its operands are known by then, whatever its size."""
        node = self.typed_node(op, *operands)
        return self._on_host_at_load(node) if all(map(self.at_load, node.inputs)) else self.add(node)[0]

    def _belongs_at_load(self, node: Node) -> bool:
        """A step of a rule that reads only weights, in a node that reads more. `host.py` decides on whole nodes."""
        return (
            len(node.outputs) == 1
            and not all(x.is_literal for x in node.inputs)
            and all(map(self.at_load, node.inputs))
            and not all(map(self.at_load, self.node.inputs))
            and self._common.suits_load(node)
        )

    def _on_host_at_load(self, node: Node) -> Value:
        inputs = (self.on_host_as(self.at_load(x) or x, x.shape) for x in node.inputs)
        return self._at_load(replace(node, inputs=tuple(inputs)))

    def _at_load(self, node: Node) -> Value:
        host = Host(kind="op", params={"op": node.op}, results=(node.outputs[0].type,), label=node.op.hint)
        return self.add(replace(node, op=host))[0]

    def converted(self, x: Value, dtype: DType) -> Value:
        """A cast that is `prepared`."""
        return x if x.dtype is dtype else self.prepared(Cast(to=dtype), x)

    def lengths(self, x: Value) -> Value:
        """Sequence lengths as an int32 input of the whole graph, which alone can be given a copy on the host."""
        made = (node.op for node in self.nodes if x in node.outputs)
        if x.dtype is I32 and (x.name in self.graph.inputs or any(isinstance(op, Host) for op in made)):
            return x
        return self.host("lengths", "lengths", TensorType(I32, x.shape), self.on_host(x), each_call=True)

    def on_host(self, x: Value, what: str = "lengths") -> Value:
        """A tensor that the host can read, with the integers of `x` in any shape."""
        source = x
        while (writer := self.writers.get(source.name)) and isinstance(writer.op, Identity | Reshape | Flatten | Cast):
            source = writer.inputs[0]
        writer = writer or next((node for node in self.nodes if source in node.outputs), None)
        on_host = writer is not None and isinstance(writer.op, Host)
        if not source.dtype.is_integer or not (
            on_host or source.is_constant or source.name in self.graph.declarations()
        ):
            self.refuse(f"ATB reads {what} on the host, and '{x.name}' is computed in the graph", "make it an input")
        return source


def only(dtypes: Collection[DType], rule: Rule, what: str | None = None) -> Rule:
    """The rule, for a first operand of one of these dtypes. A refusal names `what`, or else the op."""

    def lower(b: Lowering, op: Op, *operands: Value) -> Values:
        b.need(what or op.name, operands[0], dtypes)
        return rule(b, op, *operands)

    return lower
