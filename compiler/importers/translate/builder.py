"""A graph while an importer builds it. Shape arithmetic and small constants are folded as they are added."""

from __future__ import annotations

import copy
import itertools
import keyword
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import numpy as np

from ... import dims
from ...builder import BaseBuilder
from ...dims import Dim, Size
from ...dtypes import BOOL, F16, F32, I64, DType, Scalar
from ...errors import GraphcError
from ...expressions import RESERVED
from ...ir import Node, TensorType, Value, leading_to, literal
from ...ops import Arange, Cast, Concat, Expand, Op, Reshape, Slice
from ...ops.contract.checks import normal_axis
from ...ops.contract.tensors import Array
from ...passes.fold import evaluate_node, stored
from . import sizes

SMALL = 16
"""The most elements of a constant that a spec spells out."""
ENDLESS = 2**31 - 1
"""Exporters write the end of an axis as a bound of at least this."""
_FOLDED_AT_ONCE = 64


class ForeignDTypeError(GraphcError):
    """The framework has the dtype, and a spec does not."""


class Intent(Enum):
    """What a cast to float32 asks for, in a source that is float32 anyway."""

    FLOAT32 = auto()
    DEFAULT = auto()
    """The model's dtype, whichever that is."""
    UNKNOWN = auto()


def dtype_named(name: object) -> DType:
    """The dtype that numpy, torch or TensorFlow calls so."""
    try:
        return DType(str(name).removeprefix("torch."))
    except ValueError:
        raise ForeignDTypeError(f"a spec has no dtype {str(name).removeprefix('torch.')}") from None


