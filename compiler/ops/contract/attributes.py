"""The types of op attributes. Each reads an expression where a spec gives one, and a plain value from Python."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Annotated, Any, Protocol

from pydantic import AfterValidator, BeforeValidator, PlainValidator, ValidationInfo, WithJsonSchema

from ... import dims
from ...dtypes import DType, Scalar, parse_dtype
from ...errors import GraphcError
from ...expressions import Names, Result, as_number, as_size, describe, evaluate


class Context(Names, Protocol):
    """What a node's attributes can see of the spec around it."""

    @property
    def dtype(self) -> DType: ...

    def word(self, text: str) -> str:
        """The value of the text param of that name, else the text itself."""
        ...


def _reader(convert: Callable[[Result], Any]) -> Callable[[object, ValidationInfo], Any]:
    def read(source: object, info: ValidationInfo) -> Any:
        context: Any = info.context
        try:
            return convert(evaluate(source, context))
        except GraphcError as error:
            raise ValueError(error.message) from None

    return read


def _flag(value: Result) -> bool:
    if value not in (0, 1):
        raise GraphcError(f"expected true or false, found {describe(value)}")
    return bool(value)


def _number(value: Result) -> Scalar:
    if math.isnan(number := as_number(value)):
        raise GraphcError("expected a number, found NaN")
    return number


def _at_least(least: int) -> AfterValidator:
    def check(number: float) -> float:
        if not least <= number < math.inf:
            raise ValueError(f"must be at least {least} and finite, and is {number}")
        return number

    return AfterValidator(check)


def _finite(number: float) -> float:
    if not math.isfinite(number):
        raise ValueError(f"must be finite, and is {number}")
    return number


def _limit(convert: Callable[[Result], Any]) -> PlainValidator:
    def positive(value: Result) -> Any:
        if value == math.inf:
            return None
        if not (number := convert(_number(value))) > 0:
            raise GraphcError(f"must be above 0, or inf for no limit, and is {number}")
        return number

    read = _reader(positive)
    return PlainValidator(lambda source, info: None if source is None else read(source, info))


def _word(source: object, info: ValidationInfo) -> object:
    return info.context.word(source) if info.context and isinstance(source, str) else source


def _dtype(source: object, info: ValidationInfo) -> DType:
    if isinstance(source, DType):
        return source
    try:
        return parse_dtype(_word(source, info), info.context.dtype if info.context else None)
    except GraphcError as error:
        raise ValueError(error.message) from None


def _pair(source: object) -> object:
    if isinstance(source, list | tuple) and len(source) != 2:
        raise ValueError(f"expected one number or a pair, found a list of {len(source)}")
    return source if isinstance(source, list | tuple) else (source, source)


def _listed(source: object) -> object:
    return source if isinstance(source, list | tuple) else (source,)


def _nested(source: object, info: ValidationInfo) -> Any:
    if isinstance(source, list | tuple):
        return tuple(_nested(item, info) for item in source)
    return _reader(as_number)(source, info)


def nested_shape(value: Any) -> tuple[int, ...]:
    """The shape of a number or of nested tuples."""
    if not isinstance(value, tuple):
        return ()
    shapes = {nested_shape(item) for item in value}
    if len(shapes) != 1:
        raise GraphcError("the rows of a nested list must have one length, and none may be empty")
    return (len(value), *shapes.pop())


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    return tuple(map_nested(function, item) for item in value) if isinstance(value, tuple) else function(value)


def _schema(*kinds: str) -> WithJsonSchema:
    return WithJsonSchema({"type": [*kinds, "string"]})


Int = Annotated[int, PlainValidator(_reader(lambda value: as_size(as_number(value)))), _schema("integer")]
Natural = Annotated[Int, _at_least(0)]
Count = Annotated[Int, _at_least(1)]
Number = Annotated[Scalar, PlainValidator(_reader(_number)), _schema("number", "boolean")]
Float = Annotated[float, PlainValidator(_reader(lambda value: float(_number(value)))), _schema("number")]
Finite = Annotated[Float, AfterValidator(_finite)]
Epsilon = Annotated[Float, _at_least(0)]
CountLimit = Annotated[int | None, _limit(as_size), _schema("integer")]
"""A count, or `inf` for none."""
FloatLimit = Annotated[float | None, _limit(lambda value: float(_number(value))), _schema("number")]
"""A positive number, or `inf` for none."""
Flag = Annotated[bool, PlainValidator(_reader(_flag)), _schema("boolean")]
Size = Annotated[dims.Size, PlainValidator(_reader(as_size)), _schema("integer")]
Bound = Annotated[
    dims.Size | float,
    PlainValidator(_reader(lambda value: value if value in (math.inf, -math.inf) else as_size(value))),
    _schema("integer"),
]
"""A size, or plus or minus `inf`."""
NumberOrSize = Annotated[
    dims.Size | float,
    PlainValidator(_reader(lambda value: value if isinstance(value, dims.Dim) else _number(value))),
    _schema("number"),
]
Nested = Annotated[Any, PlainValidator(_nested), _schema("number", "boolean", "array")]
Dtype = Annotated[DType, PlainValidator(_dtype), _schema()]
Ints = Annotated[tuple[Int, ...], BeforeValidator(_listed), _schema("integer", "array")]
CountPair = Annotated[tuple[Count, Count], BeforeValidator(_pair), _schema("integer", "array")]
NaturalPair = Annotated[tuple[Natural, Natural], BeforeValidator(_pair), _schema("integer", "array")]
SizePair = Annotated[tuple[Size, Size], BeforeValidator(_pair), _schema("integer", "array")]
Word = BeforeValidator(_word)
"""Marks a `Literal` of words, for which a text param may stand."""
