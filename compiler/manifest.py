"""An artifact's manifest: its signature, and the checks that a call's tensors must pass.

This file needs only the standard library. Each artifact carries a copy of it.
"""

from __future__ import annotations

import ast
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

FORMAT = 1
ENTRY = "{e}"
"""In the keys of a stacked weight, the number along its first axis."""
FILE_NAME = "manifest.json"

Entry = Mapping[str, Any]
Entries = Mapping[str, Entry]


class SignatureError(ValueError):
    """A tensor does not fit the model."""


class Manifest:
    """`inputs`, `outputs`, `weights` and `state` map each name to its `dtype` and `shape`.

    A size is a number, or the text of an expression over the free dims. With several `ranks` the shapes are still
    those of the whole model, and a tensor of which each rank has a slice has `shard`: its `axis` and its `parts`.
    If several ranks hold the same share of a part, it also has `copies`: their number for each part.
    """

    def __init__(self, data: Mapping[str, Any]) -> None:
        if data.get("format") != FORMAT:
            raise SignatureError(f"this manifest has format {data.get('format')}, and only {FORMAT} can be read")
        self.data = data
        self.inputs: Mapping[str, Any] = data["inputs"]
        self.outputs: Mapping[str, Any] = data["outputs"]
        self.weights: Mapping[str, Any] = data["weights"]
        self.state: Mapping[str, Any] = data["state"]
        self.ranks: int = data.get("ranks", 1)
        self.paged: Mapping[str, Any] = data.get("paged", {})
        """The caches of which a call touches only some blocks. Each lists the inputs that name them."""

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        return cls(json.loads((folder / FILE_NAME).read_text(encoding="utf-8")))

    def sizes(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """The free dims, from the shapes of the inputs. Every shape is checked against them."""
        if missing := [name for name in self.inputs if name not in shapes]:
            raise SignatureError(f"missing input: {', '.join(missing)}")
        sizes: dict[str, int] = {}
        found_in: dict[str, str] = {}

        def mismatch(name: str) -> SignatureError:
            declared = ", ".join(map(str, self.inputs[name]["shape"]))
            known = [f"{dim} = {sizes[dim]} from '{other}'" for dim, other in found_in.items() if dim in declared]
            where = f", with {' and '.join(known)}" if known else ""
            return SignatureError(f"input '{name}' has shape {list(shapes[name])}, but is declared [{declared}]{where}")

        for name, entry in self.inputs.items():
            if len(shapes[name]) != len(entry["shape"]):
                raise mismatch(name)
        for dim, step in self.data["dims"].items():
            size = shapes[step["input"]][step["axis"]] - evaluate(step["offset"], sizes)
            size //= evaluate(step["factor"], sizes) or 1
            if size < 1:
                raise SignatureError(f"{mismatch(step['input'])}, and {dim} must be at least 1")
            sizes[dim], found_in[dim] = size, step["input"]
        for name, entry in self.inputs.items():
            if list(shapes[name]) != shape_of(entry, sizes):
                raise mismatch(name)
        for guard in self.data["guards"]:
            number = evaluate(guard["size"], sizes)
            if number < 0 or (guard["zero"] and number):
                given = ", ".join(f"{dim} = {size}" for dim, size in sizes.items())
                raise SignatureError(f"{guard['message']}, with {given}")
        return sizes

    def blocks(self, inputs: Mapping[str, Any], written: bool = False) -> dict[str, list[int]]:
        """The blocks of each paged cache that a call with these inputs may touch, or only those that it writes."""

        @cache
        def named(count: int, size: int, slots: tuple[str, ...], tables: tuple[str, ...]) -> list[int]:
            found = {slot // size for name in slots for slot in inputs[name].tolist()}
            found.update(block for name in tables for block in inputs[name].reshape(-1).tolist())
            return sorted(block for block in found if 0 <= block < count)

        return {
            name: named(*self.state[name]["shape"][:2], tuple(by["slots"]), () if written else tuple(by["tables"]))
            for name, by in self.paged.items()
        }

    def check_values(self, tensors: Mapping[str, Any], sizes: Mapping[str, int]) -> None:
        """Refuse indices and lengths that a device would follow out of bounds. Takes torch tensors or numpy arrays."""
        for check in self.data["checks"]:
            if (tensor := tensors.get(check["tensor"])) is None:
                continue
            subject = f"'{check['tensor']}', as {check['role']} of {check['node']},"
            if "lengths" in check:
                if check["lengths"] not in tensors:
                    continue
                rows = zip(tensor.tolist(), tensors[check["lengths"]].tolist(), strict=True)
                size = evaluate(check["block_size"], sizes)
                numbers = [block for row, length in rows for block in row[: -(-length // size)]]
            else:
                numbers = [int(tensor.min()), int(tensor.max())]
            low, high = (evaluate(check[key], sizes) if key in check else None for key in ("low", "high"))
            for number in numbers:
                if (low is not None and number < low) or (high is not None and number > high):
                    limits = f"at most {high}" if low is None else f"from {low} to {high}"
                    raise SignatureError(f"{subject} holds {number}, and must be {limits}")
            if "total" in check and int(tensor.sum()) != (total := evaluate(check["total"], sizes)):
                raise SignatureError(f"{subject} adds up to {int(tensor.sum())}, but there are {total} tokens")
            if check.get("counts") in tensors:
                for length, new in zip(tensor.tolist(), tensors[check["counts"]].tolist(), strict=True):
                    if length < new:
                        raise SignatureError(f"{subject} holds {length}, but must count the {new} new tokens too")


def shape_of(entry: Mapping[str, Any], sizes: Mapping[str, int]) -> list[int]:
    return [evaluate(size, sizes) for size in entry["shape"]]


def stacked_keys(keys: Sequence[str], count: int) -> list[str]:
    """The keys of each entry of a stack in turn."""
    return [key.replace(ENTRY, str(e)) for e in range(count) for key in keys]


def scale_keys(key: str) -> list[str]:
    """Where quantised checkpoints keep the scale of that weight."""
    owner = key.removesuffix("weight")
    return [f"{key}_scale", f"{key}_scale_inv", f"{owner}deq_scale", f"{owner}SCB"]


def needs_scale(stored: str, declared: str) -> bool:
    """Whether a weight of the first dtype that has a scale would be wrong in the second without it."""
    return "float8" in stored or (stored.rpartition(".")[2] == "int8" and "float" in declared)


def slices_of(parts: Sequence[int], size: int, rank: int, ranks: int, copies: Sequence[int] = ()) -> list[range]:
    """The runs of a sharded axis that one rank holds, in order: its even share of each part.

    `copies` says for each part how many ranks in a row hold the same share.
    """
    runs, start = [], 0
    for part, holders in zip(parts, copies or [1] * len(parts), strict=True):
        length = part * size // sum(parts)
        share = length * holders // ranks
        first = start + rank // holders * share
        runs.append(range(first, first + share))
        start += length
    return runs


def weighted_parts(parts: Sequence[int], copies: Sequence[int]) -> list[int]:
    """What all ranks together hold of each part. One rank's slice has these proportions."""
    return [part * holders for part, holders in zip(parts, copies or [1] * len(parts), strict=True)]


def evaluate(size: int | str, sizes: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    return sizes[size] if size in sizes else _walk(_parse(size), sizes)


_OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


@cache
def _parse(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _walk(node: ast.expr, sizes: Mapping[str, int]) -> int:
    match node:
        case ast.Constant(value=int() as number):
            return number
        case ast.Name(id=name):
            return sizes[name]
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_walk(operand, sizes)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            try:
                return _OPERATORS[type(op)](_walk(left, sizes), _walk(right, sizes))
            except ZeroDivisionError:
                raise SignatureError(f"the size {ast.unparse(node)} divides by zero") from None
        case ast.Call(func=ast.Name(id="min" | "max" as name), args=arguments):
            return (min if name == "min" else max)(_walk(argument, sizes) for argument in arguments)
    raise SignatureError(f"the manifest holds '{ast.unparse(node)}', which is not a size")
