"""The modules beside a tensorflow artifact's `model.py`, on graphs that are written here as it would."""

import json
import os
import runpy
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from support.shipped import import_shipped, manifest_with

ops, builder, formats, session = (import_shipped("tensorflow", n) for n in ("ops", "builder", "formats", "session"))
PAIR = {"dtype": "float32", "shape": [2]}


def evaluated(build):
    with tf.Graph().as_default(), tf.compat.v1.Session() as running:
        return tf.nest.map_structure(lambda array: array.tolist(), running.run(build()))


def test_a_negative_index_counts_from_the_end_of_any_axis():
    table = [[1, 2], [3, 4]]
    assert evaluated(lambda: ops.take_along(tf.constant(table), tf.constant([[-1, 0]]), 0)) == [[3, 2]]
    assert evaluated(lambda: ops.take_along(tf.constant(table), tf.constant([[-1], [0]]), 1)) == [[2], [3]]


@pytest.mark.parametrize(("before", "after"), [(None, "true"), ("false", "false")])
def test_gpu_memory_is_taken_as_it_is_needed_unless_the_user_says_otherwise(monkeypatch, before, after):
    monkeypatch.setattr(os, "environ", {"TF_FORCE_GPU_ALLOW_GROWTH": before} if before else {})
    runpy.run_path(Path(session.__file__).with_name("quiet.py"))
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == after


def test_top_k_takes_any_axis():
    values, indices = evaluated(lambda: ops.top_k(tf.constant([[1.0, -2], [3, -4], [2, -1]]), 2, 0))
    assert (values, indices) == ([[3, -1], [2, -2]], [[1, 2], [2, 0]])


def test_a_negative_slot_writes_nothing():
    def build():
        new, cache = tf.reshape([5.0, 6.0], [2, 1, 1]), tf.zeros([2, 2, 1, 1])
        return [
            tf.reshape(ops.cache_write(new, new, cache, cache, tf.constant(s))[0], [-1]) for s in ([-1, 2], [-1, -1])
        ]

    assert evaluated(build) == [[0, 0, 6, 0], [0, 0, 0, 0]]


def test_names_are_made_legal_and_a_stored_array_is_transposed_once():
    def forward(g, x):
        return {"a b": g.name("_h", x + 1) @ tf.transpose(g.inside("layer", 0).weight("w")), "a_b": x}

    w = np.arange(6, dtype="float32").reshape(3, 2)
    traced = builder.trace(forward, manifest_with(inputs={"x": {**PAIR, "shape": ["n", 2]}}), {"layer.0.w": w})
    assert traced.outputs == {"a b": "a_b", "a_b": "a_b_2"}
    assert "t_h" in [node.name for node in traced.graph_def.node]
    assert {name: array.tolist() for name, array in traced.arrays.items()} == {"layer.0.w/Transpose": w.T.tolist()}


@pytest.mark.parametrize("xla", [False, True])
def test_a_model_with_state_is_saved_with_signatures_for_it(tmp_path, xla):
    def forward(g, x):
        g.state("total").value += x * g.weight("w")
        return {"y": -x}

    manifest = manifest_with(inputs={"x": PAIR}, outputs={"y": PAIR}, weights={"w": PAIR}, state={"total": PAIR})
    (tmp_path / "manifest.json").write_text(json.dumps(manifest.data))
    x = np.array([1, 2], "float32")
    assert formats.export(forward, tmp_path, {"w": x}, tmp_path, xla) == tmp_path / "saved_model"
    assert (tmp_path / "output_tensors.csv").read_text() == "index,name,shape,dtype\n0,y:0,[2],float32\n"
    functions = session.open_model(tmp_path, "cpu")
    functions["set_state"]({"total": x})
    assert functions["serving_default"]({"x": x})["y"].tolist() == [-1, -2]
    assert functions["get_state"]({})["total"].tolist() == [2, 6]


def test_an_unknown_device_is_refused():
    with pytest.raises(ValueError, match="must be cpu or cuda, and is npu"):
        session.open_session(tf.compat.v1.GraphDef(), "npu")
