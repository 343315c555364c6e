"""graphc beside the real msprobe: its debugger on transformers models, its ATB writer and its ATB reader."""

import json
import os
import subprocess

import pytest
import torch
from support import spec, with_msprobe
from support.decoders import tiny_config, tiny_model

import graphc
from graphc.runtimes.files.dumps import read_dump

pytestmark = pytest.mark.slow

# The family, msprobe's level, the dtype, the call, the fault in layer 1, the attention, and the op that is to blame.
CASES = [
    ("llama", "L0", "float32", "plain", None, "eager", None),
    ("llama", "L0", "float32", "plain", "activation", "eager", "silu|swiglu"),
    ("llama", "L0", "float16", "left", None, "sdpa", None),
    ("llama", "L0", "float16", "left", "scale", "sdpa", "attention"),
    ("llama", "L0", "bfloat16", "generate", None, "sdpa", None),
    ("llama", "L0", "bfloat16", "generate", "weight", "sdpa", "linear"),
    ("llama", "L0", "float16", "generate", "decode", "sdpa", "attention"),
    ("llama", "L0", "float32", "generate", "first_logits", "sdpa", "linear"),
    ("llama", "L1", "float32", "left", None, "eager", None),
    ("llama", "L1", "float32", "generate", None, "sdpa", None),
    ("llama", "L1", "float16", "right", "norm", "eager", "rms_norm"),
    ("llama", "mix", "bfloat16", "right", None, "eager", None),
    ("llama", "mix", "float32", "generate", "scale", "eager", "attention"),
    ("qwen3", "mix", "float16", "plain", None, "sdpa", None),
    ("qwen3", "L0", "bfloat16", "right", "norm", "sdpa", "rms_norm"),
    ("gpt2", "L0", "float32", "generate", None, "eager", None),
    ("gpt2", "L0", "float16", "plain", "activation", "eager", "gelu"),
    ("phi3", "L0", "bfloat16", "plain", None, "eager", None),
    ("phi3", "mix", "float32", "left", "weight", "eager", "linear"),
    ("gemma2", "mix", "float16", "left", None, "eager", None),
    ("gemma2", "L0", "bfloat16", "generate", None, "eager", None),
    ("gemma2", "L0", "float32", "plain", "scale", "eager", "attention"),
    ("mixtral", "L0", "float32", "left", None, "eager", None),
    ("mixtral", "L0", "float16", "plain", "weight", "eager", "linear"),
]


