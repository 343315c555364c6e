"""Reads the text that `graph_text` writes. A node's result types may be left out, and are then inferred.

The text has no scopes, no spans and only the start of a long list, so a graph that needs those is written as a spec.
"""

import ast
import math
import re

from graphc.compiler import dims
from graphc.compiler.dtypes import DType
from graphc.compiler.ir import Declaration, Graph, Guard, Node, TensorType, Value, literal
from graphc.compiler.ops import OPS, Op
from graphc.compiler.passes.fold import stored
from graphc.compiler.targets import NAMES, get_target
from graphc.compiler.targets.atb.ops import AtRunTime

NAME = r"""(?:\w[\w.]*|'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
TYPE = r"\w+\[[^\]]*\]"
DTYPE = "|".join(DType)
OPERAND = rf"(?:(?:{DTYPE})\([^)]*\)|{NAME})"
RESULT = rf"({NAME})(?:: ({TYPE}))?(?: version of ({NAME}))?"


def parse(text):
    reader = _Reader()
    for line in text.strip().splitlines():
        for pattern, read in _FORMS:
            if found := re.fullmatch(pattern, line):
                read(reader, **found.groupdict())
                break
        else:
            raise ValueError(f"this is no line of IR text: {line}")
    return Graph(**reader.header, **reader.sections, nodes=tuple(reader.nodes), guards=tuple(reader.guards))


def _subclasses(kind):
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)


def _name(text):
    return text and (ast.literal_eval(text) if text[0] in "'\"" else text)


class _Reader:
    def __init__(self):
        for target in NAMES:  # each defines ops of its own
            get_target(target)
        self.ops = {kind.name: kind for kind in _subclasses(Op) if "name" in vars(kind)} | OPS
        self.header, self.nodes, self.guards, self.values = {}, [], [], {}
        self.sections = {name: {} for name in ("dims", "inputs", "weights", "state", "outputs", "updates")}
        self.words = {"min": dims.minimum, "max": dims.maximum, "inf": math.inf, "nan": math.nan}
        self.words["AtRunTime"] = AtRunTime
        self.words |= {dtype.value: dtype for dtype in DType}

    def graph(self, name, dtype, ranks):
        self.header = {"name": _name(name), "dtype": DType(dtype), "ranks": int(ranks or 1)}

    def dim(self, name, size):
        self.sections["dims"][name], self.words[name] = int(size), dims.symbol(name)

    def declaration(self, kind, name, type, tied_to, shard):
        name, section = _name(name), self.sections[kind if kind == "state" else f"{kind}s"]
        self.values[name] = Value(name, self._evaluate(type), name if kind == "state" else None)
        section[name] = Declaration(self.values[name], tied_to=_name(tied_to), shard=shard and int(shard))

    def constant(self, name, type, data):
        name, type = _name(name), self._evaluate(type)
        self.values[name] = Value(name, type, data=stored(self._evaluate(data), type.dtype).reshape(type.shape))

    def node(self, results, op, operands, attributes, name):
        inputs = tuple(map(self._operand, re.findall(OPERAND, operands)))
        op = self._op(op, self._evaluate(f"dict({attributes})"))
        names, types, states = zip(*re.findall(RESULT, results), strict=True)
        op, types = (op, map(self._evaluate, types)) if all(types) else op.typed([value.type for value in inputs])
        outputs = [Value(_name(n), type, _name(s) or None) for n, type, s in zip(names, types, states, strict=True)]
        self.values |= {value.name: value for value in outputs}
        self.nodes.append(Node(_name(name) or outputs[0].name, op, inputs, tuple(outputs)))

    def guard(self, size, relation, message):
        self.guards.append(Guard(self._evaluate(size), relation == "==", _name(message)))

    def result(self, kind, name, operand):
        self.sections[f"{kind}s"][_name(name)] = self._operand(operand or name)

    def _op(self, name, attributes):
        if unknown := attributes.keys() - self.ops[name].model_fields.keys():
            raise ValueError(f"{name} has no attributes {sorted(unknown)}")
        return self.ops[name].model_construct(**attributes)

    def _operand(self, text):
        if number := re.fullmatch(rf"({DTYPE})\((.*)\)", text):
            return literal(self._evaluate(number[2]), DType(number[1]), wide=True)
        return self.values[_name(text)]

    def _evaluate(self, text):
        python = re.sub(rf"\b({DTYPE})\[\]", r"\1[()]", re.sub(r"<([a-z ]+)>", r"AtRunTime('\1')", text))
        return self._value(ast.parse(python, mode="eval").body)

    def _value(self, tree):
        match tree:
            case ast.List(items) | ast.Tuple(items):
                return tuple(map(self._value, items))
            case ast.Dict(keys, items):
                return dict(zip(map(self._value, keys), map(self._value, items), strict=True))
            case ast.Subscript(dtype, sizes):
                shape = self._value(sizes)
                return TensorType(self._value(dtype), shape if isinstance(shape, tuple) else (shape,))
            case ast.Call(ast.Name(name), [], keywords):
                attributes = {keyword.arg: self._value(keyword.value) for keyword in keywords}
                return attributes if name == "dict" else self._op(name, attributes)
        return eval(ast.unparse(tree), {"__builtins__": {}}, self.words)


_FORMS = (
    (rf"graph (?P<name>{NAME}): (?P<dtype>\w+)(?: on (?P<ranks>\d+) ranks)?", _Reader.graph),
    (r"dim (?P<name>\S+) = (?P<size>\d+)", _Reader.dim),
    (
        rf"(?P<kind>input|weight|state) (?P<name>{NAME}): (?P<type>{TYPE})"
        rf"(?: tied to (?P<tied_to>{NAME}))?(?: shard (?P<shard>\d+))?",
        _Reader.declaration,
    ),
    (rf"constant (?P<name>{NAME}): (?P<type>{TYPE}) = (?P<data>.*)", _Reader.constant),
    (
        rf"  (?P<results>{RESULT}(?:, {RESULT})*) = (?P<op>\w+)\((?P<operands>(?:{OPERAND}(?:, |(?=\))))*)"
        rf"(?P<attributes>.*?)\)(?: from (?P<name>{NAME}))?",
        _Reader.node,
    ),
    (rf"guard (?P<size>[^:]*) (?P<relation>==|>=) 0: (?P<message>{NAME})", _Reader.guard),
    (rf"(?P<kind>output|update) (?P<name>{NAME})(?: = (?P<operand>{OPERAND}))?", _Reader.result),
)
