"""Computes, with numpy, whatever depends on constants alone. Each node is taken in float64 and rounded once."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

from .. import dims
from ..builder import Builder, rewrite
from ..dtypes import BF16, F32, DType
from ..errors import GraphcError
from ..ir import Graph, Node, TensorType, Value, literal
from ..ops.contract.tensors import per_output

MAX_FOLDED_ELEMENTS = 1 << 27
"""A larger tensor is left to the target."""
MAX_FOLDED_IN_ALL = 1 << 30


def stored(array: Any, dtype: DType) -> Any:
    """The array rounded to the dtype. numpy has no bfloat16, so those values are held exactly in float32."""
    import numpy as np

    with np.errstate(all="ignore"):
        if dtype is not BF16:
            return np.asarray(array).astype(dtype.value, order="C")
        wide = np.asarray(array, np.float64)
        step = np.ldexp(BF16.roundoff, np.frexp(np.maximum(np.abs(wide), BF16.smallest_normal))[1])
        return np.array(np.rint(wide / step) * step, order="C").astype(F32.value)


def fold_constants(graph: Graph) -> Graph:
    _check_effort(graph)
    made: dict[tuple[TensorType, bytes], Value] = {}
    done: dict[object, list[Value]] = {}

    def constant(output: Value, array: Any) -> Value:
        """Equal constants share the first name, so that every iteration of a repeat reads one table."""
        data = stored(array, output.dtype)
        if not data.shape:
            return literal(data.item(), output.dtype)
        type = TensorType(output.dtype, data.shape)
        return made.setdefault((type, hashlib.sha256(data).digest()), Value(output.name, type, data=data))

    def fold(b: Builder, node: Node) -> list[Value] | None:
        if not all(value.is_constant for value in node.inputs) or any(value.state for value in node.outputs):
            return None
        if (task := (repr(node.op), *(value.name for value in node.inputs))) not in done:
            try:
                arrays = evaluate_node(node, [value.data for value in node.inputs])
            except GraphcError as error:
                raise GraphcError(f"{node}: {error.message}", node.span) from None
            if arrays is None:
                return None
            done[task] = [constant(value, array) for value, array in zip(node.outputs, arrays, strict=True)]
        return done[task]

    return rewrite(graph, fold)


def _check_effort(graph: Graph) -> None:
    """Refuse at once what would take long to fold. Iterations that compute the same count as one."""
    tasks: dict[object, int] = {}
    origins: dict[str, object] = {}
    total = 0
    for node in graph.nodes:
        operands = [value.name if value.is_constant else origins.get(value.name) for value in node.inputs]
        if None in operands or not _fits(node):
            continue
        if (task := (repr(node.op), *operands)) not in tasks:
            tasks[task] = len(tasks)
            elements = sum(value.type.numel for value in node.outputs)
            product = node.op.as_product(*node.input_types)
            terms = product.terms if product and product.summed_axes else 0  # no convolution is folded
            total += dims.substitute(elements * (1 + terms // 32), {})
        if total > MAX_FOLDED_IN_ALL:
            amount = f"2 ** {MAX_FOLDED_IN_ALL.bit_length() - 1} elements"
            raise GraphcError(
                f"{node}: over {amount} are computed from constants alone; declare some of them as weights", node.span
            )
        origins |= {value.name: (tasks[task], index) for index, value in enumerate(node.outputs) if not value.state}


def _fits(node: Node) -> bool:
    counts = (value.type.numel for value in node.outputs)
    return all(isinstance(count, int) and count <= MAX_FOLDED_ELEMENTS for count in counts) and not node.op.free_dims()


def evaluate_node(node: Node, operands: Sequence[Any]) -> list[Any] | None:
    """The outputs for these operands, or None if the node cannot be folded."""
    import numpy as np

    if not _fits(node):
        return None
    pairs = zip(operands, node.inputs, strict=True)
    arrays = [np.asarray(data, "float64" if value.dtype.is_float else value.dtype.value) for data, value in pairs]
    with np.errstate(all="ignore"):
        if (result := node.op.fold(np, *arrays)) is not None:
            return list(per_output(result, len(node.outputs)))
    b = Builder(node, {value.name for value in (*node.inputs, *node.outputs)})  # no part may take an operand's name
    results = node.op.decompose(b, *node.inputs)
    if results is None:
        return None
    known = {value.name: array for value, array in zip(node.inputs, arrays, strict=True)}
    outputs = b.finish(results)
    for part in b.nodes:
        if (values := evaluate_node(part, [known.get(value.name, value.data) for value in part.inputs])) is None:
            return None
        known.update(zip((value.name for value in part.outputs), values, strict=True))
    return [known[value.name] for value in outputs]