def name_of(case):
    return "-".join(str(part) for part in case[:5])


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("msprobe")
    for family in {case[0] for case in CASES}:
        tiny_model(tiny_config(family), folder / family)
    jobs = [("dump_decoder", folder / case[0], folder / name_of(case), *case[1:-1]) for case in CASES]
    only_numbers = folder / "llama", folder / "statistics", "L0", "float32", "plain", None, "eager", "statistics"
    with_msprobe.run(*jobs, ("dump_decoder", *only_numbers))
    return folder


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_a_checkpoint_and_its_dump_need_no_other_option(command, tmp_path, dumps, case):
    family, *_, op = case
    command("verify", dumps / family, "--against", dumps / name_of(case), "--json", "r.json", status=int(bool(op)))
    (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
    if op:
        blamed = result["cause_node"] or result["first_bad_node"]
        ops = {node.name: node.op.name for node in graphc.load(dumps / family, dtype=case[2]).nodes}
        assert ("logits" if "logits" in case[4] else ".1.") in blamed and ops[blamed] in op.split("|"), blamed
    if case[4] == "decode":
        assert "is in decode step" in result["notes"][0]


def test_logits_that_only_the_outermost_module_computes_are_asked_for(command, dumps):
    assert 'level "mix"' in command(
        "verify", dumps / "gemma2", "--against", dumps / "gemma2-L0-float32-plain-scale", status=1
    )


def test_a_dump_of_statistics_says_what_to_configure(command, dumps):
    assert '"task": "tensor"' in command("verify", dumps / "llama", "--against", dumps / "statistics", status=2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_msprobe_opens_the_simulators_dump(command, tmp_path, dtype):
    nodes = [{"op": "gather", "in": ["table", "ids"], "out": "x"}, {"op": "linear", "in": ["x", "w"], "out": "y"}]
    inputs, weights = {"ids": {"shape": [5], "dtype": "int64"}}, {"table": [9, 16], "w": [32, 16]}
    graphc.build(spec(nodes, dtype=dtype, inputs=inputs, weights=weights), "atb", tmp_path / "a", sample=True)
    command("simulate", "--dump", "dump", "a/run.py", "a/inputs.safetensors", "out.npz")
    with_msprobe.run(("read_atb", tmp_path / "dump", tmp_path / "read.pt"))
    theirs, ours = torch.load(tmp_path / "read.pt"), read_dump(tmp_path / "dump").tensors
    assert len(theirs) >= 10 and theirs.keys() == ours.keys()
    assert all(torch.equal(theirs[key], ours[key]) and theirs[key].dtype == ours[key].dtype for key in theirs)


@pytest.mark.parametrize("wrong", [False, True])
def test_a_dump_from_msprobes_atb_writer_is_judged(tmp_path, wrong):
    torch.manual_seed(0)
    x, w = torch.randn(6, 16).half(), (torch.randn(24, 16) / 4).half()
    h = (x.float() @ w.float().T).half()
    y = (torch.relu if wrong else torch.nn.functional.silu)(h.float()).half()
    linear, activation = "0_LinearOperation", "1_ActivationOperation"
    saved = {"before/intensor0": x, "before/intensor1": w}
    saved |= {f"{linear}/before/intensor0": x, f"{linear}/before/intensor1_weight": w, f"{linear}/after/outtensor0": h}
    saved |= {f"{activation}/before/intensor0": h, f"{activation}/after/outtensor0": y, "after/outtensor0": y}
    lines = []
    for number, (name, tensor) in enumerate(saved.items()):
        (tmp_path / f"{number}.raw").write_bytes(tensor.numpy().tobytes())
        lines.append(f"1 {','.join(map(str, tensor.shape))} {number}.raw 0_77/0/0_Layer/{name}.bin\n")

    def node(kind, path, inputs, outputs):
        counts = {"inTensorNum": len(inputs), "outTensorNum": len(outputs)}
        return {
            "opName": f"{kind}_{path}",
            "opType": kind,
            "param": {},
            "inTensorIds": inputs,
            "outTensorIds": outputs,
        } | counts

    nodes = [node("LinearOperation", "0_0", [0, 1], [3]), node("ActivationOperation", "0_1", [3], [2])]
    (tmp_path / "graph.json").write_text(
        json.dumps(node("Layer", "0", [0, 1], [2]) | {"internalTensorNum": 1, "nodes": nodes})
    )
    settings = {"task": "tensor", "dump_enable": True, "exec_range": "all", "ids": "0", "op_name": "", "device": ""}
    (tmp_path / "config.json").write_text(json.dumps(settings | {"save_child": True, "filter_level": 1}))
    library = with_msprobe.INSTALLED / "msprobe" / "lib"
    build = ["g++", with_msprobe.TESTS / "support/atb_probe.cpp", "-o", tmp_path / "probe", f"-L{library}"]
    subprocess.run([*build, "-latb_probe_abi1", f"-Wl,-rpath,{library}"], check=True)
    environment = os.environ | {
        "ATB_OUTPUT_DIR": str(tmp_path / "out"),
        "ATB_DUMP_CONFIG": str(tmp_path / "config.json"),
    }
    (tmp_path / "out").mkdir()
    subprocess.run(
        ["./probe", "graph.json"], input="".join(lines), text=True, cwd=tmp_path, env=environment, check=True
    )

    dump = read_dump(tmp_path / "out")
    assert sum(entry.same_as is not None for entry in dump.entries.values()) >= 3
    assert all(torch.equal(dump.tensors[f"atb_dump_data/data/0_77/0/0_Layer/{n}.bin"], t) for n, t in saved.items())
    nodes = [{"op": "linear", "in": ["x", "w"], "out": "h"}, {"op": "silu", "in": "h", "out": "y"}]
    model = spec(nodes, dtype="float16", dims={"n": 2}, inputs={"x": ["n", 16]}, weights={"w": [24, 16]})
    (result,) = graphc.verify(model, against=tmp_path / "out").results
    assert result.first_bad_node == ("y" if wrong else None) and not result.simulated
