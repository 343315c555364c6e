"""Reads a node that applies an op: its attributes, its operands and the types of its outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pydantic import ValidationError

from ..dtypes import F64, DType, Scalar
from ..errors import GraphcError, suggest
from ..expressions import as_number, evaluate
from ..ir import Node, TensorType, Value, literal
from ..ops import OPS, Constant, Op
from ..ops.contract.checks import OperandError
from .body import Body, Cell, current
from .limits import excess_of_rank
from .schema import NodeForm, explain
from .text.source import Key


def read_op(body: Body, form: NodeForm, key: Key) -> None:
    assert form.op is not None
    if form.op not in OPS:
        hint = "; to use that graph, write call" if form.op in body.file.graphs else suggest(form.op, OPS)
        raise body.source.error(f"unknown op '{form.op}'{hint}", (*key, "op"))
    for word in ("repeat", "params"):
        if word in form.model_fields_set:
            raise body.source.error(f"'{word}' goes on a call, not on an op", (*key, word), name=True)
    op = _attributes(body, OPS[form.op], form, key)
    add_node(body, op, _operands(body, op, form, key), form.out, form.name, key)


def _attributes(body: Body, kind: type[Op], form: NodeForm, key: Key) -> Op:
    given = dict(form.model_extra or {})
    known = [name for name in kind.model_fields if name not in kind.internal]
    for name in given:
        if name not in known:
            hint = suggest(name, [*known, "in", "out", "name", "when"]) or f"; it has {', '.join(known) or 'none'}"
            if near := [other for other in known if name.startswith(other) or _SYNONYMS.get(name) == other]:
                hint = f"; did you mean '{near[0]}'?"
            raise body.source.error(f"{kind.name} has no attribute '{name}'{hint}", (*key, name), name=True)
    if not form.out:
        raise body.source.error("the key 'out' is missing", key)
    if isinstance(shape := given.get("shape"), list) and (message := excess_of_rank(len(shape))):
        raise body.source.error(message, (*key, "shape"))
    if "parts" in kind.internal:
        given["parts"] = len(form.out)
    try:
        return kind.model_validate(given, context=body.scope)
    except ValidationError as error:
        raise explain(error, body.source, key, known, "attribute") from None


_SYNONYMS = {"dim": "axis", "dims": "axes", "dtype": "to", "is_causal": "causal", "end": "stop"}


def _operands(body: Body, op: Op, form: NodeForm, key: Key) -> list[Value]:
    key = (*key, "in")
    if isinstance(form.inputs, dict):
        raise body.source.error("an op takes a list; only a call takes a mapping", key)
    names, count = op.operands, len(form.inputs)
    required = sum(not name.endswith("?") for name in names)
    variadic = bool(names) and names[-1].endswith("...")
    if count < required or (count > len(names) and not variadic):
        raise body.source.error(f"{op.name} takes [{', '.join(names)}], and has {count} here", key)
    operands: list[Value | Scalar] = []
    for position, source in enumerate(form.inputs):
        place = (*key, position)
        if op.takes_numbers and source not in body.bindings:
            operands.append(_number(body, source, place))
        elif not isinstance(source, str):
            raise body.source.error(
                f"{op.name} takes tensors; turn this number into a tensor with a constant node", place
            )
        elif body.find(source, place) is not None or (position < required and not variadic):
            operands.append(current(body.require(source, place)))
    if len(operands) < required:
        raise body.source.error("`when` drops every operand", key)
    conditions = int(names[:1] == ("cond",))
    tensors = [operand for operand in operands[conditions:] if isinstance(operand, Value)]
    values = []
    for position, operand in enumerate(operands):
        with body.source.at((*key, position)):
            dtype = tensors[0].dtype if tensors else body.scope.dtype
            values.append(operand if isinstance(operand, Value) else _literal(body, op, operand, dtype))
    return values


def _literal(body: Body, op: Op, number: Scalar, dtype: DType) -> Value:
    if body.model.dtypes_may_change and dtype.is_float and abs(number) > dtype.largest:
        return replace(literal(number, F64), type=TensorType(dtype, ()))
    return op.number(number, dtype)


def _typed(body: Body, op: Op, operands: Sequence[TensorType]) -> tuple[Op, tuple[TensorType, ...]]:
    if body.model.dtypes_may_change and isinstance(op, Constant):
        return op, (op.infer(),)
    return op.typed(operands)


def _number(body: Body, source: object, key: Key) -> Scalar:
    with body.source.at(key):
        try:
            return as_number(evaluate(source, body.scope))
        except GraphcError:
            meant_as_name = isinstance(source, str) and not set(source) & set(" +*/()")
            if not meant_as_name or body.scope.has(str(source)):
                raise
            a_tensor = suggest(source, body.bindings) or any(source in node.out for node in body.form.nodes)
            if not a_tensor and (hint := suggest(source, body.scope.params())):
                raise GraphcError(f"unknown tensor or param '{source}'{hint}") from None
            body.find(str(source), key)
            raise


def add_node(body: Body, op: Op, inputs: Sequence[Value], outs: Sequence[str], name: str | None, key: Key) -> None:
    """Type the node, name it and its outputs, and add it to the model."""
    if name is None:
        name = unused_name(body, "node", op.name if isinstance(body.bindings.get(outs[0]), Cell) else outs[0])
    full_name = body.prefix + name
    subject = f"{op.name} '{full_name}'"
    written, input_types = op, [value.type for value in inputs]
    with body.arithmetic(subject, key):
        try:
            op, types = _typed(body, op, input_types)
            guards = list(op.guards(*input_types))
        except GraphcError as error:
            raise body.source.error(f"{subject}: {error.message}", _blamed(op, error, key)) from None
    if len(types) != len(outs):
        raise body.source.error(f"{subject} has {len(types)} output(s), and out names {len(outs)}", (*key, "out"))
    outputs = []
    for position, (out, type) in enumerate(zip(outs, types, strict=True)):
        place = (*key, "out", position)
        body.require_elements(type, subject, key)
        if isinstance(cell := body.bindings.get(out), Cell):
            if type != cell.value.type:
                raise body.source.error(f"{subject} gives {type}, but the state '{out}' is {cell.value.type}", place)
            value = cell.value = Value(f"{full_name}.{out}", type, state=cell.value.state)
        else:
            value = Value(body.full_name(out), type)
            body.bind(out, value, place)
        body.claim("tensor", value.name, place)
        outputs.append(value)
    for guard in guards:
        body.guard(guard, subject, key)
    body.claim("node", full_name, (*key, "name"))
    span = body.source.span(key)
    body.model.nodes.append(Node(full_name, op, tuple(inputs), tuple(outputs), body.frames, span, written=written))


def unused_name(body: Body, kind: str, wanted: str) -> str:
    name, count = wanted, body.suffixes.get((kind, wanted), 1)
    while (kind, body.prefix + name) in body.model.names:
        count += 1
        name = f"{wanted}_{count}"
    body.suffixes[kind, wanted] = count
    return name


def _blamed(op: Op, error: GraphcError, key: Key) -> Key:
    """The operand or the attribute that an op complains of."""
    about = error.about if isinstance(error, OperandError) else ""
    operands = [name.rstrip("?") for name in op.operands]
    if about in operands:
        return (*key, "in", operands.index(about))
    if about.startswith("operand "):
        return (*key, "in", int(about.split()[1]) - 1)
    return (*key, about) if about else key
