"""Values and rounding of everything but attention, against torch's own functions in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as functional

from graphc.runtimes.atb_sim import AtbWarning


def halves(*shapes, dtype=torch.float16):
    return [torch.randn(shape).to(dtype) for shape in shapes]


@pytest.fixture
def check(run_op):
    """Compare with exact results, allowing `steps` units in the last place of the outputs' dtype."""

    def compare(op_type, params, inputs, expected, steps=1, dtype=None):
        like = [item.to(dtype or inputs[0].dtype) if item.is_floating_point() else item for item in expected]
        for actual, wanted in zip(run_op(op_type, params, inputs, like), expected, strict=True):
            tolerance = steps * torch.finfo(actual.dtype).eps if actual.is_floating_point() else 0
            torch.testing.assert_close(actual.double(), wanted.double(), rtol=tolerance, atol=tolerance / 2)

    return compare


@pytest.mark.parametrize("transpose_x", [False, True])
@pytest.mark.parametrize("transpose_weight", [False, True])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_linear(check, transpose_x, transpose_weight, batch):
    x, weight = halves((*batch, 3, 5), (*batch, 5, 4))
    bias = torch.randn(*batch, 4)
    inputs = [x.mT.contiguous() if transpose_x else x, weight.mT.contiguous() if transpose_weight else weight, bias]
    expected = x.double() @ weight.double() + bias.unsqueeze(-2)
    check("Linear", {"transposeA": transpose_x, "transposeB": transpose_weight}, inputs, [expected])


def test_linear_with_a_weight_of_several_panels(check):
    x, weight = halves((2, 2048), (1100, 2048))
    bias, total = torch.randn(1100), torch.randn(2, 1100)
    product = x.double() @ weight.double().T
    check("Linear", {}, [x, weight, bias], [product + bias])
    check("Linear", {"hasBias": False, "enAccum": True}, [x, weight, total], [product + total], 5e3, torch.float32)


@pytest.mark.parametrize(("bias_dtype", "expected"), [(torch.float16, 2048), (torch.float32, 2050)])
def test_linear_rounds_before_a_half_bias_only(run_op, bias_dtype, expected):
    x = torch.tensor([[2048, 1]]).half()
    (y,) = run_op("Linear", {}, [x, torch.ones(1, 2).half(), torch.ones(1, dtype=bias_dtype)], [x[:, :1]])
    assert y.item() == expected


def unit_rms(x, epsilon):
    return x.double() / (x.double().pow(2).mean(-1, keepdim=True) + epsilon).sqrt()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rms_norm_forms(check, dtype):
    x, residual, bias, gamma = halves((3, 2, 16), (3, 2, 16), (16,), (1, 16), dtype=dtype)
    plain = {"layerType": "RMS_NORM_NORM"}
    check("RmsNorm", {**plain, "normParam": {"epsilon": 0.5}}, [x, gamma], [unit_rms(x, 0.5) * gamma], 0.51)
    gemma = {**plain, "normParam": {"modelType": "GEMMA_MODEL"}}
    check("RmsNorm", gemma, [x, gamma], [unit_rms(x, 1e-5) * (1 + gamma.double())], 0.51)
    total = x.double() + bias + residual
    before = {"layerType": "RMS_NORM_PRENORM", "preNormParam": {"epsilon": 0.25, "hasBias": True}}
    check("RmsNorm", before, [x, bias, residual, gamma], [unit_rms(total, 0.25) * gamma, total], 0.51)
    after = {"layerType": "RMS_NORM_POSTNORM", "normParam": {"epsilon": 9}}
    check("RmsNorm", after, [x, residual, gamma], [unit_rms(x.double() + residual, 1e-5) * gamma], 0.51)


