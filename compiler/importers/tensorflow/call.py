"""What a converter is given: one node's attributes, and ways to add to the builder."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ...dtypes import DType, Scalar
from ...errors import GraphcError
from ...ir import Value
from ...ops import Op
from ..to_spec.spelling import shortest
from ..translate.builder import GraphBuilder, dtype_named
from ..translate.steps import Converters
from .graph import Node, definition, library
from .tensors import Computed, Tensor, aligned, held

CONVERTERS = Converters()
"""Each takes a Call and then the node's operands, and gives a Tensor or several."""
converts = CONVERTERS.converts

_NO_MATTER = {"N", "use_cudnn_on_gpu", "grad_a", "grad_b", "grad_x", "grad_y", "validate_indices"}


def dtype_of(number: int) -> DType:
    try:
        return dtype_named(library().as_dtype(number).base_dtype.name)
    except (TypeError, KeyError):
        raise GraphcError(f"TensorFlow has no dtype {number}") from None


class Call:
    def __init__(self, g: GraphBuilder, node: Node, sole_reader: Sequence[bool] = ()) -> None:
        self.g, self.node = g, node
        self.sole_reader = sole_reader
        """For each operand, whether nothing else reads it."""
        declared = getattr(definition(node.op), "attr", ())
        self._defaults = {attr.name: attr.default_value for attr in declared if attr.HasField("default_value")}
        self._read = _NO_MATTER | {attr.name for attr in declared if attr.type in ("type", "list(type)")}

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        attrs = self.node.attrs if name in self.node.attrs else self._defaults
        if name not in attrs:
            raise GraphcError(f"it lacks the attribute {name}")
        return _plain(attrs[name])

    def ignore(self, *names: str) -> None:
        self._read.update(names)

    def choice(self, name: str, *choices: Any) -> Any:
        if (value := self[name]) not in choices:
            raise GraphcError(f"{name}={value} is not implemented")
        return value

    def refuse_unread(self) -> None:
        """An attribute that the converter did not look at must have its default."""
        for name in sorted(self.node.attrs):
            if name not in self._read and name[0] != "_" and self.node.attrs[name] != self._defaults.get(name):
                self.choice(name)

    def dtype(self, name: str) -> DType:
        return dtype_of(self[name])

    def sizes(self, x: Tensor, what: str) -> list[Any]:
        return self.g.numbers(x.plain, what)

    def ints(self, x: Tensor, what: str) -> list[int]:
        return self.g.ints(x.plain, what)

    def one(self, x: Tensor, what: str) -> int:
        if len(numbers := self.ints(x, what)) != 1:
            raise GraphcError(f"{what} must be one number, and is {numbers}")
        return numbers[0]

    def held(self, value: Value, order: Iterable[int] | None = None) -> Tensor:
        return held(self.g, value, order)

    def constant(self, data: Any, dtype: DType) -> Tensor:
        return self.held(self.g.constant(data, dtype))

    def each(self, op: Op, *operands: Tensor | Scalar) -> Tensor:
        """An elementwise op. A number takes the dtype of the last tensor."""
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        if isinstance(x := tensors[0], Computed) and len(tensors) == 1:
            value = self.g(op, *(x.value if operand is x else operand for operand in operands))  # type: ignore[arg-type]
            return Computed(self.g, value.type.with_shape(*x.shape), x.order, value)
        order, values = aligned(tensors)
        laid = iter(values)
        return self.held(self.g(op, *(next(laid) if isinstance(x, Tensor) else x for x in operands)), order)


def _plain(attr: Any) -> Any:
    kind = attr.WhichOneof("value")
    value: Any = getattr(attr, kind) if kind else None
    if kind == "list":
        return [*value.i, *map(shortest, value.f)]
    return value.decode(errors="replace") if kind == "s" else shortest(value) if kind == "f" else value
