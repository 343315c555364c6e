"""Turns parsers, functions, objects and files into facts that can be stored and compared.

A *subject*, such as a command, a function or a JSON file, maps each of its members to one line of text.
"""

import csv
import dataclasses
import inspect
import json
import types
import typing
from collections import defaultdict

REQUIRED = "required"
"""How the fact of a member begins that the user must give."""

_JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}


def breaks(released, present):
    """What the present subjects no longer offer as the released ones did. They may offer more, if it is optional."""
    found = [f"{subject} is gone" for subject in released if subject not in present]
    for subject, old in released.items():
        new = present.get(subject, old)
        for member in {**old, **new}:
            if member not in new:
                found.append(f"{subject}: {member} is gone")
            elif member in old and old[member] not in (new[member], _given_once(member, new[member])):
                found.append(f"{subject}: {member} was '{old[member]}', and is '{new[member]}'")
            elif member not in old and new[member].startswith(REQUIRED):
                found.append(f"{subject}: {member} is new and required")
    return found


def _given_once(member, fact):
    """An option that may now be repeated still takes one value."""
    return fact.replace("several of ", "") if member.startswith("-") else fact


def _need(required, default):
    return REQUIRED if required else f"default {default!r}"


def function(callee):
    members = {}
    for place, parameter in enumerate(inspect.signature(callee).parameters.values()):
        kind = parameter.kind.description
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            members[kind] = "taken"
            continue
        where = kind if parameter.kind is parameter.KEYWORD_ONLY else f"{kind} {place}"
        members[parameter.name] = f"{_need(parameter.default is parameter.empty, parameter.default)}; {where}"
    return members


def instance(path, value):
    """Subjects for an object and for each of its methods. They go by `path`, so its class may move or be renamed."""
    subjects = {path: {}}
    for name in dir(value):
        public = not name.startswith("_") or name == "__call__"
        found = inspect.getattr_static(value, name)
        if public and inspect.isfunction(found):
            subjects[f"{path}.{name}()"] = function(getattr(value, name))
        elif public and not isinstance(found, classmethod):  # another constructor, which is graphc's own
            subjects[path][name] = "attribute"
    return subjects


def reachable(path, value):
    """`instance`, for a dataclass and for those that its fields hold, alone or in lists."""
    subjects = instance(path, value)
    for field in dataclasses.fields(value):
        held, name = getattr(value, field.name), field.name
        if isinstance(held, list) and held:
            held, name = held[0], f"{name}[]"
        if dataclasses.is_dataclass(held):
            subjects |= reachable(f"{path}.{name}", held)
    return subjects


def exception(kind):
    return {f"is a {base.__name__}": "yes" for base in kind.__mro__[1:-2]}


def command(parsed):
    """For the click command that typer makes. A flag's other spellings refer to its first."""
    hints = typing.get_type_hints(inspect.unwrap(parsed.callback))
    members, place = {}, 0
    for parameter in parsed.params:
        fact = f"{_need(parameter.required, parameter.default)}; {_type_name(hints[parameter.name])}"
        if parameter.param_type_name == "argument":
            members[f"argument {place}"], place = fact, place + 1
            continue
        first, *others = parameter.opts
        members[first] = fact
        members |= dict.fromkeys(others, f"as {first}") | dict.fromkeys(parameter.secondary_opts, f"not {first}")
    return members


def _type_name(hint):
    parts = [_type_name(part) for part in typing.get_args(hint) if part is not types.NoneType]
    return f"several of {parts[0]}" if typing.get_origin(hint) is list else " or ".join(parts) or hint.__name__


def script(parser, folder):
    """For an argparse parser. A default inside the artifact's `folder` is given relative to it."""
    members = {}
    for action in parser._actions[1:]:  # the first is --help
        default = str(action.default).replace(str(folder), ".")
        fact = f"{_need(action.required, default)}; {(action.type or str).__name__}"
        arguments = sum(name.startswith("argument") for name in members)
        members |= dict.fromkeys(action.option_strings or [f"argument {arguments}"], fact)
    return members


def json_types(*documents):
    """Every path in the documents, with the types found there. `[]` stands for any item of an array."""
    found = defaultdict(set)

    def walk(path, value):
        found[path].add(_JSON_TYPES.get(type(value), "null"))
        for key, item in value.items() if isinstance(value, dict) else ():
            walk(f"{path}.{key}", item)
        for item in value if isinstance(value, list) else ():
            walk(f"{path}[]", item)

    for document in documents:
        walk("$", document)
    return {path: " or ".join(sorted(names)) for path, names in found.items()}


def json_files(*paths):
    return json_types(*(json.loads(path.read_text(encoding="utf-8")) for path in paths))


def csv_columns(path):
    header = next(csv.reader(path.read_text(encoding="utf-8").splitlines()))
    return {name: f"column {place}" for place, name in enumerate(header)}


def json_schema(form, path="$"):
    """What a JSON Schema allows, without its titles and descriptions."""
    if not isinstance(form, dict):
        return {path: json.dumps(form)}
    members = {}
    for word, value in form.items():
        if word in ("properties", "$defs"):
            for key, part in value.items():
                members |= json_schema(part, f"{path}.{key}")
        elif word in ("anyOf", "oneOf", "allOf"):
            for part in value:
                members |= json_schema(part, path)
        elif word in ("type", "enum", "required"):
            fact = REQUIRED if word == "required" else "allowed"
            members |= {f"{path} {word} {each}": fact for each in ([value] if isinstance(value, str) else value)}
        elif word == "default":
            members[f"{path} default"] = json.dumps(value)
        elif word not in ("title", "description"):
            members |= json_schema(value, f"{path} {word}")
    return members
