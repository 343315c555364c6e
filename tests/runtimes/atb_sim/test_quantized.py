"""The quantised operations: worked examples, the rounding of each quantiser, and the dtypes that go together."""

import pytest
import torch

from graphc.runtimes.atb_sim import AtbRefusalError

F16, BF16, F32, I8, I32, I64 = torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.int32, torch.int64
STATIC = {"elewiseType": "ELEWISE_QUANT_PER_CHANNEL"}
DYNAMIC = {"elewiseType": "ELEWISE_DYNAMIC_QUANT"}
TO_F16, TO_BF16 = {"outDataType": "ACL_FLOAT16"}, {"outDataType": "ACL_BF16"}
BY_TOKEN = {"isBF16": False, "hasPerTokenScale": True}
INT8_CACHE = {"headNum": 1, "quantType": "TYPE_DEQUANT_FUSION"}
PAGED = "i8:1x16x1x16 i8:1x16x1x16 i32:1x1 i32:1=1*"
BITS_OF_A_THOUSANDTH = 981668463
VALUES, BYTES = [-8, -1, 0, 7, 1, 2, -3, 4], [-8, 112, 33, 77]


def t(values, dtype):
    return torch.tensor(values, dtype=dtype)


def like(dtype, *shape):
    return torch.zeros(shape, dtype=dtype)


def norm(**keys):
    return {"layerType": "RMS_NORM_NORM", "normParam": {"quantType": "QUANT_INT8", **keys}}


@pytest.fixture
def quantise(run_op):
    def run(x, scale, offset, dtype=F16):
        inputs = [t(x, dtype), t(scale, dtype), t(offset, I8)]
        return run_op("Elewise", STATIC, inputs, [inputs[0].to(I8)])[0].tolist()

    return run


@pytest.mark.parametrize(
    ("op_type", "params", "scale", "dtype"),
    [
        ("Linear", TO_F16, t([BITS_OF_A_THOUSANDTH], I64), F16),
        ("Linear", TO_F16, t([BITS_OF_A_THOUSANDTH + 2**46], I64), F16),
        ("Linear", TO_BF16, t([0.001], F32), BF16),
        ("W8A8MatMul", {"transposeB": True, "hasBias": True, "isBF16": False}, t([BITS_OF_A_THOUSANDTH], I64), F16),
        ("W8A8MatMul", {"transposeB": True, "hasBias": True}, t([0.001], F32), BF16),
    ],
)
def test_a_static_layer(run_op, quantise, op_type, params, scale, dtype):
    q = quantise([[1, -0.5, 0.3, 7]], [0.05], [3], dtype)
    assert q == [[23, -7, 9, 127]]
    last = [t([175], I32), scale][:: 1 if op_type == "Linear" else -1]
    (y,) = run_op(op_type, params, [t(q, I8), t([[10, -20, 30, 5]], I8), *last], [like(dtype, 1, 1)])
    assert y.item() == t(1.45, dtype).item()


def test_a_dynamic_layer_adds_a_float_bias_after_its_scales(run_op):
    q, scale = run_op("DynamicQuant", {}, [t([[1, -0.5, 0.3, 2.54]], F16)], [like(I8, 1, 4), like(F32, 1)])
    assert (q.tolist(), scale.item()) == ([[50, -25, 15, 127]], pytest.approx(0.02, rel=1e-3))
    inputs = [q, t([[10], [-20], [30], [5]], I8), t([0.01], F32), scale]
    for bias, expected in ((t([1], F16), 1.417), (t([915], I32), 0.6)):
        (y,) = run_op("W8A8MatMul", BY_TOKEN | {"hasBias": True}, [*inputs, bias], [like(F16, 1, 1)])
        assert y.item() == pytest.approx(expected, rel=2e-3)


def test_an_int8_product_is_exact_beyond_float32(run_op):
    x, bias = torch.full((1, 4099), 127, dtype=I8), t([1 - 4099 * 127 * 127], I32)
    assert run_op("Linear", TO_BF16, [x, x, bias, t([1], F32)], [like(BF16, 1, 1)])[0].item() == 1


def test_one_scale_multiplies_by_a_rounded_reciprocal_and_several_divide(quantise):
    assert quantise([839, 865], [13, 13], [0, 0]) == [65, 67]
    assert quantise([839, 865], [13], [0]) == [64, 66]


def test_the_sum_with_the_offset_is_rounded_to_float16(quantise):
    assert quantise([0.515625], [1], [100], BF16) == [100]
    assert quantise([0.515625], [1], [0], BF16) == [1]


def test_the_environment_moves_the_lowest_value(quantise, monkeypatch):
    assert quantise([-500, 500], [1], [0]) == [-128, 127]
    monkeypatch.setenv("ASDOPS_QUANT_MIN_NEG_127", "1")
    assert quantise([-500, 500], [1], [0]) == [-127, 127]


