"""A graph for `torch_atb`: a class whose `build` fills a GraphBuilder, whose kernels have typed params."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ..codegen.python import wrapped
from .graphs import GraphClass
from .ops import AtRunTime, Kernel, Param, Params
from .spelling import value_source

_TEXT_KEYS = ("allReduceType", "backend")
"""Every other param that is a string in ATB's JSON is an enum here."""
_ENUMS = {
    "activationType": "ActivationType",
    "outDataType": "AclDataType",
    "outTensorType": "AclDataType",
    "geluMode": "ActivationParam.GeLUMode",
    "layerType": "{kind}Param.{kind}Type",
    "RmsNorm.quantType": "QuantType",
}
"""The enums that are not named after their key, or do not belong to the class of their kernel's params."""


def _member(kind: str, key: str) -> str:
    return f"{kind}Param.{key[0].upper()}{key[1:]}"


def _value(kind: str, key: str, value: Param) -> str:
    if isinstance(value, Mapping):
        return f"atb.{_member(kind, key)}({', '.join(_keywords(kind, value))})"
    if isinstance(value, str) and key not in _TEXT_KEYS:
        enum = _ENUMS.get(f"{kind}.{key}") or _ENUMS.get(key) or _member(kind, key)
        return f"atb.{enum.format(kind=kind)}.{value}"
    return value_source(value)


def _keywords(kind: str, params: Params) -> list[str]:
    return [
        "**communicator()"
        if value is AtRunTime.PROCESS_GROUP
        else re.sub("(?=[A-Z])", "_", key).lower() + f"={_value(kind, key, value)}"
        for key, value in params.items()
    ]


class BuilderClass(GraphClass):
    """A builder takes over each operation that is added, so none is kept."""

    template, itself, builder = "torch_atb.py.j2", "cls", "graph"
    declaration = "graph.set_input_output(inputs, outputs)"

    def _operation(self, op: Kernel, name: str) -> tuple[list[str], str]:
        return wrapped(f"param = atb.{op.kind}Param(", _keywords(op.kind, op.params), ")"), "atb.Operation(param)"

    def _nested(self, callee: str, arguments: str, name: str, looped: bool) -> tuple[list[str], list[str], str]:
        return [], [], f"{callee}.build({arguments})"

    def _reshape(self, source: str, view: str, hook: str) -> list[str]:
        return wrapped("graph.reshape(", [source, hook, view], ")")
