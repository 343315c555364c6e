"""Which tensor of a dump is the model's output, where the outermost module has steps of its own."""

import json

import pytest
import torch
from support import spec
from torch import nn

import graphc

BODY = [
    {"op": "linear", "in": ["x", "up.weight"], "out": "wide"},
    {"op": "linear", "in": ["wide", "head.weight"], "out": "scores"},
]
DECLARED = {"dtype": "float32", "inputs": {"x": [5, 8]}, "weights": {"up.weight": [16, 8], "head.weight": [24, 16]}}
PLAIN = spec(BODY, ["scores"], **DECLARED)
CAPPED = spec([*BODY, {"op": "tanh", "in": "scores", "out": "y"}], **DECLARED)


class Model(nn.Module):
    def __init__(self, end):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.head, self.end = nn.Linear(8, 16, bias=False), nn.Linear(16, 24, bias=False), end

    def forward(self, x):
        return self.end(self.head(self.up(x)))


def judged(model, graph, folder, *, without=()):
    with graphc.record(model, folder):
        model(torch.randn(5, 8) * 9)
    index = folder / "step0/rank0/dump.json"
    calls = json.loads(index.read_text())["data"]
    index.write_text(json.dumps({"data": {name: call for name, call in calls.items() if not name.startswith(without)}}))
    return graphc.verify(graph, weights=model.state_dict(), against=folder).results[0]


@pytest.mark.parametrize(
    ("end", "status"), [(torch.clone, "passed"), (lambda x: x * 1.5, "failed"), (nn.Tanh(), "inconclusive")]
)
def test_an_output_that_is_changed_after_it_was_right_does_not_pass(tmp_path, end, status):
    assert judged(Model(end), PLAIN, tmp_path).status == status


def test_last_steps_that_msprobe_cannot_record_are_not_needed(tmp_path):
    result = judged(Model(torch.tanh), CAPPED, tmp_path, without="Module.Model")
    assert result.passed and "were not judged: tanh 'y'" in result.notes[-1]


def test_a_last_step_with_weights_is_needed(tmp_path):
    result = judged(Model(torch.tanh), CAPPED, tmp_path, without=("Module.Model", "Module.head"))
    assert result.status == "inconclusive" and result.missing_outputs == ["y"]


def test_a_wrong_last_module_is_not_taken_for_one_that_is_not_recorded(tmp_path):
    assert not judged(Model(nn.Sigmoid()), CAPPED, tmp_path, without="Module.Model").passed


@pytest.mark.parametrize("change", [torch.randn_like, lambda x: x * 1.05])
def test_the_last_tensor_of_the_dump_is_blamed_by_its_module(tmp_path, change):
    (model := Model(torch.tanh)).head.register_forward_hook(lambda module, given, result: change(result))
    assert judged(model, CAPPED, tmp_path, without="Module.Model").first_bad_node == "scores"
