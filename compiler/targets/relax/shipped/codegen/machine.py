"""The processor that a module is built for, and the register tiles that suit it."""

from __future__ import annotations

import os
from dataclasses import dataclass

import tvm

from ..formulas.shapes import ceil_div, round_up
from .integer_dots import IntegerDot, best_integer_dot

CACHE_LINE = 16
"""In float32 elements."""
SUMS_IN_FLIGHT = 8
"""A tile with fewer sums than this waits on the latency of each multiply-add."""
SPARE_ADDERS = ("znver3", "znver4", "znver5")
LLVM_OPTIONS = ["-unroll-runtime=false", "-unroll-allow-partial=false", "-force-vector-interleave:uint=1"]
"""The hot loops are unrolled by hand. Unrolling the others makes compiling slower and running no faster."""


def usable_cores() -> int:
    """The number of threads that kernels run on: as TVM's variables say, else every core this process may use."""
    for variable in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
        if (requested := os.environ.get(variable, "")).isdecimal():
            return max(1, int(requested))
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@dataclass(frozen=True)
class Machine:
    """A TVM target, with the float32 lanes in one of its vector registers and the number of those registers."""

    target: tvm.target.Target
    lanes: int
    registers: int
    threads: int
    integer_dot: IntegerDot
    has_spare_adders: bool = False
    """Whether vector additions run on units of their own, beside a full load of multiply-adds."""

    @classmethod
    def cpu(cls, name: str | None = None, triple: str | None = None) -> Machine:
        """A CPU by its LLVM name and triple, such as `haswell`; the host's by default."""
        triple = triple or tvm.target.codegen.llvm_get_system_triple()
        name = name or tvm.target.codegen.llvm_get_system_cpu()
        options = {"kind": "llvm", "mcpu": name, "mtriple": triple, "opt-level": 2, "cl-opt": LLVM_OPTIONS}
        target = tvm.target.Target(options)
        lanes, registers = 4, 32
        if triple.startswith("x86_64"):
            if tvm.target.codegen.target_has_features("avx512f", target):
                lanes, target = 16, tvm.target.Target({**options, "mattr": ["-prefer-256-bit"]})
            else:
                lanes, registers = (8 if tvm.target.codegen.target_has_features("avx", target) else 4), 16
        return cls(
            target, lanes, registers, usable_cores(), best_integer_dot(target, triple, lanes), name in SPARE_ADDERS
        )

    @classmethod
    def cuda(cls, architecture: str = "sm_80") -> Machine:
        return cls(tvm.target.Target({"kind": "cuda", "arch": architecture}, host="llvm"), 1, 0, 1, IntegerDot())

    @classmethod
    def of(cls, device: str) -> Machine:
        """`cpu`, `cuda` or `cuda:N` on this host. A GPU that is not installed can still be compiled for."""
        kind, _, index = device.partition(":")
        if kind == "cpu":
            return cls.cpu()
        gpu = tvm.cuda(int(index or 0))
        return cls.cuda("sm_" + gpu.compute_version.replace(".", "")) if gpu.exist else cls.cuda()

    @property
    def is_gpu(self) -> bool:
        return bool(self.target.kind.name != "llvm")

    def is_tiled(self, dtype: str) -> bool:
        """Whether the register-tiled kernels, which accumulate in float32, apply to tensors of this type."""
        return not self.is_gpu and dtype in ("float32", "float16", "bfloat16")

    def tile_vectors(self, columns: int) -> int:
        """How many vectors wide a register tile is, for the least time on `columns` and their padding."""
        needed = ceil_div(columns, self.lanes)
        # A tile one vector wide needs a load for each multiply-add.
        costs = {4: 1.0, 3: 1.05, 2: 1.1, 1: 1.6} if (self.lanes, self.registers) == (4, 32) else {2: 1, 3: 1.1, 1: 1.6}
        return min(costs, key=lambda width: round_up(needed, width) * costs[width])

    def tile_rows(self, vectors: int) -> int:
        """How many rows a tile has when three quarters of the registers hold its sums."""
        return min(12, self.registers * 3 // 4 // vectors)
