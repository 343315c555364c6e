"""What `build` leaves for the tensorflow target."""

import json
import logging
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import load_file
from support import SMALL, spec

import graphc
from graphc.runtimes.backends.base import import_artifact

BATCH_SIZES = [2**power for power in range(12)]


def frozen(folder):
    return tf.compat.v1.GraphDef.FromString((folder / "model.pb").read_bytes())


def run_frozen(folder, fetches, feeds):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(frozen(folder), name="")
        return session.run(fetches, feeds)


def test_the_frozen_graph_has_the_names_of_the_spec_and_a_free_batch(tmp_path):
    graph = graphc.load("ranker")
    nodes = {node.name: node for node in frozen(graphc.build(graph, "tensorflow", tmp_path)).node}
    assert {value.name for value in graph.computed()} <= set(nodes)
    assert [name for name, node in nodes.items() if node.op == "Placeholder"] == list(graph.inputs)
    assert tf.TensorShape(nodes["history_ids"].attr["shape"].shape).as_list() == [None, 20]
    assert nodes["item_table"].op == "Const"
    assert (tmp_path / "input_tensors.csv").read_text().splitlines()[3:5] == [
        "2,category_id:0,[None],int32",
        '3,history_ids:0,"[None,20]",int32',
    ]
    assert (tmp_path / "output_tensors.csv").read_text() == 'index,name,shape,dtype\n0,score:0,"[None,1]",float32\n'


@pytest.mark.parametrize("xla", [False, True])
def test_datasets_hold_what_the_frozen_graph_computes(tmp_path, caplog, xla):
    with caplog.at_level(logging.INFO, "graphc"):
        graphc.build("ranker", "tensorflow", tmp_path, datasets=[1, 5], seed=3, options={"xla": xla})
    assert "random weights, from seed 3" in caplog.text
    assert any(node.attr["_XlaMustCompile"].b for node in frozen(tmp_path).node) == xla
    for size in (1, 5):
        inputs, outputs = (
            json.loads((tmp_path / f"dataset/{side}_tensor_datas_{size}.json").read_text())
            for side in ("input", "output")
        )
        assert np.shape(outputs["score:0"]) == (size, 1)
        np.testing.assert_allclose(run_frozen(tmp_path, "score:0", inputs), outputs["score:0"], atol=1e-5)


