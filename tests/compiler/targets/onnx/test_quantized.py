"""The quantised ops in the exported file, as onnxruntime runs it with its own default settings."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support import golden, spec

import graphc

N, K, TOKENS = 24, 128, 5


def int8(*shape, low=-128, high=128, dtype=torch.int8):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=dtype)


def floats(*shape, low=-2.0, high=2.0):
    return torch.empty(shape).uniform_(low, high, generator=torch.Generator().manual_seed(sum(shape)))


def scales(*shape):
    return floats(*shape, low=0.01, high=0.03)


def declared(tensors):
    return {name: {"shape": [*x.shape], "dtype": str(x.dtype).removeprefix("torch.")} for name, x in tensors.items()}


class Exported:
    """A spec of these nodes. Making it checks the file, and holds its output `y` to the golden's."""

    def __init__(self, folder, nodes, inputs, weights, opset=17):
        graph = graphc.load(spec(nodes, inputs=declared(inputs), weights=declared(weights)))
        path = graphc.build(graph, "onnx", folder, weights=weights or None, options={"opset": opset}) / "model.onnx"
        onnx.checker.check_model(path, full_check=True)
        self.graph = onnx.load(path).graph
        assert {node.domain for node in self.graph.node} == {""}
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(folder / "optimised.onnx"), 3
        feeds = {name: x.numpy() for name, x in inputs.items()}
        (self.y,) = onnxruntime.InferenceSession(path, options).run(None, feeds)
        self.optimised = onnx.load(folder / "optimised.onnx").graph
        expected = golden(graph, inputs, weights)["y"].numpy()
        np.testing.assert_allclose(self.y, expected, rtol=0, atol=3e-6 * np.abs(expected.astype("float64")).max())

    def nodes(self, op_type):
        return [node for node in self.graph.node if node.op_type == op_type]


def stored_bytes(graph):
    return sum(len(tensor.raw_data) for tensor in graph.initializer)


@pytest.mark.parametrize("stored", [True, False], ids=["stored", "computed"])
def test_an_integer_product_does_not_saturate(tmp_path, stored):
    q, w = int8(TOKENS, K), int8(N, K)
    q[:2], w[:2] = torch.tensor([[127], [-128]]), torch.tensor([[127], [-128]])
    others = {"w": w, "s": scales(N), "b": int8(N, low=-9999, high=9999, dtype=torch.int32)}
    nodes = [{"op": "static_linear", "in": ["q", "w", "s", "b"], "out": "y"}]
    model = Exported(tmp_path, nodes, {"q": q} | ({} if stored else others), others if stored else {})
    assert len(model.nodes("MatMulInteger")) == 1
    assert stored_bytes(model.optimised) < 1.2 * N * K


