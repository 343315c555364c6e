"""A model that is imported in float32 keeps, under another --dtype, the precision that its author chose."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import case
from support.importing import Function, imported
from torch import nn

import graphc
from graphc import _import

RATES = (500.0 ** -(np.arange(24) / 24)).astype(np.float32)
PLACES = np.arange(2990, 3000)


def run(result, dtype, inputs, target="torch"):
    graph = graphc.load(result.spec, dtype=dtype)
    return graph, graphc.compile(graph, target, result.weights)(inputs)


def wide_ops(graph):
    return sorted({node.op.name for node in graph.nodes if node.outputs[0].dtype == "float32"} - {"cast"})


def assert_close(actual, expected, limit):
    actual, expected = torch.as_tensor(actual).double(), torch.as_tensor(expected).double()
    assert (actual - expected).norm() <= limit * expected.norm()


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("target", [case("torch", slow=True), "atb"])
def test_positions_and_angles_stay_wide(target):
    def rotate(m, x, places):
        counted = (torch.arange(x.shape[0]) + 2000).to(x.dtype)[:, None] * torch.from_numpy(RATES)
        given = torch.outer(places.float(), m.rates)
        return x * torch.cat([counted.cos(), given.sin()], -1).to(x.dtype)

    module = Function(rotate, rates=nn.Buffer(torch.from_numpy(RATES)))
    x, places = normal(10, 48), torch.from_numpy(PLACES)
    free = [({0: torch.export.Dim.DYNAMIC},) * 2]
    result, _ = imported(module, (x, places), dynamic_shapes=free)
    inputs = dict(zip(result.spec["inputs"], (x[:7], places[:7]), strict=True))
    graph, outputs = run(result, "bfloat16", inputs, target)
    assert outputs["output"].dtype == torch.bfloat16
    assert_close(outputs["output"], module(x[:7], places[:7]), 0.01)
    assert graphc.verify(graph, target, weights=result.weights).passed


def test_a_cast_to_float32_is_told_from_a_cast_to_the_dtype_of_the_model():
    def forward(m, x):
        dtype = x.dtype
        h = x.to(m.layer.weight.dtype).tanh().sin()
        wide = h.to(torch.float32)
        scaled = (wide * 1000).square().float() * m.gain
        return m.layer(h + (scaled / scaled.mean(-1, keepdim=True)).to(dtype)).to(dtype).sigmoid().erf()

    module = Function(forward, layer=nn.Linear(16, 16), gain=nn.Parameter(normal(16).abs()))
    result, _ = imported(module, (x := normal(4, 16),))
    graph, outputs = run(result, "float16", {"input_0": x})
    assert wide_ops(graph) == ["div", "mean", "mul", "pow"]
    assert_close(outputs["output"], module(x).detach(), 2e-3)


def test_a_dtype_argument_and_a_wide_output():
    def forward(m, x):
        total = torch.zeros(4, 8, dtype=torch.float32)
        for _ in range(3):
            total += x
        return x.sum(-1, dtype=torch.float32) / 8, (total / 3).type_as(x)

    result, _ = imported(Function(forward), (normal(4, 8),))
    _, outputs = run(result, "float16", {"input_0": torch.full((4, 8), 40000.0)})
    assert [(y.dtype, y.unique().item()) for y in outputs.values()] == [(torch.float32, 4e4), (torch.float16, 4e4)]


def test_a_change_through_a_cast_that_does_nothing_still_reaches_the_tensor():
    def forward(m, x):
        h = x + 1
        h.to(x.dtype).mul_(3)
        return h

    _, graph = imported(Function(forward), (normal(4),))
    assert [node.op.name for node in graph.nodes] == ["add", "mul"]


def test_code_for_float32_alone_and_single_ops_get_no_casts():
    def forward(m, x, mask):
        h = m.layer((x * mask.float()).tanh())
        return F.softmax(h, -1, dtype=torch.float32).to(h.dtype) @ m.layer.weight

    result, _ = imported(Function(forward, layer=nn.Linear(8, 8)), (normal(4, 8), normal(4, 8) > 0))
    assert "wide" not in str(result.spec)


@pytest.mark.parametrize("target", [case("torch", slow=True), "atb"])
def test_what_torch_computes_wide_inside_one_op(target):
    module = Function(lambda m, x: (F.normalize(x), x.std(-1), x.norm(dim=0), x / x.shape[0]))
    result, _ = imported(module, (x := 900 * normal(5, 64),), dynamic_shapes=[({0: torch.export.Dim.DYNAMIC},)])
    _, outputs = run(result, "float16", {"input_0": x}, target)
    for actual, expected in zip(outputs.values(), module(x), strict=True):
        assert actual.dtype == torch.float16
        assert_close(actual, expected, 1e-3)


@pytest.mark.parametrize("imported_in", [torch.float32, torch.bfloat16])
def test_a_fill_of_the_lowest_value_follows_the_dtype(imported_in):
    def forward(m, x, keep):
        lowest = torch.finfo(x.dtype).min
        table = torch.full((6, 6), lowest, dtype=x.dtype).triu(1)
        return x.masked_fill(~keep, lowest), (1 - keep.to(x.dtype)) * lowest, F.pad(x, (0, 1), value=lowest), table

    module, inputs = Function(forward), {"input_0": normal(6, 6).bfloat16(), "input_1": normal(6, 6).T > 0}
    result = _import.translated(module, (inputs["input_0"].to(imported_in), inputs["input_1"]), {}, None, (), ())
    for dtype in ("float16", "bfloat16", "float32"):
        expected = module(inputs["input_0"].to(getattr(torch, dtype)), inputs["input_1"])
        torch.testing.assert_close(tuple(run(result, dtype, inputs)[1].values()), expected, rtol=0, atol=0)


def test_a_factor_of_a_module_in_half_precision_is_not_rounded():
    module, x = Function(lambda m, x: (x * 1e-8, x * 0.3, x / 7e4)), (1e4 * normal(64)).half()
    result, _ = imported(module, (x,))
    torch.testing.assert_close(tuple(run(result, None, {"input_0": x})[1].values()), module(x), rtol=0, atol=0)


def test_an_exported_program_keeps_what_lies_between_two_casts():
    module = Function(lambda m, x: (x.float().square().sum(-1).sqrt() * 2).to(x.dtype))
    program = torch.export.export(module, (x := 900 * normal(3, 8),))
    before = program.graph_module.code
    result, _ = imported(program)
    assert program.graph_module.code == before
    assert_close(run(result, "float16", dict.fromkeys(result.spec["inputs"], x))[1]["output"], module(x), 1e-3)


def test_onnx():
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 17]>
        model (float[10, 24] x, int64[10, 1] places) => (float[10, 24] turned, float[10, 24] size, float[1, 1] norm) {
            counted = Cast<to = 1>(places)
            angles = Mul(counted, rates)
            cos = Cos(angles)
            turned = Mul(x, cos)
            wide = Cast<to = 1>(x)
            squares = Mul(wide, wide)
            roots = Sqrt(squares)
            size = Cast<to = 1>(roots)
            norm = ReduceL2(x)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(RATES, "rates"))
    x = 900 * normal(10, 24).numpy()
    _, outputs = run(imported(model)[0], "float16", {"x": x, "places": PLACES[:, None]})
    expected = x * np.cos(PLACES[:, None] * RATES), abs(x), np.linalg.norm(x, keepdims=True)
    for actual, wanted in zip(outputs.values(), expected, strict=True):
        assert_close(actual, wanted, 1e-3)


@pytest.mark.slow
def test_tensorflow(tmp_path):
    tf = pytest.importorskip("tensorflow")

    def forward(x, places):
        turned = x * tf.cos(tf.cast(places, tf.float32)[:, None] * RATES)
        return tf.where(x > 0, turned, tf.float32.min, name="y")

    signature = tf.TensorSpec([None, 24], name="x"), tf.TensorSpec([None], tf.int64, name="places")
    traced = tf.function(forward, autograph=False).get_concrete_function(*signature)
    (tmp_path / "model.pb").write_bytes(traced.graph.as_graph_def().SerializeToString())
    x = normal(10, 24).numpy()
    (y,) = run(imported(tmp_path / "model.pb")[0], "float16", {"x": x, "places": PLACES})[1].values()
    assert_close(y[x > 0], (x * np.cos(PLACES[:, None] * RATES))[x > 0], 1e-3)
    assert y[x <= 0].unique().tolist() == [-65504]
