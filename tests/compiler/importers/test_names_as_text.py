"""A name in an imported model is only ever a name: in the spec, and in what every target generates from it."""

import ast

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from support import case

import graphc
from graphc.compiler.targets import NAMES

ODD = [
    '"""); odd_call(); ("""',
    "'); odd_call() # \\",
    "{odd_call()}",
    "{{ odd_call() }}",
    "*a, &b: !c [d]} # e",
    "1e5",
]


def model_with(text):
    """Its input, dim, weights, nodes and output are all named after the text. Its layers make a `repeat`."""
    nodes, weights, last = [], [], text
    for layer in range(5):
        scope = f"/{text}\n/{text}.{layer}"
        weights.append(numpy_helper.from_array(np.eye(16, dtype=np.float32) * 2, f"{text}\n.{layer}.{text}"))
        nodes.append(helper.make_node("MatMul", [last, weights[-1].name], [f"{scope}/p"], f"{scope}/MatMul"))
        nodes.append(helper.make_node("Relu", [f"{scope}/p"], [last := f"{text}{layer}"], f"{scope}/Relu"))
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [f"{text}\n", 16])] for name in (text, last)]
    graph = helper.make_graph(nodes, f"{text}\n{text}", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


@pytest.mark.parametrize("text", [case(text, slow=index > 0) for index, text in enumerate(ODD)])
def test_an_odd_name_reads_back_and_becomes_no_code(tmp_path, text):
    graph, weights = graphc.import_model(model_with(text), output=tmp_path / "m.yaml")
    assert (list(graph.inputs), list(graph.outputs)) == ([text], [f"{text}4"])
    assert "repeat" in (tmp_path / "m.yaml").read_text()
    outputs = graphc.compile(graph, "torch", weights)({text: torch.ones(3, 16)})
    assert outputs[f"{text}4"].unique().tolist() == [32]
    for target in NAMES:
        graphc.build(graphc.load(tmp_path / "m.yaml", dtype="float16"), target, tmp_path / target)
        sources = list((tmp_path / target).rglob("*.py"))
        assert sources
        calls = (each for file in sources for each in ast.walk(ast.parse(file.read_text())) if type(each) is ast.Call)
        assert "odd_call()" not in {ast.unparse(call) for call in calls if not call.args}
