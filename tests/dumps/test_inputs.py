"""What graphc takes from a dump: the inputs, the sizes, the dtype, the step and the ranks."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import spec
from support.tiny_llama import write_checkpoint
from torch import nn

import graphc
from graphc import GraphcError
from graphc._against import fitted
from graphc._load import weights_for
from graphc.runtimes.files.dumps import read_dump
from graphc.runtimes.files.dumps.atb_file import write_simulated
from graphc.verifier.settings import Settings

IDS = torch.tensor([[5, 6, 7], [8, 9, 10]])


class Decoder(nn.Module):
    """Each result holds the id of its token, in one of the layouts that models use."""

    def __init__(self):
        super().__init__()
        self.heads_first, self.merged, self.columns_first = nn.Identity(), nn.Identity(), nn.Identity()

    def forward(self, input_ids, attention_mask=None, position_ids=None, cache_position=None):
        x = input_ids[..., None].expand(-1, -1, 40).bfloat16()
        self.heads_first(x.unflatten(2, (5, 8)).transpose(1, 2))
        self.merged(x.flatten(0, 1)), self.columns_first(x.transpose(0, 1))
        return x


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("dumps") / "llama")


@pytest.fixture(scope="module")
def llama(checkpoint):
    return graphc.load(checkpoint)


def fit(graph, folder):
    found = fitted(graph, read_dump(folder), Settings(weights_for(graph, None)))
    graph, dump, settings = found.graph, found.dump, found.settings
    return graph, dump, {name: tensor.tolist() for name, tensor in settings.inputs.items() if name in graph.inputs}


def record(folder, *calls):
    with graphc.record(model := Decoder(), folder):
        for arguments in calls:
            model(*(None if each is None else torch.as_tensor(each) for each in arguments))
    return folder


def hiding(real):
    seen = torch.tensor(real).bool()[:, None, None] & torch.ones(3, 3).tril().bool()
    return torch.where(seen, 0.0, -1e9)


LEFT, RIGHT = [[0, 1, 1], [1, 1, 1]], [[1, 1, 1], [1, 0, 0]]
STEP = [[11], [12]], [[0, 1, 1, 1], [1, 1, 1, 1]], [[2], [3]]


@pytest.mark.parametrize(
    ("calls", "ids", "positions", "lengths"),
    [
        ([(IDS,)], [5, 6, 7, 8, 9, 10], [0, 1, 2, 0, 1, 2], [3, 3]),
        ([(IDS, LEFT)], [6, 7, 8, 9, 10], [1, 2, 0, 1, 2], [2, 3]),
        ([(IDS, hiding(RIGHT))], [5, 6, 7, 8], [0, 1, 2, 0], [3, 1]),
        ([(IDS, None, [[0, 1, 0], [0, 1, 2]])], [5, 6, 7, 8, 9, 10], [0, 1, 0, 0, 1, 2], [2, 1, 3]),
        ([(IDS, LEFT, [[1, 0, 1], [0, 1, 2]]), STEP], [6, 7, 11, 8, 9, 10, 12], [0, 1, 2, 0, 1, 2, 3], [3, 4]),
        ([(IDS, RIGHT), (IDS + 1, RIGHT)], [5, 6, 7, 8], [0, 1, 2, 0], [3, 1]),
    ],
    ids=["plain", "left", "additive", "packed", "decode", "unrelated"],
)
def test_a_plain_batch_becomes_packed_inputs_and_rows(llama, tmp_path, calls, ids, positions, lengths):
    graph, dump, inputs = fit(llama, record(tmp_path, *calls))
    assert (inputs["input_ids"], inputs["position_ids"], inputs["seq_len"]) == (ids, positions, lengths)
    assert inputs["slots"] == [16 * row + place for row, length in enumerate(lengths) for place in range(length)]
    assert graph.dtype.value == "bfloat16"
    results = [key for key, entry in dump.entries.items() if entry.role == "output"]
    assert [dump.shape(key)[1:] for key in results] == [(5, 8), (40,), (40,), (40,)]
    for key in results:
        assert dump.tensors[key].shape == dump.shape(key) and dump.tensors[key].flatten(1).mean(1).tolist() == ids


@pytest.mark.parametrize("call", [STEP, ([[11], [12]],), (IDS, None, None, [4, 5, 6])])
def test_a_decode_step_alone_is_refused(llama, tmp_path, call):
    with pytest.raises(GraphcError, match="does not hold the KV cache"):
        fit(llama, record(tmp_path, call))


def test_a_dtype_that_the_user_gives_stays(checkpoint, tmp_path):
    assert fit(graphc.load(checkpoint, dtype="float32"), record(tmp_path, (IDS,)))[0].dtype.value == "float32"


def test_of_data_parallel_ranks_the_first_is_judged(llama, tmp_path):
    record(tmp_path, (IDS,)), record(tmp_path, (IDS + 90,))
    shutil.move(tmp_path / "step1/rank0", tmp_path / "step0/rank1")
    graph, dump, inputs = fit(llama, tmp_path)
    assert graph.ranks == dump.ranks == 1 and inputs["input_ids"][0] == 5 and "only the first" in dump.notes[-1]


PREFILL = {
    "input_ids": [9, 3, 7, 4, 8],
    "position_ids": [0, 1, 2, 0, 1],
    "seq_len": [3, 2],
    "slots": [48, 49, 50, 16, 17],
}
DECODE = {"input_ids": [9, 3], "position_ids": [3, 2], "context_lens": [4, 3], "slots": [51, 18]}


@pytest.mark.slow
@pytest.mark.parametrize(("step", "inputs"), [("prefill", PREFILL), ("decode", DECODE | {"block_tables": [[3], [1]]})])
def test_the_simulators_dump_of_a_checkpoint_is_read_back(command, tmp_path, checkpoint, llama, step, inputs):
    graph = graphc.load(checkpoint, {"blocks": 5}, "float16", step=step)
    graphc.build(graph, "atb", tmp_path / "a", weights=checkpoint)
    tensors = {n: torch.tensor(v, dtype=getattr(torch, graph.inputs[n].type.dtype.value)) for n, v in inputs.items()}
    save_file(tensors, tmp_path / "inputs.safetensors")
    assert "simulated tensor" in command("simulate", "--dump", "dump", "a/run.py", "inputs.safetensors", "out.npz")
    found, _, taken = fit(llama, tmp_path / "dump")
    assert taken == inputs and (found.name, found.dtype) == (graph.name, graph.dtype)
    (result,) = graphc.verify(llama, against=tmp_path / "dump").results
    assert result.passed and result.simulated


def test_inputs_of_one_shape_are_told_apart_by_their_results(tmp_path):
    class Swapped(nn.Module):
        def forward(self, first, second):
            return second - first.exp()

    a, b = torch.randn(2, 4, 8)
    with graphc.record(model := Swapped(), tmp_path):
        model(b, a)
    nodes = [{"op": "exp", "in": "b", "out": "e"}, {"op": "sub", "in": ["a", "e"], "out": "y"}]
    assert fit(graphc.load(spec(nodes, inputs={"a": [4, 8], "b": [4, 8]})), tmp_path)[2] == {
        "a": a.tolist(),
        "b": b.tolist(),
    }
    with pytest.raises(GraphcError, match=r"no tensors that fit.*'a'.*--inputs"):
        fit(graphc.load(spec(nodes, inputs={"a": [8], "b": [4, 8]})), tmp_path)


@pytest.mark.parametrize(
    ("wrong", "factor"), [(None, 1), ("a", 1), ("y", 1.02), ("y", -1), ("y", torch.tensor([1] * 7 + [torch.nan]))]
)
def test_tensor_parallel_ranks_are_joined_and_each_is_judged(tmp_path, wrong, factor):
    nodes = [{"op": "linear", "in": ["x", "up"], "out": "h"}, {"op": "tanh", "in": "h", "out": "a"}]
    nodes += [{"op": "linear", "in": ["a", "down"], "out": "y"}]
    declared = {"up": {"shape": [24, 8], "shard": 0}, "down": {"shape": [8, 24], "shard": 1}}
    torch.manual_seed(0)
    x, up, down = torch.randn(5, 8), torch.randn(24, 8) / 3, torch.randn(8, 24)
    h = (x @ up.T).chunk(2, 1)
    a = [h[0].tanh(), h[1].sigmoid() if wrong == "a" else h[1].tanh()]
    sums = [part @ weight.T for part, weight in zip(a, down.chunk(2, 1), strict=True)]
    for rank in range(2):
        run = tmp_path / f"data/{rank}_9{rank}/0"
        write_simulated(run / "0_Op/before/intensor0.bin", x)
        for number, tensor in enumerate([h[rank], a[rank], sums[rank], sum(sums) * (factor if rank else 1)]):
            write_simulated(run / f"{number}_Op/after/outtensor0.bin", tensor)
    model = spec(nodes, dtype="float32", dims={"n": 2}, inputs={"x": ["n", 8]}, weights=declared)
    report = graphc.verify(model, weights={"up": up, "down": down}, against=tmp_path)
    (result,) = report.results
    assert report.ranks == 2 and len(result.nodes) == 3 and result.first_bad_node == wrong
    assert not wrong or list(result.first_bad.ranks) == [1]


def test_the_simulators_dump_of_a_hand_written_program_needs_no_other_option(command):
    examples = Path(__file__).parents[2] / "examples"
    command("simulate", "--dump", "dump", examples / "attention_atb.py")
    printed = command("verify", examples / "attention.yaml", "--against", "dump", status=1)
    assert (
        "dump (simulated): failed at 'attended'" in printed
        and "3_SelfAttentionOperation/after/outtensor0.bin" in printed
    )