def test_rms_norm_rstd_and_half_precision_scaling(check):
    x, gamma = halves((4, 16), (16,))
    rstd = (x.double().pow(2).mean(-1, keepdim=True) + 1e-5) ** -0.5
    params = {"layerType": "RMS_NORM_NORM", "normParam": {"rstd": True}}
    check("RmsNorm", params, [x.float(), gamma.float()], [x * rstd * gamma, rstd], 4)
    params["normParam"] = {"precisionMode": "HIGH_PERFORMANCE_MODE"}
    check("RmsNorm", params, [x, gamma], [(x * rstd).half() * gamma], 0)


def test_layer_norm_forms(check):
    x, residual, gamma, beta = halves((2, 3, 16), (2, 3, 16), (3, 16), (3, 16))
    params = {"layerType": "LAYER_NORM_NORM", "normParam": {"beginNormAxis": 1, "epsilon": 0.5}}
    expected = functional.layer_norm(x.double(), (3, 16), gamma.double(), beta.double(), 0.5)
    check("LayerNorm", params, [x, gamma, beta], [expected])
    total = x.double() + 2 * residual.double()
    expected = functional.layer_norm(total, (16,), gamma[0].double(), beta[0].double())
    inputs = [x, residual, gamma[0], beta[0]]
    zoom = {"zoomScaleValue": 2}
    check("LayerNorm", {"layerType": "LAYER_NORM_PRENORM", "preNormParam": zoom}, inputs, [expected, total])
    check("LayerNorm", {"layerType": "LAYER_NORM_POSTNORM", "postNormParam": zoom}, inputs, [expected])


@pytest.mark.parametrize(
    ("op_type", "params", "formula"),
    [
        ("Split", {"splitDim": -1}, lambda x: [x[..., :2], x[..., 2:]]),
        ("Split", {"splitDim": 2, "splitNum": 3, "splitSizes": [1, 2, 1]}, lambda x: np.split(x, [1, 3], 2)),
        ("Slice", {"offsets": [1, -2, 1], "size": [1, -1, 2]}, lambda x: [x[1:2, -2:, 1:3]]),
        ("Transpose", {"perm": [2, 0, 1]}, lambda x: [x.transpose(2, 0, 1)]),
        ("Repeat", {"multiples": [2, 1, 2, 3]}, lambda x: [np.tile(x, (2, 1, 2, 3))]),
        ("AsStrided", {"size": [2, 2], "stride": [0, 5], "offset": [3]}, lambda x: [x.ravel()[[[3, 8], [3, 8]],]]),
        ("Sort", {"num": [2]}, lambda x: [-np.sort(-x)[..., :2], np.argsort(-x)[..., :2].astype("int32")]),
        ("Reduce", {"reduceType": "REDUCE_SUM", "axis": [2, 0]}, lambda x: [x.sum((0, 2))]),
    ],
)
def test_rearrangements_are_exact(check, op_type, params, formula):
    x = torch.randperm(24).view(2, 3, 4).half()
    check(op_type, params, [x], [torch.from_numpy(part.copy()) for part in formula(x.numpy())], 0)


def test_gather_concat_and_pad(check):
    x, y = halves((2, 3, 4), (2, 1, 4))
    indices = torch.tensor([[2, 0], [1, 1]])
    for axis in (1, 2):
        check("Gather", {"axis": axis}, [x, indices], [torch.from_numpy(x.numpy().take(indices.numpy(), axis))], 0)
    batched = torch.stack([x[0][:, [2, 0]], x[1][:, [1, 1]]])
    check("Gather", {"axis": 2, "batchDims": 1}, [x, indices.int()], [batched], 0)
    check("Concat", {"concatDim": -2}, [x, y], [torch.from_numpy(np.concatenate([x.numpy(), y.numpy()], 1))], 0)
    packed, lengths = x.view(6, 4), torch.tensor([[2], [4]]).int()
    check("Pad", {}, [packed, torch.zeros(1, 6).int(), lengths, torch.zeros(2, 4).long()], [packed[[1, 5]]], 0)


