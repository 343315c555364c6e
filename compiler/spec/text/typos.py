"""The slips of typing and pasting that a parser's own message does not name."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

_LOOKALIKES = "\u3010\u3011\u3001\u3002\u2018\u2019\u201c\u201d\u2013\u2014\u2212\u00d7\u00f7"
_LONGEST = 2000
_SYNTAX = {
    r"^ *\t": "indent with spaces, not tabs",
    r"^\s*```": "leave out the ``` lines around a pasted spec",
    r"^\s*(//|/\*)": "a comment starts with # in YAML, and JSON has none",
    r"^---": "a spec is one document, so leave out this ---",
    r"""\bfrom: \[?[^\s"',]*\{""": "quote text that holds { or }",
}
_FALSE_SYNTAX = re.compile(
    "[\uff02\uff03\uff07\uff0c\uff0e\uff1a\uff3b\uff3d\uff5b\uff5d\u3001\u3002\u3010\u3011\u2018\u2019\u201c\u201d]"
)
"""What an input method or a word processor makes of quotes, commas, colons, dots, brackets and #."""


def odd_character(line: str) -> str:
    """A clause on the first character of the line that only looks like ASCII, or cannot be seen."""
    for character in line[:_LONGEST].partition("#")[0]:
        if character.isascii():
            continue
        if character != "\u3000" and not character.isprintable():
            return f" (the line holds the invisible U+{ord(character):04X}; retype it)"
        if "\uff01" <= character <= "\uff5e" or character in f"\u3000{_LOOKALIKES}":
            return f" (the line holds {_named(character)}; type it in ASCII)"
    return ""


def false_syntax(unquoted: str) -> str | None:
    """Why the text may not be what was meant: it holds punctuation that YAML does not take for any."""
    found = _FALSE_SYNTAX.search(unquoted)
    return found and f"{_named(found[0])} would be part of the text; type it in ASCII, or quote the text"


def _named(character: str) -> str:
    return f"the {'full-width' if unicodedata.east_asian_width(character) in 'FW' else 'typographic'} '{character}'"


def syntax_hint(line: str) -> str:
    """A clause on why the line may have failed to parse."""
    hints = (f"; {hint}" for pattern, hint in _SYNTAX.items() if re.search(pattern, line[:_LONGEST]))
    return next(hints, "") or odd_character(line)


def miscut(texts: Sequence[str]) -> tuple[int, str] | None:
    """Of the unquoted texts in one [...] or {...}, the first that a comma ends wrongly, and why."""
    for index, text in enumerate(texts):
        if text.count("(") > text.count(")") and re.search(r"\b(min|max|log)\s*\(", text):
            for following in texts[index + 1 : index + 100]:
                text += f", {following}"
                if text.count("(") <= text.count(")"):
                    return index, f'inside [...] or {{...}}, quote an expression that holds a comma: "{text[:200]}"'
    return None
