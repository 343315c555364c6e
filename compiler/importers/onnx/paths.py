"""Recovers module paths, such as `encoder.layer.0.output.dense`, from what exporters leave in a file."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from onnx import NodeProto

_SCOPES = "pkg.torch.onnx.name_scopes"
_MADE_UP = re.compile(r"\d+|onnx::.*|_?val_\d+|_v_\d+|const_fold_opt_+\d+|/.*_output_\d+")
_ROLES = {
    **dict.fromkeys(("MatMul", "Mul", "PRelu"), ("weight", "weight")),
    **dict.fromkeys(("Gemm", "Conv", "ConvTranspose"), ("weight", "weight", "bias")),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), ("input", "input_weight", "hidden_weight", "bias")),
    "Add": ("bias", "bias"),
}


def node_paths(nodes: Sequence[NodeProto], initializers: Collection[str]) -> list[str]:
    """One for each node. A node that an optimiser made takes that of a node which reads it."""
    paths = [_stated(node) for node in nodes]
    if not any(paths):
        return [_guessed(node, initializers) for node in nodes]
    readers: dict[str, str] = {}
    for index, node in reversed(list(enumerate(nodes))):
        if (path := paths[index]) is None:
            path = paths[index] = next((readers[name] for name in node.output if name in readers), "")
        readers.update(dict.fromkeys(node.input, path))
    return [path or "" for path in paths]


def weight_labels(nodes: Sequence[NodeProto], paths: Sequence[str], initializers: Collection[str]) -> dict[str, str]:
    """The initializers' own names. One that the exporter made up, as for a transposed weight, follows its reader."""
    labels = {name: name for name in initializers if not _MADE_UP.fullmatch(name)}
    taken = set(initializers)
    for node, path in zip(nodes, paths, strict=True):
        for name, role in zip(node.input, _ROLES.get(node.op_type, ()), strict=False):
            if path and name in initializers and name not in labels and (label := f"{path}.{role}") not in taken:
                labels[name] = label
                taken.add(label)
    return {name: labels.get(name, name) for name in initializers}


def _stated(node: NodeProto) -> str | None:
    for entry in node.metadata_props:
        if entry.key == _SCOPES:  # ['', 'encoder', 'encoder.dense', 'linear_3']
            return str([*re.findall(r"'([^']*)'", entry.value)[-2:-1], ""][0])
    if "/" not in node.name:
        return None
    parts: list[str] = []
    for scope in filter(None, node.name.split("/")[:-1]):
        words = scope.split(".")  # /layer1/layer1.0/conv1 names the container twice
        again = next((count for count in range(len(words) - 1, 0, -1) if parts[-count:] == words[:count]), 0)
        parts += words[again:]
    return ".".join(parts)


def _guessed(node: NodeProto, initializers: Collection[str]) -> str:
    for name in node.input:
        if name in initializers and (found := re.fullmatch(r"(.+)[./_](weight|bias|kernel|gamma|beta|w|b)(:0)?", name)):
            return found[1].replace("/", ".")
    names = (name for name in (*node.output[:1], node.name) if not _MADE_UP.fullmatch(name))
    return next((name.replace("/", ".") for name in names if name and not name.startswith(node.op_type)), "")
