"""Reads the nodes of a graph, and expands each call in place."""

from __future__ import annotations

from .. import dims
from ..errors import GraphcError, suggest
from ..expressions import as_size, evaluate
from ..ir import Frame, TensorType, Value
from ..ops import Identity
from ..ops.contract.checks import equal_sizes
from .body import Binding, Body, Cell, current
from .callees import Callee, callee_scope, count_iterations, find_callee, length_of_iteration
from .declarations import declared_type
from .nodes import add_node, read_op, unused_name
from .schema import GraphForm, NodeForm, keys_of
from .scope import Scope
from .text.source import Key


def read_body(body: Body) -> list[Value | Cell]:
    """Declare the weights and the state, read the nodes, and return the outputs."""
    body.declare("weights")
    body.declare("state")
    for index, form in enumerate(body.form.nodes):
        key = (*body.scope.key, "nodes", index)
        if (form.op is None) == (form.call is None):
            hints = (suggest(word, ("op", "call")) for word in form.model_extra or ())
            raise body.source.error("a node has either 'op' or 'call'" + next(filter(None, hints), ""), key)
        if body.scope.truth(form.when, (*key, "when")):
            (read_op if form.op is not None else _read_call)(body, form, key)
    return [body.require(name, (*body.scope.key, "outputs", index)) for index, name in enumerate(body.form.outputs)]


def _read_call(body: Body, form: NodeForm, key: Key) -> None:
    for word in form.model_extra or ():
        hint = suggest(word, keys_of(NodeForm)) or "; the callee's params go under params"
        raise body.source.error(f"a call has no key '{word}'{hint}", (*key, word), name=True)
    callee = find_callee(body, str(form.call), (*key, "call"))
    if len(form.out) != len(callee.form.outputs):
        message = f"'{callee.name}' returns [{', '.join(callee.form.outputs)}], and out names {len(form.out)}"
        raise body.source.error(message, (*key, "out"))
    count = count_iterations(body, form, key)
    plain = {out for out in form.out if not isinstance(body.bindings.get(out), Cell)}
    for position, out in enumerate(form.out):
        if out in plain:
            body.check_new(out, (*key, "out", position))
    name = form.name or unused_name(body, "call", form.out[0] if form.out and form.out[0] in plain else callee.name)
    body.claim("call", body.prefix + name, (*key, "name"))

    results: list[Value | Cell] = []
    for iteration in range(count):
        index = None if form.repeat is None else iteration
        body.model.size.text += length_of_iteration(body, callee, form)
        scope = callee_scope(body, callee, form, index, key)
        arguments = _arguments(body, callee, scope, form, key)
        for carried, result in zip(arguments, results, strict=False):
            arguments[carried] = result, (*key, "repeat")
        prefix = f"{body.prefix}{name}." + ("" if index is None else f"{index}.")
        body.claim("round", prefix, (*key, "name"))
        final = zip(callee.form.outputs, form.out, strict=True) if iteration == count - 1 else ()
        output_names = {inner: body.full_name(outer) for inner, outer in reversed(list(final)) if outer in plain}
        passed = [(local, current(binding)) for local, (binding, _) in arguments.items()]
        local_names = {full: local for local, value in passed for full in (value.name, value.state) if full}
        local_names |= {output_names.get(inner, prefix + inner): inner for inner in callee.form.outputs}
        inner = callee.body(body, scope, Frame(name, callee.name, prefix, index, local_names), output_names)
        with body.arithmetic(f"call '{prefix[:-1]}'", key):
            _bind_inputs(body, inner, callee, arguments)
        results = read_body(inner)
    if count == 0:
        arguments = _arguments(body, callee, callee_scope(body, callee, form, 0, key), form, key)
        results = [value for value, _ in arguments.values()][: len(form.out)]

    values = [current(result) for result in results]
    for position, (out, result, value) in enumerate(zip(form.out, results, values, strict=True)):
        if isinstance(result, Value) and result.name == body.full_name(out):
            body.bind(out, result, (*key, "out", position))
        elif body.bindings.get(out) is not result:
            add_node(body, Identity(), [value], [out], None, key)


