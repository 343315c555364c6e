"""The instructions that multiply small integers and add neighbouring products, exactly, into int32 lanes."""

from __future__ import annotations

from dataclasses import dataclass

import tvm
from tvm import tirx

from ..formulas.dtypes import convert, even_and_odd_lanes
from ..formulas.shapes import Expr


@dataclass(frozen=True)
class IntegerDot:
    """Each lane takes four products of int8, or two of int16. With no `intrinsic` it is plain arithmetic."""

    dtype: str = "int16"
    intrinsic: str | None = None
    is_unsigned: bool = False
    """Whether it reads its first factor as unsigned."""

    @property
    def factors(self) -> int:
        return 2 if self.dtype == "int16" else 4

    def of_int16(self, lanes: int) -> IntegerDot:
        """The same processor's instruction for int16, and sums of so many lanes. With VNNI, LLVM fuses the add."""
        return _X86_INT16[lanes] if (self.intrinsic or "").startswith("llvm.x86") else IntegerDot()

    def add_to(self, total: Expr, a: Expr, b: Expr) -> Expr:
        if self.intrinsic is None:
            even, odd = even_and_odd_lanes(convert(a, "int32") * convert(b, "int32"))
            return total + (even + odd)
        if self.dtype == "int16":
            return total + tirx.call_llvm_pure_intrin(str(total.ty.dtype), self.intrinsic, a, b)
        return tirx.call_llvm_pure_intrin(str(total.ty.dtype), self.intrinsic, total, a, b)


_X86_INT16 = {
    16: IntegerDot("int16", "llvm.x86.avx512.pmaddw.d.512"),
    8: IntegerDot("int16", "llvm.x86.avx2.pmadd.wd"),
    4: IntegerDot("int16", "llvm.x86.sse2.pmadd.wd"),
}
# x86 can also add pairs of byte products into int16, but that sum saturates.
_BY_FEATURE = {
    ("x86_64", 16): {
        "avx512vnni": IntegerDot("int8", "llvm.x86.avx512.vpdpbusd.512", is_unsigned=True),
        "avx512bw": _X86_INT16[16],
    },
    ("x86_64", 8): {
        "avxvnni": IntegerDot("int8", "llvm.x86.avx512.vpdpbusd.256", is_unsigned=True),
        "avx2": _X86_INT16[8],
    },
    ("x86_64", 4): {"sse2": _X86_INT16[4]},
    ("aarch64", 4): {"dotprod": IntegerDot("int8", "llvm.aarch64.neon.sdot")},
}


def best_integer_dot(target: tvm.target.Target, triple: str, lanes: int) -> IntegerDot:
    choices = _BY_FEATURE.get((triple.partition("-")[0].replace("arm64", "aarch64"), lanes), {})
    present = (dot for feature, dot in choices.items() if tvm.target.codegen.target_has_features(feature, target))
    return next(present, IntegerDot())
