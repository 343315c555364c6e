"""One kernel that calls all the others, for a model so small that the virtual machine would take much of its time.

The virtual machine makes an object for each shape, buffer and tensor. This kernel describes them on its stack.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from ..codegen.arrays import Array
from ..codegen.program import Program
from ..formulas.formula import Operand
from ..formulas.shapes import Expr, as_index, product
from .functions import Kernel, Step

MOST_ELEMENTS = 1 << 18
"""In all the tensors of a chain, at the typical sizes. Each tensor has memory of its own until the call ends."""
FEWEST_KERNELS, MOST_KERNELS = 3, 32


def is_worth_chaining(steps: Sequence[Step], typical: Callable[[Expr], int]) -> bool:
    results = [step.result for step in steps if step.callee is not None]
    if not FEWEST_KERNELS <= len(results) <= MOST_KERNELS or any(step.in_place for step in steps):
        return False
    return sum(typical(product(result.shape)) for result in results) <= MOST_ELEMENTS


def sources_of(steps: Sequence[Step]) -> list[Any]:
    """The tensors that the steps read and do not make."""
    made = {step.result for step in steps}
    return list(dict.fromkeys(source for step in steps for source in step.sources if source not in made))


def write_calls(steps: Sequence[Step], result: Operand, program: Program, out: Array) -> None:
    for step in reversed(steps):
        if step.result is result and step.callee is None:
            (result,) = step.sources
    arrays = dict(program.arrays)
    for step in steps:
        made = step.result
        if not isinstance(step.callee, Kernel):
            arrays[made] = arrays[step.sources[0]]
            continue
        arrays[made] = out if made is result else program.scratch("tensor", product(made.shape), made.dtype)
        *operands, target = (_described(tensor, arrays[tensor]) for tensor in (*step.sources, made))
        program.emit(tirx.Evaluate(tirx.call_cpacked(step.callee.name.name_hint, *operands, *step.callee.dims, target)))


def _described(tensor: Operand, array: Array) -> Expr:
    shape, no_strides = tirx.tvm_stack_make_shape(*map(as_index, tensor.shape)), 0
    element = tirx.const(0, array.buffer.dtype)
    return tirx.tvm_stack_make_array(array.buffer.data, shape, no_strides, tensor.rank, element, 0)