_Arguments = dict[str, tuple[Value | Cell, Key]]


def _arguments(body: Body, callee: Callee, scope: Scope, form: NodeForm, key: Key) -> _Arguments:
    """What is passed for each input of the callee that `when` keeps, in declared order."""
    key, declared = (*key, "in"), callee.form.inputs
    kept = [name for name, input in declared.items() if scope.truth(input.when, (*scope.key, "inputs", name, "when"))]
    given: dict[str, tuple[object, Key]]
    if isinstance(form.inputs, dict):
        given = {name: (passed, (*key, name)) for name, passed in form.inputs.items()}
    else:
        order = kept if len(form.inputs) == len(kept) else list(declared)
        if len(form.inputs) != len(order):
            raise body.source.error(f"'{callee.name}' takes [{', '.join(kept)}], and has {len(form.inputs)} here", key)
        given = {name: (form.inputs[position], (*key, position)) for position, name in enumerate(order)}
    for name, (passed, place) in given.items():
        if name not in declared:
            message = f"'{callee.name}' has no input '{name}'" + suggest(name, declared, list_up_to=12)
            raise body.source.error(message, place, name=True)
        if not isinstance(passed, str):
            raise body.source.error("a call takes tensors; pass a number under params", place)
    if missing := [name for name in kept if name not in given]:
        raise body.source.error(f"'{callee.name}' also needs {', '.join(missing)}", key)
    if form.repeat is not None and len(form.out) > len(kept):
        raise body.source.error(
            "with repeat, each output becomes an input of the next round, but the graph has too few inputs", key
        )
    return {name: (body.require(str(given[name][0]), given[name][1]), given[name][1]) for name in kept}


def _bind_inputs(caller: Body, body: Body, callee: Callee, arguments: _Arguments) -> None:
    scope = body.scope
    _bind_dims(scope, callee.form, {name: current(value).type for name, (value, _) in arguments.items()})
    if not callee.is_file:
        inherited = {name: size for name, size in caller.scope.dims.items() if name not in callee.form.dims}
        scope.dims = inherited | scope.dims
    for name, form in callee.form.inputs.items():
        key = (*scope.key, "inputs", name)
        binding: Binding = None
        if name in arguments:
            binding, place = arguments[name]
            value = current(binding)
            message = f"'{value.name}' is {value.type}, but the input '{name}' of '{callee.name}' is declared"
            if value.rank != len(form.shape):
                raise caller.source.error(f"{message} with {len(form.shape)} axes", place)
            type = declared_type(scope, form, key, free=True)
            with caller.source.at(place):
                if type.dtype is not value.dtype:
                    raise GraphcError(f"{message} {type}")
                for pair in zip(type.shape, value.shape, strict=True):
                    for guard in equal_sizes(*pair, name, f"{message} {type}") if pair[0] != pair[1] else ():
                        caller.guard(guard, f"call '{body.prefix[:-1]}'", place)
        body.bind(name, binding, key)


def _bind_dims(scope: Scope, form: GraphForm, types: dict[str, TensorType]) -> None:
    """Solve the callee's dims from the shapes that it is passed, one unknown at a time."""
    unknown = {name: f"?{name}" for name in scope.dim_names}
    scope.dims = {name: dims.symbol(mark) for name, mark in unknown.items()}
    equations = []
    for name, type in types.items():
        for source, actual in zip(form.inputs[name].shape, type.shape, strict=False):
            with scope.source.at((*scope.key, "inputs", name)):
                equations.append((as_size(evaluate(source, scope)), actual))
    solved: dict[str, dims.Size] = {}
    for index, mark, slope, offset in dims.solving_order([declared for declared, _ in equations]):
        solved[mark] = (equations[index][1] - dims.substitute(offset, solved)) // dims.substitute(slope, solved)
    scope.dims = {name: solved[mark] for name, mark in unknown.items() if mark in solved}
