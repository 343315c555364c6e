"""What torch took for granted of the free dims. A branch on a size is traced one way, and the spec always goes so."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from ... import dims
from ...dims import Size
from ...errors import GraphcError
from ...expressions import evaluate
from ...ir import Value

_SIZE_OF_AN_INPUT = re.compile(r"L((?:\[[^]]+\]|\.\w+)+?)\.size\(\)\[(\d+)\]")
_STEPS_UP = (*range(1, 65), *(2**power + 1 for power in range(7, 20)))


def assumptions(
    program: torch.export.ExportedProgram,
    symbols: Mapping[Any, Size],
    inputs: Mapping[str, Value],
    samples: Mapping[str, int],
) -> list[str]:
    """The note, if one is due. `symbols` has the dim of each of torch's symbols, and `inputs` go by torch's names."""
    limits, largest = [], {}
    for symbol, dim in symbols.items():
        if (allowed := program.range_constraints.get(symbol)) is None:
            continue
        if allowed.lower > 2:
            limits.append(f"{dim} >= {allowed.lower}")
        if math.isfinite(float(allowed.upper)):
            limits.append(f"{dim} <= {allowed.upper}")
            largest[str(dim)] = int(allowed.upper)
    guards = (_in_dims(guard, inputs) for guard in getattr(program, "_guards_code", ()))
    limits += [guard for guard in dict.fromkeys(guards) if _can_fail(guard, samples, largest)]
    return (
        [f"torch traced the model for {' and '.join(limits)}; at other sizes the spec may differ from the model."]
        if limits
        else []
    )


def _in_dims(guard: str, inputs: Mapping[str, Value]) -> str:
    """torch writes a size as `L['batch']['ids'].size()[1]`, and calls that input `batch_ids`."""

    def size(match: re.Match[str]) -> str:
        words = re.findall(r"\w+", match[1].lower())
        value = inputs.get("_".join(words)) or inputs.get("_".join(words[1:]))  # the second is in **kwargs
        if value is None:
            return match[0]
        text = dims.render(value.shape[int(match[2])])
        return text if re.fullmatch(r"\w+", text) else f"({text})"

    guard = _SIZE_OF_AN_INPUT.sub(size, guard).replace("math.", "")
    return f"({guard})" if " or " in guard else guard


def _can_fail(guard: str, samples: Mapping[str, int], largest: Mapping[str, int]) -> bool:
    """At a larger size of one dim. Smaller ones are not tried: most guards only say that some size is not 0 or 1."""
    larger = (
        {**samples, name: samples[name] + step}
        for name in samples.keys() & set(re.findall(r"\w+", guard))
        for step in _STEPS_UP
        if samples[name] + step <= largest.get(name, math.inf)
    )
    try:
        return not all(evaluate(guard, SimpleNamespace(lookup=sizes.__getitem__)) for sizes in larger)
    except (GraphcError, KeyError):  # it is no expression, or names what is no dim
        return True