@pytest.mark.slow
def test_the_qps_program_runs_unchanged(cli, tmp_path, reference_programs):
    sizes = ",".join(map(str, BATCH_SIZES))
    done = cli("build", "ranker", "--target", "tensorflow", "-o", "models/model_1", "--datasets", sizes)
    assert not re.search(r"oneDNN|cpu_feature_guard|absl|^[IWE]\d{4} ", done.stdout + done.stderr, re.MULTILINE)
    command = [sys.executable, reference_programs / "frozen_graph_qps.py"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert [int(size) for size in re.findall(r"batch_size: (\d+) +\*+QPS: \d", printed)] == BATCH_SIZES


@pytest.mark.parametrize(
    ("source", "target", "sizes", "message"),
    [
        ("ranker", "onnx", [1], "only the tensorflow target"),
        ("ranker", "tensorflow", [0], "an integer of 1 or more"),
        (spec([{"op": "neg", "in": "x", "out": "y"}], inputs={"x": [2]}), "tensorflow", [1], "has no free dim"),
        (graphc.load("llama_layer", SMALL["llama_layer"]), "tensorflow", [1], "has state"),
    ],
)
def test_datasets_that_cannot_be_made_are_refused(tmp_path, source, target, sizes, message):
    with pytest.raises(graphc.GraphcError, match=message):
        graphc.build(source, target, tmp_path / "out", datasets=sizes)
    assert not (tmp_path / "out").exists()


def test_no_name_becomes_a_formula(tmp_path):
    source = spec([{"op": "neg", "in": '=A1,"', "out": "@SUM(1)"}], ["@SUM(1)"], inputs={'=A1,"': []})
    graphc.build(source, "tensorflow", tmp_path)
    assert (tmp_path / "input_tensors.csv").read_text().splitlines()[1] == "0,t_A1__:0,[],float32"
    assert run_frozen(tmp_path, "t_SUM_1_:0", {"t_A1__:0": 2}) == -2


@pytest.mark.parametrize(("name", "transposes"), [("lenet5", 0), ("simple_cnn", 1)])
def test_only_the_input_image_is_transposed(tmp_path, name, transposes):
    nodes = frozen(graphc.build(name, "tensorflow", tmp_path)).node
    assert [node.input[0] for node in nodes if node.op == "Transpose"] == ["image"] * transposes
    assert not [node.name for node in nodes if "data_format" in node.attr]  # the default is NHWC


@pytest.mark.parametrize("xla", [False, True])
def test_a_model_with_state_is_a_saved_model_that_keeps_it(tmp_path, caplog, xla):
    nodes = [{"op": "identity", "in": "total", "out": "y"}, {"op": "add", "in": ["total", "x"], "out": "total"}]
    with caplog.at_level(logging.INFO, "graphc"):
        graphc.build(spec(nodes, inputs={"x": [2]}, state={"total": [2]}), "tensorflow", tmp_path, options={"xla": xla})
    assert re.search("SavedModel.*has state", caplog.text)
    assert not (tmp_path / "model.pb").exists()
    loaded = tf.saved_model.load(str(tmp_path / "saved_model"))
    calls = [loaded.signatures["serving_default"](x=tf.constant([1.0, 2.0]))["y"].numpy() for _ in range(3)]
    np.testing.assert_array_equal(calls, [[0, 0], [1, 2], [2, 4]])


def test_a_paged_cache_is_updated_where_it_lies(tmp_path):
    graphc.build(graphc.load("llama_decode", SMALL["llama_decode"]), "tensorflow", tmp_path)
    written = (tmp_path / "saved_model/saved_model.pb").read_bytes()
    (saved,) = import_artifact(tmp_path, "session").SavedModel.FromString(written).meta_graphs
    ops = [node.op for node in saved.graph_def.node]
    assert ops.count("ResourceScatterNdUpdate") == 4
    assert not {"TensorScatterUpdate", "GatherNd"} & set(ops)


def test_a_model_over_the_limit_is_a_saved_model(tmp_path):
    folder = graphc.build("ranker", "tensorflow", tmp_path / "frozen", sample=True)
    model, inputs = import_artifact(folder), load_file(folder / "inputs.safetensors")
    model.formats.FROZEN_BYTES = 1 << 20
    assert model.export(load_file(folder / "weights.safetensors"), tmp_path) == tmp_path / "saved_model"
    score = model.session.open_model(tmp_path, "cpu")["serving_default"](inputs)["score"]
    expected = run_frozen(folder, "score:0", {f"{name}:0": array for name, array in inputs.items()})
    np.testing.assert_allclose(score, expected, atol=1e-6)


@pytest.mark.slow
def test_the_caller_sees_no_chatter_and_keeps_eager_mode():
    program = """
import os, graphc, numpy
for xla in (False, True):
    graphc.compile("lenet5", "tensorflow", options={"xla": xla})(image=numpy.ones((1, 1, 28, 28)))
nodes = [{"op": "neg", "in": "s", "out": "s"}]
graphc.compile({"graphc": 1, "name": "flip", "state": {"s": [1]}, "nodes": nodes, "outputs": []}, "tensorflow")()
import tensorflow as tf
print(tf.executing_eagerly(), (tf.constant(2) + 1).numpy(), "TF_CPP_MIN_LOG_LEVEL" in os.environ)
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    environment["TF_ENABLE_ONEDNN_OPTS"] = "1"  # which announces itself
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr) == ("True 3 False\n", "")


def test_an_absent_gpu_is_not_replaced_by_the_cpu(tmp_path):
    folder = graphc.build("lenet5", "tensorflow", tmp_path, device="cuda:99")
    with pytest.raises(RuntimeError, match="sees no device cuda:99"):
        import_artifact(folder, "session").open_model(folder, "cuda:99")
