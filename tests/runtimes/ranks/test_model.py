"""`graphc.compile` on ranks: processes that the model owns."""

import gc
import ipaddress
import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from safetensors.torch import save_file
from support import SMALL, SMOLLM2, assert_verified, sampled

import graphc
from graphc.runtimes.files.tensor_files import read_tensors

SIZES = {name: size for name, size in SMALL["llama_decode"].items() if name != "blocks"}


def descendants():
    return set(psutil.Process().children(recursive=True))


def have_ended(processes):
    """An orphan may linger as a zombie, until the system's first process gets round to it."""
    _, alive = psutil.wait_procs(processes, timeout=5)
    return all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_prefill_and_decode_share_their_ranks_weights_and_state(tmp_path):
    graphs = [graphc.load(name, SIZES, "float32") for name in ("llama_prefill", "llama_decode")]
    _, weights = sampled(graphs[0])
    checkpoint = {}
    for name, weight in graphs[0].weights.items():
        sizes = [96, 32, 32] if name.endswith("qkv_w") else len(weights[name]) // len(weight.sources)
        checkpoint |= {key: x.clone() for key, x in zip(weight.sources, weights[name].split(sizes), strict=True)}
    save_file(checkpoint, tmp_path / "model.safetensors")
    before = descendants()
    alone = graphc.compile(graphs[0], "torch", weights)
    prefill = graphc.compile(graphs[0], "torch", tmp_path, tensor_parallel=2)
    decode = graphc.compile(graphs[1], "torch", share=prefill)
    started = descendants() - before
    assert len(started) == 3 and "2 ranks" in repr(decode)
    listening = [each.laddr.ip for process in started for each in process.net_connections() if each.status == "LISTEN"]
    assert listening and all(ipaddress.ip_address(address).is_loopback for address in listening)

    def generate(prefill, decode):
        """Two sequences, in the blocks 4 and 1."""
        prompts = {
            "input_ids": [5, 9, 2, 7],
            "position_ids": [0, 1, 2, 0],
            "seq_len": [3, 1],
            "slots": [64, 65, 66, 16],
        }
        tokens, blocks = [prefill(prompts)["logits"][2:].argmax(-1)], torch.tensor([4, 1])
        for at in (torch.tensor([3, 1]) + step for step in range(5)):
            where = {"position_ids": at, "context_lens": at + 1, "slots": 16 * blocks + at}
            tokens.append(decode(input_ids=tokens[-1], block_tables=blocks[:, None], **where)["logits"].argmax(-1))
        return torch.stack(tokens).tolist()

    held = decode.state["layers.1.k_cache"]
    alone_decode = graphc.compile(graphs[1], "torch", share=alone)
    assert generate(prefill, decode) == generate(alone, alone_decode)
    torch.testing.assert_close(held, alone.state["layers.1.k_cache"])
    torch.testing.assert_close(dict(prefill.state), dict(alone.state))

    inputs, _ = sampled(graphs[1])
    values = torch.randn(held.shape)
    for model in (alone, prefill):
        model.state["layers.0.k_cache"] = values
        model.state["layers.1.v_cache"].fill_(2)
    with pytest.raises(graphc.GraphcError, match="missing input"):
        decode({})
    with pytest.raises(graphc.GraphcError, match="has 2 rank"):
        graphc.compile(graphs[1], "torch", share=prefill, tensor_parallel=1)
    del prefill, model
    gc.collect()
    torch.testing.assert_close(decode(inputs), alone_decode(inputs), rtol=1e-4, atol=1e-4)
    del decode
    gc.collect()
    assert descendants() == before


def test_a_model_whose_rank_was_killed_says_so():
    graph, before = graphc.load("llama_decode", SMALL["llama_decode"]), descendants()
    model, (inputs, _) = graphc.compile(graph, "atb", tensor_parallel=2), sampled(graph)
    assert model(inputs)["logits"].isfinite().all()
    started = descendants() - before
    max(started, key=lambda process: (process.ppid() != os.getpid(), process.create_time(), process.pid)).kill()
    for message in ("rank 1 died of signal 9", "compile it again"):
        with pytest.raises(graphc.TargetError, match=message):
            model(inputs)
    assert have_ended(started)


PROGRAM = """
import sys, graphc
weights = {"w": {"shape": [8, 8], "shard": 1}}
spec = {"graphc": 1, "inputs": {"x": [8]}, "weights": weights, "outputs": ["y"]}
model = graphc.compile({**spec, "nodes": [{"op": "linear", "in": ["x", "w"], "out": "y"}]}, "torch", tensor_parallel=2)
print(flush=True)
while sys.stdin.readline():
    model(x=[0.0] * 8)
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT, None])
def test_the_ranks_end_with_the_program(ending, tmp_path):
    """Even in the middle of a call that one of them holds up."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with psutil.Popen([sys.executable, "-c", PROGRAM], env={**os.environ, "TMPDIR": str(tmp_path)}, **pipes) as program:
        program.stdout.readline()
        started = program.children(recursive=True)
        assert len(started) == 3
        if ending is not None:
            started[-1].suspend()
            program.stdin.write(b"\n")
            program.stdin.flush()
            psutil.wait_procs([program], timeout=0.5)
            program.send_signal(ending)
    assert have_ended(started)
    assert ending == signal.SIGKILL or not list(tmp_path.glob("graphc*"))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["torch", "atb"])
def test_smollm2_gives_the_tokens_of_one_device(target):
    model = graphc.load(f"hf:{SMOLLM2}", dtype="float16")
    for text in (
        "The capital of France is",
        "Here is a Python function that returns the sum of the squares in a list:",
    ):
        one, three = (
            [*graphc.generate(model, target, text, max_new_tokens=20, raw=True, tensor_parallel=n)] for n in (1, 3)
        )
        assert len(one) == 20 and one == three


@pytest.mark.slow
@pytest.mark.parametrize("target", ["torch", "atb"])
@pytest.mark.parametrize("name", ["llama_prefill", "llama_decode"])
def test_smollm2_verifies(verify_ranks, target, name):
    result = verify_ranks(target, graphc.load(name), 3, weights=read_tensors(f"hf:{SMOLLM2}"))
    assert_verified(result)
    print(name, target, len(result.nodes), max(finding.rms_yardsticks or 0 for finding in result.nodes))