def test_fill_and_where(check, run_op):
    check("Fill", {"value": [-1e9], "outDim": [2]}, [], [torch.full((2,), -torch.inf)], 0, torch.float16)
    x, condition = torch.tensor([-0.0, torch.nan, 3]).half(), torch.tensor([2, 0, 0], dtype=torch.int8)
    check("Fill", {"value": [7], "withMask": True}, [x, condition == 0], [torch.tensor([0.0, 7, 7])], 0)
    (chosen,) = run_op("Where", {}, [condition, x, torch.tensor([torch.nan, torch.inf, 5]).half()], [x])
    assert chosen.tolist() == [0, torch.inf, 5]
    assert not chosen[0].signbit()


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("ADD", lambda x, y: x + y),
        ("SUB", lambda x, y: x - y),
        ("MUL", lambda x, y: x * y),
        ("REALDIV", lambda x, y: x / y),
        ("LESS", lambda x, y: (x < y).char()),
        ("GREATER", lambda x, y: (x > y).char()),
        ("EQUAL", lambda x, y: (x == y).char()),
    ],
)
def test_binary_elewise(check, name, formula):
    (x,) = halves((4, 5))
    check("Elewise", {"elewiseType": f"ELEWISE_{name}"}, [x, x[1]], [formula(x.double(), x[1].double())], 0.51)


def test_integer_and_logical_elewise(check):
    large = torch.tensor([2**40 + 1, -3])
    check("Elewise", {"elewiseType": "ELEWISE_ADD"}, [large, large], [2 * large])
    x, y = torch.tensor([0, 0, 2, 1]).char(), torch.tensor([0, 1, 0, 4]).char()
    check("Elewise", {"elewiseType": "ELEWISE_LOGICAL_AND"}, [x, y], [torch.tensor([0, 0, 0, 1]).char()])
    check("Elewise", {"elewiseType": "ELEWISE_LOGICAL_OR"}, [x, y], [torch.tensor([0, 1, 1, 1]).char()])
    check("Elewise", {"elewiseType": "ELEWISE_LOGICAL_NOT"}, [x], [torch.tensor([1, 1, 0, 0]).char()])


@pytest.mark.parametrize(
    ("op_type", "params", "formula"),
    [
        ("Elewise", {"elewiseType": "ELEWISE_MULS", "mulsParam": {"varAttr": 0.3}}, lambda x: 0.3 * x),
        ("Elewise", {"elewiseType": "ELEWISE_MULS"}, torch.zeros_like),
        ("Elewise", {"elewiseType": "ELEWISE_NEG"}, lambda x: -x),
        ("Elewise", {"elewiseType": "ELEWISE_TANH"}, lambda x: 1 - 2 / ((2 * x).exp() + 1)),
        ("Elewise", {"elewiseType": "ELEWISE_COS"}, torch.cos),
        ("Elewise", {"elewiseType": "ELEWISE_SIN"}, torch.sin),
        ("Activation", {"activationType": "ACTIVATION_FAST_GELU"}, lambda x: x / (1 + (-1.702 * x).exp())),
        ("Activation", {"activationType": "ACTIVATION_SWISH"}, functional.silu),
        ("Activation", {"activationType": "ACTIVATION_SWISH", "scale": 3}, lambda x: functional.silu(3 * x) / 3),
        ("Activation", {"activationType": "ACTIVATION_SIGMOID"}, lambda x: 1 / (1 + (-x).exp())),
        (
            "Activation",
            {"activationType": "ACTIVATION_SWIGLU_FORWARD"},
            lambda x: x[..., :2] * functional.glu(torch.cat([x[..., 2:], x[..., :2]], -1)),
        ),
        ("Softmax", {"axes": [-1]}, lambda x: x.exp() / x.exp().sum(-1, keepdim=True)),
        ("Softmax", {"axes": [0, 1]}, lambda x: x.exp() / x.exp().sum((0, 1), keepdim=True)),
    ],
)
def test_functions_are_rounded_once(check, op_type, params, formula):
    (x,) = halves((2, 3, 4))
    check(op_type, params, [x], [formula(x.double())], 0.51)


