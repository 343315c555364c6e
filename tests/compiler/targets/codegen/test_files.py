"""Which files an artifact gets, and what is left to templates."""

import ast
import re

import pytest
from support import ROOT
from support.shipped import TARGETS

from graphc.compiler.targets.codegen import files

HELPERS = '''
import functools


def unwanted(x: int) -> int:
    return x


@functools.cache
def first(
    x: int, /, *rest: int, scale: float = 1.0, **options: object
) -> tuple[int, int]:
    # A comment.
    def inner(y: int | None = None) -> int:
        return y or x

    return inner(), len(rest)  # type: ignore[return-value]


def second(LONG: int, x: int) -> None:
    """Stays."""
'''
PASTED = '''

@functools.cache
def first(x, /, *rest, scale=1.0, **options):
    # A comment.
    def inner(y=None):
        return y or x

    return inner(), len(rest)


def second(
    LONG, x
):
    """Stays."""
'''


def test_the_wanted_functions_come_in_order_and_without_their_types(tmp_path, monkeypatch):
    long = "a" * 105
    (tmp_path / "t" / "shipped").mkdir(parents=True)
    (tmp_path / "t" / "shipped" / "helpers.py").write_text(HELPERS.replace("LONG", long))
    monkeypatch.setattr(files, "_TARGETS", tmp_path)
    assert files.shipped_functions("t", ["second", "first"]) == PASTED.replace("LONG", long)
    assert files.shipped_functions("t", []) == ""


@pytest.mark.parametrize("path", sorted(TARGETS.glob("*/shipped/helpers.py")), ids=lambda path: path.parts[-3])
def test_a_helper_keeps_its_body_and_has_no_annotation_left(path):
    """An annotation could name what only `helpers.py` imports."""
    written = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.FunctionDef)]
    pasted = ast.parse(files.shipped_functions(path.parts[-3], {function.name for function in written}))
    assert not [node for node in ast.walk(pasted) if getattr(node, "annotation", None) or getattr(node, "returns", 0)]
    for node in (node for function in written for node in ast.walk(function)):
        node.annotation = node.returns = None
    assert list(map(ast.unparse, pasted.body)) == list(map(ast.unparse, written))


def test_a_helper_brings_those_that_it_calls():
    pasted = ast.parse(files.shipped_functions("torch", ["paged_attention"]))
    assert [function.name for function in pasted.body] == ["attend", "paged_attention"]


def test_shipped_files_are_copied_as_they_are():
    copied = files.shipped_files("relay")
    assert set(copied) == {"bfloat16.py", "compiling.py", "executor.py", "exporter.py", "fusing.py", "scope.py"}
    assert copied["scope.py"] == (TARGETS / "relay/shipped/scope.py").read_text()
    assert set(files.entry_point(1)) == {"run.py", "manifest.py"}
    assert set(files.entry_point(2)) == {"run.py", "manifest.py", "ranks.py"}


def test_every_template_has_a_tag():
    templates = [path for folder in ("compiler", "runtimes", "verifier") for path in (ROOT / folder).rglob("*.j2")]
    assert templates and not [path for path in templates if not re.search(r"\{[{%]", path.read_text())]


def test_the_compiler_imports_no_shipped_code():
    """import-linter sees only packages, and so would miss the frameworks that these folders import."""
    paths = [path for path in (ROOT / "compiler").rglob("*.py") if "shipped" not in path.relative_to(ROOT).parts]
    imports = re.compile(r"^\s*(from|import) [^#\n]*\bshipped\b", re.MULTILINE)
    assert paths and not [path for path in paths if imports.search(path.read_text())]
