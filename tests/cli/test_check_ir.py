"""`graphc check --ir`."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest

import graphc
from graphc.compiler.ir_text import graph_text
from graphc.compiler.targets import NAMES, get_target

LLAMA = "llama_decode -p depth=2 --dtype bfloat16"


def headings(printed):
    return [line for line in printed.splitlines() if line.startswith("== ")]


def test_without_a_target_it_shows_the_loaded_graph(command):
    shown = command("check", "mlp", "--ir", "-p", "hidden=8", "--dtype", "float16")
    assert shown == graph_text(graphc.load("mlp", {"hidden": 8}, "float16")) + "\n"


def test_each_pass_has_a_heading_and_only_a_change_is_shown(command):
    shown = command("check", "mlp", "--ir", "-t", "torch")
    assert headings(shown) == [
        "== torch: drop_dead_nodes changes nothing",
        "== torch: tie_weights changes nothing",
        "== torch: fold_constants changes nothing",
        "== torch: widen_for_numbers changes nothing",
        "== torch: fuse_matmul_add",
        "== torch: decompose_special_cases changes nothing",
        "== torch: decompose_ops_without_a_rule changes nothing",
        "== torch: write_state_in_place changes nothing",
    ]
    assert shown.count("graph mlp:") == 2 and shown.endswith("\ntorch: ok\n")


def test_every_target_starts_from_the_loaded_graph(command):
    loaded, torch, onnx, both = (
        command("check", "mlp", "--ir", *targets.split()) for targets in ("", "-t torch", "-t onnx", "-t torch -t onnx")
    )
    assert both == torch + onnx.removeprefix(loaded)


class EmittedError(Exception):
    """Ends a build at the graph that its `emit` is given."""


@pytest.mark.parametrize(
    ("target", "arguments"),
    [
        *((name, LLAMA) for name in NAMES),
        ("torch", "mlp --no-fuse"),
        ("torch", "mlp --expose *"),
        ("onnx", f"{LLAMA} --opset 23"),
        ("tensorflow", "lenet5 --xla"),
        ("atb", f"{LLAMA} --tensor-parallel 3"),
    ],
)
def test_the_last_graph_is_the_one_that_build_emits(command, monkeypatch, target, arguments):
    def emit(graph, options):
        raise EmittedError(graph_text(graph))

    shown = command("check", *arguments.split(), "-t", target, "--ir")
    monkeypatch.setattr(f"graphc.compiler.targets.{target}.TARGET", replace(get_target(target), emit=emit))
    with pytest.raises(EmittedError) as emitted:
        command("build", *arguments.split(), "-t", target)
    assert re.split(r"(?m)^(?=graph )", shown)[-1].startswith(f"{emitted.value}\n")


def test_the_passes_before_a_refusal_come_before_the_error():
    arguments = [sys.executable, "-m", "graphc", "check", "mlp", "-t", "atb", "--dtype", "float32", "--ir"]
    done = subprocess.run(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    stages, error = done.stdout.split(" refuses the graph\n")
    assert done.returncode == 2 and "== atb: fuse_matmul_add\ngraph mlp:" in stages
    assert "use --dtype float16" in error and "ok" not in error.split()


def test_a_wrong_option_is_refused_before_any_pass(command):
    shown = command("check", "mlp", "-t", "onnx", "--opset", 3, "--ir", status=2)
    assert "the opset must be from" in shown and not headings(shown)


def test_it_imports_no_framework():
    targets = [word for name in NAMES for word in ("-t", name)]
    program = (
        "import atexit, sys, graphc.cli;"
        "atexit.register(lambda: print(sorted({'torch', 'tvm', 'tensorflow', 'onnx'} & set(sys.modules))));"
        "graphc.cli.main()"
    )
    arguments = [sys.executable, "-c", program, "check", "llama_layer", "--ir", *targets]
    assert subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.endswith(": ok\n[]\n")
