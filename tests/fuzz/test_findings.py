"""Specs that make Python itself raise inside the loader. Each must come out as a GraphcError."""

import json

import numpy as np
import pytest
from support import spec

import graphc

NEG = {"op": "neg", "in": "x", "out": "y"}
CALLEE = {"dims": {"m": 1, "k": 1}, "inputs": {"a": ["m", "k * (m - 3)"]}, "nodes": [], "outputs": "a"}
FINDINGS = [
    (spec([{"call": "g", "in": "x", "out": "y"}], inputs={"x": [3, 2]}, graphs={"g": CALLEE}), "divides by zero"),
    (spec([{**NEG, "op": "leaky_relu", "slope": r"'\ud800'"}], inputs={"x": [1]}), "expected a number"),
    (spec([NEG], dims={"n": 2}, inputs={"x": ["n", "4 // (n - 2)"]}), "divides by zero"),
    (spec([NEG], dims={"n": 2}, inputs={"x": ["n", "(n * 2 ** 200) ** 8"]}), "too large"),
    (spec([{"op": "arange", "stop": 1e308, "step": 1e-308, "dtype": "float32", "out": "y"}]), "too large"),
    (spec([{**NEG, "op": "leaky_relu", "slope": 10**400}], inputs={"x": [1]}), "256 bits"),
    (spec([NEG], inputs={"x": ["-0x" + "f" * 900]}), "too large"),
    (spec([{"call": "\u540d" * 150 + ".yaml", "out": "y"}]), "there is no file"),
    (spec([{"call": "\u540d" * 150 + "/a.yaml", "out": "y"}]), "there is no file"),
]


@pytest.mark.parametrize(("model", "cause"), FINDINGS)
def test_it_is_refused_with_its_place(tmp_path, model, cause):
    (tmp_path / "m.json").write_text(json.dumps(model))
    with pytest.raises(graphc.GraphcError, match=rf"m\.json:1:\d+: .*{cause}"):
        graphc.load(tmp_path / "m.json")


@pytest.mark.parametrize("value", ["\ud800", np.float32], ids=["half a surrogate pair", "a class"])
def test_a_dict_may_hold_what_no_file_can(value):
    with pytest.raises(graphc.GraphcError, match="reads version 1"):
        graphc.load({**spec([NEG]), "graphc": value})
