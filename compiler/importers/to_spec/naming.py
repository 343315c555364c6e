"""Names for a spec's tensors, from the module paths and the keys of the source."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ...ir import Node

_LONGEST = 120
_MADE_UP = re.compile(r"onnx::.*|/.*|[\W\d_]*|(_?v|val|t|const|constant|tmp|permute|transpose)_+\d+", re.IGNORECASE)


class Names:
    """Hands out each name once."""

    def __init__(self, taken: Iterable[str], is_free: Callable[[str], bool] = lambda name: True) -> None:
        self.taken, self._is_free = set(taken), is_free

    def __call__(self, wanted: str, suits: Callable[[str], bool] = lambda name: True) -> str:
        stem = re.sub(r"[^\w.]+", "_", wanted.replace("/", ".")).strip(".")[-_LONGEST:] or "tensor"
        name, count = stem, 1
        while name in self.taken or not self._is_free(name) or not suits(name):
            count += 1
            name = f"{stem}_{count}"
        self.taken.add(name)
        return name


def output_names(nodes: Sequence[Node], paths: Sequence[str], inputs: Mapping[str, str]) -> list[str]:
    """A module that is one node gives it its name. Other nodes are named for their op, within their module.

    What only rearranges an input, or the result of a module within its own, is named after that.
    """
    counts = Counter(path for node, path in zip(nodes, paths, strict=True) if not _rearranges(node))
    parents = {path[: dot.start()] for path in paths for dot in re.finditer(r"\.", path)}
    names, stems = [], dict(inputs)
    for node, path in zip(nodes, paths, strict=True):
        stem = stems.get(node.inputs[0].name, "") if _rearranges(node) else ""
        if stem and (stem.startswith(path) or stem in inputs.values()):
            name = f"{stem}.{node.op.name}"
        elif re.fullmatch(r"[\d.]+", path):
            name = stem = f"{node.op.name}_{path}"
        elif path and counts[path] == (not _rearranges(node)) and path not in parents:
            name = stem = path
        else:
            name = path if path.rpartition(".")[2] == node.op.name else f"{path}.{node.op.name}".lstrip(".")
            stem = name if node.op.name in ("sdpa", "matmul") else ""
        stems[node.outputs[0].name] = stem if len(node.outputs) == 1 else ""
        names.append(name)
    return names


def _rearranges(node: Node) -> bool:
    return node.op.name in ("reshape", "flatten", "transpose", "expand", "cast")


def weight_name(label: str, reader: Node | None, position: int) -> str:
    """Its label, unless an exporter made that up. Then it is named for its first use."""
    if reader is None or not _MADE_UP.fullmatch(label):
        return label
    operand = reader.op.operands[min(position, len(reader.op.operands) - 1)].strip("?.")
    return f"{reader.name or reader.op.name}.{operand if len(operand) > 1 else 'constant'}"


@dataclass(frozen=True)
class Numbering:
    """Texts that differ in one number, which is `first + step * i` in iteration i."""

    before: str
    first: int
    step: int
    after: str

    @property
    def template(self) -> str:
        number = ("i" if self.step == 1 else f"{self.step} * i") + (f" + {self.first}" if self.first else "")
        return f"{self.before}{{{number}}}{self.after}"


def numbering(texts: Sequence[str]) -> Numbering | None:
    for match in re.finditer(r"\d{1,9}", texts[0]) if not set(texts[0]) & set("{}") else ():
        before, after = texts[0][: match.start()], texts[0][match.end() :]
        second = re.fullmatch(rf"{re.escape(before)}(\d{{1,9}}){re.escape(after)}", texts[1])
        first, step = int(match[0]), int(second[1]) - int(match[0]) if second else 0
        if step and list(texts) == [f"{before}{first + step * index}{after}" for index in range(len(texts))]:
            return Numbering(before, first, step, after)
    return None
