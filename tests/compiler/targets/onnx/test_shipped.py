"""`builder.py` and `session.py`, on graphs that are written here as `model.py` would."""

import json

import numpy as np
import onnx
import pytest
from support.shipped import import_shipped, manifest_with

builder, session = import_shipped("onnx", "builder"), import_shipped("onnx", "session")
op = builder.op
VECTOR = {"dtype": "float32", "shape": [300]}


@pytest.fixture
def exporter(tmp_path):
    """Gives the `export` of a `model.py` with that `forward` and those manifest entries."""

    def make(forward, **entries):
        (tmp_path / "manifest.json").write_text(json.dumps(manifest_with(**entries).data))
        return lambda weights, folder: builder.export(forward, tmp_path, 18, weights, tmp_path / "model.onnx")

    return make


@pytest.mark.parametrize(
    "size", [lambda n: (1 - n) // 4, lambda n: 20 // -n, lambda n: 2 * n + 1 - n * n], ids=["floor", "divisor", "sum"]
)
def test_a_run_time_size_has_the_arithmetic_of_python(exporter, size):
    export = exporter(
        lambda g, x: {"y": builder.scalar(size(builder.shape(x)[0]))},
        inputs={"x": {"dtype": "float32", "shape": ["n"]}},
        outputs={"y": {"dtype": "int64", "shape": []}},
    )
    assert session.load(export, {}, {}, "cpu")({"x": np.zeros(7, "float32")})["y"] == size(7)


def accumulate(g, x):
    op.Relu(x)  # no output reads it
    g.state("total").value = g.name("x", op.Add(g.state("total").value, g.weight("w")))
    return {"y": op.Neg(x)}


@pytest.mark.parametrize("external", [False, True])
def test_state_is_updated_in_place_wherever_the_weights_lie(exporter, tmp_path, monkeypatch, external):
    monkeypatch.setattr(builder, "EMBEDDED_BYTES", 0 if external else builder.EMBEDDED_BYTES)
    groups = {"inputs": "x", "outputs": "y", "weights": "w", "state": "total"}
    export = exporter(accumulate, **{group: {name: VECTOR} for group, name in groups.items()})
    w, total = np.arange(300, dtype="float32"), np.ones(300, "float32")
    outputs = session.load(export, {"w": w}, {"total": total}, "cpu")({"x": w})
    assert list(outputs) == ["y"] and (outputs["y"] == -w).all() and (total == w + 1).all()
    assert (tmp_path / "model.onnx.data").exists() == external
    nodes = onnx.load(tmp_path / "model.onnx").graph.node
    assert [(node.op_type, *node.output) for node in nodes] == [("Add", "total.next"), ("Neg", "y")]


def test_an_unknown_device_is_refused(tmp_path):
    with pytest.raises(ValueError, match="must be cpu or cuda, and is npu"):
        session.open_session(tmp_path / "model.onnx", "npu")
