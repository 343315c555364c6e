"""Process groups and their operations: the rules in a group of one, and the values on three ranks."""

import json
import os

import pytest
import torch

from graphc.runtimes.atb_sim import AtbRefusalError, AtbUncheckedError, NotSimulatedError, groups, meeting, simulated


@pytest.fixture
def no_groups(atb, monkeypatch):
    monkeypatch.setattr(groups, "_WORLD", groups._World())
    monkeypatch.setattr(groups, "_GROUPS", {})


@pytest.fixture
def alone(atb, no_groups):
    """The group "0" on hccl, and "1" on lccl."""
    atb.init_process_group("hccl", 1, 0, "")
    assert [atb.new_group([0], 0, backend, 128) for backend in ("hccl", "lccl", "hccl")] == ["0", "1", "0"]
    assert atb.is_process_group_initialized() and atb.get_backend("1") == "lccl"


def test_a_group_must_exist_before_its_operations(atb, make_op, no_groups, monkeypatch):
    with pytest.raises(IndexError, match="no process group '0'"):
        make_op("AllReduce", rank=0, rankSize=2)
    with pytest.raises(AtbRefusalError, match="init_process_group"):
        atb.new_group([0], 0, "hccl", 128)
    with pytest.raises(TypeError):
        atb.init_process_group("hccl", 1, 0, rank_table_file="")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(NotSimulatedError, match="torchrun"):
        atb.init_process_group("hccl", 2, 0, "")


GROUP = {"processGroup": "0"}


@pytest.mark.parametrize(
    ("op_type", "params", "signature", "refusal"),
    [
        ("AllReduce", {}, "f32:2x3 -> f32:2x3", None),
        ("AllReduce", {}, "bool:2", "x must be"),
        ("AllReduce", {"allReduceType": "mean"}, "f16:2", "allReduceType"),
        ("AllReduce", {"allReduceType": "prod"}, "bf16:2", "no bfloat16"),
        ("AllReduce", {"allReduceType": "prod", "processGroup": "1"}, "f16:2", "lccl has no prod"),
        ("AllReduce", {"processGroup": "1"}, "i64:2", "lccl has no int64"),
        ("AllReduce", {"processGroup": 0}, "f16:2", "must be a string"),
        ("AllGather", {}, "i64:2x3 -> i64:1x2x3", None),
        ("AllGather", {}, "f16:2x3 -> f16:2x3", "output 0 must be"),
        ("AllGather", {}, "f16:1x1x1x1x1x1x1x1", "rank 7 at most"),
        ("LinearParallel", GROUP, "f16:2x3 f16:4x3 -> f16:2x4", None),
        ("LinearParallel", {"rankSize": 1, "transWeight": False}, "bf16:2x3 bf16:3x4 -> bf16:2x4", None),
        ("LinearParallel", {**GROUP, "hasResidual": True}, "f16:2x3 f16:4x3 f16:3", "residual must be"),
        ("LinearParallel", GROUP, "f32:2x3 f32:4x3", "x must be float16 or bfloat16"),
        ("LinearParallel", {}, "f16:2x3 f16:4x3", "rank must be below rankSize"),
    ],
)
def test_rules(alone, run_case, op_type, params, signature, refusal):
    if refusal is None:
        assert not run_case(op_type, params, signature)["out0"].cpu().any()
    else:
        with pytest.raises(AtbRefusalError, match=refusal):
            run_case(op_type, params, signature)


def test_linear_parallel_has_no_bias(alone, make_op):
    assert make_op("LinearParallel", hasBias=True, **GROUP).input_names == ["in0", "in1"]


def test_ranks_on_several_hosts_need_a_rank_table(atb, no_groups, monkeypatch, tmp_path):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    with pytest.raises(AtbUncheckedError, match="this host has 1 of the 2 ranks"):
        atb.init_process_group("hccl", 2, 0, "")
    with pytest.raises(AtbRefusalError, match=r"rank table .* does not exist"):
        atb.init_process_group("hccl", 2, 0, str(tmp_path / "table.json"))


def one_of_three(rank, store):
    os.environ |= {"LOCAL_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", store=torch.distributed.FileStore(store, 3), rank=rank, world_size=3)
    with simulated():
        import _libatb_torch as atb

        for suffix, refusal in ((f"{store} {rank}", "wait for each other for ever"), (f"{store} taken", "another job")):
            os.environ[meeting.SUFFIX_VARIABLE] = suffix[-100:]
            with pytest.raises(AtbUncheckedError, match=refusal):
                atb.init_process_group("hccl", 3, rank, "")
        os.environ[meeting.SUFFIX_VARIABLE] = store
        atb.init_process_group("hccl", 3, rank, "")
        group = atb.new_group([0, 1, 2], rank, "hccl", 128)

        def run(op_type, shape, *inputs, **params):
            op = atb.BaseOperation(op_type, json.dumps({"processGroup": group, **params}), "node")
            fed = {f"in{i}": torch.tensor(x, dtype=torch.float16).to(f"npu:{rank}") for i, x in enumerate(inputs)}
            return op.forward(fed, {"out0": torch.empty(shape, dtype=torch.float16, device="npu")})["out0"].tolist()

        assert run("AllReduce", [2], [rank, 1 if rank else 2048]) == [3, 2048]  # each addition rounds
        assert run("AllReduce", [1], [rank], allReduceType="max") == [2]
        assert run("AllGather", [3, 2], [rank, 5]) == [[0, 5], [1, 5], [2, 5]]
        assert run("LinearParallel", [1, 1], [[1, rank]], [[2, 3]], [100], hasResidual=True) == [[115]]
        with pytest.raises(AtbUncheckedError, match=r"rank 2 is at AllReduce sum of float16 \[2\]"):
            run("AllReduce", [1 + rank // 2], [0] * (1 + rank // 2))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_values_on_three_ranks(tmp_path, monkeypatch):
    arguments = (str(tmp_path / "store"),)
    monkeypatch.setenv(meeting.SUFFIX_VARIABLE, f"{arguments[0]} taken"[-100:])
    assert meeting.claim(meeting.own_place(3, ""))  # this process stands for another job
    torch.multiprocessing.start_processes(one_of_three, arguments, 3, start_method="fork")
