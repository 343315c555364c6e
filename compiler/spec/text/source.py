"""Reads YAML or JSON into plain values, and remembers where each one stands."""

from __future__ import annotations

import contextlib
import json
import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml.nodes import MappingNode, ScalarNode

from ...errors import GraphcError, Span
from ...expressions import MAX_INTEGER_BITS, MAX_LENGTH
from ..limits import MAX_BYTES, excess_of_file
from .parsing import TAG, parse
from .typos import false_syntax, miscut, odd_character

Key = tuple[str | int, ...]
"""The way from the top of a spec to one value."""

_TOO_LONG = f"a whole number may have {MAX_INTEGER_BITS} bits"
_LONGEST_MESSAGE = 4000
_MODEL_SUFFIXES = (".onnx", ".pb", ".pt2")


@dataclass(eq=False)
class Source:
    label: str
    data: Any = None
    path: Path | None = None
    lines: list[str] = field(default_factory=list)
    nodes: dict[Key, tuple[Any, Any]] = field(default_factory=dict)
    """The YAML nodes of each key and its value."""
    hidden: bool = False
    """graphc made this spec for a checkpoint, so the user cannot look up a node in it."""

    @property
    def stem(self) -> str:
        """The name of a spec that gives none. A file's name may hold what a name may not, such as a line break."""
        return "".join(c if c.isprintable() else "_" for c in self.path.stem) if self.path else "model"

    def span(self, key: Key, *, name: bool = False) -> Span:
        """Where the value stands, or its name; failing that, the nearest value around it."""
        if self.hidden:
            where = "" if "nodes" in key or not key else f", at {'.'.join(map(str, key))}"
            return Span(self.label + where, key=key)
        if not self.nodes:
            return Span(self.label + "".join(f"[{part!r}]" for part in key))
        while key not in self.nodes:
            key, name = key[:-1], False
        # The parser places a value that was left out at whatever comes next.
        node = self.nodes[key][0 if name or self.nodes[key][1].value == "" else 1]
        start, end = node.start_mark, node.end_mark
        return self.span_at(start.line, start.column, end.column - start.column if end.line == start.line else None)

    def span_at(self, line: int, column: int, width: int | None = 1) -> Span:
        text = self.lines[line] if line < len(self.lines) else ""
        return Span(self.label, line + 1, column + 1, len(text) - column if width is None else width, text)

    def error(self, message: str, key: Key, *, name: bool = False) -> GraphcError:
        span = self.span(key, name=name)
        if len(message) > _LONGEST_MESSAGE:
            message = f"{message[:200]} ... {message[-200:]}"
        return GraphcError(message + odd_character(span.text), span)

    @contextlib.contextmanager
    def at(self, key: Key) -> Iterator[None]:
        """Gives this place to any error raised inside that has none."""
        try:
            yield
        except GraphcError as error:
            if error.span is not None:
                raise
            raise self.error(error.message, key) from None


def from_mapping(data: Mapping[str, Any]) -> Source:
    """One list may stand in many places of a dict, as an alias does in a file, so the same limits hold."""
    items = characters = 0

    def plain(value: Any, depth: int) -> Any:
        nonlocal items, characters
        items += 1
        characters += len(value) if isinstance(value, str) else 0
        is_array = hasattr(type(value), "tolist")
        if message := excess_of_file(
            depth, items + (math.prod(getattr(value, "shape", ())) if is_array else 0), characters
        ):
            raise GraphcError(message)
        if is_array:
            return plain(value.tolist(), depth)
        if isinstance(value, Mapping):
            return {plain(key, depth) if isinstance(key, str) else key: plain(value[key], depth + 1) for key in value}
        if isinstance(value, list | tuple):
            return [plain(item, depth + 1) for item in value]
        if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
            raise GraphcError(_TOO_LONG)
        return _text(value) if isinstance(value, str) else value

    return Source("spec", plain(data, 0))


def read(path: Path) -> Source:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise GraphcError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if len(content) > MAX_BYTES:
        raise GraphcError(f"{path} is over {MAX_BYTES >> 20} MiB, the limit for a spec; large values go in weights")
    source = Source(str(path), path=path, lines=_lines(_decode(content, path)))
    root, constructor = parse(source, is_json=path.suffix.lower() == ".json")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        source.data = _Converter(source, constructor).convert(root, root, ())
    return source


