"""Text to a tree of YAML nodes, each of which knows its line and column."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode
from ruamel.yaml.scanner import Scanner

from ...errors import GraphcError, Span
from ..limits import MAX_DEPTH, MAX_ITEMS, excess_of_file
from .typos import syntax_hint

TAG = "tag:yaml.org,2002:"

_QUOTED = r'"[^"\n]*"|' r"'[^'\n]*'"
_JSON_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[][{}]|[^][{},:\s]+')
_JSON_WORDS = {"true": "bool", "false": "bool", "null": "null", "NaN": "str", "Infinity": "str", "-Infinity": "str"}


class Lines(Protocol):
    lines: list[str]

    def span_at(self, line: int, column: int, width: int | None = 1) -> Span: ...


class _Mark(NamedTuple):
    line: int
    column: int


class _LocalTag(MarkedYAMLError):
    pass


class _Scanner(Scanner):
    def fetch_tag(self) -> None:
        """YAML reads `! flag` as `flag`, with a tag that says nothing."""
        if self.reader.peek(1) not in "!<":
            raise _LocalTag(problem_mark=self.reader.get_mark())
        super().fetch_tag()

    def fetch_flow_collection_start(self, *arguments: Any, **options: Any) -> None:
        """Its time grows with the square of the depth, so it stops at the limit."""
        if self.flow_level > MAX_DEPTH:
            raise RecursionError
        super().fetch_flow_collection_start(*arguments, **options)


def parse(file: Lines, *, is_json: bool) -> tuple[Any, Any]:
    """The root, which is within the limits, and the constructor that reads its numbers."""
    text, yaml = "\n".join(file.lines), YAML(typ="safe", pure=True)
    if not text.strip():
        raise GraphcError("the file is empty", file.span_at(0, 0))
    if message := excess_of_file(0, _least_items(text), 0):
        raise GraphcError(message, file.span_at(0, 0))
    try:
        root = _json_tree(file, text) if is_json else _yaml_tree(file, yaml)
    except RecursionError:
        raise GraphcError(f"the spec is nested more than {MAX_DEPTH} deep", file.span_at(0, 0)) from None
    _measure(file, root, 0, {})
    return root, yaml.constructor


def _least_items(text: str) -> int:
    """Counted by their separators, since parsing a million items takes a minute."""
    if len(text) <= MAX_ITEMS:
        return 0
    bare = re.sub(rf"{_QUOTED}|#.*", "", text)
    pairs, dashes = sum(map(bare.count, (": ", ":\t", ":\n"))), len(re.findall(r"(?m)^ *-\s", bare))
    return pairs + dashes + max(pairs, sum(map(bare.count, ",[{")))  # a pair is two items


def _measure(file: Lines, node: Any, depth: int, known: dict[int, tuple[int, int, int]]) -> tuple[int, int, int]:
    """The height, the items and the characters of a node. An alias is measured once, however often it stands."""
    if isinstance(node, ScalarNode):
        return 0, 1, len(node.value)
    if id(node) not in known and depth <= MAX_DEPTH:
        known[id(node)] = MAX_DEPTH + 1, 0, 0  # what it finds if it holds itself
        children = [part for pair in node.value for part in pair] if isinstance(node, MappingNode) else node.value
        heights, items, characters = zip(
            (-1, 1, 0), *(_measure(file, c, depth + 1, known) for c in children), strict=True
        )
        known[id(node)] = max(heights) + 1, sum(items), sum(characters)
    height, count, length = known.get(id(node), (0, 0, 0))
    if message := excess_of_file(depth + height, count, length):
        raise GraphcError(message, file.span_at(node.start_mark.line, node.start_mark.column))
    return height, count, length


def _yaml_tree(file: Lines, yaml: YAML) -> Any:
    text, yaml.Scanner = _with_plain_spaces(file.lines), _Scanner
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            root = yaml.compose(text)
    except _LocalTag as error:
        span = file.span_at(error.problem_mark.line, error.problem_mark.column)
        raise GraphcError("! starts a YAML tag, and a spec defines none; to negate, write not", span) from None
    except MarkedYAMLError as error:
        raise _yaml_error(file, error) from None
    except (YAMLError, ValueError, AssertionError, OverflowError) as error:
        before = text[: getattr(error, "position", 0)].split("\n")
        span = file.span_at(len(before) - 1, len(before[-1]))
        raise GraphcError(f"this is not valid YAML: {str(error).partition(chr(10))[0]}", span) from None
    if root is None:
        raise GraphcError("the file holds nothing but comments", file.span_at(0, 0))
    return root


def _with_plain_spaces(lines: Sequence[str]) -> str:
    """In YAML 1.2 a tab may separate though not indent, and only LF and CR end a line. ruamel.yaml differs."""

    def spaced(line: str) -> str:
        content = line.lstrip(" \t")
        indent = line[: len(line) - len(content)]
        content = re.sub(f"({_QUOTED})|\t", lambda match: match[1] or " ", content)
        return (" " * len(indent) if content[:1] in ("", "#") else indent) + content

    return re.sub("[\x85\u2028\u2029]", " ", "\n".join(spaced(line) if "\t" in line else line for line in lines))


def _yaml_error(file: Lines, error: MarkedYAMLError) -> GraphcError:
    """The parser may stumble some lines after the slip, which is then where the broken part began."""
    found, began = error.problem_mark or error.context_mark, error.context_mark or error.problem_mark
    spans = [file.span_at(mark.line, mark.column) for mark in (found, began)]
    if str(error.context).endswith("simple key"):
        spans.reverse()
    elif error.context is None and found.line:  # an unquoted text ran on from the line above
        spans.append(file.span_at(found.line - 1, 0, None))
    span = next((span for span in spans if syntax_hint(span.text)), spans[0])
    opened = f" ({error.context}, from line {began.line + 1})" if error.context_mark else ""
    problem = str(error.problem).removeprefix("but ")
    return GraphcError(f"this is not valid YAML: {problem}{opened}{syntax_hint(span.text)}", span)


def _json_tree(file: Lines, text: str) -> Any:
    """The json module judges the text, but gives neither places nor duplicate keys."""
    try:
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        span = file.span_at(error.lineno - 1, error.colno - 1)
        dangling = text[: error.pos].rstrip().endswith(",") and text[error.pos : error.pos + 1] in ("]", "}")
        hint = "; leave out the comma after the last item" if dangling else syntax_hint(span.text)
        raise GraphcError(f"this is not valid JSON: {error.msg}{hint}", span) from None
    opened: list[Any] = [SequenceNode(TAG + "seq", [])]
    for number, line in enumerate(file.lines):
        for match in _JSON_TOKEN.finditer(line):
            token, start, end = match[0], _Mark(number, match.start()), _Mark(number, match.end())
            if token in "[{":
                opened.append((SequenceNode if token == "[" else MappingNode)(TAG, [], start, end))
                continue
            if token in "]}":
                node = opened.pop()
                node.end_mark = end
                if token == "}":
                    node.value = list(zip(node.value[::2], node.value[1::2], strict=True))
            elif token[0] == '"':
                node = ScalarNode(TAG + "str", json.loads(token), start, end, '"')
            else:
                kind = _JSON_WORDS.get(token) or ("int" if token.lstrip("-").isdecimal() else "float")
                node = ScalarNode(TAG + kind, token, start, end)
            opened[-1].value.append(node)
    return opened[0].value[0]