@pytest.mark.parametrize(
    ("op_type", "params", "row"), [("DynamicQuant", {}, [0, -2, 127]), ("Elewise", DYNAMIC, [1, -3, 127])]
)
def test_the_two_dynamic_quantisers_break_ties_differently(run_op, op_type, params, row):
    q, scale = run_op(op_type, params, [t([[0.5, -2.5, 127], [0, 0, 0]], F16)], [like(I8, 2, 3), like(F32, 2)])
    assert (q.tolist(), scale.tolist()) == ([row, [0, 0, 0]], [1, 0])


def test_a_norm_adds_beta_before_it_quantises(run_op):
    inputs = [t([[2, -2] * 8], F16), t([3] * 16, F16), t([1] * 16, F16)]
    (q,) = run_op("RmsNorm", norm(), [*inputs, t([0.125], F16), t([5], I8)], [like(I8, 1, 16)])
    assert q.tolist() == [[37, -11] * 8]
    inputs[2] *= 2
    q, scale = run_op("RmsNorm", norm(dynamicQuantType="DYNAMIC_QUANT_SYMMETRIC"), inputs, [q, like(F32, 1)])
    assert (q.tolist(), scale.item()) == ([[127, -25] * 8], pytest.approx(5 / 127, rel=1e-5))


def test_dequantising_subtracts_its_offset(run_op):
    inputs = [t([[-128, 4]], I8), t([1, 0.5], F16), t([127, 1], I8)]
    (y,) = run_op("Elewise", {"elewiseType": "ELEWISE_DEQUANT_PER_CHANNEL"}, inputs, [like(F16, 1, 2)])
    assert y.tolist() == [[-255, 1.5]]


def test_nibbles_run_along_the_last_axis_and_the_offset_is_added(run_op):
    expected, weight = [(value + 3) * 0.5 for value in VALUES], t([BYTES], I8)
    inputs = [torch.eye(8).half(), weight, t([[0.5]], F16), t([[3]], F16)]
    assert run_op("W4A16MatMul", {"transposeB": True}, inputs, [like(F16, 8, 1)])[0].flatten().tolist() == expected
    inputs = [t([[1]], F16), weight, t([[0.5] * 8], F16), t([[3] * 8], F16)]
    assert run_op("W4A16MatMul", {}, inputs, [like(F16, 1, 8)])[0].tolist() == [expected]


def test_each_group_has_its_scale_and_the_last_may_be_short(run_op):
    inputs = [torch.ones(1, 40).bfloat16(), torch.ones(40, 1).to(I8), t([[1], [4]], BF16), t([[0], [2]], BF16)]
    params = {"quantGroupSize": 32, "hasBias": True}
    assert run_op("W8A16MatMul", params, [*inputs, t([2], F32)], [like(BF16, 1, 1)])[0].item() == 32 + 96 + 2


@pytest.mark.parametrize(
    ("kind", "rows", "factors", "expected"),
    [
        ("W8A8_TOKEN", I8, [t([[1], [2]], F32), t([1, 0.5], F32)], [33 + 2 * 77, 3 - 2 * 16]),
        ("W8A16_CHANNEL", F16, [t([[1], [2]], F16), t([[0], [1]], F16)], [33 + 2 * 77, 2 * (4 - 2 * 15)]),
    ],
)
def test_experts_of_eight_bits(run_op, kind, rows, factors, expected):
    inputs = [t([[1, 2]] * 2, rows), t([[[33], [77]], [[3], [-16]]], I8), *factors, t([1, 2], I64)]
    assert run_op("GroupedMatmul", {"quantType": kind}, inputs, [like(F16, 2, 1)])[0].flatten().tolist() == expected


def test_experts_of_four_bits_in_groups(run_op):
    inputs = [torch.eye(8).half(), t([[BYTES]], I8), t([[[1], [2]]], F16), like(F16, 1, 2, 1), t([8], I64)]
    (y,) = run_op("GroupedMatmul", {"quantType": "W4A16_CHANNEL", "transposeB": True}, inputs, [like(F16, 8, 1)])
    assert y.flatten().tolist() == [*VALUES[:4], *(2 * value for value in VALUES[4:])]


