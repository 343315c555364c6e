"""Asks ATB's rules whether they take one node. A large graph is only accepted if every node is."""

from graphc.compiler.errors import UnsupportedError
from graphc.compiler.ir import Declaration, Graph, Node, Value, literal
from graphc.compiler.targets.atb.lowering import Common, Lowering
from graphc.compiler.targets.atb.rules import RULES


def is_taken(style, op, operands, types, results):
    """`op` is resolved. An operand is a Tensor, a number, or an expression that gives a number."""
    declared, values = {"inputs": {}, "weights": {}, None: {}}, []
    for place, (operand, type) in enumerate(zip(operands, types, strict=True)):
        if isinstance(operand, tuple):
            values.append(Value(f"x{place}", type))
            declared[operand.section][f"x{place}"] = Declaration(values[-1])
        else:
            values.append(literal(3 if isinstance(operand, str) else operand, type.dtype))
    node = Node("y", op, tuple(values), tuple(Value(f"y{place}", type) for place, type in enumerate(results)))
    graph = Graph("probe", style.dtype, style.sizes, declared["inputs"], declared["weights"], {}, (node,), {})
    try:
        Lowering(node, set(), graph, RULES, {}, Common(style.taken_by)).add(node)
    except UnsupportedError:
        return False
    return True
