"""Makes a failing case smaller by editing its spec. An edit stays if the case still fails in the same way."""

import copy
import time

import graphc
from graphc.compiler import dims

_DECLARED = ("inputs", "weights", "state")


def shrunk(case, fails, seconds):
    """The smallest case that is found in that time for which `fails` holds."""
    deadline, before = time.monotonic() + seconds, None
    while case != before:
        before = case
        for edits in (_fewer_outputs, _fewer_nodes, _bypassed_nodes, _fewer_rounds, _smaller_sizes):
            place = 0
            while spec := next((each for n, each in enumerate(edits(case.spec)) if n == place), None):
                if time.monotonic() > deadline:
                    return case
                smaller = case._replace(spec=_tidied(spec()))
                if smaller != case and _loads(smaller.spec) and fails(smaller):
                    case = smaller
                else:
                    place += 1
    return case


def _loads(spec):
    try:
        return graphc.load(spec)
    except graphc.GraphcError:
        return None


def _bodies(spec):
    return [spec, *spec.get("graphs", {}).values()]


def _runs(count):
    """Slices of a list: the whole, its halves, its quarters and so on."""
    length = count
    while length:
        yield from (slice(start, start + length) for start in range(0, count, length))
        length = 0 if length == 1 else (length + 1) // 2


def _edit(spec, index, change, *arguments):
    """A function that gives a copy of the spec in which one body is changed."""

    def edited():
        new = copy.deepcopy(spec)
        change(new, _bodies(new)[index], *arguments)
        return new

    return edited


def _fewer_outputs(spec):
    def drop(new, body, run):
        kept = [place for place in range(len(body["outputs"])) if not run.start <= place < run.stop]
        body["outputs"] = [body["outputs"][place] for place in kept]
        for node in (node for each in _bodies(new) for node in each["nodes"] if "call" in node):
            if new["graphs"][node["call"]] is body:
                node["out"] = [node["out"][place] for place in kept]

    for index, body in enumerate(_bodies(spec)):
        yield from (_edit(spec, index, drop, run) for run in _runs(len(body["outputs"])))


def _fewer_nodes(spec):
    """New tensors stand for the results of dropped nodes. In the outermost graph, their operands become outputs."""

    def drop(new, body, index, run):
        dropped, types = body["nodes"][run], _types(spec, index)
        del body["nodes"][run]
        declared = {name for key in _DECLARED for name in body.get(key, ())}
        gone = [name for node in dropped for name in node["out"] if name in types and name not in declared]
        for name in gone:
            shape = [str(size) if dims.symbols(size) else size for size in types[name].shape]
            section = body.setdefault("weights" if index else "inputs", {})  # a callee's inputs are its callers' work
            section[name] = {"shape": shape, "dtype": types[name].dtype.value}
        if body is new:
            read = [name for node in dropped for name in node["in"] if name in types and name not in declared]
            new["outputs"] = [name for name in dict.fromkeys([*new["outputs"], *read]) if name not in gone]

    for index, body in enumerate(_bodies(spec)):
        yield from (_edit(spec, index, drop, index, run) for run in _runs(len(body["nodes"])))


def _types(spec, index):
    """Of the tensors that one body computes, by its own names for them."""
    nodes = graphc.load(spec).nodes
    if not index:
        return {value.name: value.type for node in nodes for value in node.outputs}
    callee = list(spec["graphs"])[index - 1]
    found = ((f, value) for node in nodes for f in node.scope if f.callee == callee for value in node.outputs)
    return {f.local_names.get(value.name, value.name.removeprefix(f.prefix)): value.type for f, value in found}


def _bypassed_nodes(spec):
    """The readers of a node read one of its operands instead."""

    def bypass(_, body, place, operand):
        (result,) = body["nodes"].pop(place)["out"]
        for names in (body["outputs"], *(node["in"] for node in body["nodes"][place:])):
            names[:] = [operand if name == result else name for name in names]

    for index, body in enumerate(_bodies(spec)):
        for place, node in enumerate(body["nodes"]):
            operands = [each for each in node["in"][:2] if isinstance(each, str) and len(node["out"]) == 1]
            yield from (_edit(spec, index, bypass, place, operand) for operand in operands)


def _fewer_rounds(spec):
    def repeat(_, body, place, rounds):
        body["nodes"][place]["repeat"] = rounds

    for index, body in enumerate(_bodies(spec)):
        for place, node in enumerate(body["nodes"]):
            if (rounds := node.get("repeat", 0)) > 1:
                yield from (_edit(spec, index, repeat, place, fewer) for fewer in (rounds // 2, rounds - 1))


def _smaller_sizes(spec):
    """One size is replaced in every declared shape."""

    def shapes(spec):
        return [each["shape"] for body in _bodies(spec) for key in _DECLARED for each in body.get(key, {}).values()]

    def replace(new, _, old, size):
        for shape in shapes(new):
            shape[:] = [size if each == old else each for each in shape]

    for old in dict.fromkeys(size for shape in shapes(spec) for size in shape):
        yield from (_edit(spec, 0, replace, old, size) for size in (1, 2, 16) if isinstance(old, str) or size < old)


def _tidied(spec):
    """Without the nodes, declarations, callees and dims that nothing uses."""
    state = {name for body in _bodies(spec) for name in body.get("state", ())}
    for body in _bodies(spec):
        needed, nodes = set(body["outputs"]), []
        written = state | set(body.get("inputs", ()))
        for node in reversed(body["nodes"]):
            if "call" in node or not (needed | written).isdisjoint(node["out"]):
                nodes.append(node)
                needed.update(node["in"], node["out"])
        body["nodes"] = nodes[::-1]
        for key in _DECLARED[body is not spec :]:
            _keep(body, key, needed)
    _keep(spec, "graphs", _called(spec, spec))
    for name, callee in spec.get("graphs", {}).items():  # a callee comes before its callers
        _drop_unused_inputs(spec, name, callee)
    _drop_unused_dims(spec)
    return spec


def _called(spec, body):
    own = {node["call"] for node in body["nodes"] if "call" in node}
    return own.union(*(_called(spec, spec["graphs"][name]) for name in own))


def _drop_unused_inputs(spec, name, callee):
    """The first inputs stay, since a repeat carries its outputs into them."""
    used = {*list(callee["inputs"])[: len(callee["outputs"])], *callee["outputs"]}
    used.update(each for node in callee["nodes"] for each in (*node["in"], *node["out"]))
    for node in (node for body in _bodies(spec) for node in body["nodes"] if node.get("call") == name):
        node["in"] = [argument for argument, own in zip(node["in"], callee["inputs"], strict=True) if own in used]
    callee["inputs"] = {own: entry for own, entry in callee["inputs"].items() if own in used}
    _drop_unused_dims(callee)


def _drop_unused_dims(body):
    sizes = [size for each in body.get("inputs", {}).values() for size in each["shape"] if isinstance(size, str)]
    _keep(body, "dims", {name for name in body.get("dims", ()) if any(name in size for size in sizes)})


def _keep(body, key, names):
    body[key] = {name: entry for name, entry in body.get(key, {}).items() if name in names}
    if not body[key]:
        del body[key]
