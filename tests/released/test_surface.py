"""Commands, flags, exit statuses, Python signatures, JSON keys and CSV columns stay as each release had them.

`surface/VERSION.json` was recorded from that release, and never changes. Anything optional may be added to graphc.
"""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Annotated

import pytest
import typer
from released.surface import describing, probes
from support import case
from typer.main import get_command

RELEASES = {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in probes.HERE.glob("*.json")}


@pytest.mark.parametrize(
    "probe", [case(probe, slow=probe in probes.SLOW) for probe in probes.QUICK + probes.SLOW], ids=lambda p: p.__name__
)
def test_what_was_released_is_still_there(probe, tmp_path):
    released = {version: surface[probe.__name__] for version, surface in RELEASES.items() if probe.__name__ in surface}
    assert released
    present = probe(tmp_path)
    found = [
        f"since {version}, {line}" for version, old in released.items() for line in describing.breaks(old, present)
    ]
    assert not found, "\n".join(found)


def test_every_stored_part_has_its_probe():
    assert {name for surface in RELEASES.values() for name in surface} == {
        probe.__name__ for probe in probes.QUICK + probes.SLOW
    }


def changes(describe, old, new):
    return "; ".join(describing.breaks({"it": describe(old)}, {"it": describe(new)}))


def assert_says(found, expected):
    assert expected in found if expected else not found


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (lambda a, b=1, extra=0, *, more=0, c=2: None, ""),
        (lambda a, *, c=2: None, "b is gone"),
        (lambda first, b=1, *, c=2: None, "a is gone"),
        (lambda a, extra=0, b=1, *, c=2: None, "b was"),
        (lambda a, b=1, *, c=3: None, "c was 'default 2"),
        (lambda a, b, *, c=2: None, "b was 'default 1"),
        (lambda a, *, b=1, c=2: None, "keyword-only"),
        (lambda a, /, b=1, *, c=2: None, "positional-only"),
        (lambda a, b=1, *, c=2, more: None, "more is new and required"),
    ],
)
def test_a_planted_change_to_a_function(changed, expected):
    assert_says(changes(describing.function, lambda a, b=1, *, c=2: None, changed), expected)


def described_command(spellings=("--seed", "-s"), kind=int, default=0, swapped=False, more=None):
    app, seed = typer.Typer(add_completion=False), Annotated[kind, typer.Option(*spellings)]

    def usual(spec: str, out: Path, seed: seed = default): ...
    def reordered(out: Path, spec: str, seed: seed = default): ...
    def longer(spec: str, out: Path, seed: seed = default, extra: Annotated[int, typer.Option()] = more): ...

    app.command()(reordered if swapped else longer if more else usual)
    return describing.command(get_command(app))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"spellings": ("--seed", "-s", "-S"), "more": 1}, ""),
        ({"spellings": ("--seed",)}, "-s is gone"),
        ({"spellings": ("--start", "-s")}, "--seed is gone"),
        ({"kind": float}, "float"),
        ({"default": 1}, "default 1"),
        ({"swapped": True}, "argument 0 was"),
        ({"more": ...}, "--extra is new and required"),
    ],
)
def test_a_planted_change_to_a_command(change, expected):
    assert_says(changes(lambda given: described_command(**given), {}, change), expected)


def test_an_option_may_become_repeatable_and_must_then_stay_so():
    def describe(kind):
        return described_command(kind=kind, default=None)

    assert not changes(describe, int, list[int])
    assert "several of" in changes(describe, list[int], int) and "several of" in changes(describe, int, list[float])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [({"--new": 1, "--device": "cpu"}, ""), ({"--device": "npu"}, "--device was"), ({}, "--device is gone")],
)
def test_a_planted_change_to_a_script(flags, expected):
    def describe(flags):
        parser = argparse.ArgumentParser()
        for flag, default in flags.items():
            parser.add_argument(flag, default=default)
        return describing.script(parser, Path("artifact"))

    assert_says(changes(describe, {"--device": "cpu"}, flags), expected)


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        ({"new": 1, "rows": [{"size": 7, "note": "more"}]}, ""),
        ({"rows": [{"count": 1}]}, "$.rows[].size is gone"),
        ({"rows": [{"size": 1.0}]}, "is 'number'"),
        ({"rows": [{"size": 1}, {"size": None}]}, "is 'integer or null'"),
        ({"rows": {"size": 1}}, "$.rows was 'array'"),
    ],
)
def test_a_planted_change_to_json(changed, expected):
    assert_says(changes(describing.json_types, {"rows": [{"size": 1}]}, changed), expected)


@pytest.mark.parametrize(("header", "expected"), [("a,b,c", ""), ("b,a", "a was 'column 0'"), ("a", "b is gone")])
def test_a_planted_change_to_csv(header, expected, tmp_path):
    def describe(header):
        (tmp_path / "table.csv").write_text(header)
        return describing.csv_columns(tmp_path / "table.csv")

    assert_says(changes(describe, "a,b", header), expected)


@pytest.mark.parametrize(
    ("mode", "more", "expected"),
    [
        ({"enum": ["c", "b", "a"], "default": "a", "title": "Mode"}, {}, ""),
        ({"enum": ["a"], "default": "a"}, {}, "enum b is gone"),
        ({"enum": ["a", "b"], "default": "b"}, {}, "default was"),
        ({"enum": ["a", "b"], "default": "a"}, {"required": ["mode"]}, "new and required"),
    ],
)
def test_a_planted_change_to_a_schema(mode, more, expected):
    old = {"properties": {"mode": {"enum": ["a", "b"], "default": "a"}}}
    assert_says(changes(describing.json_schema, old, {"properties": {"mode": mode}, **more}), expected)


def test_planted_changes_to_classes():
    def describe(field, **methods):
        inner = dataclasses.make_dataclass("Inner", [field], namespace=methods)
        return describing.reachable("outer", dataclasses.make_dataclass("Outer", ["items"])([inner(0)]))

    old = describe("size", show=lambda self: None)
    assert not describing.breaks(old, describe("size", show=lambda self, wide=False: None, more=lambda self, x: None))
    assert describing.breaks(old, describe("count")) == ["outer.items[].show() is gone", "outer.items[]: size is gone"]
    assert changes(describing.exception, KeyError, ValueError) == "it: is a LookupError is gone"
