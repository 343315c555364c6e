"""The patterns with which `--nodes` and `--precision` name nodes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from ..errors import GraphcError, suggest
from ..ir import Graph, Node

_SEPARATOR = re.compile(r",(?![^\[]*\])")
"""A comma that is not between square brackets."""


def matching_nodes(graph: Graph, pattern: str) -> list[Node]:
    """The nodes that shell-style patterns name, with commas between them. A call's name stands for all in it."""
    is_a_name = any(_is_within(node.name, pattern) for node in graph.nodes)
    chosen: set[Node] = set()
    for part in [pattern] if is_a_name else map(str.strip, _SEPARATOR.split(pattern)):
        found = [node for node in graph.nodes if _matches(node.name, part)]
        if not found:
            raise GraphcError(f"no node of {graph.name} matches '{part}'" + _hint(graph, part))
        chosen.update(found)
    return [node for node in graph.nodes if node in chosen]


def escaped(name: str) -> str:
    """A pattern in which no character of the name has a special meaning."""
    return re.sub(r"[*?\[,]|^\s|\s$|^-", r"[\g<0>]", name)


def joined(patterns: Iterable[str]) -> str:
    return ",".join(patterns)


def _is_within(name: str, call: str) -> bool:
    return f"{name}.".startswith(f"{call}.")


def _matches(name: str, pattern: str) -> bool:
    return _is_within(name, pattern) or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _hint(graph: Graph, pattern: str) -> str:
    for node in graph.nodes:
        if names := [value.name for value in node.outputs if _matches(value.name, pattern)]:
            return f"; '{names[0]}' is a tensor, which the node '{node.name}' writes"
    calls = {f"{frame.prefix}*" for node in graph.nodes for frame in node.scope}
    return suggest(pattern, [*sorted(calls, reverse=True), *(node.name for node in graph.nodes)], list_up_to=8)