def test_attention_adds_the_offsets_of_an_int8_cache(run_op):
    q, caches = torch.randn(1, 4, 16).half(), torch.randint(-128, 128, (2, 1, 16, 2, 16)).to(I8)
    scales, offsets = torch.rand(2, 32) / 64, torch.randint(-50, 50, (2, 32)).int()
    inputs = [q, *caches, t([[0]], I32), t([11], I32), scales[0], offsets[0], scales[1], offsets[1]]
    params = INT8_CACHE | {"headNum": 4, "kvHeadNum": 2, "hasQuantOffset": True}
    (y,) = run_op("PagedAttention", params, inputs, [q], bind=[4])
    k, v = ((caches[:, 0, :11] + offsets.view(2, 1, 2, 16)) * scales.view(2, 1, 2, 16)).repeat_interleave(2, 2)
    exact = torch.einsum("hj,jhd->hd", torch.einsum("hd,jhd->hj", q[0].float(), k).softmax(-1), v)
    torch.testing.assert_close(y[0].float(), exact, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("op_type", "params", "signature", "rule"),
    [
        ("Elewise", STATIC, "f16:2x4 f32:1 i8:1", "same dtype"),
        ("Elewise", STATIC, "f16:2x4 f16:4 i8:1", "the scale's shape"),
        ("Elewise", STATIC, "f16:2x4 f16:3 i8:3", "whole number of times"),
        ("Elewise", STATIC, "f16:2x4 f16:1 f16:1", "offset must be int8"),
        ("Elewise", DYNAMIC, "bf16:1x7553", "at most 7552"),
        ("DynamicQuant", {}, "f16:4", "rank 2 or more"),
        ("DynamicQuant", {}, "f32:2x4", "not float32"),
        ("RmsNorm", norm(modelType="GEMMA_MODEL"), "", "neither GEMMA_MODEL"),
        ("RmsNorm", norm(), "f16:2x24 f16:24 f16:24 f16:1 i8:1", "multiple of 16"),
        ("RmsNorm", norm(), "f16:2x16 f16:16 f16:16 f16:16 i8:16", r"must be \[1\]"),
        ("RmsNorm", norm(dynamicQuantType="DYNAMIC_QUANT_SYMMETRIC"), "bf16:2x16 bf16:16 bf16:16", "must be float16"),
        ("Linear", TO_F16, "i8:2x4 i8:3x4 i32:3 f32:3", "bits of a float32.*int64"),
        ("Linear", TO_BF16, "i8:2x4 i8:3x4 i32:3 i64:3", "must be float32"),
        ("Linear", TO_BF16, "i8:2x4 i8:3x4 i32:3 f32:1", "deqScale must have shape"),
        ("Linear", TO_BF16, "i8:2x4 i8:3x4 bf16:3 f32:3", "bias must be int32"),
        ("Linear", TO_F16, "f16:2x4 f16:3x4 i32:3 i64:3", "no output cast"),
        ("W8A8MatMul", {}, "i8:2x4 i8:3x4 f32:3", "transposeB is false"),
        ("W8A8MatMul", {}, "i8:2x4 i8:4x3 i64:3", "true by default"),
        ("W8A8MatMul", {}, "i8:2x4 i8:4x3 f32:3x1", r"must be \[3\] or \[1\]"),
        ("W8A8MatMul", {"isBF16": False}, "i8:2x4 i8:4x3 f32:3", "must be int64"),
        ("W8A8MatMul", BY_TOKEN, "i8:2x4 i8:4x3 f32:3 f32:2x1", "per-token scale must be"),
        ("W8A16MatMul", {"quantGroupSize": 16}, "f16:2x64 i8:64x3 f16:4x3 f16:4x3", "multiple of 32"),
        ("W8A16MatMul", {"quantGroupSize": 64}, "f16:2x64 i8:64x3 f16:1x3 f16:1x3", "0 for one group"),
        ("W8A16MatMul", {}, "f16:2x4 i8:4x3 f16:3x1 f16:3x1", r"scale must be \[1, 3\]"),
        ("W8A16MatMul", {"hasBias": True}, "bf16:2x4 i8:4x3 bf16:1x3 bf16:1x3 bf16:3", "bias must be float32"),
        ("W4A16MatMul", {"transposeB": True}, "f16:2x4 i8:3x4 f16:3x1 f16:3x1", r"\[n, k / 2\]"),
        ("GroupedMatmul", {"quantType": "W8A8_TOKEN"} | TO_BF16, "i8:2x4 i8:1x4x3 f32:1x3 f32:2 i64:1", "be bfloat16"),
        ("GroupedMatmul", {"quantType": "W8A16_CHANNEL"}, "f16:2x4 i8:1x4x3 f16:1x2x3 f16:1x2x3 i64:1", "both be"),
        (
            "GroupedMatmul",
            {"quantType": "W4A16_CHANNEL"},
            "f16:2x4 i8:1x4x1 f16:1x2x2 f16:1x2x2=1 i64:1=2 -> f16:2x2",
            "silently.*symmetric",
        ),
        ("PagedAttention", INT8_CACHE | {"calcType": "CALC_TYPE_SPEC", "maskType": "MASK_TYPE_SPEC"}, "", "neither"),
        ("PagedAttention", {"headNum": 1}, f"f16:1x1x16 {PAGED}", "same dtype"),
        ("PagedAttention", INT8_CACHE, f"f16:1x1x16 {PAGED} f16:16 f16:16", "float32 or int64"),
        ("PagedAttention", INT8_CACHE, f"f16:1x1x16 {PAGED} f32:1 f32:1", r"must be \[16\]"),
        ("PagedAttention", INT8_CACHE, f"bf16:1x1x16 {PAGED} i64:16 i64:16", "silently.*does not dequantise"),
    ],
)
def test_refused(run_case, op_type, params, signature, rule):
    with pytest.raises(AtbRefusalError, match=f"^{op_type} 'node': .*{rule}"):
        run_case(op_type, params, signature)
