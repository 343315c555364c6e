"""docs/support.md, from the targets' rule tables and the lists of the cases that those rules refuse."""

from conformance.cases import CASES, DTYPES, cases_of, refusals
from support import ROOT

import graphc
from graphc.compiler.dtypes import BOOL
from graphc.compiler.ops import OPS
from graphc.compiler.targets import NAMES, get_target

PAGE = ROOT / "docs" / "support.md"
WORDS = dict(zip(DTYPES, ("f32", "f16", "bf16"), strict=True))
INTRODUCTION = """\
# Ops by target and dtype

Each cell lists the dtypes in which the target takes the op. The tests hold every entry to the golden's values.

| Mark | Meaning |
|---|---|
| f32, f16, bf16 | float32, float16, bfloat16 |
| int, bool | integers and booleans, for the ops that are tested on them |
| (f16) | some shapes or attributes are refused; `graphc check SPEC --target T` names the node and the way out |
| † | the target has no rule of its own for the op, and builds it from others |
| no | refused |

This page is generated. To rewrite it: `make generated`.
"""


def columns(name):
    """What a case is evidence for: each float dtype if it follows the default, and else integers or bool."""
    single, half = (graphc.load(CASES[name], dtype=dtype).nodes[0] for dtype in DTYPES[:2])
    dtypes = [[value.dtype for value in (*node.inputs, *node.outputs)] for node in (single, half)]
    if dtypes[0] != dtypes[1]:
        return {word: f"{name} {dtype}" for dtype, word in WORDS.items()}
    if set(dtypes[0]) == {BOOL}:
        return {"bool": f"{name} {DTYPES[0]}"}
    return {"int": f"{name} {DTYPES[0]}"} if any(dtype.is_integer for dtype in dtypes[0]) else {}


def cell(target, op, evidence):
    words = []
    for word in (*WORDS.values(), "int", "bool"):
        taken = [case[word] not in refusals(target) for case in evidence if word in case]
        if any(taken):
            words.append(word if all(taken) else f"({word})")
    if not words:
        return "no"
    return " ".join(words) + ("" if op in get_target(target).rules else " †")


def text():
    rows = [["Op", *NAMES], ["---"] * (len(NAMES) + 1)]
    for name, op in sorted(OPS.items()):
        evidence = [columns(case) for case in cases_of(name)]
        assert any(evidence), f"{name} needs a Case in the default dtype, in integers or in bool"
        rows.append([f"`{name}`", *(cell(target, op, evidence) for target in NAMES)])
    return INTRODUCTION + "\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)
