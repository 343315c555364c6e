"""Writes a set of nodes as one short pattern. It takes in more nodes where that saves many words."""

from __future__ import annotations

import re
import string
from collections.abc import Callable, Collection, Iterator, Sequence

from ...compiler.ir import Node
from ...compiler.passes.node_patterns import escaped, joined

MOST = 3 / 4
"""From this share of a call's nodes, or of a repeat's rounds, the pattern takes all. That also keeps a loop whole."""
FEW = 8
"""Of a call with no more nodes than this, only those that are wanted are named."""
Words = tuple[str, ...]
"""The parts of a name between its dots."""


def in_every_round(node: Node) -> str:
    """What the node has in common with its likes in the other rounds."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", node.name)


def pattern_of(wanted: Collection[Node], nodes: Sequence[Node], may_add: Callable[[Node], bool]) -> str:
    """It matches all that are `wanted`, and few of the other `nodes`."""
    under: dict[Words, list[Node]] = {}
    for node in nodes:
        for call in _calls(node):
            under.setdefault(call, []).append(node)
    whole = set()
    for call, members in under.items():
        others = [node for node in members if node not in wanted]
        spare = (1 - MOST) * len(members) if len(members) > FEW else 0
        if len(members) > 1 and len(others) <= spare and all(map(may_add, others)):
            whole.add(call)
    parts = [next((c for c in _calls(n) if c in whole), _words(n)) for n in nodes if n in wanted]
    for place in reversed(range(1, max(map(len, parts)))):
        parts = list(_over_rounds(list(dict.fromkeys(parts)), place, under))
    return joined(dict.fromkeys(".".join(words) or "*" for words in parts))


def _words(node: Node) -> Words:
    return tuple(escaped(node.name).split("."))


def _calls(node: Node) -> list[Words]:
    """Each start of its name, from the empty one to the whole."""
    words = _words(node)
    return [words[:count] for count in range(len(words) + 1)]


def _over_rounds(parts: Sequence[Words], place: int, known: Collection[Words]) -> Iterator[Words]:
    """Join the parts that differ only in the number at that place."""
    alike: dict[tuple[Words, Words | None], list[str]] = {}
    for words in parts:
        if place < len(words) and words[place].isascii() and words[place].isdecimal():
            alike.setdefault((words[:place], words[place + 1 :]), []).append(words[place])
        else:
            alike[words, None] = []
    for (before, after), numbers in alike.items():
        if after is None:
            yield before
            continue
        rounds = sum(len(words) == place + 1 and words[:place] == before for words in known)
        yield from ((*before, word, *after) for word in _spelled(numbers, rounds))


def _spelled(numbers: Sequence[str], rounds: int) -> Sequence[str]:
    """Those numbers out of so many rounds, as `*`, as in `1[2-5]`, or one by one."""
    if len(numbers) >= MOST * rounds:
        return ["*"]
    if len(numbers) <= 2:
        return numbers
    if len({number[:-1] for number in numbers}) > 1:
        return ["*"]
    digits = "".join(sorted(number[-1] for number in numbers))
    run = f"{digits[0]}-{digits[-1]}" if digits in string.digits else digits
    return [f"{numbers[0][:-1]}[{run}]"]
