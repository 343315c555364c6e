"""Recording a hand-written ATB program on the simulator, and judging it."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support import golden

import graphc
from graphc.verifier.data.renaming import renamed

SPEC = """
graphc: 1
dtype: float16
inputs: {x: [4, 16]}
state: {total: [4, 16]}
graphs:
  layer:
    inputs: {h: [4, 16]}
    weights: {w: {shape: [16, 16], from: "w{i}"}}
    nodes:
      - {op: linear, in: [h, w], out: product}
      - {op: silu, in: product, out: activated}
      - {op: add, in: [h, activated], out: z}
    outputs: [z]
nodes:
  - {call: layer, name: layers, repeat: 2, in: x, out: y}
  - {op: add, in: [total, y], out: total}
outputs: [y]
"""
PROGRAM = """
import json, sys, torch, torch_npu
import _libatb_torch as atb

def op(kind, **params):
    kept.append(atb.BaseOperation(kind, json.dumps(params), f"op{len(kept)}"))
    return kept[-1]

def layer(number):
    kept.append(graph := atb.GraphOperation(f"block_{number}"))
    graph.add_input_output(input=["h", "w"], output=["z"])
    graph.add_operation(op("Linear", hasBias=False), ["h", "w"], ["product"])
    graph.add_operation(op("Activation", activationType=sys.argv[1 + number]), ["product"], ["product"])
    graph.add_operation(op("Elewise", elewiseType="ELEWISE_ADD"), ["h", "product"], ["z"])
    graph.build()
    return graph

kept = []
model = atb.GraphOperation("model")
model.add_input_output(input=["x", "w0", "w1", "total"], output=["y"])
model.add_operation(layer(0), ["x", "w0"], ["between"])
model.add_operation(layer(1), ["between", "w1"], ["y"])
model.add_operation(op("Elewise", elewiseType="ELEWISE_ADD"), ["total", "y"], ["total"])
model.execute_as_single = sys.argv[3] == "single"
model.build()
torch.manual_seed(0)
model.set_weights(weights := {name: (torch.randn(16, 16) / 4).half().npu() for name in ("w0", "w1")})
for _ in range(2):
    inputs = {name: torch.randn(4, 16).half().npu() for name in ("x", "total")}
    model.forward(inputs, {"y": torch.empty(4, 16).half().npu()}, {})
"""
RENAME = ["--rename", "block_*.*=layers.*.*", "--rename", "layers.*.product#2=layers.*.activated"]


@pytest.fixture
def dump(command, tmp_path):
    def dump(second, mode):
        (tmp_path / "m.yaml").write_text(SPEC)
        (tmp_path / "program.py").write_text(PROGRAM)
        command("simulate", "--dump", "dump.safetensors", "program.py", "ACTIVATION_SWISH", second, mode)
        return load_file(tmp_path / "dump.safetensors")

    return dump


@pytest.mark.parametrize("mode", ["single", "split"])
def test_a_right_program_passes_with_every_node_judged(dump, command, tmp_path, mode):
    tensors = dump("ACTIVATION_SWISH", mode)
    inner = {f"block_{number}.{name}" for number in (0, 1) for name in ("product", "product#2", "z")}
    first = {"x", "w0", "w1", "total", "total[before]", "between", "y", *inner}
    assert set(tensors) == first | {f"model#2.{name}" for name in first}
    assert torch.equal(tensors["total"], tensors["total[before]"] + tensors["y"])
    shown = command("verify", "m.yaml", "--against", "dump.safetensors", *RENAME, "--json", "r.json")
    (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert len(result["nodes"]) == 7 and result["simulated"] and "simulated" in shown
    assert "between" in result["unmatched"] and "w0" not in result["unmatched"] and "not judged: between" in shown


def test_a_wrong_program_gets_its_node_and_cause(dump, command):
    dump("ACTIVATION_SIGMOID", "split")
    shown = command("verify", "m.yaml", "--against", "dump.safetensors", *RENAME, status=1)
    assert (
        "from silu 'layers.1.activated'" in shown
        and "cause: the values match a run with sigmoid, without the factor x" in shown
    )


def test_a_file_that_matches_no_tensor_is_an_error():
    with pytest.raises(graphc.GraphcError, match="holds no tensor that mlp computes; it has out; use --rename"):
        graphc.verify("mlp", against={"out": torch.zeros(1)})


def test_a_program_that_runs_no_graph_leaves_no_dump(command, tmp_path):
    (tmp_path / "empty.py").write_text("")
    assert "nothing to dump" in command("simulate", "--dump", "d.npz", "empty.py", status=2)
    assert not (tmp_path / "d.npz").exists()


def test_renaming():
    assert dict(renamed({"a": 1, "b.a": 2, "b.c[before]": 3}, [("b.*", "*")])) == {"a": 2, "c[before]": 3}
    for rule, cause in (("x*", "y*"), "matches no tensor"), (("a*", "b"), "both be renamed"), (("a1", "*"), "more *"):
        with pytest.raises(graphc.GraphcError, match=cause):
            renamed({"a1": 1, "a2": 2}, [rule])


def test_a_file_in_a_narrower_dtype_than_the_specs_is_told_so():
    graph = graphc.load("mlp", {"batch": 8})
    tensors = {name: tensor.half() for name, tensor in golden(graph).items() if name in graph.outputs}
    (result,) = graphc.verify(graph, against=tensors).results
    assert "float16 in the file and float32 in the spec" in result.first_bad.cause
