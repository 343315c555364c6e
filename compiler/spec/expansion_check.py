"""Counts what a spec's calls expand to, so that too large a model is refused without being built.

The count is never too high. It stops at a mistake, which the loader then meets in its turn.
"""

from __future__ import annotations

import re
from typing import Any

from ..errors import GraphcError
from ..ir import Frame
from .body import Body
from .callees import callee_scope, count_iterations, find_callee, length_of_iteration
from .limits import Expansion
from .schema import NodeForm
from .scope import Scope
from .text.source import Key


class _TooLarge(GraphcError):
    pass


def check_expansion(body: Body) -> None:
    try:
        _Counter().graph(body)
    except _TooLarge as error:
        raise GraphcError(error.message, error.span) from None
    except GraphcError:
        pass


class _Counter:
    """Each method gives a size, and whether that may vary with the iteration."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[Expansion, bool]] = {}

    def graph(self, body: Body) -> tuple[Expansion, bool]:
        for signature in (steady := _signature(body, None), varying := _signature(body, "i")):
            if signature in self._known:
                return self._known[signature]
        form, scope = body.form, body.scope
        size = Expansion(names=sum(tensor.when is True for tensor in (*form.weights.values(), *form.state.values())))
        varies = _reads_iteration(form.params, body.file.params, [(node.when, node.repeat) for node in form.nodes])
        for index, node in enumerate(form.nodes):
            key = (*scope.key, "nodes", index)
            if not scope.truth(node.when, (*key, "when")):
                continue
            if node.call is None:
                size.add(Expansion(nodes=1, names=1 + len(node.out)))
            else:
                varies |= self._call(body, node, key, size)
        self._known[varying if varies else steady] = size, varies
        return size, varies

    def _call(self, body: Body, form: NodeForm, key: Key, size: Expansion) -> bool:
        callee, count = find_callee(body, str(form.call), (*key, "call")), count_iterations(body, form, key)
        frame = Frame("", callee.name, "", None, {})
        varies = _reads_iteration(form.params)
        for iteration in range(count):
            scope = callee_scope(body, callee, form, None if form.repeat is None else iteration, key)
            each, inner = self.graph(callee.body(body, scope, frame, {}))
            varies |= inner
            times = 1 if varies else count
            size.add(each, times)
            size.add(Expansion(names=1, text=length_of_iteration(body, callee, form)), times)
            if message := size.excess():
                raise _TooLarge(message, body.source.span((*key, "repeat")))
            if not varies:
                break
        return varies and form.repeat is None  # a repeat has iterations of its own


def _reads_iteration(*expressions: object) -> bool:
    return bool(re.search(r"\bi\b", repr(expressions)))


def _signature(body: Body, iteration: str | None) -> str:
    """All that the graph's expansion depends on."""

    def given(scope: Scope | None) -> dict[str, Any]:
        return {name: value for name, value in scope.overrides.items() if iteration or name != "i"} if scope else {}

    return repr((id(body.form), iteration, given(body.scope), given(body.scope.parent)))
