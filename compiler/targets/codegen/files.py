"""The files of an artifact: rendered from a template, or copied from the Python in a `shipped` folder."""

from __future__ import annotations

import ast
import functools
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from ... import manifest
from ...ir import Graph
from .python import WIDTH, quote

Files = dict[str, str | bytes]
_TARGETS = Path(__file__).parents[1]


def entry_point(ranks: int) -> Files:
    """`run.py`, and the modules that it imports."""
    paths = [_TARGETS / "shipped/run.py", Path(manifest.__file__), *[_TARGETS / "shipped/ranks.py"] * (ranks > 1)]
    return {path.name: path.read_text(encoding="utf-8") for path in paths}


def shipped_files(target: str) -> Files:
    """The modules in the target's `shipped` folder, but for `helpers.py`, whose functions go into `model.py`."""
    folder = _TARGETS / target / "shipped"
    paths = (path for path in sorted(folder.rglob("*.py")) if path != folder / "helpers.py")
    return {path.relative_to(folder).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def shipped_functions(target: str, wanted: Iterable[str]) -> str:
    """The wanted functions of the target's `helpers.py`, with those that they call, to be appended to `model.py`.

    They keep the order of the file, where callees come first. Like generated code, they have no type annotations.
    """
    needed, found = set(wanted), ""
    for name, (source, callees) in reversed(_helpers(target).items()):
        if name in needed:
            needed |= callees
            found = f"\n\n{source}{found}"
    return found


@functools.cache
def _helpers(target: str) -> dict[str, tuple[str, set[str]]]:
    """The source of each function, and the names that it calls."""
    text = (_TARGETS / target / "shipped/helpers.py").read_text(encoding="utf-8")
    lines, functions = text.splitlines(keepends=True), {}
    for function in ast.parse(text).body:
        if isinstance(function, ast.FunctionDef):
            callees = {ast.unparse(part.func) for part in ast.walk(function) if isinstance(part, ast.Call)}
            for part in ast.walk(function):
                if isinstance(part, ast.FunctionDef) and part.returns:
                    header = range(part.lineno - 1, part.returns.end_lineno or part.lineno)
                    lines[header.start : header.stop] = [_bare_header(part), *[""] * (len(header) - 1)]
            first = min([function.lineno, *(decorator.lineno for decorator in function.decorator_list)])
            source = "".join(lines[first - 1 : function.end_lineno])
            functions[function.name] = re.sub(r"  # type: ignore\[.*", "", source), callees
    return functions


def _bare_header(function: ast.FunctionDef) -> str:
    for part in ast.walk(function.args):
        if isinstance(part, ast.arg):
            part.annotation = None
    indent, parameters = " " * function.col_offset, ast.unparse(function.args)
    if len(header := f"{indent}def {function.name}({parameters}):") <= WIDTH:
        return f"{header}\n"
    lines = textwrap.fill(parameters, WIDTH, initial_indent=f"{indent}    ", subsequent_indent=f"{indent}    ")
    return f"{indent}def {function.name}(\n{lines}\n{indent}):\n"


def constants_file(graph: Graph) -> Files:
    """`constants.safetensors`, if the graph has constants. It holds bfloat16 values as float32."""
    if not (constants := graph.constants()):
        return {}
    from safetensors.numpy import save

    return {"constants.safetensors": save({name: value.data for name, value in constants.items()})}


def render(target: str, template: str, /, **values: Any) -> str:
    """A template of the target's own, or one that all targets share. The filter `quote` writes a string literal."""
    return _templates(target).get_template(template).render(values)


@functools.cache
def _templates(target: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([_TARGETS / target / "templates", _TARGETS / "templates"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quote"] = quote
    return environment
