"""What `make generated` writes is current, and it stores the specs that a new op needs."""

from typing import Literal

import pytest
import torch
from conformance import cases
from safetensors.torch import load_file

from generated import STALE, fixtures, op_page, support_page
from graphc.compiler import ops
from graphc.compiler.ops.contract.cases import Case, Rejects
from graphc.compiler.targets import NAMES


@pytest.mark.parametrize("page", [op_page, support_page], ids=lambda page: page.PAGE.name)
def test_the_page_is_current(page):
    assert page.PAGE.read_text(encoding="utf-8") == page.text(), STALE


@pytest.mark.parametrize("target", NAMES)
def test_a_list_of_refusals_names_only_cases_that_exist(target):
    """conformance/test_ops.py holds the lists to what the targets do."""
    assert not {entry.split()[0] for entry in cases.refusals(target)} - cases.CASES.keys(), STALE


def test_the_stored_specs_use_every_op_attribute_and_word():
    assert not fixtures.missing_uses(fixtures.FIXTURES), STALE


def test_an_op_that_takes_only_bool_is_not_shown_as_refused():
    assert "| `logical_and` | bool |" in support_page.text()


class Shifted(ops.Op):
    name, operands = "shifted", ("x", "offset")
    way: Literal["up", "down"] = "up"
    times: int = 1

    def infer(self, x, offset):
        return x

    def compute(self, torch, x, offset):
        return x + offset * self.times * (1 if self.way == "up" else -1)

    def decompose(self, b, x, offset):
        return b(ops.Add() if self.way == "up" else ops.Sub(), x, b(ops.Mul(), offset, self.times))


@pytest.fixture
def new_op(monkeypatch):
    """Makes Shifted, with these cases, the only op that needs stored specs."""

    def add(*own):
        monkeypatch.setitem(ops.OPS, "shifted", Shifted)
        monkeypatch.setattr(fixtures, "OPS", {"shifted": Shifted})
        for name, spec in cases.specs_of("shifted", own).items():
            monkeypatch.setitem(cases.CASES, name, spec)

    return add


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_new_op_is_stored_once_from_its_smallest_cases(new_op, tmp_path):
    down = Case("[n, 2]", "weight [2]", way="down", times=3)
    new_op(Case("[n, 500]", "[500]"), Case("[n, 3]", "[3]"), down, Rejects("[1]", error=""))
    assert fixtures.store_missing(tmp_path) == ([tmp_path / "ops/shifted_1", tmp_path / "ops/shifted_2"], [])
    inputs, weights, outputs = (
        load_file(tmp_path / f"ops/shifted_1/{name}.safetensors") for name in ("inputs", "weights", "outputs")
    )
    torch.testing.assert_close(outputs["y0"].float(), inputs["x0"] - 3 * weights["x1"])
    assert load_file(tmp_path / "ops/shifted_2/inputs.safetensors")["x0"].shape == (7, 3)

    before = contents(tmp_path)
    assert fixtures.store_missing(tmp_path) == ([], [])
    assert contents(tmp_path) == before


def test_what_no_case_has_is_named_and_is_stored_later_in_a_new_folder(new_op, tmp_path):
    new_op(Case("[2]", "[2]"))
    folders, (problem,) = fixtures.store_missing(tmp_path)
    assert folders == [tmp_path / "ops/shifted_1"]
    assert "has shifted.times, shifted.way, shifted.way = down. Add a Case that does to Shifted.cases" in problem

    before = contents(tmp_path)
    new_op(Case("[2]", "[2]", way="down", times=2))
    assert fixtures.store_missing(tmp_path) == ([tmp_path / "ops/shifted_2"], [])
    assert contents(tmp_path).items() > before.items()


def test_a_case_that_torch_gets_wrong_is_not_stored(new_op, tmp_path, sabotage):
    new_op(Case("[2]", "[2]", way="up", times=2))
    sabotage(" + ", " - ")
    folders, (problem,) = fixtures.store_missing(tmp_path)
    assert not folders and not contents(tmp_path)
    assert "torch does not give the golden's values" in problem
