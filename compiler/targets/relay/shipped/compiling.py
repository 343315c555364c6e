"""Calls `relay.build` for this machine's CPU."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Iterator
from typing import Any

import tvm
from fusing import with_bounded_formulas
from tvm import autotvm, relay, tir

FEW_ROWS = 8
CODEGEN = "target.build.llvm"
DISABLED_PASSES = [
    "SimplifyExpr",  # turns (x * a) * b into x * (a * b), which may overflow
    "Legalize",  # computes a float64 erf in float32; its other work is for quantised ops
    "FoldScaleAxis",  # multiplies a whole weight by a norm's gain, on every call since weights are arguments
]

# Relay reads TVM's build options anew for every shape, which is a third of a small kernel's compile time.
if hasattr(relay.backend.te_compiler, "libinfo") and not hasattr(relay.backend.te_compiler.libinfo, "cache_info"):
    relay.backend.te_compiler.libinfo = functools.lru_cache(None)(relay.backend.te_compiler.libinfo)


def divisor(number: int, most: int) -> int:
    return next(size for size in range(most, 0, -1) if number % size == 0)


def tiling(**splits: list[int]) -> autotvm.ConfigEntity:
    entity = [[f"tile_{axis}", "sp", [-1, *sizes]] for axis, sizes in splits.items()]
    config = autotvm.ConfigEntity.from_json_dict({"index": 0, "code_hash": None, "entity": entity})
    config.cost = 0.0  # which makes Relay prefer it to any schedule that has no tiling
    return config


class Schedules(autotvm.FallbackContext):  # type: ignore[misc]
    """TVM's defaults, but for dense layers on x86. Their shapes give a tiling, so nothing needs tuning."""

    def _query_inside(self, target: tvm.target.Target, workload: tuple[Any, ...]) -> autotvm.ConfigEntity:
        if workload[0] in ("dense_nopack.x86", "dense_pack.x86") and len(workload[2][1]) == 2:
            (rows, terms), (columns, _) = workload[1][1], workload[2][1]
            lanes = next((lanes for lanes in (32, 16, 8) if terms % lanes == 0), None)
            if lanes and (rows <= FEW_ROWS or columns == 1):
                if workload[0] == "dense_nopack.x86":  # reads the weight where it lies
                    return tiling(y=[divisor(rows, FEW_ROWS)], x=[1], k=[lanes])
            elif workload[0] == "dense_pack.x86":  # the default of 8 x 16 sums does not fit AVX2's registers
                height, width = divisor(rows, 6), divisor(columns, 16)
                y, x = [divisor(rows // height, 32), height], [divisor(columns // width, 4), width]
                return tiling(y=y, x=x, k=[divisor(terms, 2)], inner=[1])
        return super()._query_inside(target, workload)


def host_target() -> tvm.target.Target:
    """This machine's CPU. An older TVM cannot name it, and compiles for a generic one."""
    codegen = tvm.target.codegen
    if not hasattr(codegen, "llvm_get_system_cpu"):
        return tvm.target.Target("llvm")
    triple = codegen.llvm_get_system_triple()
    return tvm.target.Target({"kind": "llvm", "mtriple": triple, "mcpu": codegen.llvm_get_system_cpu()})


def inline_bindings(function: tir.PrimFunc) -> tir.PrimFunc:
    """TVM describes each bound value to the debugger, and a recent LLVM rejects that for a vector or a float.

    Those come from two places, in both of which the value may be repeated: floor division and common subexpressions.
    """

    def inline(let: tir.Let | tir.LetStmt) -> tir.PrimExpr | tir.Stmt | None:
        dtype = tvm.DataType(let.var.dtype)
        is_accepted = dtype.lanes == 1 and not str(dtype).startswith("float")
        if is_accepted and isinstance(let, tir.Let):  # TVM may bind one variable to two values, and then reject that
            own = tir.Var(let.var.name, let.var.dtype)
            return tir.Let(own, let.value, tir.stmt_functor.substitute(let.body, {let.var: own}))
        if is_accepted or (isinstance(let, tir.LetStmt) and not let.var.name.startswith("cse_var")):
            return None
        return tir.stmt_functor.substitute(let.body, {let.var: let.value})

    return function.with_body(tir.stmt_functor.ir_transform(function.body, None, inline, ["tir.Let", "tir.LetStmt"]))


@contextlib.contextmanager
def mended_codegen() -> Iterator[None]:
    """Floor division is expanded after the last pass that a user can add, so this stands before the code generator."""
    original = tvm.get_global_func(CODEGEN)
    if tvm.target.codegen.llvm_version_major() >= 19:
        inline = tir.transform.prim_func_pass(lambda function, *_: inline_bindings(function), opt_level=0)
        tvm.register_func(CODEGEN, lambda module, target: original(inline(module), target), override=True)
    try:
        yield
    finally:
        tvm.register_func(CODEGEN, original, override=True)


def build(module: tvm.IRModule, target: tvm.target.Target) -> Any:
    os.environ["TOPHUB_LOCATION"] = "NONE"  # or relay.build would download tuning logs
    logging.getLogger("autotvm").setLevel(logging.ERROR)  # it warns that nothing was tuned
    # The executor checks the arrays that it is given. The same checks in every kernel are a third of the compile time.
    passes = tvm.transform.PassContext(opt_level=3, disabled_pass=DISABLED_PASSES, config={"tir.disable_assert": True})
    with passes, Schedules(), mended_codegen():
        return relay.build(with_bounded_formulas(module), target=target)
