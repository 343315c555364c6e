"""A formula as tensor-expression stages, the form that TVM's GPU scheduling rules take."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import te, tirx

from ..formulas.dtypes import compute_type
from ..formulas.formula import Operand, Reduction
from ..formulas.scalars import normal_cdf
from ..formulas.shapes import Expr, Index, as_index
from .loops import combine, identity

FUNCTION_NAMES = {"fabs": "abs"}


def _branching(value: Expr) -> Expr:
    """TVM writes invalid CUDA for some selects once they are vectorised, and leaves a branch scalar."""

    def branch(select: Any) -> Expr:
        return tirx.if_then_else(select.condition, select.true_value, select.false_value)

    return tvm_ffi.structural_map(value, [(tirx.Select, branch)])


def _stored(value: Expr, tensor: Operand) -> Expr:
    return _branching(value).astype(tensor.dtype)


class Stages:
    """Evaluates formulas over placeholders, one for each stored tensor that they read."""

    def __init__(self, sources: Sequence[Operand]) -> None:
        self.placeholders = {
            source: te.placeholder([as_index(size) for size in source.shape], source.dtype, f"operand{number}")
            for number, source in enumerate(sources)
        }

    def compute(self, tensor: Operand) -> Any:
        shape = [as_index(size) for size in tensor.shape]
        reduction = tensor.formula.definition if tensor.formula else None
        if not isinstance(reduction, Reduction):
            return te.compute(shape, lambda *index: _stored(self.read(tensor, index), tensor), "result")
        steps = [te.reduce_axis((as_index(0), as_index(extent)), "step") for extent in reduction.extents or (1,)]
        reducer = te.comm_reducer(lambda a, b: combine(self, reduction, a, b), lambda dtype: identity(reduction))
        variables = [step.var for step in steps[: len(reduction.extents)]]
        totals = te.compute(
            shape, lambda *index: reducer(_branching(reduction.term(self, index, variables)), steps), "totals"
        )
        return te.compute(
            shape, lambda *index: _stored(reduction.finish(self, index, totals(*index)), tensor), "result"
        )

    def read(self, tensor: Operand, index: Index) -> Expr:
        if tensor.formula is None:
            return self.placeholders[tensor](*map(as_index, index)).astype(compute_type(tensor.dtype))
        assert not isinstance(tensor.formula.definition, Reduction), "a reduction is stored as soon as it is made"
        return tensor.formula.definition(self, index)

    def let(self, value: Expr) -> Expr:
        return value if isinstance(value, int) else tvm.runtime.convert(value)

    def choose(self, condition: Expr, then: Callable[[], Expr], otherwise: Callable[[], Expr]) -> Expr:
        return tirx.if_then_else(condition, then(), otherwise())

    def require(self, condition: Expr, message: str) -> None:
        """A GPU kernel cannot raise, so formulas also clamp whatever they use as an index."""

    def rounded(self, value: Expr, dtype: str) -> Expr:
        return value.astype(dtype).astype(compute_type(dtype))

    def call(self, function: str, *arguments: Expr) -> Expr:
        if function == "normal_cdf":
            return normal_cdf(self, *arguments)
        return getattr(tirx, FUNCTION_NAMES.get(function, function))(*arguments)
