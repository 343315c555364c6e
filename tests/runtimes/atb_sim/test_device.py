"""The stand-in NPU device, and the process before and after a `simulated()` block."""

import copy
import importlib.util
import io
import os
import sys

import pytest
import torch

from graphc.runtimes.atb_sim import NotSimulatedError, as_device, as_host, simulated


def test_the_process_is_restored(monkeypatch):
    monkeypatch.delenv("ATB_SPEED_HOME_PATH", raising=False)
    path = list(sys.path)
    with pytest.raises(KeyError), simulated():
        with simulated():
            import torch_npu

            x = torch.ones(1, device="npu")
            assert x.to("npu") is x
        assert importlib.util.find_spec("torch_npu") and torch_npu.npu is torch.npu
        sys.path.append(os.path.join(os.environ["ATB_SPEED_HOME_PATH"], "lib"))
        raise KeyError
    assert sys.path == path and "ATB_SPEED_HOME_PATH" not in os.environ
    assert not {"torch_npu", "torch_npu.npu", "torch.npu", "_libatb_torch"} & set(sys.modules)
    assert not any(hasattr(owner, "npu") for owner in (torch, torch.Tensor, torch.nn.Module))


def test_operations_outlive_their_block():
    with simulated():
        import _libatb_torch as first

        op = first.BaseOperation("Elewise", '{"elewiseType": "ELEWISE_NEG"}', "neg")
    with simulated():
        import _libatb_torch as second

        x = torch.ones(1).half().npu()
        assert first is second and op.forward({"in0": x}, {"out0": x})["out0"].item() == -1


def test_aliases_share_memory_outside_a_block():
    host = torch.zeros(2)
    device = as_device(host)
    device += 1
    back = as_host(device * 1), as_host(device)
    assert device.is_npu and host.tolist() == [1, 1]
    assert [type(tensor) for tensor in back] == [torch.Tensor, torch.Tensor]
    assert [tensor.data_ptr() == host.data_ptr() for tensor in back] == [False, True]


@pytest.mark.parametrize(
    "transfer",
    [
        lambda x: x.npu(),
        lambda x: x.npu(0),
        lambda x: x.to("npu"),
        lambda x: x.to(device="npu:0", dtype=torch.float32),
        lambda x: x.to(torch.device("npu", 0)),
        lambda x: x.to(x.npu()),
        lambda x: x.to(x.npu().device),
        lambda x: torch.as_tensor(x, device="npu"),
    ],
)
def test_transfers_copy(atb, transfer):
    host = torch.ones(2)
    device = transfer(host)
    assert device.is_npu and not host.is_npu and not device.is_cpu
    assert (device.device.type, device.device.index, str(device.device)) == ("npu", 0, "npu:0")
    assert device.npu() is device
    copies = [host, device, device.cpu(), device.to("cpu")]
    assert len({tensor.data_ptr() for tensor in copies}) == 4
    assert type(copies[2]) is type(copies[3]) is torch.Tensor


def test_results_stay_on_the_device(atb):
    x = torch.arange(6, device="npu").view(2, 3)
    results = [x * 2 + torch.tensor(1), x.T.half(), x[torch.tensor([0])], torch.cat([x, x]), *x.chunk(2), *x, x.data]
    results += [x.max(0).values, torch.zeros_like(x), x.new_ones(1), copy.deepcopy(x), torch.tensor([1], device="npu")]
    assert all(result.is_npu for result in results)
    assert torch.ones(1, device="npu", requires_grad=True).is_leaf
    assert not torch.zeros_like(x, device="cpu").is_npu and not torch.zeros(2, 3).copy_(x).is_npu
    assert repr(x[0]) == "tensor([0, 1, 2], device='npu:0')" and f"{x.sum():03d}" == "015"
    saved = io.BytesIO()
    torch.save(x, saved)
    assert torch.equal(torch.load(io.BytesIO(saved.getvalue()), weights_only=True), x.cpu())


def test_device_mistakes_are_errors(atb):
    import torch_npu

    x = torch.ones(2, device="npu")
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with pytest.raises(TypeError, match=r"\.cpu\(\)"):
        x.numpy()
    with pytest.raises(RuntimeError, match="one NPU"):
        torch.npu.set_device(1)
    with pytest.raises(NotSimulatedError, match="format 29"):
        torch_npu.npu_format_cast(x, 29)
    assert (torch.npu.is_available(), torch.npu.device_count(), torch.npu.current_device()) == (True, 1, 0)


def test_unwritten_memory_is_garbage(atb):
    assert torch.empty(3, device="npu").isnan().all()
    assert torch.empty_like(torch.zeros(1).int().npu()).item() == 2**31 - 1


@pytest.mark.parametrize("move", [lambda module: module.npu(), lambda module: module.to("npu")])
def test_modules_move_both_ways(atb, move):
    module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).eval()
    x = torch.randn(4, 2)
    expected = module(x)
    assert move(module) is module
    assert all(tensor.is_npu for tensor in module.state_dict().values())
    assert isinstance(module[0].weight, torch.nn.Parameter)
    assert torch.equal(module(x.npu()).cpu(), expected)
    assert module.half()[0].weight.is_npu
    assert type(module.cpu()[0].weight) is torch.nn.Parameter


def test_half_products_accumulate_in_float32(atb):
    x, y = torch.randn(8, 500).half(), torch.randn(500, 8).half()
    assert torch.equal((x.npu() @ y.npu()).cpu(), (x.float() @ y.float()).half())
