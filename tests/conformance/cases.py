"""The specs of the conformance suite: each op's own cases, and the traps."""

import functools
from pathlib import Path

from conformance.traps import TRAPS

from graphc.compiler.ops import OPS
from graphc.compiler.ops.contract.cases import Rejects

DTYPES = ("float32", "float16", "bfloat16")
CASES = {
    f"{name}:{case}": case.spec(name) for name, op in OPS.items() for case in op.cases if not isinstance(case, Rejects)
}
CASES |= {name: trap.spec for name, trap in TRAPS.items()}


def refusals_file(target):
    return Path(__file__).with_name("refusals") / f"{target}.txt"


@functools.cache
def refusals(target):
    """`CASE DTYPE` for each case that the target refuses."""
    lines = [line.split() for line in refusals_file(target).read_text().splitlines()]
    return {f"{name} {dtype}" for name, *dtypes in lines for dtype in dtypes}
