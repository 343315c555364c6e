"""The specs of the conformance suite: each op's own cases, and the traps."""

import functools
from pathlib import Path

from conformance.traps import TRAPS

from graphc.compiler.ops import OPS
from graphc.compiler.ops.contract.cases import Rejects

DTYPES = ("float32", "float16", "bfloat16")


def specs_of(op_name, cases):
    return {f"{op_name}:{case}": case.spec(op_name) for case in cases if not isinstance(case, Rejects)}


CASES = {case: spec for name, op in OPS.items() for case, spec in specs_of(name, op.cases).items()}
CASES |= {name: trap.spec for name, trap in TRAPS.items()}


def cases_of(op_name):
    return [case for case in CASES if case.startswith(f"{op_name}:")]


def refusals_file(target):
    return Path(__file__).with_name("refusals") / f"{target}.txt"


@functools.cache
def refusals(target):
    """`CASE DTYPE` for each case that the target refuses."""
    lines = [line.split() for line in refusals_file(target).read_text().splitlines()]
    return {f"{name} {dtype}" for name, *dtypes in lines for dtype in dtypes}
