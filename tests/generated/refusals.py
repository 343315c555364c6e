"""conformance/refusals/TARGET.txt: the cases that a target refuses. Each new line there is a case given up."""

import functools

from conformance.cases import CASES, DTYPES

import graphc
from graphc.compiler.targets import Options, get_target


@functools.cache
def _graph(name, dtype):
    return graphc.load(CASES[name], dtype=dtype)


def _refuses(target, name, dtype):
    try:
        get_target(target).generate(_graph(name, dtype), Options())
    except graphc.UnsupportedError:
        return True
    return False


def text(target):
    refused = {name: [dtype for dtype in DTYPES if _refuses(target, name, dtype)] for name in CASES}
    return "".join(f"{name} {' '.join(dtypes)}\n" for name, dtypes in refused.items() if dtypes)
