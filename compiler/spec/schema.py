"""The form of a spec, version 1. Expressions are kept as written; the loader evaluates them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError, WithJsonSchema

from ..errors import GraphcError, suggest
from ..expressions import describe
from .limits import excess_of_rank
from .text.source import Key, Source

MAX_NAME_LENGTH = 200
INIT_KINDS = ("uniform", "normal", "integers", "lengths", "padding_mask", "values")


def _name(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected a name, found {describe(value)}" + ("" if value is None else "; quote it"))
    if not 0 < len(value) <= MAX_NAME_LENGTH or not value.isprintable():
        raise ValueError(f"a name has 1 to {MAX_NAME_LENGTH} printable characters")
    return value


def _expression(value: object) -> Expression:
    if not isinstance(value, bool | int | float | str):
        raise ValueError(f"expected a number, a name or an expression, found {describe(value)}")
    return value


def _param(value: object) -> object:
    if isinstance(value, dict):
        if set(value) != {"text"} or not isinstance(value["text"], str):
            raise ValueError("a param is a number, a boolean, an expression or {text: ...}")
        return value
    return _expression(value)


def _version(value: object) -> int:
    if value not in (1, "1") or value is True:
        raise ValueError(f"this graphc reads version 1 specs, and this one says {describe(value)}")
    return 1


def _operands(value: object) -> object:
    if isinstance(value, dict):
        return {_name(key): _name(item) for key, item in value.items()}
    return [_expression(item) for item in (value if isinstance(value, list) else [value])]


def _declared(value: object) -> object:
    if not isinstance(value, list | dict):
        raise ValueError(f"expected a shape such as [2, 3], or a mapping with one, found {describe(value)}")
    return {"shape": value} if isinstance(value, list) else value


def _shape(value: object) -> object:
    """Before its items are looked at, since it may be a tensor's data, pasted in by mistake."""
    if isinstance(value, list) and (message := excess_of_rank(len(value))):
        raise ValueError(message)
    return value


def _json(*types: str) -> WithJsonSchema:
    return WithJsonSchema({"type": list(types)})


T = TypeVar("T")
Name = Annotated[str, PlainValidator(_name), _json("string")]
Names = Annotated[list[Name], BeforeValidator(lambda v: v if isinstance(v, list) else [v]), _json("string", "array")]
Expression = Annotated[bool | int | float | str, PlainValidator(_expression), _json("number", "boolean", "string")]
Param = Annotated[Any, PlainValidator(_param), _json("number", "boolean", "string", "object")]
Section = Annotated[dict[Name, T], BeforeValidator(lambda value: {} if value is None else value)]
Declared = Annotated[T, BeforeValidator(_declared)]


class _Form(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class TensorForm(_Form):
    """A tensor. A bare list is short for its shape."""

    shape: Annotated[list[Expression], BeforeValidator(_shape)]
    dtype: Name = "default"
    when: Expression = True
    init: dict[str, Any] | None = Field(None, description=f"How sample data is made: {', '.join(INIT_KINDS)}")


class StateForm(TensorForm):
    """A state tensor. A bare list is short for its shape."""

    shard: Expression = Field(False, description="The axis that --tensor-parallel divides among the ranks")


class WeightForm(StateForm):
    """A weight. A bare list is short for its shape."""

    sources: Names = Field([], alias="from", description="Keys in a checkpoint; a list is joined along axis 0")
    transpose: Expression = False
    stack: Expression = Field(False, description="Read `from` for each {e} below the first size, and stack the results")


class NodeForm(_Form):
    """An op with its attributes, or a call."""

    model_config = ConfigDict(extra="allow")

    op: Name | None = None
    call: Name | None = None
    name: Name | None = None
    inputs: Annotated[Any, PlainValidator(_operands), _json("string", "number", "array", "object")] = Field(
        [], alias="in"
    )
    out: Names = []
    when: Expression = True
    repeat: Expression | None = None
    params: Section[Param] = {}


class GraphForm(_Form):
    """A graph that nodes can call."""

    description: str = ""
    params: Section[Param] = {}
    dims: Section[Expression] = {}
    inputs: Section[Declared[TensorForm]] = {}
    weights: Section[Declared[WeightForm]] = {}
    state: Section[Declared[StateForm]] = {}
    nodes: list[NodeForm]
    outputs: Names


class SpecForm(GraphForm):
    """A graphc spec."""

    graphc: Annotated[Literal[1], BeforeValidator(_version)]
    name: Name | None = None
    dtype: Name = "float32"
    graphs: Section[GraphForm] = {}
    json_schema: str = Field("", alias="$schema")


def check_form(source: Source) -> SpecForm:
    if not isinstance(source.data, dict):
        raise source.error(f"a spec is a mapping that starts with 'graphc: 1', and this is {describe(source.data)}", ())
    try:
        return SpecForm.model_validate(source.data)
    except ValidationError as error:
        raise explain(error, source, (), None, "key") from None


_EXPECTED = {
    **dict.fromkeys(("list_type", "tuple_type"), "a list"),
    **dict.fromkeys(("dict_type", "model_type"), "a mapping"),
    "string_type": "a text",
}


def explain(error: ValidationError, source: Source, key: Key, known: Iterable[str] | None, noun: str) -> GraphcError:
    """pydantic's most telling complaint, in the spec's terms. A misspelt key explains a missing one."""
    problem = min(error.errors(), key=lambda e: (e["loc"] != ("graphc",), e["type"] != "extra_forbidden"))
    place = (*key, *(part for part in problem["loc"] if part != "[key]"))
    kind, found = problem["type"], problem["input"]
    label = next((str(part) for part in reversed(place) if isinstance(part, str)), "spec")
    if kind == "extra_forbidden":
        choices = _keys_at(place[:-1]) if known is None else known
        return source.error(f"unknown {noun} '{label}'" + suggest(label, choices, list_up_to=12), place, name=True)
    if kind == "missing":
        if isinstance(place[-1], int):
            return source.error(f"{label}: this list is too short", place[:-1])
        hint = "; a spec starts with 'graphc: 1'" if label == "graphc" else ""
        return source.error(f"the {noun} '{label}' is missing{hint}", place[:-1])
    if kind == "literal_error":
        words = str(problem["ctx"]["expected"]).split("'")[1::2]
        message = f"'{found}' is not allowed" + suggest(found, words, list_up_to=12)
    elif kind in _EXPECTED:
        message = f"expected {_EXPECTED[kind]}, found {describe(found)}"
    else:
        message = problem["msg"].removeprefix("Value error, ")
    return source.error(f"{label}: {message}", place, name="[key]" in problem["loc"])


def _keys_at(key: Key) -> list[str]:
    forms: dict[object, type[_Form]] = {"graphs": GraphForm, "weights": WeightForm, "state": StateForm}
    return keys_of(forms.get(key[-2], TensorForm) if key else SpecForm)


def keys_of(form: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in form.model_fields.items()]