def test_float32_activations(check):
    x = torch.linspace(-5, 5, 40)
    gelu = {"activationType": "ACTIVATION_GELU"}
    check("Activation", gelu, [x], [functional.gelu(x.double(), approximate="tanh")], 4)
    check("Activation", {**gelu, "geluMode": "NONE_MODE"}, [x], [functional.gelu(x.double())], 4)
    check("Activation", {"activationType": "ACTIVATION_RELU"}, [x], [functional.relu(x)], 0)
    check("Activation", {"activationType": "ACTIVATION_LOG"}, [x.double().exp().float()], [x], 4)
    check("Elewise", {"elewiseType": "ELEWISE_CAST"}, [x], [x.half()], 0, torch.float16)
    leaf, gradient = x.double().requires_grad_(), torch.randn(20)
    (functional.silu(leaf[:20]) * leaf[20:]).backward(gradient.double())
    check("Activation", {"activationType": "ACTIVATION_SWIGLU_BACKWARD"}, [gradient, x], [leaf.grad], 16)


def test_reduce_max_and_min(check):
    x = torch.tensor([[1, 9], [4, -2]]).int()
    check("Reduce", {"reduceType": "REDUCE_MAX", "axis": [0]}, [x], [torch.tensor([4, 9]).int()])
    check("Reduce", {"reduceType": "REDUCE_MIN", "axis": [1]}, [x], [torch.tensor([1, -2]).int()])


@pytest.mark.parametrize("chunks", [2, 4, 16])
@pytest.mark.parametrize(("table_format", "rows"), [(0, [0, 1, 2, 3, 4]), (1, [0, 1, 0, 1, 2])])
@pytest.mark.parametrize(("table_dtype", "steps"), [(torch.float32, 0.51), (torch.float16, 4)])
def test_rope(check, chunks, table_format, rows, table_dtype, steps):
    q, k = halves((5, 32), (5, 16))
    cos, sin = torch.rand(2, 7, 16).to(table_dtype)
    width = 16 // chunks
    turn = torch.zeros(16, 16, dtype=torch.float64)
    for column in range(16):
        is_first = column // width % 2 == 0
        turn[column + width if is_first else column - width, column] = -1 if is_first else 1
    heads = [x.double().view(5, -1, 16) for x in (q, k)]
    expected = [(x * cos[rows, None] + x @ turn * sin[rows, None]).flatten(1) for x in heads]
    params = {"rotaryCoeff": chunks, "cosFormat": table_format}
    check("Rope", params, [q, k, cos, sin, torch.tensor([2, 3]).int()], expected, steps)


def test_reshape_and_cache_writes_only_the_addressed_rows(make_op, run_op):
    key, value, key_cache, value_cache = halves((3, 2, 4), (3, 2, 3), (2, 3, 2, 4), (2, 3, 2, 3))
    inputs = [key, value, key_cache, value_cache, torch.tensor([4, -1, 0]).int()]
    fed = {f"in{index}": tensor.npu() for index, tensor in enumerate(inputs)}
    make_op("ReshapeAndCache").forward(fed, {"out0": fed["in2"], "out1": fed["in3"]})
    for new, cache, name in ((key, key_cache, "in2"), (value, value_cache, "in3")):
        cache[1, 1], cache[0, 0] = new[0], new[2]
        assert torch.equal(fed[name].cpu(), cache)

    with pytest.warns(AtbWarning, match="not copied"):
        fresh, _ = run_op("ReshapeAndCache", {}, inputs, [key_cache, value_cache])
    assert fresh.isnan().flatten(2).all(2).tolist() == [[False, True, True], [True, False, True]]
