"""The public Python surface."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import SMALL, golden, sampled, spec

import graphc

COUNTER = spec(
    [{"op": "mul", "in": ["x", "w"], "out": "step"}, {"op": "add", "in": ["total", "step"], "out": "total"}],
    ["step"],
    dtype="float16",
    inputs={"x": [2]},
    weights={"w": [2]},
    state={"total": [2]},
)


def test_the_public_names():
    assert sorted(dir(graphc)) == [
        *["Graph", "GraphcError", "Model", "Report", "TargetError", "Token", "UnsupportedError", "__version__"],
        *["build", "compile", "generate", "import_model", "load", "record", "verify"],
    ]
    assert issubclass(graphc.UnsupportedError, graphc.GraphcError) and issubclass(
        graphc.TargetError, graphc.GraphcError
    )


@pytest.mark.parametrize("target", ["torch", "atb"])
def test_state_lasts_is_writable_and_can_be_shared(target):
    model = graphc.compile(COUNTER, target, {"w": [1, 10]})
    first = model(x=np.array([1.0, 2.0]))["step"]
    model({"x": torch.ones(2)})
    assert first.tolist() == [1, 20] and model.state["total"].tolist() == [2, 30]
    model.state["total"] = [100, 200]
    other = graphc.compile(COUNTER, target, share=model)
    other(x=[1, 1])
    assert model.state["total"].tolist() == other.state["total"].tolist() == [101, 210]
    assert model.simulated is (target == "atb") and ("simulated" in repr(model)) is model.simulated


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors"])
def test_a_model_keeps_its_weights_when_their_file_is_overwritten(tmp_path, name):
    graph = spec(
        [{"op": "linear", "in": ["x", "w"], "out": "y"}], ["y"], inputs={"x": [1, 4]}, weights={"w": [2**18, 4]}
    )
    path = tmp_path / name
    (torch.save if name == "w.pt" else save_file)({"w": torch.ones(2**18, 4)}, path)
    model = graphc.compile(graph, "torch", path, torch.device("cpu"))
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert (model(x=torch.ones(1, 4))["y"] == 4).all()


@pytest.mark.parametrize("step", [2**63 - 1, 1 - 2**63])
def test_a_slice_may_step_beyond_any_axis(step):
    graph = spec([{"op": "slice", "in": "x", "out": "y", "step": step}], ["y"], inputs={"x": [3, 2]})
    assert graphc.compile(graph, "torch")(x=[[1, 2], [3, 4], [5, 6]])["y"].tolist() == [[1, 2] if step > 0 else [5, 6]]


@pytest.mark.parametrize("target", ["torch", "atb"])
def test_one_model_takes_any_size_of_a_free_dim(target):
    model = graphc.compile(graphc.load("lenet5", dtype="float16"), target)
    images = torch.randn(5, 1, 28, 28)
    whole = model(image=images)["logits"]
    torch.testing.assert_close(model(image=images[3:4])["logits"], whole[3:4], rtol=1e-2, atol=1e-2)
    assert whole.shape == (5, 10) and type(whole) is torch.Tensor


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"input_id": [1]}, "did you mean 'input_ids'"),
        ({"slots": None}, "missing input: slots"),
        ({"position_ids": [0, 1]}, "with tokens = 3 from 'input_ids'"),
        ({"input_ids": [1, 2, 200]}, "holds 200, and must be from -200 to 199"),
        ({"input_ids": [1, 2, 0.5]}, "0.5, which does not fit int64"),
        ({"seq_len": [1, 1]}, "adds up to 2, but there are 3 tokens"),
        ({"slots": [0, 1, 384]}, "must be at most 383"),
        ({"slots": ["a", "b", "c"]}, "not an array of numbers"),
    ],
)
def test_a_bad_input_is_refused_before_the_target_sees_it(change, cause):
    model = graphc.compile(graphc.load("llama_prefill", SMALL["llama_prefill"]), "torch")
    inputs = {"input_ids": [1, 2, 3], "position_ids": [0, 1, 2], "seq_len": [3], "slots": [0, 1, 2]} | change
    with pytest.raises(graphc.GraphcError, match=cause):
        model({name: value for name, value in inputs.items() if value is not None})


def test_every_problem_with_the_weights_is_listed_at_once():
    _, weights = sampled(graph := graphc.load("mlp"))
    weights["weight_1"], weights["weight2"] = weights.pop("weight1"), weights["weight2"].T
    with pytest.raises(graphc.GraphcError, match=r"(?s)did you mean 'weight_1'.*'weight2' must be .*is it transposed"):
        graphc.compile(graph, "torch", weights)


def test_a_weight_that_overflows_is_refused():
    with pytest.raises(graphc.GraphcError, match=r"'w' holds 70000\.0, which overflows float16"):
        graphc.compile(COUNTER, "torch", {"w": [1.0, 70000.0]})


@pytest.mark.parametrize(("target", "device"), [("torch", "cuda:99"), ("atb", "npu:99")])
def test_a_missing_device_is_an_error(target, device):
    with pytest.raises(graphc.TargetError, match=f"cannot run on {device}"):
        graphc.compile(COUNTER, target, device=device)


def test_the_torch_module_has_the_goldens_values_and_trains():
    graph = graphc.load("mlp", {"batch": 64, "features": 4, "hidden": 16})
    module, expected = graphc.compile(graph, "torch").module, golden(graph)
    assert {name for name, _ in module.named_parameters()} == set(graph.weights)
    x = expected["x"]
    torch.testing.assert_close(module(x)["y"], expected["y"])
    optimiser, losses = torch.optim.Adam(module.parameters(), 0.05), []
    for _ in range(60):
        optimiser.zero_grad()
        losses.append((module(x)["y"] - x[:, :1]).square().mean())
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 20


@pytest.mark.parametrize(("fuse", "count"), [(True, 2), (False, 0)])
def test_matmul_plus_add_becomes_linear(tmp_path, fuse, count):
    source = (graphc.build("mlp", "torch", tmp_path, fuse=fuse) / "model.py").read_text()
    assert source.count("F.linear(") == count


def test_the_report_has_the_fixed_keys():
    report = graphc.verify(graphc.load("mlp", {"batch": 8}, "float16"), ["atb"])
    wanted = {"target": "atb", "device": "cpu", "simulated": True, "passed": True, "first_bad_node": None}
    assert report.passed is report.to_dict()["passed"] is True
    assert wanted.items() <= report.to_dict()["results"][0].items()
    assert {finding["sizes"] for finding in report.to_dict()["results"][0]["end_to_end"]} == {"batch=8", "batch=10"}
