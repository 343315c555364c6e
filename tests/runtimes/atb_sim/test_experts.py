"""The operations of a mixture of experts: their values, their limits and their traps."""

import pytest
import torch

from graphc.runtimes.atb_sim import AtbRefusalError, AtbUncheckedError, NotSimulatedError

GROUPS = {"groupNum": 3, "k": 1, "groupMultiFlag": 0}
BIASED = {"hasBias": True}


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def test_the_top_of_a_softmax_is_not_renormalised(run_op):
    logits = torch.tensor([[1.0, 4, 2, 3], [5, 1, 1, 3]]).log()
    like = [torch.zeros(2, 2), *[ints([[0, 0]] * 2)] * 2]
    weights, ids, table = run_op("MoeTopkSoftmax", {}, [logits], like)
    torch.testing.assert_close(weights, torch.tensor([[0.4, 0.3], [0.5, 0.3]]))
    assert (ids.tolist(), table.tolist()) == ([[1, 3], [0, 3]], [[0, 2], [1, 3]])


@pytest.fixture
def group_topk(make_op):
    def run(scores, places=range(1024), in_place=True, **params):
        scores = torch.tensor([scores]).half().npu()
        inputs = {"in0": scores, "in1": ints(list(places)).npu()}
        make_op("GroupTopk", **GROUPS | params).forward(inputs, {"out0": scores if in_place else scores.clone()})
        return scores.cpu()[0].tolist()

    return run


def test_losing_groups_become_zero_in_the_input(group_topk):
    assert group_topk([5, 1, 4, 3, 5, 0], n=2) == [5, 1, 0, 0, 0, 0]
    assert group_topk([5, 1, 4, 3, 5, 0], n=2, groupMultiFlag=1) == [0, 0, 4, 3, 0, 0]
    assert group_topk([-3, -4, -1, -9, -2, -2], k=2) == [0, 0, -1, -9, -2, -2]
    with pytest.raises(AtbUncheckedError, match="writes into its input"):
        group_topk([0] * 6, in_place=False)
    with pytest.raises(AtbUncheckedError, match="must hold 0 to 1023"):
        group_topk([0] * 6, places=[0] * 1024)


def test_rows_are_sorted_by_expert(run_op):
    x, ids = torch.tensor([[0.0], [1], [2]]), ints([[2, 0], [1, 2], [0, 1]])
    like = [torch.zeros(6, 1), ints([0] * 6), ints([0] * 4)]
    rows, places, totals = run_op("MoeInitRouting", {"expertNum": 4}, [x, ids], like)
    assert rows.flatten().tolist() == [0, 2, 1, 2, 0, 1]
    assert (places.tolist(), totals.tolist()) == ([4, 0, 2, 5, 1, 3], [2, 4, 6, 6])


@pytest.mark.parametrize(("dtype", "transposed"), [(torch.float16, False), (torch.bfloat16, True)])
def test_each_run_of_rows_meets_its_own_matrix(run_op, dtype, transposed):
    rows, weight = torch.randn(5, 4).to(dtype), torch.randn(3, 4, 6).to(dtype)
    bias = torch.randn(3, 6).to(dtype if dtype is torch.float16 else torch.float32)
    inputs = [rows, weight.mT.contiguous() if transposed else weight, bias, ints([1, 1, 4], torch.int64)]
    (y,) = run_op("GroupedMatmul", BIASED | {"transposeB": transposed}, inputs, [torch.zeros(5, 6, dtype=dtype)])
    exact = torch.stack(
        [row.double() @ weight[e].double() + bias[e] for row, e in zip(rows, (0, 2, 2, 2), strict=False)]
    )
    torch.testing.assert_close(y[:4].double(), exact, rtol=0.51 * torch.finfo(dtype).eps, atol=1e-6)
    assert y[4].isnan().all()


