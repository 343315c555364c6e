"""The modules beside a relay artifact's `model.py`, imported from the source by the interpreter that has Relay."""

import ast
import json
import math

import pytest
from support.shipped import TARGETS

SHIPPED = TARGETS / "relay" / "shipped"
PROGRAM = """
import json, tempfile
from pathlib import Path
import numpy as np
import bfloat16, executor, exporter, helpers
from scope import Scope

scope = Scope()
x, indices = scope.input("p0", [3], "float32"), scope.inside("a", 1).input("b", [2], "int64")
scope.state("unread", [1], "float32")
rounded = bfloat16.widen(bfloat16.narrow(x))
module, signature = scope.close({"y": rounded, "z": helpers.gather(scope.checks("gather", "z"), x, indices, 0, 3)})
with tempfile.TemporaryDirectory() as name:
    folder, key = Path(name), exporter.fingerprint(module, signature)
    exporter.compile_to(folder, module, signature)
    run, held = executor.Executor(folder, {}), [exporter.holds(folder, key), exporter.holds(folder, "other")]
    (folder / exporter.GRAPH).unlink()
    held.append(exporter.holds(folder, key))

x = np.array([1 + 2**-8, 1 + 3 * 2**-8, 0], "float32")
x.view("uint32")[2] = 0x7FFFFFFF
outputs, _ = run({"p0": x, "a.1.b": np.array([-3, 1])}, {})
found = {"signature": signature, "held": held, **{name: array.tolist() for name, array in outputs.items()}}
try:
    run({"p0": x, "a.1.b": np.array([0, 3])}, {})
except executor.OperandError as error:
    found["error"] = str(error)
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def found(in_relay):
    return json.loads(in_relay(SHIPPED, PROGRAM))


def test_bfloat16_rounds_ties_to_even_and_keeps_a_nan(found):
    assert found["y"][:2] == [1, 1 + 2**-6] and math.isnan(found["y"][2])


def test_an_index_may_count_from_the_end_and_is_checked(found):
    assert found["z"] == [1 + 2**-8, 1 + 3 * 2**-8]
    assert found["error"] == "gather 'z': an index must be from -3 to 2"


def test_arguments_get_names_that_relay_takes_and_unread_state_is_none(found):
    assert found["signature"]["inputs"] == {"p0": "p0_", "a.1.b": "a_1_b"}
    assert found["signature"]["state"] == {}


def test_a_build_is_used_again_only_if_it_is_the_same_and_whole(found):
    assert found["held"] == [True, False, False]


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.py")), ids=lambda path: path.name)
def test_an_old_python_need_not_evaluate_a_new_annotation(path):
    nodes = list(ast.walk(ast.parse(path.read_text(), feature_version=(3, 8))))
    annotations = [part for node in nodes for key in ("annotation", "returns") if (part := getattr(node, key, None))]
    is_new = any(isinstance(annotation, ast.Subscript | ast.BinOp) for annotation in annotations)
    assert not is_new or "from __future__ import annotations" in path.read_text()
