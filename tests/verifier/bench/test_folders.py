"""`graphc bench FOLDER`, on frozen graphs."""

import json
import subprocess
import sys

import pytest

import graphc
from graphc.verifier.bench.worker.frozen import Frozen

FREEZE = """
import tensorflow as tf
v1 = tf.compat.v1
with tf.Graph().as_default() as graph:
    kinds = [("x", "float32", [None, 3]), ("a", "int32", [None]), ("b", "int64", [None, 2])]
    kinds.append(("words", "string", [None]))
    x, a, b, words = (v1.placeholder(dtype, shape, name) for name, dtype, shape in kinds)
    total = tf.reduce_sum(x, 1) + tf.cast(a + tf.strings.length(words), "float32") + tf.cast(b[:, 1], "float32")
    tf.multiply(total, v1.placeholder("float32", [], "gain"), "score")
    tf.strings.join([words, "!"], name="echo")
open("model.pb", "wb").write(graph.as_graph_def().SerializeToString())
"""
INPUTS = 'i,name,shape,dtype\n0,x:0,"[None,3]",float32\n1,a:0,[None],int32\n2,b:0,"[None,2]",int64\n'
INPUTS += "3,words:0,[None],string\n4,gain:0,[],float32\n"


@pytest.mark.slow
def test_a_graph_of_any_origin_on_its_dataset_and_on_random_inputs(bench, tmp_path):
    (folder := tmp_path / "model_1" / "dataset").mkdir(parents=True)
    subprocess.run([sys.executable, "-c", FREEZE], cwd=folder.parent, check=True, capture_output=True)
    (folder.parent / "input_tensors.csv").write_text(INPUTS, encoding="utf-8-sig", newline="\r\n")
    (folder.parent / "output_tensors.csv").write_text("i,name,shape,dtype\n0,score:0,[None],float32\n")
    for size, score in ((1, 26.0), (2, 26.1), (3, None)):
        inputs = {"x:0": [[1, 2, 3]], "a:0": [1], "b:0": [[0, 4]], "words:0": ["é"]}
        inputs = {name: values * size for name, values in inputs.items()} | {"gain:0": 2}
        (folder / f"input_tensor_datas_{size}.json").write_text(json.dumps(inputs))
        if score:
            outputs = {"score:0": [score] * size, "echo:0": ["é!"] * size}
            (folder / f"output_tensor_datas_{size}.json").write_text(json.dumps(outputs))
    shown, results = bench("model_1", "--sweep", "batch=1,2,3,64", "--profile", status=1)
    assert [result["check"] for result in results] == [
        "its outputs match the dataset's",
        "'score:0' differs in 2 of 2 elements: at [0] it is 26.0, and the dataset has 26.100000381469727",
        "not verified: the dataset has no outputs",
        "not verified: the inputs are random",
    ]
    assert results[3]["qps"] == pytest.approx(64 / results[3]["median"]) and "qps" not in results[1]
    assert "score" in {step["name"] for step in results[0]["profile"]} and "at batch 2: failed" in shown

    (folder / "output_tensor_datas_1.json").write_text('{"gain:0": 2}')
    (folder / "input_tensor_datas_3.json").rename(folder / "input_tensor_datas_8.json")
    frozen = Frozen(str(folder.parent), "cpu")
    assert frozen.prepare(1, None, None, None)["compared"] == {"score:0": False}
    with pytest.raises(graphc.GraphcError, match="holds a batch of 3, and its name says 8"):
        frozen.prepare(8, None, None, None)


@pytest.mark.slow
def test_graphcs_own_folder_is_timed_at_the_sizes_of_its_dataset(bench, tmp_path):
    graphc.build("ranker", "tensorflow", tmp_path / "ranker", datasets=[16, 2])
    _, results = bench("ranker")
    assert [(r["sizes"]["batch"], r["check"]) for r in results] == [
        (n, "its outputs match the dataset's") for n in (2, 16)
    ]


def test_a_folder_with_no_graph(bench, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "has no model.pb" in bench("empty", status=2)[0]