def test_a_token_is_summed_in_float32(run_op):
    rows, weights = torch.tensor([[1.0], [4096], [2]]).half(), torch.tensor([[0.5, 0.5, 1]]).half()
    (y,) = run_op("MoeTokenUnpermute", {}, [rows, ints([1, 2, 0]), weights], [rows[:1]])
    assert y.item() == 2050


@pytest.mark.parametrize(
    ("op_type", "params", "signature", "rule"),
    [
        ("MoeTopkSoftmax", {"topkNum": 5}, "f16:2x4", "1 to 4"),
        ("MoeTopkSoftmax", {"topkNum": 1025}, "f32:1x2000", "1 to 1024"),
        ("GroupTopk", {"groupNum": 2, "k": 1}, "", "integer 0 or 1"),
        ("GroupTopk", GROUPS | {"groupMultiFlag": "SUM_MULTI_MAX"}, "", "integer 0 or 1"),
        ("GroupTopk", {"groupMultiFlag": 0}, "", "k must lie"),
        ("GroupTopk", GROUPS, "f32:2x6 i32:1024", "not float32"),
        ("GroupTopk", GROUPS, "f16:2x8 i32:1024", "multiple of groupNum"),
        ("GroupTopk", GROUPS, "f16:2x1026 i32:1024", "at most 1024"),
        ("GroupTopk", GROUPS, "f16:2x6 i32:6", r"int32 \[1024\]"),
        ("GroupTopk", GROUPS | {"groupMultiFlag": 1, "n": 3}, "f16:2x6 i32:1024", "2 experts of a group"),
        ("MoeInitRouting", {}, "f16:3x4 i64:3x2", "not int64"),
        ("MoeInitRouting", {}, "f16:3x4 i32:3x4", "topkNum"),
        ("MoeInitRouting", {}, "f16:1x4 i32:1x2=0,8 -> f16:2x4 i32:2 i32:8", "silently.*0 to 7"),
        ("GroupedMatmul", {}, "f16:3x4 f16:2x4x5 i32:2", "totals must be int64"),
        ("GroupedMatmul", {}, "f16:3x4 f16:2x5x4 i64:2", "transposeB is false"),
        ("GroupedMatmul", {}, "f32:3x4 f32:2x4x5 i64:2", "not float32"),
        ("GroupedMatmul", {}, "f16:3x1 f16:1025x1x1 i64:1025", "at most 1024 experts"),
        ("GroupedMatmul", {}, "f16:3x1 f16:1x1x65536 i64:1", "at most 65535"),
        ("GroupedMatmul", BIASED, "bf16:3x4 bf16:2x4x5 bf16:2x5 i64:2", "bias must be float32"),
        ("GroupedMatmul", BIASED, "f16:3x4 f16:2x4x5 f32:2x5 i64:2", "bias must be float16"),
        ("GroupedMatmul", {}, "f16:3x4 f16:2x4x5 i64:2=2,1 -> f16:3x5", "silently.*not counts"),
        ("GroupedMatmul", {}, "f16:3x4 f16:2x4x5 i64:2=2,4 -> f16:3x5", "silently.*within the 3 rows"),
        ("MoeTokenUnpermute", {}, "f16:4x3 i32:4 f32:2x2", "same dtype"),
        ("MoeTokenUnpermute", {}, "f16:4x3 i32:4 f16:2x3", "one place for each weight"),
        ("MoeTokenUnpermute", {}, "f16:513x3 i32:513 f16:1x513", "at most 512"),
        ("MoeTokenUnpermute", {}, "f16:2x3 i32:2=0,2 f16:1x2 -> f16:1x3", "silently.*0 to 1"),
    ],
)
def test_refused(run_case, op_type, params, signature, rule):
    with pytest.raises(AtbRefusalError, match=f"^{op_type} 'node': .*{rule}"):
        run_case(op_type, params, signature)


def test_experts_that_read_counts_are_not_simulated(make_op):
    with pytest.raises(NotSimulatedError, match="W4A8_GROUP"):
        make_op("GroupedMatmul", quantType="W4A8_GROUP")
