"""The commands, as a user runs them, and their exit status."""

import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from graphc.compiler.targets import NAMES

SMALL_MLP = ("mlp", "-p", "batch=6", "-p", "hidden=32", "--dtype", "float16")


def test_check_shows_shapes_and_the_parameter_count(cli):
    shown = cli("check", "lenet5", "--target", "torch").stdout
    assert "61,706 parameters" in shown and "float32[batch, 16, 5, 5]" in shown and "torch: ok" in shown


def test_check_names_the_weights_that_the_spec_does_not_read(command, tmp_path):
    spec = "graphc: 1\ninputs: {x: [2]}\nweights: {w: [2]}\nnodes: [{op: add, in: [x, w], out: y}]\noutputs: y"
    (tmp_path / "m.yaml").write_text(spec)
    np.savez(tmp_path / "w.npz", w=np.ones(2))
    assert "does not read" not in command("check", "m.yaml", "--weights", "w.npz")
    np.savez(tmp_path / "w.npz", w=np.ones(2), other=np.ones(2))
    assert "does not read 1 tensor(s) of w.npz: other." in command("check", "m.yaml", "--weights", "w.npz")


def test_a_mistake_in_a_spec_exits_2(cli, tmp_path):
    (tmp_path / "m.yaml").write_text("graphc: 1\ninputs: {x: [2]}\nnodes: [{op: rellu, in: x, out: y}]\noutputs: y")
    assert cli("check", "m.yaml", status=2).stderr.startswith("m.yaml:3:14: unknown op 'rellu'; did you mean 'relu'?\n")


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["build", "llama_layer", "-t", "atb", "--dtype", "float32"], 2, "use --dtype float16 or bfloat16"),
        (["build", "llama_decode", "-t", "atb", "-p", "eps=0"], 2, "rms_norm 'layers.0.attention_in'"),
        (["check", "net.py:Net"], 2, "`graphc import` converts it"),
        (["build", "mlp", "-t", "abt"], 2, "did you mean 'atb'"),
        (["build", "mlp", "-t", "torch", "--opset", "17"], 2, "no option 'opset'"),
        (["build", "mlp", "-t", "torch", "--expose", "fc2"], 2, "did you mean 'fc1'"),
        (["check", "mlp", "-p", "batch"], 2, "NAME=VALUE"),
        (["run", "mlp", "-t", "golden", "-o", "out.txt"], 2, ".safetensors or .npz"),
        (["verify", "mlp", "--weights", "gone.safetensors"], 2, "there is no file gone.safetensors"),
        (["verify", *SMALL_MLP, "-t", "atb", "--device", "npu:99"], 3, "atb cannot run on npu"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_nothing(command, tmp_path, arguments, status, cause):
    assert cause in command(*arguments, status=status)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_check_and_build_import_no_framework(tmp_path):
    program = (
        "import sys, graphc; graphc.build('llama_model', 'atb', sys.argv[1]); import graphc.cli.commands;"
        "print(*sorted({'torch', 'tvm', 'tensorflow', 'onnx'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, check=True).stdout == b"\n"


def test_verify_says_what_was_simulated(cli, tmp_path):
    shown = cli("verify", *SMALL_MLP, "-t", "atb", "--json", "report.json").stdout
    assert ["atb", "simulated", "passed"] in [line.split()[:3] for line in shown.splitlines()]
    assert json.loads((tmp_path / "report.json").read_text())["results"][0]["simulated"] is True


def test_a_dump_is_judged_and_a_wrong_tensor_in_it_is_placed(command, tmp_path):
    assert "(simulated)" in command("run", *SMALL_MLP, "-t", "atb", "--seed", 5, "--dump", "-o", "dump.safetensors")
    command("verify", *SMALL_MLP, "--against", "dump.safetensors")
    dump = load_file(tmp_path / "dump.safetensors")
    dump["fc1"][4, 7] += 0.5
    save_file(dump, tmp_path / "wrong.safetensors")
    shown = command("verify", *SMALL_MLP, "--against", "wrong.safetensors", "--json", "report.json", status=1)
    assert "'fc1' from add 'fc1'" in shown and "at [4, 7]" in shown and "mlp.yaml:15:" in shown
    assert json.loads((tmp_path / "report.json").read_text())["results"][0]["first_bad_node"] == "fc1"


def test_targets_lists_each_with_its_devices(command):
    rows = [line.split(maxsplit=2) for line in command("targets").splitlines()]
    assert {row[0] for row in rows} == set(NAMES) and ["atb", "cpu", "ready, simulated"] in rows


def test_schema_is_json(cli):
    assert "nodes" in json.loads(cli("schema").stdout)["properties"]


def test_simulate_passes_arguments_and_the_exit_status_on(cli, tmp_path):
    (tmp_path / "program.py").write_text("import sys, torch_npu, _libatb_torch\nprint(sys.argv[1:])\nsys.exit(7)")
    done = cli("simulate", "program.py", "--help", "x", status=7)
    assert done.stdout == "['--help', 'x']\n" and "simulated" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["verify", "mlp", "-t", "torch", "-p", f"batch={10**13}"], "a tensor may have 2 ** 48 elements"),
        (["verify", "mlp", "-t", "torch", "-p", f"batch={10**11}"], "this run needs about"),
        (["build", "mlp", "-t", "torch", "--sample", "-p", f"batch={10**11}"], "not enough memory for a tensor of"),
        (["verify", "mlp", "--json", "."], "is a directory"),
        (["audit", "mlp", "--json", "."], ". is a directory"),
        (["bench", "mlp", "--csv", f"{__file__}/table.csv"], "is not a directory"),
        (["run", "mlp", "-t", "torch", "-o", f"{__file__}/out.npz"], "is not a directory"),
        (["bench", "mlp", "--mode", "train", "--save", f"{__file__}/w.npz"], "is not a directory"),
        (["verify", "mlp", "--json", "report", "--html", "./report"], "writes something else there"),
        (["check", "mlp", "--weights", ""], "the name of a tensor file is empty"),
        (["bench", "model_1/model.pb"], "give its folder"),
    ],
)
def test_what_cannot_work_is_refused_in_one_line(command, arguments, cause):
    assert cause in command(*arguments, status=2)


@pytest.mark.parametrize(
    "arguments",
    [
        "check m.json --html m.json",
        "verify m.json --json m.json",
        "verify m.json --against t.npz --junit link.npz",
        "audit m.json --json ./m.json",
        "bench m.json --json m.json",
        "run m.json -t golden --weights t.npz -o t.npz",
        "run m.json -t golden --inputs link.npz -o t.npz",
    ],
)
def test_a_command_does_not_overwrite_what_it_reads(command, tmp_path, arguments):
    files = {"m.json": '{"graphc": 1, "inputs": {"x": [1]}, "nodes": [], "outputs": ["x"]}', "t.npz": "mine"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "link.npz").symlink_to("t.npz")
    assert "this command reads it" in command(*arguments.split(), status=2)
    assert {name: (tmp_path / name).read_text() for name in files} == files
