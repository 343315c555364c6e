"""Flat memory inside a kernel, and registers. Loads widen half precision to float32, and stores round it back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from ..formulas.dtypes import compute_type, convert, lanes_of, number_like, reinterpret, type_of, vector_type
from ..formulas.shapes import Expr, as_index, is_known

RAW_TYPES = {"bfloat16": "uint16", "bool": "int8"}
STACK_ELEMENTS = 4096
ITEM_BYTES = {"bool": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8}
ITEM_BYTES |= {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


def _flat_buffer(name: str, dtype: str, size: Expr, alignment: int, scope: str = "global") -> Any:
    raw = RAW_TYPES.get(dtype, dtype)
    return tirx.decl_buffer([as_index(size)], raw, name, scope=scope, data_alignment=alignment, layout=None)


def _widen(raw: Expr, dtype: str) -> Expr:
    if dtype == "bfloat16":
        bits = convert(raw, "uint32")
        return reinterpret(bits << number_like(16, bits), "float32")
    if dtype == "bool":
        return tirx.NE(raw, number_like(0, raw))
    return convert(raw, "float32") if dtype == "float16" else raw


def _narrow(memory: Memory, value: Expr, dtype: str) -> Expr:
    if dtype == "bfloat16":
        value = memory.let(value)
        bits = memory.let(reinterpret(value, "uint32"))
        shift, one = number_like(16, bits), number_like(1, bits)
        nearest_even = (bits + number_like(0x7FFF, bits) + ((bits >> shift) & one)) >> shift
        return convert(tirx.Select(tirx.isnan(value), number_like(0x7FC0, bits), nearest_even), "uint16")
    return convert(value, RAW_TYPES.get(dtype, dtype)) if dtype in ("float16", "bool") else value


@dataclass
class Array:
    memory: Memory
    buffer: Any
    dtype: str

    def load(self, offset: Expr, lanes: int = 1) -> Expr:
        return _widen(self._load_raw(offset, lanes), self.dtype)

    def store(self, offset: Expr, value: Expr) -> None:
        raw = _narrow(self.memory, value, self.dtype)
        self.memory.emit(tirx.BufferStore(self.buffer, raw, [_span(offset, lanes_of(raw))]))

    def _load_raw(self, offset: Expr, lanes: int = 1) -> Expr:
        return tirx.BufferLoad(self.buffer, [_span(offset, lanes)])

    @property
    def value(self) -> Expr:
        return self.load(0)

    @value.setter
    def value(self, value: Expr) -> None:
        self.memory.emit(tirx.BufferStore(self.buffer, _narrow(self.memory, value, self.dtype), [as_index(0)]))

    def viewed_as(self, dtype: str) -> Array:
        """The same memory as another type. A kernel must not write through one view what it reads through another."""
        size = self.buffer.ty.shape[0] * ITEM_BYTES[self.dtype] // ITEM_BYTES[dtype]
        return self.memory.declare(self.buffer, dtype, size)

    def prefetch(self, offset: Expr, cache_level: int) -> None:
        """Start fetching a cache line. An offset past the end is harmless."""
        address = tirx.address_of(self._load_raw(offset))
        self.memory.emit(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, 0, 4 - cache_level, 1)))


class Memory:
    """Declares a kernel's arrays and registers, and collects the statements that use them."""

    def __init__(self) -> None:
        self._statements: list[Any] = []

    def declare(self, parameter: Any, dtype: str, size: Expr) -> Array:
        """A flat view of a buffer parameter."""
        buffer = _flat_buffer(parameter.name + "_flat", dtype, size, alignment=parameter.ty.data_alignment)
        self.emit(tirx.DeclBuffer(buffer, data=parameter.data))
        return Array(self, buffer, dtype)

    def emit(self, statement: Any) -> None:
        self._statements.append(statement)

    def scratch(self, name: str, size: Expr, dtype: str = "float32") -> Array:
        """Uninitialised memory, private to the running thread, that lasts until the open block ends."""
        on_stack = is_known(size) and size <= STACK_ELEMENTS
        buffer = _flat_buffer(name, dtype, size, 64, "local" if on_stack else "global")
        self.emit(tirx.AllocBuffer(buffer, {"disable_lower_builtin": tirx.const(True, "bool")} if on_stack else {}))
        return Array(self, buffer, dtype)

    def variable(self, initial: Expr) -> Array:
        """A register, scalar or vector, read and written through `.value`."""
        register = self.scratch("register", 1, vector_type(type_of(initial), lanes_of(initial)))
        register.value = initial
        return register

    def let(self, value: Expr) -> Expr:
        if isinstance(value, int | tirx.Var | tirx.IntImm | tirx.FloatImm):
            return value
        # A register, and not a Bind, each of which TVM would put through its slow range analysis.
        return self.variable(tvm.runtime.convert(value)).value

    def rounded(self, value: Expr, dtype: str) -> Expr:
        return value if compute_type(dtype) == dtype else _widen(_narrow(self, value, dtype), dtype)


def _span(offset: Expr, lanes: int) -> Expr:
    return as_index(offset) if lanes == 1 else tirx.Ramp(as_index(offset), as_index(1), lanes)
