"""Of a large state tensor, a worker writes only what changed."""

from unittest import mock

import pytest
import torch
from support import SMALL, sampled

import graphc
from graphc.runtimes import jobs
from graphc.runtimes.files import changes
from graphc.verifier.data.variants import Data, save_declared
from graphc.verifier.settings import Settings
from graphc.verifier.verify import verify_targets


class InThisProcess:
    def __init__(self):
        self.files = []

    def ask(self, name, timeout, folder, *arguments):
        jobs.run(folder, *arguments)
        self.files += [path.name for path in folder.parent.glob("*-changes.*")]


@pytest.mark.parametrize("width", [1, 3, 4, 6])
def test_rows_are_compared_bit_for_bit(width):
    a = torch.zeros(5, width + 1, dtype=torch.bfloat16)[:, 1:]
    a[0] = torch.nan
    b = a.clone()
    b[2, -1], b[4, 0] = 1, -0.0
    assert changes.differing_rows(a, b).tolist() == [2, 4]


def test_one_element_may_have_any_stride():
    x = torch.arange(4.0).view(2, 2).T
    assert changes.differing_rows(x[:1, :1], x[1:, 1:]).tolist() == [0]


def test_the_verdict_is_that_of_whole_tensors():
    graph, worker = graphc.load("llama_decode", SMALL["llama_decode"] | {"depth": 1}, "bfloat16"), InThisProcess()
    whole = verify_targets(graph, ["torch"], Settings(), {"torch": worker})
    assert whole.passed and not worker.files
    with mock.patch.object(changes, "SMALLEST", 0):
        assert verify_targets(graph, ["torch"], Settings(), {"torch": worker}).to_dict() == whole.to_dict()
    assert worker.files


def test_a_report_does_not_hold_the_scratch_copy_of_given_weights():
    graph = graphc.load("lenet5", dtype="bfloat16")
    settings = Settings(sampled(graph)[1])
    with mock.patch.object(Data, "kept", side_effect=AssertionError):
        assert verify_targets(graph, ["torch"], settings, {"torch": InThisProcess()}).advised_on


def test_a_stray_write_comes_through(tmp_path):
    before = torch.arange(4096.0).view(8, 512)
    after = before.clone()
    after[5, 77] = -1
    changes.write_changes(tmp_path / "c.safetensors", {"cache": after}, {"cache": before})
    assert (tmp_path / "c.safetensors").stat().st_size < 1024
    assert torch.equal(changes.read_changed(tmp_path / "c.safetensors", {"cache": before})["cache"], after)


def test_threads_store_the_same_weights(tmp_path):
    graph = graphc.load("lenet5")
    weights = Data(graph, None, None, 0, random_state=False).weights
    for threads in (1, 3):
        save_declared(tmp_path / f"{threads}.safetensors", weights, graph.weights, None, threads)
    assert (tmp_path / "1.safetensors").read_bytes() == (tmp_path / "3.safetensors").read_bytes()
