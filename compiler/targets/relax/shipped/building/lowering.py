"""Compiles a finished module to machine code."""

from __future__ import annotations

import os
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.s_tir import dlight
from tvm.tirx import compilation_pipeline

from ..codegen.machine import Machine
from ..codegen.program import INVALID_OPERAND

CPU_PIPELINE = "scheduled_cpu_kernels"
SHORT_MAIN = 32
BEFORE_TENSOR_CORES = "sm_60"
"""What GPU kernels are scheduled for. dlight's tensor-core rule crashes on operands that are widened as they are read,
and takes a minute to import even where it is told to decline.
"""


def compile_module(module: tvm.IRModule, machine: Machine) -> Any:
    """An executable for Relax's virtual machine; `export_library` saves it."""
    if machine.is_gpu:
        use_exact_cuda_math()
        # dlight's GEMV and reduction rules assert on reductions that keep their axes, so Fallback takes those.
        with Machine.cuda(BEFORE_TENSOR_CORES).target:
            module = dlight.ApplyDefaultSchedule(dlight.gpu.Matmul(), dlight.gpu.Fallback())(module)
    tirx.register_tir_pipeline(CPU_PIPELINE, _cpu_pipeline)
    tir_pipeline = "default" if machine.is_gpu else CPU_PIPELINE
    # In a short `main` the interpreter's own time shows, and compiling it too costs little.
    is_short = not machine.is_gpu and sum(len(block.bindings) for block in module["main"].body.blocks) <= SHORT_MAIN
    mode = "compiled" if is_short else "bytecode"
    return relax.build(
        module, machine.target, relax_pipeline=_relax_pipeline(), tir_pipeline=tir_pipeline, exec_mode=mode
    )


def use_exact_cuda_math() -> None:
    """TVM compiles CUDA with --use_fast_math, under which `pow` of a negative base is NaN and tiny numbers are 0.

    It can leave that out only with nvcc. A library that was built without a GPU holds source, which is compiled when
    it is loaded, so this lasts for the rest of the process.
    """
    os.environ.update(TVM_CUDA_COMPILE_MODE="nvcc", TVM_CUDA_NVCC_NO_FAST_MATH="1")


def _relax_pipeline() -> Any:
    """TVM's default, less the passes for high-level ops: here every op is already a call of a kernel or a view."""
    passes = relax.transform
    return tvm.transform.Sequential(
        [
            passes.RemovePurityChecking(),
            passes.CallTIRRewrite(),
            passes.StaticPlanBlockMemory(),
            passes.LowerAllocTensor(),
            passes.KillAfterLastUse(),
            passes.LowerRuntimeBuiltin(),
            passes.ComputePrimValue(),
            passes.VMShapeLower(),
            passes.AttachGlobalSymbol(),
        ]
    )


def _cpu_pipeline() -> tuple[Any, Any, Any]:
    """CPU kernels are written flat, tiled and vectorised, so they skip TVM's loop passes and go straight to LLVM."""
    passes = tirx.transform
    lower = tvm.transform.Sequential([passes.MakePackedAPI(), passes.BF16StorageLegalize()])
    finalize = tvm.transform.Sequential([passes.LowerTVMBuiltin(), passes.Apply(_finalize)])
    return lower, lambda: finalize, compilation_pipeline.finalize_device_passes


def _finalize(function: Any) -> Any:
    """Stands in for TVM's LowerIntrin, whose range analysis is slow on these kernels and fails on vector selects."""
    rewrites = [((tirx.FloorDiv, tirx.FloorMod), _with_truncation), (tirx.AssertStmt, _unless_redundant)]
    return function.with_body(tvm_ffi.structural_map(function.body, rewrites))


def _unless_redundant(check: Any) -> Any:
    """Drops a kernel's checks of its arguments' types and shapes: `main` has checked its own and made the rest."""
    is_of_values = any(part.value.startswith(INVALID_OPERAND) for part in check.message_parts[:1])
    return check if is_of_values else tirx.Evaluate(tirx.const(0, "int32"))


def _with_truncation(node: Any) -> Any:
    """Divisors are sizes, so they are positive."""
    is_quotient = isinstance(node, tirx.FloorDiv)
    if isinstance(node.b, tirx.IntImm) and int(node.b).bit_count() == 1:
        return node.a >> (int(node.b).bit_length() - 1) if is_quotient else node.a & (int(node.b) - 1)
    quotient = tirx.truncdiv(tirx.Select(node.a < 0, node.a - node.b + 1, node.a), node.b)
    return quotient if is_quotient else node.a - quotient * node.b