class GraphBuilder(BaseBuilder):
    """A whole graph, with its inputs and weights. A node's `name` is the module path that it came from.

    Tensors get their names in the spec last of all; until then only the declared ones have any that a person chose.
    """

    def __init__(self, name: str, *, checkpoint_keys: Iterable[str] | None = None) -> None:
        super().__init__()
        self.name = name
        self.keyed = checkpoint_keys is not None
        """The labels of weights are keys in the model's own checkpoints, which the spec should read as they are."""
        self.checkpoint_keys = frozenset(checkpoint_keys or ())
        self.path = ""
        """The dotted module path of the nodes that are added now, such as `encoder.layer.0.output.dense`."""
        self.dims: dict[str, int] = {}
        self.inputs: dict[str, Value] = {}
        self.weights: dict[str, Value] = {}
        self.labels: dict[str, str] = {}
        """What the source calls a weight or a constant, by the name of its value."""
        self.transposed: set[str] = set()
        """The weights whose last two axes are the other way round under their label."""
        self.readers: Counter[str] = Counter()
        """While the graph is rewritten: how often each value is read."""
        self.outputs: dict[str, Value] = {}
        self.notes: list[str] = []
        self.casts: dict[str, Intent] = {}
        """By the name of the result."""
        self.wide: set[str] = set()
        """The results that the source would compute in float32 if the model were in half precision."""
        self.wide_outputs: set[str] = set()
        self.widened = False
        """Whether `widen` was called since this was last cleared."""
        self._swapped: dict[str, Value] = {}
        self._symbols: dict[str, Dim] = {}
        self._producers: dict[str, Node] = {}
        self._known: dict[str, Array | None] = {}
        self._fixed: set[str] = set()
        self._numbers = itertools.count(1)
        """Builders that come from one another share this, so no two of their values have one name."""

    def emptied(self) -> GraphBuilder:
        """A builder with the same inputs and weights, and no nodes."""
        other = copy.copy(self)
        other.nodes, other.outputs, other.readers, other._producers, other._fixed = [], {}, Counter(), {}, set()
        other._known = {name: self._known[name] for name in self.weights}
        return other

    def live_nodes(self) -> list[Node]:
        return leading_to(self.nodes, (value.name for value in self.outputs.values()))

    def note(self, text: str) -> None:
        """Tell the user, once."""
        if text not in self.notes:
            self.notes.append(text)

    def dim(self, label: str, sample: int) -> Dim:
        """The free dim that the source calls `label`, under a name that can stand in an expression."""
        if label not in self._symbols:
            name = re.sub(r"\W+", "_", label, flags=re.ASCII).strip("_")[:60] or "size"
            name = f"size_{name}" if name[0].isdigit() else name
            while keyword.iskeyword(name) or name in (*RESERVED, "i", "lowest", *self.dims, *self.inputs):
                name += "_"
            self.dims[name], self._symbols[label] = sample, dims.symbol(name)
        return self._symbols[label]

    def input(self, name: str, dtype: DType, shape: Iterable[Size]) -> Value:
        self.inputs[name] = value = self.unknown(TensorType(dtype, tuple(shape)))
        if 0 in value.shape:
            raise GraphcError(f"the input '{name}' is {value.type}, and a spec has no empty tensor")
        return value

    def weight(self, label: str, array: Array, dtype: DType | None = None) -> Value:
        """A learned tensor, which is never folded. bfloat16 comes as float32 values, with `dtype` saying so."""
        if not array.size:
            return self.constant(array, dtype)
        value = self.unknown(TensorType(dtype or dtype_named(array.dtype), array.shape))
        self.weights[value.name], self.labels[value.name], self._known[value.name] = value, label, array
        return value

    def transposed_weight(self, matrix: Value) -> Value:
        """Another weight, which is this one the other way round."""
        if matrix.name not in self._swapped:
            swapped = self.weight(self.labels[matrix.name], self.array(matrix).swapaxes(-1, -2), matrix.dtype)
            self._swapped[matrix.name] = swapped
            self.transposed.add(swapped.name)
        return self._swapped[matrix.name]

    def constant(self, data: Any, dtype: DType | None = None, label: str = "") -> Value:
        """A number, a size, an array, or a list of numbers and sizes."""
        array = sizes.compact(data)
        dtype = dtype or (I64 if array.dtype == object else dtype_named(array.dtype))
        if array.dtype == object:
            return self._of_sizes(array, dtype)
        array = stored(array, dtype)
        if not array.shape:
            return literal(array.item(), dtype)
        value = replace(self.unknown(TensorType(dtype, array.shape)), data=array)
        if label:
            self.labels[value.name] = label
        return value

    def stored(self, label: str, array: Array, dtype: DType | None = None) -> Value:
        """For a format that does not say which tensors are learned: floats are, but for one number or a mask."""
        dtype = dtype or dtype_named(array.dtype)
        learned = dtype.is_float and array.size > 1 and not _is_mask(array)
        return self.weight(label, array, dtype) if learned else self.constant(array, dtype, label)

    def apply(self, op: Op, *operands: Value | Scalar) -> tuple[Value, ...]:
        """An empty result, and a small one that depends on constants alone, is a constant and takes no node."""
        if isinstance(op, Concat):
            operands = tuple(x for x in operands if isinstance(x, Value) and 0 not in x.shape) or operands[:1]
        node = self.typed_node(op, *operands)
        types = [value.type for value in node.outputs]
        shapes = [[max(size, 0) if isinstance(size, int) else size for size in type.shape] for type in types]
        if all(0 in shape for shape in shapes):
            return tuple(self._empty(type.with_shape(*shape)) for type, shape in zip(types, shapes, strict=True))
        if any(0 in shape for shape in (*shapes, *(value.shape for value in node.inputs))):
            raise GraphcError("a spec has no empty tensor")
        list(node.op.guards(*node.input_types))
        if all(map(self.is_fixed, node.inputs)):
            small = all(isinstance(type.numel, int) and type.numel <= _FOLDED_AT_ONCE for type in types)
            if small and (arrays := self._evaluate(node)) is not None:
                return tuple(self.constant(array, type.dtype) for array, type in zip(arrays, types, strict=True))
        return self.add(node)

    def add(self, node: Node) -> tuple[Value, ...]:
        self._producers.update((value.name, node) for value in node.outputs)
        if all(map(self.is_fixed, node.inputs)):
            self._fixed.update(value.name for value in node.outputs)
        return super().add(node)

    def unfolded(self, op: Op, *inputs: Value) -> Value:
        return self.add(self.typed_node(op, *inputs))[0]

    def widen(self, x: Value) -> Value:
        """A converter that calls this has all its nodes computed wide, under any `--dtype`."""
        self.widened = True
        return super().widen(x)

    def keep_wide(self, nodes: Iterable[Node]) -> None:
        self.wide.update(value.name for node in nodes for value in node.outputs)

    def marked(self, x: Value, intent: Intent) -> Value:
        """`x` after a cast that changes nothing in the source, but may under another `--dtype`."""
        if x.dtype is not F32 or x.is_literal:
            return x
        result = replace(x, name=self.unknown(x.type).name) if x.is_constant else self.unfolded(Cast(to=F32), x)
        if x.is_constant and x.name in self.labels:
            self.labels[result.name] = self.labels[x.name]
        self.casts[result.name] = intent
        return result

    def output(self, name: str, value: Value) -> None:
        if 0 in value.shape:
            raise GraphcError(f"the output '{name}' is {value.type}, and a spec has no empty tensor")
        self.outputs[name] = value

    def producer(self, value: Value) -> Node | None:
        return self._producers.get(value.name)

    def made_by(self, value: Value, *kinds: type[Op]) -> Any:
        """The node that writes the value, if its op is of one of these kinds."""
        node = self.producer(value)
        return node if node is not None and isinstance(node.op, kinds) else None

    def is_fixed(self, value: Value) -> bool:
        """It depends on no weight, and on the inputs only through their sizes."""
        return value.is_constant or value.name in self._fixed

    def bounds(self, size: Size) -> tuple[float, float]:
        """Limits that the size stays within wherever the model runs."""
        return dims.bounds(size)

    def known(self, value: Value) -> Array | None:
        """The elements, if they do not depend on the inputs' own. An array of objects holds sizes in free dims."""
        pending = [value]
        while pending:
            node = self.producer(pending[-1])
            if pending[-1].name in self._known or node is None:
                pending.pop()
            elif waiting := [v for v in node.inputs if v.name not in self._known and self.producer(v)]:
                pending.append(waiting[0])
            else:
                arrays = self._evaluate(node) or [None] * len(node.outputs)
                self._known.update(zip((output.name for output in node.outputs), arrays, strict=True))
        return np.asarray(value.data) if value.is_constant else self._known.get(value.name)

    def array(self, weight: Value) -> Array:
        return self._known[weight.name]

    def numbers(self, value: Value, what: str) -> list[Any]:
        """The elements, flat, of an operand that a spec needs as an attribute. They may be sizes in free dims."""
        if (array := self.known(value)) is None:
            raise GraphcError(f"{what} must be known at import, but depends on the values of the inputs")
        return list(array.ravel().tolist())

    def ints(self, value: Value, what: str) -> list[int]:
        numbers = self.numbers(value, what)
        if any(isinstance(number, Dim) for number in numbers):
            raise GraphcError(f"{what} must be fixed, and is {numbers}; give those dims a size with --input")
        return [int(number) for number in numbers]

    def fit(self, x: Value, axis: int, size: Size) -> Value:
        """`x` with that size on the axis, if a rounded division leaves that open, as `2 * (n // 2)` does for `n`."""
        open_question = not dims.is_polynomial(x.shape[axis] - size)
        return self.reshape(x, *x.type.with_axis(axis % x.rank, size).shape) if open_question else x

    def reshape(self, x: Value, *shape: Size) -> Value:
        if 0 in x.shape and (0 in shape or -1 in shape):
            return self._empty(x.type.with_shape(*(0 if size == -1 else size for size in shape)))
        return super().reshape(x, *shape)

    def swap(self, x: Value, first: int, second: int) -> Value:
        perm = list(range(x.rank))
        first, second = normal_axis(first, x.type), normal_axis(second, x.type)
        perm[first], perm[second] = second, first
        return self.transpose(x, *perm)

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        """The axes count in the result."""
        result = x.type.with_shape(*x.shape, *[1] * len(axes))
        shape = list(x.shape)
        for axis in sorted(normal_axis(axis, result) for axis in axes):
            shape.insert(axis, 1)
        return self.reshape(x, *shape)

    def squeeze(self, x: Value, *axes: int) -> Value:
        dropped = {normal_axis(axis, x.type) for axis in axes}
        return self.reshape(x, *(size for axis, size in enumerate(x.shape) if axis not in dropped))

    def expand(self, x: Value, *shape: Size) -> Value:
        if 0 in shape:
            return self._empty(x.type.with_shape(*shape))
        return x if x.shape == shape else self(Expand(shape=shape), x)

    def full(self, number: Scalar | Size, dtype: DType, *shape: Size) -> Value:
        return self.expand(self.constant(number, dtype), *shape)

    def positions(self, count: Size, trailing: int = 0) -> Value:
        """0 to `count`, followed by that many axes of size 1."""
        return self.reshape(self(Arange(stop=count)), count, *[1] * trailing)

    def slice(self, x: Value, axis: int, start: Size | None = None, stop: Size | None = None, step: int = 1) -> Value:
        """As a Python slice."""

        def bound(size: Size | None) -> Size | float | None:
            return float("inf") * size if isinstance(size, int) and abs(size) >= ENDLESS else size

        op = Slice(axis=axis, start=bound(start), stop=bound(stop), step=step)
        return x if step == 1 and op.typed([x.type])[1] == (x.type,) else self(op, x)

    def tile(self, x: Value, *repeats: Size) -> Value:
        if len(repeats) != x.rank:
            raise GraphcError(f"{list(repeats)} repeats do not fit the shape {list(x.shape)}")
        pairs = list(zip(repeats, x.shape, strict=True))
        if all(1 in pair for pair in pairs):
            return self.expand(x, *(count * size for count, size in pairs))
        narrow: list[Size] = []
        wide: list[Size] = []
        for count, size in pairs:
            narrow += [size] if count == 1 else [1, size]
            wide += [size] if count == 1 else [count, size]
        tiled = self.expand(self.reshape(x, *narrow), *wide)
        return self.reshape(tiled, *(count * size for count, size in pairs))

    def _number(self, op: Op, number: Scalar, dtype: DType) -> Value:
        return op.number(number, dtype)

    def _named_node(self, op: Op, inputs: tuple[Value, ...], types: Sequence[TensorType]) -> Node:
        return Node(self.path, op, inputs, tuple(map(self.unknown, types)))

    def unknown(self, type: TensorType) -> Value:
        """A new value that no node writes yet."""
        return Value(f"%{next(self._numbers)}", type)

    def _empty(self, type: TensorType) -> Value:
        return replace(self.unknown(type), data=stored(np.zeros(dims.concrete(type.shape, self.dims)), type.dtype))

    def _of_sizes(self, array: Array, dtype: DType) -> Value:
        """Nodes that make the sizes a tensor. They are dead unless something computes with it at run time."""
        node, kind = self.unfolded, I64 if dtype is BOOL else dtype
        parts: Sequence[Value] = [
            node(Arange(start=size, stop=size + 1, dtype=kind))
            if isinstance(size, Dim)
            else self.constant([size], kind)
            for size in array.flat
        ]
        value = parts[0] if len(parts) == 1 else node(Concat(), *parts)
        value = value if value.shape == array.shape else node(Reshape(shape=array.shape), value)
        self._known[value.name] = array
        return self.cast(value, dtype)

    def _evaluate(self, node: Node) -> list[Array] | None:
        operands = [array for value in node.inputs if (array := self.known(value)) is not None]
        if len(operands) < len(node.inputs):
            return None
        if isinstance(op := node.op, Arange) and op.free_dims() and isinstance(op.count, int):
            return [np.array([op.start + index * op.step for index in range(op.count)], object)]  # type: ignore[operator]
        if any(array.dtype == object for array in operands):
            return None if op.free_dims() else sizes.evaluate(op, operands, self.bounds)
        arrays = evaluate_node(node, operands)
        return arrays and [stored(array, value.dtype) for array, value in zip(arrays, node.outputs, strict=True)]


def _is_mask(array: Array) -> bool:
    """An exporter has folded it from zeros and a fill that half precision may not hold."""
    if array.flat[0] != 0 and not array.flat[0] <= F16.lowest:  # so that a large weight is not read
        return False
    fills = array <= F16.lowest
    return bool(fills.any() and (fills | (array == 0)).all())
