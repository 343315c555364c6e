"""Classes that behave like C++ structs behind pybind11: fixed fields, checked types, and values that are copied."""

import copy
import operator
import re
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, ClassVar

from ..errors import NotSimulatedError

_NOT_SIMULATED = "?"


def enum(name: str, members: str, prefix: str = "") -> Any:
    """The first member is the default. A member that ends in `?` is not simulated."""
    words = [prefix + word for word in members.split()]
    return Enum(name, {word.removesuffix(_NOT_SIMULATED): word for word in words})


def whole(value: Any, role: str) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{role} must be an int, not {type(value).__name__}")
    return operator.index(value)


def items_of(value: object, role: str) -> Sequence[Any]:
    if isinstance(value, str | bytes) or not isinstance(value, Sequence):
        raise TypeError(f"{role} must be a list, not {type(value).__name__}")
    return value


def _converted(value: Any, like: Any, role: str) -> Any:
    """The value as a field holds it. `like` is a value of the field's type; for a list it holds one item."""
    if isinstance(like, list):
        return [_converted(item, like[0], f"each item of {role}") for item in items_of(value, role)]
    if type(like) is int:
        return whole(value, role)
    if (type(like) is bool and hasattr(value, "__bool__")) or (type(like) is float and hasattr(value, "__float__")):
        return type(like)(value)
    if not isinstance(value, type(like)):
        raise TypeError(f"{role} must be a {type(like).__name__}, not {type(value).__name__}")
    return copy.deepcopy(value)


class Struct:
    _fields: ClassVar[Mapping[str, Any]]
    _values: dict[str, Any]

    def __init__(self, *args: Any, **keywords: Any) -> None:
        vars(self)["_values"] = {
            key: [] if isinstance(like, list) else copy.deepcopy(like) for key, like in self._fields.items()
        }
        positional = dict(zip(self._fields, args, strict=False))
        if len(args) > len(self._fields) or positional.keys() & keywords.keys():
            raise TypeError(f"{type(self).__name__} takes each of its fields once: {', '.join(self._fields)}")
        for key, value in {**positional, **keywords}.items():
            if key not in self._fields:
                raise TypeError(self._no_field(key))
            setattr(self, key, value)

    def __getattr__(self, key: str) -> Any:
        if key not in self._fields:
            raise AttributeError(self._no_field(key))
        value = self._values[key]
        return list(value) if isinstance(value, list) else value

    def __setattr__(self, key: str, value: Any) -> None:
        if key not in self._fields:
            raise AttributeError(self._no_field(key))
        self._values[key] = _converted(value, self._fields[key], f"{type(self).__name__}.{key}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}: {self._values}"

    def _no_field(self, key: str) -> str:
        return f"{type(self).__name__} has no field '{key}'; its fields are {', '.join(self._fields)}"


def struct(name: str, *members: type, **fields: Any) -> Any:
    """A field is given by its default, or by its enum or struct. Those, and the `members`, go into the class.

    An enum of the module is given by its default member.
    """
    owned = {each.__name__: each for each in (*members, *fields.values()) if isinstance(each, type)}
    for key, kind in fields.items():
        if isinstance(kind, type):
            fields[key] = next(iter(kind)) if issubclass(kind, Enum) else kind()
    return type(name, (Struct,), {"_fields": fields, **owned})


def as_json(param: Struct) -> dict[str, Any]:
    """The keys and values by which the simulated operations know these fields."""
    found = {}
    for key, value in param._values.items():
        if isinstance(value, Enum) and value.value.endswith(_NOT_SIMULATED):
            raise NotSimulatedError(f"{key} {value.name}")
        plain = as_json(value) if isinstance(value, Struct) else value.name if isinstance(value, Enum) else value
        found[re.sub("_(.)", lambda match: match[1].upper(), key)] = plain
    return found
