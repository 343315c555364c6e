"""Module paths and weight names, from the names of TensorFlow's nodes."""

from __future__ import annotations

import re
from collections.abc import Sequence

from .graph import Node

_INNER = re.compile(
    r"(convolution|depthwise|conv_transpose|separable_conv2d|batchnorm|moments|Tensordot|einsum|Gelu|resize|Repeat"
    r"|Cast|Reshape|BiasAdd|embedding_lookup|(Max|Avg)Pool\dd?|Conv1D|conv1d|(Stateful)?PartitionedCall|)(_\d+)?"
)
"""The scopes that one TensorFlow function opens inside a layer."""
_NAMELESS = re.compile(r"(.*/)?(resource|Const|unknown|[a-z]|\d+|input|values|params|filter)(_\d+)?|.*ReadVariableOp.*")


class Names:
    def __init__(self, nodes: Sequence[Node]) -> None:
        scopes = [node.name.split("/") for node in nodes if "/" in node.name]
        shared = len({scope[0] for scope in scopes}) == 1 and any(len(scope) > 2 for scope in scopes)
        self._model = f"{scopes[0][0]}/" if shared else ""

    def path(self, node: Node) -> str:
        """The layer, as `stem` of `functional/stem/convolution`."""
        parts = node.name.removeprefix(self._model).split("/")
        if "/" in node.name or re.sub(r"_\d+$|_", "", node.name).lower() in (node.op.lower(), "add"):
            parts.pop()
        while len(parts) > 1 and _INNER.fullmatch(parts[-1]):
            parts.pop()
        return ".".join(filter(None, parts))

    def label(self, constant: Node) -> str:
        """Empty for the names that freezing makes up. Such a weight is named after its reader."""
        return "" if _NAMELESS.fullmatch(constant.name) else constant.name.removeprefix(self._model).replace("/", ".")