@pytest.mark.parametrize("opset", [17, 21, 23])
@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("bits", [8, 4])
def test_a_weight_stays_packed_and_the_activations_stay_floats(tmp_path, bits, groups, opset):
    rows = 255
    weights = {"w": int8(rows, K * bits // 8), "s": scales(rows, groups), "z": int8(rows, groups, low=-8, high=8)}
    nodes = [{"op": "weight_only_linear", "in": ["x", "w", "s", "z"], "out": "y", "bits": bits}]
    model = Exported(tmp_path, nodes, {"x": floats(2, TOKENS, K)}, weights, opset)
    for graph in (model.graph, model.optimised):
        assert stored_bytes(graph) < sum(x.nbytes for x in weights.values()) + 1000
    kinds = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    assert kinds["w"] == (onnx.TensorProto.INT4 if bits == 4 and opset >= 21 else onnx.TensorProto.INT8)
    blocks = [a.i for node in model.nodes("DequantizeLinear") for a in node.attribute if a.name == "block_size"]
    assert blocks == [K // groups] * (groups > 1 and opset >= 21)


@pytest.mark.parametrize(("zero", "groups"), [(0, 2), (8, 2), (-9, 1)])
def test_a_zero_point_may_be_absent_or_too_large_for_int4(tmp_path, zero, groups):
    weights = {"w": int8(N, 3), "s": scales(N, groups), "z": torch.full((N, groups), zero, dtype=torch.int8)}
    nodes = [{"op": "weight_only_linear", "in": ["x", "w", "s", "z"], "out": "y", "bits": 4}]
    model = Exported(tmp_path, nodes, {"x": floats(TOKENS, 6)}, weights, 21)
    assert ("z" in {tensor.name for tensor in model.graph.initializer}) == bool(zero)


def test_a_weight_that_two_nodes_read_is_stored_once(tmp_path):
    nodes = [{"op": "static_linear", "in": [q, "w", "s"], "out": f"{q}w"} for q in "pq"]
    nodes.append({"op": "add", "in": ["pw", "qw"], "out": "y"})
    model = Exported(tmp_path, nodes, {"p": int8(1, K), "q": int8(TOKENS, K)}, {"w": int8(N, K), "s": scales(N)})
    assert stored_bytes(model.graph) < 1.2 * N * K


@pytest.mark.parametrize("offset", [-4, 3])
@pytest.mark.parametrize("width", [1, 2])
def test_the_offset_is_added_before_a_tie_is_rounded(tmp_path, offset, width):
    weights = {"s": torch.full((width,), 0.5), "o": torch.full((width,), offset, dtype=torch.int8)}
    nodes = [{"op": "quantize", "in": ["x", "s", "o"], "out": "y"}]
    model = Exported(tmp_path, nodes, {"x": torch.arange(-80, 80, 0.25).view(-1, 2)}, weights)
    assert (model.y.min(), model.y.max(), len(model.nodes("QuantizeLinear"))) == (-128, 127, 1)


@pytest.mark.parametrize("reader", ["dequantize", "dequantize_by_column", "weight_only_linear"])
def test_a_reader_does_not_take_the_zero_point_of_the_quantiser(tmp_path, reader):
    weights = {"s": scales(1), "o": torch.tensor([4 * (reader == "dequantize")], dtype=torch.int8)}
    nodes = [{"op": "quantize", "in": ["x", "s", "o"], "out": "q"}]
    if reader == "weight_only_linear":
        weights |= {"t": scales(N, 1), "z": int8(N, 1) * 0}
        nodes.append({"op": reader, "in": ["x", "q", "t", "z"], "out": "y"})
    else:
        weights["t"] = scales(1 if reader == "dequantize" else K)
        nodes.append({"op": "dequantize", "in": ["q", "t"], "out": "y"})
    Exported(tmp_path, nodes, {"x": floats(N, K)}, weights)


@pytest.mark.parametrize("quantised_weight", [True, False])
def test_a_product_between_quantisers_is_not_taken_for_an_int8_one(tmp_path, quantised_weight):
    own = {"w": int8(N, K), "ws": scales(N, 1), "z": int8(N, 1) * 0} if quantised_weight else {"w": floats(N, K)}
    nodes = [
        {"op": "quantize", "in": ["x", "s"], "out": "q"},
        {"op": "dequantize", "in": ["q", "s"], "out": "d"},
        {"op": "weight_only_linear" if quantised_weight else "linear", "in": ["d", *own], "out": "p"},
        {"op": "quantize", "in": ["p", "coarse"], "out": "y"},
    ]
    weights = own | {"s": torch.tensor([1 / 64]), "coarse": torch.tensor([0.5])}
    Exported(tmp_path, nodes, {"x": floats(TOKENS, K)}, weights)


@pytest.mark.parametrize("stored", [True, False], ids=["stored", "computed"])
@pytest.mark.parametrize("op", ["expert_dynamic_linear", "expert_weight_only_linear"])
def test_experts_stay_packed(tmp_path, op, stored):
    if op == "expert_dynamic_linear":
        rows, more = {"q": int8(TOKENS, K), "t": scales(TOKENS)}, {}
        weights = {"w": int8(16, N, K), "s": scales(16, N)}
    else:
        rows, more = {"x": floats(TOKENS, K)}, {"bits": 4}
        weights = {"w": int8(16, N, K // 2), "s": scales(16, N, 2), "z": int8(16, N, 2, low=-8, high=8)}
    inputs = rows | {"ids": int8(TOKENS, 2, low=0, high=16, dtype=torch.int64)}
    nodes = [{"op": op, "in": [*rows, *weights, "ids"], "out": "y", **more}]
    model = Exported(tmp_path, nodes, inputs | ({} if stored else weights), weights if stored else {}, 21)
    assert stored_bytes(model.optimised) < sum(x.nbytes for x in weights.values()) + 2000
