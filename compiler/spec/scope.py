"""What the names in a graph's expressions mean: its params, its dims and the iteration of a repeat."""

from __future__ import annotations

import keyword
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

from ..dims import Size
from ..dtypes import DType
from ..errors import GraphcError, suggest
from ..expressions import RESERVED, Result, as_number, as_size, evaluate
from .limits import MAX_DIMS, MAX_TEXT
from .schema import GraphForm
from .text.source import Key, Source

_HINTS = {
    "i": "; i is the round of a repeat",
    **dict.fromkeys(("yes", "no", "on", "off"), "; a boolean is true or false"),
    **dict.fromkeys(("Infinity", "infinity", "Inf"), "; infinity is written inf"),
}


class Scope:
    """Params are evaluated on first use, after overrides, so they may refer to one another in any order."""

    def __init__(
        self,
        source: Source,
        key: Key,
        form: GraphForm,
        dtype: DType,
        overrides: Mapping[str, Any],
        parent: Scope | None = None,
    ) -> None:
        self.source = source
        self.key = key
        self.dtype = dtype
        self.overrides = overrides
        self.dims: dict[str, Size] = {}
        self.dim_names: frozenset[str] = frozenset(form.dims) | (parent.dim_names if parent else frozenset())
        self.definitions = {**form.params, **overrides}
        self.parent = parent
        self._values: dict[str, Result] = {}
        self._pending: list[str] = []
        for section, names in (("params", form.params), ("dims", form.dims)):
            for name in names:
                if not _is_identifier(name):
                    message = f"'{name}' cannot be used in an expression; use letters, digits and _, and no keyword"
                    raise source.error(message, (*key, section, name), name=True)
        if len(self.dim_names) > MAX_DIMS:
            raise source.error(f"a graph may have {MAX_DIMS} dims", (*key, "dims"), name=True)
        for name in form.params.keys() & self.dim_names:
            raise source.error(f"'{name}' is both a param and a dim", (*key, "params", name), name=True)

    def check(self) -> None:
        """Evaluate every param, so that a mistake in an unused one shows too."""
        for name in self.definitions:
            self._param(name)

    def params(self) -> Iterator[str]:
        yield from self.definitions
        if self.parent is not None:
            yield from self.parent.params()

    def has(self, name: str) -> bool:
        return name in self.dim_names or self.has_param(name)

    def has_param(self, name: str) -> bool:
        return name in self.definitions or bool(self.parent and self.parent.has_param(name))

    def lookup(self, name: str) -> Result:
        if name in self._values:
            return self._values[name]
        if not self.has(name):
            if name == "lowest":  # no reserved word, so that a param or a dim may have the name
                return self.dtype.lowest
            hint = _HINTS.get(name) or suggest(name, [*self.params(), *self.dim_names])
            raise GraphcError(f"unknown param or dim '{name}'{hint}")
        if name not in self.dim_names:
            return self._param(name)
        if self._pending:
            raise GraphcError(f"a param cannot depend on '{name}', which is free at run time")
        if name not in self.dims:
            raise GraphcError(f"no input of this graph gives the dim '{name}' a size")
        return self.dims[name]

    def _param(self, name: str) -> Result:
        if self.parent and (name not in self.definitions or (name in self._pending and self.parent.has(name))):
            return self.parent.lookup(name)
        if name in self._pending:
            raise GraphcError("params depend on each other in a cycle: " + " -> ".join([*self._pending, name]))
        if name not in self._values:
            self._pending.append(name)
            try:
                self._values[name] = self._evaluate_param(name)
            finally:
                self._pending.pop()
        return self._values[name]

    def _evaluate_param(self, name: str) -> Result:
        definition = self.definitions[name]
        if isinstance(definition, dict):
            with self.source.at((*self.key, "params", name)):
                return _limited(str(definition["text"]))
        try:
            return evaluate(definition, self)
        except GraphcError as error:
            if error.span is not None:
                raise
            if name in self.overrides:
                raise GraphcError(f"in the value given for '{name}': {error.message}") from None
            hint = f" (text is written {{text: {definition}}})" if str(definition).isidentifier() else ""
            raise self.source.error(error.message + hint, (*self.key, "params", name)) from None

    def word(self, text: str) -> str:
        """The value of the text param of that name, if there is one, and else the text itself."""
        value = self.lookup(text) if text not in self.dim_names and self.has_param(text) else None
        return value if isinstance(value, str) else text

    def size(self, source: object, key: Key) -> Size:
        with self.source.at(key):
            return as_size(evaluate(source, self))

    def count(self, source: object, key: Key) -> int:
        with self.source.at(key):
            count = as_size(as_number(evaluate(source, self)))
        assert isinstance(count, int)
        return count

    def truth(self, source: object, key: Key) -> bool:
        if isinstance(source, bool):
            return source
        with self.source.at(key):
            return bool(as_number(evaluate(source, self)))

    def fill(self, template: str, key: Key, kept: str | None = None) -> str:
        """The text with each `{EXPRESSION}` replaced by its value. The name `kept` stays, in its braces."""

        def value(match: re.Match[str]) -> str:
            if match[1].strip() == kept:
                return f"{{{kept}}}"
            result = evaluate(match[1], self)
            return result if isinstance(result, str) else str(as_size(as_number(result)))

        with self.source.at(key):
            return _limited(re.sub(r"\{([^{}]*)\}", value, template))


def _limited(text: str) -> str:
    if len(text) > MAX_TEXT:
        raise GraphcError(f"a text may have {MAX_TEXT:,} characters, and this one has {len(text):,}")
    return text


def _is_identifier(name: str) -> bool:
    plain = name.isidentifier() and unicodedata.normalize("NFKC", name) == name
    return plain and not keyword.iskeyword(name) and name not in RESERVED
