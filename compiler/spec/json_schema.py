"""The JSON Schema of a spec, with each op's attributes, for editors."""

from __future__ import annotations

from typing import Any

from ..ops import OPS
from .schema import SpecForm


def json_schema() -> dict[str, Any]:
    schema = SpecForm.model_json_schema()
    definitions = schema["$defs"]
    for name in ("TensorForm", "StateForm", "WeightForm"):
        definitions[name] = {"anyOf": [definitions[name], definitions[name]["properties"]["shape"]]}
    node = definitions["NodeForm"]
    node["properties"]["op"] = {"enum": sorted(OPS)}
    node["oneOf"] = [{"required": ["op"]}, {"required": ["call"]}]
    node["allOf"] = [{"if": {"required": ["call"]}, "then": _only(node["properties"], {})}]
    for name, op in sorted(OPS.items()):
        own = op.model_json_schema()
        attributes = {key: _allow_param(form) for key, form in own["properties"].items() if key not in op.internal}
        then = _only(("op", "name", "in", "out", "when"), attributes)
        then |= {"description": own["description"], "required": own.get("required", [])}
        node["allOf"].append({"if": {"required": ["op"], "properties": {"op": {"const": name}}}, "then": then})
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "graphc spec"}


def _only(keys: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    return {"properties": dict.fromkeys(keys, True) | attributes, "additionalProperties": False}


def _allow_param(form: dict[str, Any]) -> dict[str, Any]:
    """A text param may stand for one of a list of words."""
    return {"anyOf": [form, {"type": "string"}]} if "enum" in form else form
