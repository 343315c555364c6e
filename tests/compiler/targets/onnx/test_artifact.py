"""What `build` leaves for the onnx target."""

import logging

import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.numpy import load_file
from support import SMALL, assert_verified, spec

import graphc
from graphc.runtimes.backends.base import get_runtime, import_artifact


def run_file(folder, path=None):
    return onnxruntime.InferenceSession(path or folder / "model.onnx").run(
        None, load_file(folder / "inputs.safetensors")
    )


@pytest.mark.parametrize("opset", [17, 23])
@pytest.mark.parametrize(
    ("name", "dtype"), [("lenet5", "float32"), ("ranker", "bfloat16"), ("llama_prefill", "float16")]
)
def test_model_passes_the_full_checker_under_the_names_of_the_spec(tmp_path, name, dtype, opset):
    graph = graphc.load(name, SMALL.get(name), dtype)
    path = graphc.build(graph, "onnx", tmp_path, options={"opset": opset}) / "model.onnx"
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", opset)]
    assert [port.name for port in model.graph.input] == [*graph.inputs, *graph.state]
    assert [port.name for port in model.graph.output] == [*graph.outputs, *(f"{name}.next" for name in graph.state)]
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param in graph.dims
    assert set(graph.weights) <= {tensor.name for tensor in model.graph.initializer}
    named = {value.name for value in graph.computed() if not value.state and not value.name.startswith("rope.")}
    assert named <= {tensor for node in model.graph.node for tensor in node.output}
    fused = {"Attention", "RMSNormalization", "RotaryEmbedding"} & {node.op_type for node in model.graph.node}
    assert len(fused) == (3 if (name, opset) == ("llama_prefill", 23) else 0)


def test_without_weights_the_model_holds_sampled_ones_and_the_build_says_so(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "graphc"):
        graphc.build("lenet5", "onnx", tmp_path, inputs={"image": np.ones((2, 1, 28, 28), "float32")}, seed=4)
    assert "random weights, from seed 4" in caplog.text
    expected = graphc.compile("lenet5", "torch", seed=4)(image=np.ones((2, 1, 28, 28)))["logits"]
    np.testing.assert_allclose(run_file(tmp_path)[0], expected, atol=1e-5)


def test_large_weights_are_external_data(tmp_path):
    folder = graphc.build("ranker", "onnx", tmp_path / "embedded", sample=True)
    model = import_artifact(folder)
    model.builder.EMBEDDED_BYTES = 1 << 20
    model.export(load_file(folder / "weights.safetensors"), tmp_path)
    assert (tmp_path / "model.onnx").stat().st_size < 1 << 15 < (tmp_path / "model.onnx.data").stat().st_size
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    np.testing.assert_array_equal(run_file(folder, tmp_path / "model.onnx"), run_file(folder))


@pytest.mark.parametrize(("dtype", "notes"), [("float16", 1), ("float32", 0), ("bfloat16", 0)])
def test_the_report_says_when_float16_was_computed_in_float32(verify_on, dtype, notes):
    result = verify_on("onnx", graphc.load("lenet5", dtype=dtype))
    assert sum("nothing about half-precision rounding" in note for note in result.notes) == notes


def test_a_float16_tensor_inside_a_float32_graph_gets_that_note_too(verify_on):
    nodes = [
        {"op": "cast", "in": "x", "out": "half", "to": "float16"},
        {"op": "mul", "in": ["half", "half"], "out": "square"},
        {"op": "cast", "in": "square", "out": "y", "to": "float32"},
    ]
    result = verify_on("onnx", graphc.load(spec(nodes, inputs={"x": [9]})))
    assert result.passed
    assert any("nothing about half-precision rounding" in note for note in result.notes)


@pytest.mark.parametrize("opset", [16, 24, "17", 17.0])
def test_an_opset_out_of_range_is_refused(tmp_path, opset):
    with pytest.raises(graphc.GraphcError, match="from 17 to 23"):
        graphc.build("lenet5", "onnx", tmp_path, options={"opset": opset})


def test_a_float64_convolution_is_refused_by_name(tmp_path):
    with pytest.raises(graphc.UnsupportedError, match="conv2d 'conv1': onnxruntime has no float64"):
        graphc.build(graphc.load("lenet5", dtype="float64"), "onnx", tmp_path)


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="CUDA is here")
def test_cuda_is_not_replaced_by_the_cpu():
    with pytest.raises(graphc.GraphcError, match="onnxruntime-gpu"):
        graphc.compile("lenet5", "onnx", device="cuda")


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_cuda_provider_that_is_listed_and_does_not_start_is_missing(monkeypatch, command):
    """As onnxruntime-gpu does on a machine without a GPU."""
    listed = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: listed)
    assert "CUDA provider does not start" in command("verify", "mlp", "-t", "onnx", "--device", "cuda:98", status=3)
    monkeypatch.setattr(onnxruntime.InferenceSession, "get_providers", lambda _: listed)
    assert get_runtime("onnx").missing("cuda:97") is None


def test_a_float16_node_reads_the_values_that_are_exposed(verify_on):
    """Among this many sums some nearly cancel, and would show an operand that was not rounded."""
    assert_verified(verify_on("onnx", graphc.load("mlp", {"batch": 1000, "hidden": 64}, "float16")))
