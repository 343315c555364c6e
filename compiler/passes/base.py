"""What a pass is, and helpers that make one."""

from __future__ import annotations

from collections.abc import Callable

from ..builder import Builder, Values, rewrite
from ..ir import Graph, Node

Pass = Callable[[Graph], Graph]
"""Its `__name__` is what `graphc check --ir` calls it."""


def named(name: str, step: Pass) -> Pass:
    """Give a name to a lambda or a partial."""
    step.__name__ = name
    return step


def node_pass(replace: Callable[[Builder, Node], Values | None]) -> Pass:
    """A decorator that makes a pass of a function that replaces one node, or returns None to keep it."""
    return named(replace.__name__, lambda graph: rewrite(graph, replace))
