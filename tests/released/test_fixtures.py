"""Specs and artifacts of earlier releases, which this one must open and run. Add to them, and never change one.

The stored outputs are the golden's, and the torch target agreed with them when they were stored. The stored relax and
relay artifacts hold the source alone, since a compiled library suits only one processor.
"""

import ast
import zipfile

import pytest
import torch
from generated.fixtures import FIXTURES, check, stored_specs
from safetensors.torch import load_file

import graphc
from graphc.compiler import expressions
from graphc.compiler.dtypes import DType
from graphc.compiler.spec import schema
from graphc.compiler.spec.text import source
from graphc.compiler.targets import NAMES
from graphc.runtimes.session import Session

SPECS = stored_specs(FIXTURES)


@pytest.mark.parametrize("folder", SPECS, ids=lambda folder: folder.name)
def test_a_stored_spec_still_gives_its_stored_outputs(folder):
    check(folder)


def test_the_stored_specs_use_every_feature():
    """For a new key, dtype or function, store a spec in a new `version_*` folder. `make generated` sees to the ops."""
    files = [source.read(path).data for folder in SPECS for path in folder.glob("*.yaml")]
    called = [graph for file in files for graph in file.get("graphs", {}).values()]
    nodes = [node for graph in files + called for node in graph["nodes"]]
    inputs, weights, state = (
        [each for graph in files + called for each in graph.get(section, {}).values() if isinstance(each, dict)]
        for section in ("inputs", "weights", "state")
    )
    forms = {schema.SpecForm: files, schema.GraphForm: called, schema.NodeForm: nodes}
    forms |= {schema.TensorForm: inputs, schema.WeightForm: weights, schema.StateForm: state}
    for form, written in forms.items():
        assert not set(schema.keys_of(form)).difference(*written), form
    assert not set(schema.INIT_KINDS).difference(*(tensor.get("init", ()) for tensor in inputs))

    graphs = [graphc.load(folder / "model.yaml") for folder in SPECS]
    assert {value.dtype for graph in graphs for value in graph.computed()} == set(DType)

    parts = []
    for text in (param for file in files for param in file.get("params", {}).values() if isinstance(param, str)):
        parts += ast.walk(ast.parse(text))
    assert {*expressions._OPERATORS, ast.And, ast.Or, ast.Not, ast.IfExp} <= {type(part) for part in parts}
    assert set(expressions._FUNCTIONS) <= {part.id for part in parts if isinstance(part, ast.Name)}


@pytest.mark.parametrize("target", NAMES)
def test_a_stored_artifact_still_runs_and_can_be_rebuilt_in_place(tmp_path, target):
    with zipfile.ZipFile(FIXTURES / "artifacts_1" / f"{target}.zip") as stored:
        stored.extractall(tmp_path)
    inputs, weights = (load_file(tmp_path / f"{name}.safetensors") for name in ("inputs", "weights"))
    x, gain, w = (tensor.double() for tensor in (inputs["x"], weights["gain"], weights["w"]))
    mixed, ramp = (x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * gain) @ w.T, torch.arange(16.0) % 8
    session = Session(tmp_path, "cpu", weights, {})
    for calls in (1, 2):
        torch.testing.assert_close(session(inputs)["y"].double(), mixed + calls * ramp, rtol=1e-3, atol=4e-3)
        assert session.state["total"].tolist() == (calls * ramp).tolist()

    graphc.build(FIXTURES / "artifacts_1" / "model.yaml", "torch", tmp_path)
    assert not (tmp_path / "weights.safetensors").exists()
