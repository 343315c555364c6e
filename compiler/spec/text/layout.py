"""A spec as YAML, laid out as a person would: one line for each tensor and each node."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from .typos import false_syntax

_PARAMS_IN_A_LINE = 6


def as_yaml(spec: Mapping[str, Any]) -> str:
    yaml, text = YAML(pure=True), io.StringIO()
    yaml.width = 1 << 20
    yaml.indent(sequence=4, offset=2)
    yaml.representer.ignore_aliases = lambda data: True
    yaml.dump(_laid_out(_quoted(spec)), text)
    return text.getvalue()


def _quoted(value: Any) -> Any:
    """With quotes on each text that ruamel.yaml would write in a way that the loader refuses or misreads."""
    if isinstance(value, Mapping):
        return {_quoted(key): _quoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_quoted(item) for item in value]
    if not isinstance(value, str):
        return value
    unsafe = value.startswith((":", "?")) or value.count("(") > value.count(")") or not value.isprintable()
    return DoubleQuotedScalarString(value) if unsafe or false_syntax(value) else value


def _laid_out(graph: Mapping[str, Any]) -> dict[str, Any]:
    laid_out: dict[str, Any] = {}
    for key, section in graph.items():
        if key == "graphs":
            laid_out[key] = {name: _laid_out(each) for name, each in section.items()}
        elif key == "nodes":
            laid_out[key] = [_inline(node) for node in section]
        elif key in ("inputs", "weights", "state") or (key == "params" and len(section) > _PARAMS_IN_A_LINE):
            laid_out[key] = {name: _inline(each) for name, each in section.items()}
        else:
            laid_out[key] = _inline(section)
    return laid_out


def _inline(value: Any) -> Any:
    if isinstance(value, dict | list):
        value = CommentedMap(value) if isinstance(value, dict) else CommentedSeq(value)
        value.fa.set_flow_style()
    return value
