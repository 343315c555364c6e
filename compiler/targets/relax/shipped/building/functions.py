"""Lays recorded kernel calls out as two Relax functions: `prepare`, run once on the weights, and `main`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm import relax

from ..formulas.formula import Operand
from ..formulas.shapes import Expr, as_index


@dataclass
class Signature:
    dims: dict[str, Expr] = field(default_factory=dict)
    inputs: dict[str, Operand] = field(default_factory=dict)
    weights: dict[str, Operand] = field(default_factory=dict)
    state: dict[str, Operand] = field(default_factory=dict)
    outputs: dict[str, Operand] = field(default_factory=dict)


@dataclass(frozen=True)
class Kernel:
    """A function of the module. It takes its operands, then `dims`, then its result."""

    name: Any
    dims: tuple[Expr, ...]
    uses_dims: bool


@dataclass(frozen=True)
class Step:
    """`callee` is a kernel, a Relax constant, or None for a view of the one source."""

    callee: Any
    sources: tuple[Operand, ...]
    result: Operand
    in_place: bool = False


def emit_functions(builder: Any, signature: Signature, steps: Sequence[Step]) -> None:
    live = live_steps(steps, [*signature.outputs.values(), *signature.state.values()])
    every_call = [step for step in live if not step.result.is_constant]
    prepared = list(dict.fromkeys(source for step in every_call for source in step.sources if source.is_constant))

    weights = _parameters(signature.weights)
    with builder.function("prepare", list(weights.values())):
        values = _emit_steps(builder, [step for step in live if step.result.is_constant], weights, {})
        builder.emit_func_output(relax.Tuple([values[tensor] for tensor in prepared]))

    arguments = _parameters({**signature.inputs, **signature.state})
    parameters = list(arguments.values())
    bundle = relax.Var("prepared", relax.TupleType([_type(tensor) for tensor in prepared]))
    with builder.function("main", [*parameters, bundle], attrs={"num_input": len(parameters)}):
        for position, tensor in enumerate(prepared):
            arguments[tensor] = builder.emit(relax.TupleGetItem(bundle, position), "weight")
        # Variables and functions draw on one supply of names, and this function gets its own last.
        names = {out: "main_" if name == "main" else name for name, out in signature.outputs.items()}
        values = _emit_steps(builder, every_call, arguments, names)
        results = [values[tensor] for tensor in signature.outputs.values()]
        builder.emit_func_output(results[0] if len(results) == 1 else relax.Tuple(results))


def live_steps(steps: Sequence[Step], roots: Iterable[Operand]) -> list[Step]:
    needed, live = set(roots), []
    for step in reversed(steps):
        if step.result in needed:
            live.append(step)
            needed.update(step.sources)
    return live[::-1]


def _type(tensor: Operand) -> Any:
    return relax.TensorType([as_index(size) for size in tensor.shape], tensor.dtype)


def _parameters(tensors: dict[str, Operand]) -> dict[Operand, Any]:
    return {tensor: relax.Var(name, _type(tensor)) for name, tensor in tensors.items()}


def _emit_steps(
    builder: Any, steps: Sequence[Step], known: dict[Operand, Any], names: dict[Operand, str]
) -> dict[Operand, Any]:
    """Bindings go outside any dataflow block, where Relax keeps their order, as the writes in place need."""
    values = dict(known)
    for step in steps:
        arguments = [values[source] for source in step.sources]
        if isinstance(step.callee, Kernel):
            arguments += step.callee.dims
            if step.in_place:
                target = len(arguments)
                value = relax.call_tir_inplace(
                    step.callee.name, [*arguments, values[step.result]], target, _type(step.result)
                )
            else:
                value = relax.call_tir(step.callee.name, arguments, _type(step.result))
        elif step.callee is not None:
            value = step.callee
        elif str(step.sources[0].shape) == str(step.result.shape):
            values[step.result] = arguments[0]
            continue
        else:
            value = relax.op.reshape(arguments[0], [as_index(size) for size in step.result.shape])
        values[step.result] = builder.emit(value, names.get(step.result, ""))
    return values
