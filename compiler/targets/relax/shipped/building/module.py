"""The builder of a Relax module: it records kernel calls, compiling each distinct kernel once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tvm
from tvm import relax, s_tir, te, tirx

from ..codegen import loops
from ..codegen.arrays import ITEM_BYTES, Array
from ..codegen.machine import Machine
from ..codegen.program import Program
from ..codegen.stages import Stages
from ..formulas.formula import Formula, Operand, Reduction, Scope
from ..formulas.shapes import Expr, Index, Shape, as_index, is_known, product, simplify
from . import chaining
from .functions import Kernel, Signature, Step, emit_functions, live_steps

LONGEST_CHAIN = 12
"""A formula that would evaluate more formulas than this has its operands stored first."""


@dataclass(eq=False, kw_only=True)
class Tensor(Operand):
    """A value in a module, which is what the ops take and return."""

    module: Module
    is_read: bool = False
    base: Tensor | None = None
    """For a view, the tensor that owns the memory."""
    transposed_from: tuple[Tensor, tuple[int, ...]] | None = None
    """For a transposition, the tensor that it reads, and the order of the axes."""
    padded_from: tuple[Tensor, Sequence[Sequence[Expr]]] | None = None
    """For a tensor that was padded with zeros, the tensor inside, and the zeros before and after each axis."""

    @property
    def channels_last(self) -> Tensor | None:
        """For an NCHW image, the same values in NHWC order."""
        source, axes = self.transposed_from or (None, ())
        return source if axes == (0, 3, 1, 2) else None


class Module:
    """Declare dims, inputs, weights and state, apply ops to them, name the outputs, then call `finish`."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.signature = Signature()
        self._builder = relax.BlockBuilder()
        self._typical_sizes: dict[Any, Any] = {}
        self._kernels: dict[Hashable, Kernel] = {}
        self._calls: dict[Hashable, Tensor] = {}
        self._steps: list[Step] = []
        self._callers_own: set[Tensor] = set()

    def dim(self, name: str, typical: int) -> Expr:
        """A size that is free at run time, and is the size of some input's axis.

        `typical` only steers the choice between algorithms.
        """
        variable = self.signature.dims[name] = tirx.Var(name, "int64")
        self._typical_sizes[variable] = as_index(typical)
        return variable

    def typical(self, size: Expr) -> int:
        if isinstance(size, int):
            return size
        analyzer = tvm.sym.Analyzer()
        for variable, value in self._typical_sizes.items():
            analyzer.bind(variable, value)
        return int(analyzer.simplify(size))

    def tensor(self, shape: Sequence[Expr], dtype: str) -> Tensor:
        return Tensor(tuple(map(simplify, shape)), dtype, module=self)

    def input(self, name: str, shape: Sequence[Expr], dtype: str) -> Tensor:
        tensor = self.signature.inputs[name] = self.tensor(shape, dtype)
        self._callers_own.add(tensor)
        return tensor

    def weight(self, name: str, shape: Sequence[int], dtype: str) -> Tensor:
        tensor = self.signature.weights[name] = replace(self.tensor(shape, dtype), is_constant=True)
        return tensor

    def constant(self, name: str, shape: Sequence[int], dtype: str) -> Tensor:
        """A weight that was folded at build time. Its file holds bfloat16 values as float32."""
        if dtype != "bfloat16":
            return self.weight(name, shape, dtype)
        wide = self.weight(name, shape, "float32")
        return self.store(self.compute("narrow", [wide], shape, dtype, lambda scope, at: scope.read(wide, at)))

    def state(self, name: str, shape: Sequence[Expr], dtype: str) -> Tensor:
        tensor = self.signature.state[name] = replace(self.tensor(shape, dtype), is_state=True)
        return tensor

    def literal(self, array: Any, dtype: str) -> Tensor:
        """A numpy array that becomes part of the library."""
        tensor = replace(self.tensor(array.shape, dtype), is_constant=True)
        self._steps.append(Step(relax.const(tvm.runtime.tensor(array.astype(dtype))), (), tensor))
        return tensor

    def output(self, name: str, tensor: Tensor) -> None:
        """Return a tensor from `main`, in memory that no input, weight, state or other output shares."""
        owner = self.store(tensor).base or tensor
        if owner.is_constant or owner.is_state or owner in self._callers_own:
            tensor = self.copy(tensor)
        self._callers_own.add(owner)
        self.signature.outputs[name] = tensor

    def finish(self) -> tvm.IRModule:
        """The module, with the functions `prepare(weights)` and `main(inputs, state, prepared)`."""
        if len(self.signature.outputs) == 1 and not self.signature.state and not self.machine.is_gpu:
            self._chain(*self.signature.outputs)
        emit_functions(self._builder, self.signature, self._steps)
        return self._builder.get()

    def _chain(self, name: str) -> None:
        output = self.signature.outputs[name]
        steps = [step for step in live_steps(self._steps, [output]) if not step.result.is_constant]
        if chaining.is_worth_chaining(steps, self.typical):
            result = self.tensor(output.shape, output.dtype)
            define = partial(self._define_loops, result, partial(chaining.write_calls, steps, output))
            self.signature.outputs[name] = self._call(
                "chain", chaining.sources_of(steps), result, define, (), in_place=False, is_unique=True
            )

    def compute(
        self,
        name: str,
        operands: Sequence[Tensor],
        shape: Sequence[Expr],
        dtype: str,
        definition: Callable[[Scope, Index], Expr] | Reduction,
        settings: Hashable = (),
        reads_once: bool = False,
        memory_axis: Callable[[], int | None] = lambda: None,
    ) -> Tensor:
        """A tensor defined element by element. It fuses into its readers where that saves work.

        An operand smaller than the result is taken to be read over and over, and is stored, unless `reads_once`.
        `memory_axis` is asked once it is settled which operands are stored.
        """
        result = self.tensor(shape, dtype)
        reads = product(definition.extents) if isinstance(definition, Reduction) else 1
        for operand in operands:
            is_repeated = self.typical(product(operand.shape)) < self.typical(product(result.shape) * reads)
            if operand.formula and operand.formula.operands and (operand.is_read or (is_repeated and not reads_once)):
                self.store(operand)
            operand.is_read = True
        result.formula = Formula(name, tuple(operands), definition, settings)
        result.is_constant = is_known(*result.shape) and all(operand.is_constant for operand in operands)
        for operand in operands:
            if result.cost > LONGEST_CHAIN or (operand.is_constant and operand.cost > 1 and not result.is_constant):
                self.store(operand)
        result.formula = replace(result.formula, memory_axis=memory_axis())
        if isinstance(definition, Reduction) or any(operand.is_state for operand in operands):
            self.store(result)
        return result

    def store(self, tensor: Tensor) -> Tensor:
        """Give a tensor memory, if it has none yet."""
        if tensor.formula is not None:
            stored = self._evaluate(tensor.formula.name, tensor, self.tensor(tensor.shape, tensor.dtype))
            self._steps.append(Step(None, (stored,), tensor))
            tensor.formula, tensor.is_constant, tensor.base = None, stored.is_constant, stored
        return tensor

    def view(self, tensor: Tensor, shape: Sequence[Expr]) -> Tensor:
        """The same memory under another shape. A view of state changes with it."""
        source = self.store(tensor)
        result = replace(self.tensor(shape, tensor.dtype), is_state=source.is_state, base=source.base or source)
        result.is_constant = source.is_constant and is_known(*result.shape)
        self._steps.append(Step(None, (source,), result))
        return result

    def copy(self, tensor: Tensor) -> Tensor:
        """The tensor's present value in new memory, made on every call of `main`."""
        return self._evaluate("copy", tensor, self.tensor(tensor.shape, tensor.dtype), is_unique=True)

    def assign(self, state: Tensor, value: Tensor) -> None:
        """Overwrite a state tensor in place."""
        if value is not state:
            self._evaluate("assign", value, state, in_place=True)

    def launch(
        self,
        name: str,
        operands: Sequence[Tensor],
        result: Tensor,
        body: Callable[[Program, Array], None],
        settings: Hashable = (),
        in_place: bool = False,
    ) -> Tensor:
        """Call the kernel that `body(program, out)` writes, and return its result.

        `body` runs only for the first call with this name, these settings and operands of these types.
        """
        define = partial(self._define_loops, result, body)
        return self._call(name, operands, result, define, settings, in_place)

    def _evaluate(
        self, name: str, tensor: Tensor, result: Tensor, in_place: bool = False, is_unique: bool = False
    ) -> Tensor:
        if self.machine.is_gpu:
            define = partial(self._define_stages, tensor)
        else:
            define = partial(self._define_loops, result, lambda program, out: loops.evaluate(program, tensor, out))
        return self._call(name, [tensor], result, define, (), in_place, is_unique)

    def _define_loops(self, result: Tensor, body: Callable[[Program, Array], None], sources: Sequence[Operand]) -> Any:
        program = Program(self.machine)
        parameters = [_parameter(f"operand{number}", source) for number, source in enumerate(sources)]
        for source, parameter in zip(sources, parameters, strict=True):
            program.arrays[source] = program.declare(parameter, source.dtype, product(source.shape))
        out = _parameter("result", result)
        body(program, program.declare(out, result.dtype, product(result.shape)))
        # A body that appears twice, in a serial loop and a parallel one, needs variables of its own each time.
        unit = tvm.IRModule({"kernel": tirx.PrimFunc([*parameters, out], program.body())})
        function = tirx.transform.ConvertSSA()(unit)["kernel"]
        return function.with_attr({"tirx.noalias": True, "tirx.is_scheduled": True})

    def _define_stages(self, tensor: Tensor, sources: Sequence[Operand]) -> Any:
        stages = Stages(sources)
        out = stages.compute(tensor)
        dims = self._unbound_dims([*sources, tensor], list(self.signature.dims.values()))
        return te.create_prim_func([*stages.placeholders.values(), *dims, out], "int64")

    def _call(
        self,
        name: str,
        operands: Sequence[Tensor],
        result: Tensor,
        define: Callable[[Sequence[Operand]], Any],
        settings: Hashable,
        in_place: bool,
        is_unique: bool = False,
    ) -> Tensor:
        sources: list[Operand] = []
        described = tuple(_describe(operand, sources) for operand in operands)
        key = (name, settings, _shape_text(result.shape), result.dtype, described)
        if key not in self._kernels:
            self._kernels[key] = self._add_kernel(name, define(sources), [*sources, result])
        kernel = self._kernels[key]
        if not (in_place or is_unique or any(source.is_state for source in sources)):
            if (earlier := self._calls.setdefault((key, *sources), result)) is not result:
                return earlier
            is_fixed = is_known(*result.shape) and not kernel.uses_dims
            result.is_constant = is_fixed and all(source.is_constant for source in sources)
        self._steps.append(Step(kernel, tuple(sources), result, in_place))
        return result

    def _add_kernel(self, name: str, function: Any, tensors: Sequence[Operand]) -> Kernel:
        sizes = [size for tensor in tensors for size in tensor.shape if not is_known(size)]
        mentioned = [variable for each in (function.body, *sizes) for variable in tirx.analysis.undefined_vars(each)]
        used = [dim for dim in self.signature.dims.values() if any(dim.same_as(other) for other in mentioned)]
        dims = self._unbound_dims(tensors, used)
        *buffers, out = [parameter for parameter in function.params if tirx.is_buffer_var(parameter)]
        function = tirx.PrimFunc([*buffers, *dims, out], function.body, attrs=function.attrs)
        function = s_tir.renew_defs(function.without_attr("global_symbol"))
        # The prefix keeps a kernel such as `exp` from taking the place of the C function that it calls.
        return Kernel(self._builder.add_func(function, f"kernel_{name}"), tuple(dims), bool(used))

    @staticmethod
    def _unbound_dims(tensors: Sequence[Operand], dims: Sequence[Expr]) -> list[Expr]:
        """Those dims that a kernel cannot read off the shapes of its arguments."""
        sizes = [size for tensor in tensors for size in tensor.shape if not is_known(size)]
        return [dim for dim in dims if not any(dim.same_as(size) for size in sizes)]


def _parameter(name: str, tensor: Operand) -> Any:
    """Kernels ask for no more than the alignment of one element, so a caller's arrays need no copy."""
    shape = [as_index(size) for size in tensor.shape]
    return tirx.decl_buffer(shape, tensor.dtype, name, data_alignment=ITEM_BYTES[tensor.dtype], layout=None)


def _describe(tensor: Operand, sources: list[Operand]) -> Hashable:
    """All that a kernel's code depends on in one operand. The stored tensors behind it are added to `sources`."""
    if tensor.formula is None:
        if tensor not in sources:
            sources.append(tensor)
        return sources.index(tensor), _shape_text(tensor.shape), tensor.dtype
    parts = tuple(_describe(operand, sources) for operand in tensor.formula.operands)
    return tensor.formula.name, tensor.formula.settings, _shape_text(tensor.shape), tensor.dtype, parts


def _shape_text(shape: Shape) -> str:
    return ",".join(map(str, shape))
