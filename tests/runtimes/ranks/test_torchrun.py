"""A built artifact under two torchrun agents, each standing for a host, which meet on the loopback interface."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import SMALL

import graphc


def on_two_hosts(folder, *program):
    """What each agent gave."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    meeting = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

    def agent(number):
        command = [sys.executable, "-m", "torch.distributed.run", *meeting, f"--node-rank={number}", *program]
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(agent, (0, 1)))


@pytest.mark.slow
@pytest.mark.parametrize(("target", "output"), [("torch", "out.safetensors"), ("atb", "out.npz")])
def test_its_result_verifies(tmp_path, monkeypatch, target, output):
    (tmp_path / "table.json").write_text("{}")
    monkeypatch.setenv("RANK_TABLE_FILE", "table.json")
    graph = graphc.load("llama_decode", SMALL["llama_decode"])
    graphc.build(graph, target, tmp_path, sample=True, expose=["layers.1.*"], tensor_parallel=2)
    simulator = ["-m", "graphc", "simulate"] * (target == "atb")
    for done in on_two_hosts(tmp_path, *simulator, "run.py", "inputs.safetensors", output):
        assert done.returncode == 0, done.stderr
    files = {"weights": tmp_path / "weights.safetensors", "inputs": tmp_path / "inputs.safetensors"}
    report = graphc.verify(graph, against=tmp_path / output, **files)
    (result,) = report.to_dict()["results"]
    assert report.passed and report.to_dict()["tensor_parallel"] == 2 and not result["unmatched"]
    assert result["simulated"] == (target == "atb")
    assert "layers.1.qkv" in [finding["tensor"] for finding in result["nodes"]]
    with pytest.raises(graphc.GraphcError, match="came from 2 ranks"):
        graphc.verify(graph, against=tmp_path / output, tensor_parallel=4, **files)


@pytest.mark.slow
def test_a_rank_that_hangs_is_named_and_ended(tmp_path):
    graphc.build(graphc.load("llama_decode", SMALL["llama_decode"]), "torch", tmp_path, sample=True, tensor_parallel=2)
    model, call = tmp_path / "model.py", "    dist.all_reduce(total)"
    model.write_text(model.read_text().replace(call, f"    __import__('time').sleep(999 * dist.get_rank())\n{call}"))
    first, second = on_two_hosts(tmp_path, "run.py", "inputs.safetensors", "out.npz", "--timeout", "15")
    assert first.returncode and "rank 1 died or hangs" in first.stderr
    assert second.returncode and "rank 1 was still running" in second.stderr
    assert not (tmp_path / "out.npz").exists()


@pytest.mark.slow
def test_a_rank_that_never_joins_is_named(tmp_path):
    graphc.build(graphc.load("llama_decode", SMALL["llama_decode"]), "torch", tmp_path, sample=True, tensor_parallel=2)
    (tmp_path / "inputs.safetensors").rename(tmp_path / "inputs0.safetensors")
    program = 'exec "$0" run.py inputs$RANK.safetensors out.npz --timeout 5'
    first, second = on_two_hosts(tmp_path, "--no-python", "sh", "-c", program, sys.executable)
    assert second.returncode and "cannot read inputs1.safetensors" in second.stderr
    assert first.returncode and "rank 1 died or hangs" in first.stderr