def _lines(text: str) -> list[str]:
    return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def _decode(content: bytes, path: Path) -> str:
    encoding = json.detect_encoding(content)  # YAML tells UTF-8, UTF-16 and UTF-32 apart as JSON does
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        if path.suffix.lower() in _MODEL_SUFFIXES:
            raise GraphcError(f"{path} is a model, and not a spec; `graphc import` converts it to a spec") from None
        before = _lines(error.object[: error.start].decode(encoding, "replace"))
        span = Span(str(path), len(before), len(before[-1]) + 1, text=before[-1] + "?")
        cause = "UTF-8 text (it may be GBK or Latin-1)" if "8" in encoding else f"whole {encoding.upper()} text"
        raise GraphcError(f"this is not {cause}; save the file as UTF-8", span) from None


class _Converter:
    """YAML nodes to plain values. Keys are always text, and dates are not parsed."""

    def __init__(self, source: Source, constructor: Any) -> None:
        self._source = source
        self._constructor = constructor

    def convert(self, name: Any, node: Any, key: Key) -> Any:
        self._source.nodes[key] = name, node
        if isinstance(node, ScalarNode):
            if key[-1:] != ("description",):
                self._check_punctuation(node)
            return self._scalar(node)
        if isinstance(node, MappingNode):
            return {text: self.convert(*pair, (*key, text)) for text, pair in self._entries(node).items()}
        if node.flow_style:
            self._check_commas(node.value)
        return [self.convert(item, item, (*key, index)) for index, item in enumerate(node.value)]

    def _scalar(self, node: Any) -> Any:
        kind = str(node.tag).removeprefix(TAG)
        if kind in ("str", "timestamp", "value", "merge"):
            return _text(node.value)
        if kind in ("int", "float", "bool", "null") and len(node.value) <= MAX_LENGTH:
            with contextlib.suppress(ValueError, KeyError, IndexError, OverflowError):
                value = getattr(self._constructor, f"construct_yaml_{kind}")(node)
                if kind == "int" and value.bit_length() > MAX_INTEGER_BITS:
                    raise self._error(_TOO_LONG, node)
                return value
        raise self._error(f"cannot read '{node.value[:40]}' as {kind}", node)

    def _entries(self, node: Any) -> dict[str, tuple[Any, Any]]:
        if node.flow_style:
            self._check_commas([part for pair in node.value for part in pair])
        own: dict[str, tuple[Any, Any]] = {}
        others: list[Any] | None = None
        for name, value in node.value:
            if not isinstance(name, ScalarNode):
                raise self._error("a key must be a name; quote text that starts with { or [", name)
            self._check_punctuation(name)
            if str(name.tag) == TAG + "merge":
                if others is not None:  # readers of YAML differ on which of the two wins
                    raise self._error("duplicate key '<<'; to merge several, write <<: [*first, *second]", name)
                others = [value] if isinstance(value, MappingNode | ScalarNode) else value.value
            elif (text := _text(name.value)) in own:
                raise self._error(f"duplicate key '{text}', first on line {own[text][0].start_mark.line + 1}", name)
            elif ":" in text and not name.style and value.value == "":
                raise self._error(f"a space must follow the colon in '{text}'", name)
            else:
                own[text] = name, value
        merged: dict[str, tuple[Any, Any]] = {}
        for other in reversed(others or ()):
            if not isinstance(other, MappingNode):
                raise self._error("<< merges a mapping, or a list of mappings", other)
            merged.update(self._entries(other))
        return merged | own

    def _check_punctuation(self, node: Any) -> None:
        if not node.style and (message := false_syntax(node.value)):
            raise self._error(message, node)

    def _check_commas(self, nodes: list[Any]) -> None:
        unquoted = [node for node in nodes if isinstance(node, ScalarNode) and node.value and not node.style]
        if found := miscut([node.value for node in unquoted]):
            raise self._error(found[1], unquoted[found[0]])

    def _error(self, message: str, node: Any) -> GraphcError:
        return GraphcError(message, self._source.span_at(node.start_mark.line, node.start_mark.column))


def _text(text: str) -> str:
    """Joins the two surrogates that an escape may spell a character with. One that stands alone cannot be encoded."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
