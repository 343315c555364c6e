"""The names that ATB's logs, profiles and dumps show for the nodes of a graph."""

from __future__ import annotations

import itertools
import re
from collections import Counter

from ...ir import Node
from ..codegen.outline import Call, Function
from .ops import Kernel


def graph_name(name: str) -> str:
    """ATB allows 128 ASCII letters, digits and underscores."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name)[:100]


def op_names(function: Function) -> dict[Node | Call, list[str]]:
    """The name of each kernel, and of each iteration of each call. No two are alike."""
    shares = Counter(step.name for step in function.body if isinstance(step, Node) and isinstance(step.op, Kernel))
    found: dict[Node | Call, list[str]] = {}
    taken: set[str] = set()
    for step in function.body:
        endings = [""]
        if isinstance(step, Call):
            stem, endings = graph_name(step.name), [f"_{index}" for index in step.iterations or ()] or endings
        elif isinstance(step.op, Kernel):
            stem = step.name + f".{step.op.label}" * (shares[step.name] > 1)
        else:
            continue
        stems = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        choices = ([each + ending for ending in endings] for each in stems)
        found[step] = next(names for names in choices if taken.isdisjoint(names))
        taken.update(found[step])
    return found
