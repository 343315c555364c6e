"""Bounds what Relay fuses into one kernel.

TVM writes a fused operand out anew for each of its readers. Rounding to bfloat16 reads a value three times, so the
kernel of a few such ops in a row would take hours to compile.
"""

from __future__ import annotations

import collections

import tvm
from tvm import relay

LARGEST_REPEATED = 24
"""A value that is read more than once is stored if its formula has more ops than this."""
READS_OF_OPERAND = {"image.resize2d": 4}


def operands(expression: relay.Expr) -> list[relay.Expr]:
    if isinstance(expression, relay.Call):
        return list(expression.args)
    return list(expression.fields) if isinstance(expression, relay.Tuple) else []


def is_inlined(expression: relay.Expr) -> bool:
    return isinstance(expression, relay.Tuple) or expression.op.get_attr("TOpPattern") <= relay.op.OpPattern.INJECTIVE


def with_bounded_formulas(module: tvm.IRModule) -> tvm.IRModule:
    main = module["main"]
    expressions: list[relay.Expr] = []
    relay.analysis.post_order_visit(main.body, expressions.append)
    graph = {expression: read for expression in expressions if (read := operands(expression))}
    reads: collections.Counter[relay.Expr] = collections.Counter()
    for expression, read in graph.items():
        reads.update(read * (READS_OF_OPERAND.get(expression.op.name, 1) if isinstance(expression, relay.Call) else 1))

    sizes: collections.Counter[relay.Expr] = collections.Counter()
    changed: dict[relay.Expr, relay.Expr] = {}
    for expression, read in graph.items():
        is_call, new = isinstance(expression, relay.Call), expression
        if any(operand in changed for operand in read):
            now = [changed.get(operand, operand) for operand in read]
            new = changed[expression] = relay.Call(new.op, now, new.attrs) if is_call else relay.Tuple(now)
        size = 1 + sum(sizes[operand] for operand in read) if is_inlined(expression) else 0
        if is_call and size > LARGEST_REPEATED and reads[expression] > 1:
            changed[expression] = relay.annotation.stop_fusion(new)
        else:
            sizes[expression] = size
    return tvm.IRModule.from_expr(relay.Function(main.params, changed[main.body])) if changed else module
