"""SelfAttention and PagedAttention against a head-by-head formula in float64."""

import pytest
import torch

from graphc.runtimes.atb_sim import AtbUncheckedError, AtbWarning

F16, BF16 = torch.float16, torch.bfloat16
HEADS = {"headNum": 4, "kvHeadNum": 2, "qkScale": 0.4}
PREFILL = {**HEADS, "calcType": "PA_ENCODER"}
SLOPES = torch.tensor([0.5, 0.25, 0.06, 0.01])


def attention(q, k, v, bias=0.0):
    bias = torch.as_tensor(bias).double().expand(4, len(q), len(k))
    results = []
    for head in range(4):
        weights = (0.4 * q[:, head].double() @ k[:, head // 2].double().T + bias[head]).exp()
        results.append(weights / weights.sum(1, keepdim=True) @ v[:, head // 2].double())
    return torch.stack(results, 1)


def make_qkv(queries, keys, dtype=F16, value_size=6):
    return [torch.randn(shape).to(dtype) for shape in ((queries, 4, 8), (keys, 2, 8), (keys, 2, value_size))]


def causal(size, blocked=-torch.inf):
    return torch.full((size, size), blocked).triu(1)


def distances(size):
    return (torch.arange(size)[:, None] - torch.arange(size)).clamp(min=0).float()


@pytest.fixture
def check(run_op):
    def compare(op_type, params, inputs, bind, expected):
        dtype = inputs[0].dtype
        (actual,) = run_op(op_type, params, inputs, [expected.to(dtype)], bind)
        tolerance = 6e-3 if dtype == F16 else 1e-2
        torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance)

    return compare


@pytest.mark.parametrize("is_flat", [False, True])
def test_packed_sequences_are_bidirectional_and_separate(check, is_flat):
    q, k, v = make_qkv(5, 9)
    expected = torch.cat([attention(q[:2], k[:6], v[:6]), attention(q[2:], k[6:], v[6:])])
    *inputs, expected = [tensor.flatten(1) if is_flat else tensor for tensor in (q, k, v, expected)]
    lengths = torch.tensor([[2, 3], [6, 3]]).int()
    check("SelfAttention", {**PREFILL, "qScale": 5}, [*inputs, lengths], [3], expected)


@pytest.mark.parametrize(
    ("dtype", "kernel", "blocked"),
    [(F16, "DEFAULT", -10000.0), (F16, "DEFAULT", -torch.inf), (F16, "HIGH_PRECISION", 1.0), (BF16, "DEFAULT", 1.0)],
)
@pytest.mark.parametrize(
    ("mask_type", "is_causal", "mask_size", "length"),
    [("NORM", 0, 9, 7), ("NORM", 1, 7, 7), ("NORM", 1, 128, 600), ("NORM_COMPRESS", 1, 128, 130)],
)
def test_causal_masks(check, dtype, kernel, blocked, mask_type, is_causal, mask_size, length):
    q, k, v = make_qkv(length + 3, length + 3, dtype)
    expected = torch.cat([attention(q[:3], k[:3], v[:3], causal(3)), attention(q[3:], k[3:], v[3:], causal(length))])
    params = {**PREFILL, "maskType": f"MASK_TYPE_{mask_type}", "isTriuMask": is_causal}
    inputs = [q, k, v, causal(mask_size, blocked).to(dtype), torch.tensor([3, length]).int()]
    check("SelfAttention", {**params, "kernelType": f"KERNELTYPE_{kernel}"}, inputs, [4], expected)


@pytest.mark.parametrize(("mask_type", "dtype", "shape"), [("NORM", F16, (2, 4, 4)), ("ALIBI", BF16, (2, 4, 4, 4))])
def test_masks_per_sequence(check, mask_type, dtype, shape):
    q, k, v = make_qkv(7, 7, dtype)
    mask = torch.randn(shape).to(dtype)
    parts = [attention(q[:3], k[:3], v[:3], mask[0, ..., :3, :3]), attention(q[3:], k[3:], v[3:], mask[1])]
    inputs = [q, k, v, mask, torch.tensor([3, 4]).int()]
    check("SelfAttention", {**PREFILL, "maskType": f"MASK_TYPE_{mask_type}"}, inputs, [4], torch.cat(parts))


@pytest.mark.parametrize("shape", ["4x4", "1x4x4", "1x4x4x4", "2x1x4x4"])
def test_an_alibi_mask_is_not_broadcast(run_case, shape):
    with pytest.raises(RuntimeError, match="an ALiBi mask must be"):
        tensors = f"f16:8x4x8 f16:8x2x8 f16:8x2x8 f16:{shape} i32:2=4*"
        run_case("SelfAttention", {**PREFILL, "maskType": "MASK_TYPE_ALIBI"}, tensors)


@pytest.mark.parametrize(("suffix", "is_tile"), [("", True), ("", False), ("_SQRT", True)])
def test_compressed_alibi(check, suffix, is_tile):
    q, k, v = make_qkv(300, 300)
    distance = distances(300).sqrt() if suffix else distances(300)
    bias = causal(300) - SLOPES.view(4, 1, 1) * distance
    mask, slopes = (distance[:256, :256] + causal(256, 6e4), -SLOPES) if is_tile else (bias[..., :128], SLOPES)
    params = {**PREFILL, "maskType": f"MASK_TYPE_ALIBI_COMPRESS{suffix}", "isTriuMask": 1}
    inputs = [q, k, v, mask.half(), torch.tensor([300]).int(), slopes]
    with pytest.raises(RuntimeError, match="needs KERNELTYPE_HIGH_PRECISION"):
        check("SelfAttention", params, inputs, [4], attention(q, k, v, bias))
    params["kernelType"] = "KERNELTYPE_HIGH_PRECISION"
    wide = [torch.zeros(300, x.shape[1], 144).half() for x in (q, k, v)]
    with pytest.raises(RuntimeError, match="head size of at most 128"):
        check("SelfAttention", params, [*wide, *inputs[3:]], [4], wide[0])
    check("SelfAttention", params, inputs, [4], attention(q, k, v, bias))


def test_the_causal_tile_is_not_simulated_where_it_is_not_established(run_case):
    params = {**PREFILL, "headNum": 1, "kvHeadNum": 1, "maskType": "MASK_TYPE_NORM", "isTriuMask": 1}
    with pytest.raises(NotImplementedError, match="at head size 224"):
        run_case("SelfAttention", params, "f16:129x1x224 " * 3 + "f16:128x128 i32:1=129*")


def test_mixed_mask_conventions_give_atbs_wrong_answer(check, run_op):
    params, lengths = {**PREFILL, "maskType": "MASK_TYPE_NORM"}, torch.tensor([4]).int()
    q, k, v = make_qkv(4, 4)
    with pytest.warns(AtbWarning, match="blocks nothing"):
        check("SelfAttention", params, [q, k, v, causal(4, 1.0).half(), lengths], [4], attention(q, k, v, causal(4, 1)))
    inputs = [*make_qkv(4, 4, BF16), causal(4, -10000.0).bfloat16(), lengths]
    like = [torch.empty(4, 4, 6, dtype=BF16)]
    with pytest.warns(AtbWarning, match="has negatives"):
        assert run_op("SelfAttention", params, inputs, like, [4])[0][:3].isnan().all()
    with pytest.raises(AtbUncheckedError, match="causal"):
        run_op("SelfAttention", {**params, "isTriuMask": 1}, inputs, like, [4])


@pytest.mark.parametrize(("kernel", "is_finite"), [("DEFAULT", False), ("HIGH_PRECISION", True)])
def test_only_the_default_float16_kernel_overflows(run_op, kernel, is_finite):
    x = torch.full((2, 1, 8), 200.0).half()
    params = {"headNum": 1, "calcType": "PA_ENCODER", "kernelType": f"KERNELTYPE_{kernel}"}
    (y,) = run_op("SelfAttention", params, [x, x, x, torch.tensor([2]).int()], [x], [3])
    assert y.isfinite().all() == is_finite


def make_paged(queries, dtype, value_size=6):
    """Two sequences of 20 and 5 tokens in scattered blocks, with NaN in every unused slot."""
    q, k, v = make_qkv(queries, 25, dtype, value_size)
    caches = [torch.full((4, 16, *rows.shape[1:]), torch.nan, dtype=dtype) for rows in (k, v)]
    for cache, rows in zip(caches, (k, v), strict=True):
        cache[3], cache[0, :4], cache[2, :5] = rows[:16], rows[16:20], rows[20:]
    return q, k, v, [q, *caches, torch.tensor([[3, 0], [2, -7]]).int(), torch.tensor([20, 5]).int()]


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize(
    ("mask_type", "shape"), [("UNDEFINED", None), ("NORM", (1, 24)), ("NORM", (2, 1, 24)), ("ALIBI", (2, 4, 1, 24))]
)
def test_paged_decoding(check, dtype, mask_type, shape):
    q, k, v, inputs = make_paged(2, dtype)
    masks = [torch.randn(shape).to(dtype)] if shape else []
    first, second = (masks[0][0], masks[0][-1]) if masks else torch.zeros(2, 24)
    parts = [attention(q[:1], k[:20], v[:20], first[..., :20]), attention(q[1:], k[20:], v[20:], second[..., :5])]
    check("PagedAttention", {**HEADS, "maskType": f"MASK_TYPE_{mask_type}"}, inputs + masks, [4], torch.cat(parts))


def test_a_latent_cache_gives_its_first_columns_as_the_values(check):
    q, k, _, (_, cache, _, *tables) = make_paged(2, BF16)
    k = k[:, [0, 0]]
    expected = torch.cat([attention(q[:1], k[:20], k[:20, :, :5]), attention(q[1:], k[20:], k[20:, :, :5])])
    params = {**HEADS, "kvHeadNum": 1, "mlaVHeadSize": 5}
    check("PagedAttention", params, [q, cache[:, :, :1].contiguous(), *tables], [3], expected)


@pytest.mark.parametrize("mask_type", ["NORM", "SPEC"])
def test_paged_attention_with_several_queries(check, mask_type):
    q, k, v, inputs = make_paged(5, F16, value_size=8)
    mask = causal(20) if mask_type == "NORM" else causal(20)[[17, 18, 19, 3, 4]]
    parts = [attention(q[:3], k[:20], v[:20], causal(20)[17:]), attention(q[3:], k[20:], v[20:], causal(5)[3:])]
    params = {**HEADS, "maskType": f"MASK_TYPE_{mask_type}", "calcType": "CALC_TYPE_SPEC"}
    check("PagedAttention", params, [*inputs, mask.half(), torch.tensor([3, 2]).int()], [4, 6], torch.cat(parts))
