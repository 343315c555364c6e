"""Judging in bounded memory, and refusing a run that cannot fit."""

import gc
import resource
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import SMALL, assert_verified, golden, sampled, spec

import graphc
from graphc.compiler.spec.loader import shipped_specs
from graphc.golden import blocks
from graphc.runtimes.files.lazy import Lazy
from graphc.runtimes.files.tensor_files import read_tensors, write_tensors
from graphc.runtimes.process import system_limits
from graphc.runtimes.process.system_limits import Room
from graphc.verifier import against
from graphc.verifier.data.binding import Checkpoint
from graphc.verifier.execute import footprint

PREFILL = graphc.load("llama_prefill", SMALL["llama_prefill"])
SEVENTY_B = {"depth": 80, "hidden": 8192, "heads": 64, "kv_heads": 8, "intermediate": 28672, "vocab": 128256}
GIB = 1 << 30


@pytest.fixture
def shrink(monkeypatch):
    """Makes a small model's matrices count as large, and its table as huge."""

    def shrink():
        for name, size in (("LARGE", 1000), ("HUGE", 14_000), ("AT_ONCE", 3000)):
            monkeypatch.setattr(blocks, name, size)
        monkeypatch.setattr(against, "ADVICE_BYTES", 20_000)

    return shrink


def figures(report):
    (result,) = report.results
    errors = [finding.rms_yardsticks or 0 for finding in (*result.end_to_end, *result.nodes)]
    return errors + [advice.figure for advice in report.advice]


@pytest.mark.parametrize("weights", ["sampled", "given"])
def test_blocks_and_stretches_give_the_figures_of_whole_matrices(shrink, weights):
    dump = {name: t for name, t in golden(PREFILL).items() if weights == "given" or name not in PREFILL.weights}
    whole = graphc.verify(PREFILL, against=dump)
    shrink()
    assert blocks.streamable(PREFILL) >= {"embed", "layers.0.gate_up_w"}
    blocked = graphc.verify(PREFILL, against=dump)
    assert_verified(blocked.results[0])
    assert whole.advice and figures(blocked) == pytest.approx(figures(whole), rel=0.02)


def test_a_weight_sampled_in_blocks_has_the_same_values(shrink):
    whole = sampled(PREFILL)[1]
    shrink()
    assert all(torch.equal(tensor, whole[name]) for name, tensor in sampled(PREFILL)[1].items())


@pytest.mark.parametrize(("shape", "transpose"), [([50, 70], False), ([50, 70], True), ([40, 9, 8], True)])
def test_a_joined_weight_read_in_blocks_has_the_same_values(shrink, shape, transpose):
    declared = {"w": {"shape": shape, "from": ["a", "b"], "transpose": transpose, "dtype": "float16"}}
    graph = graphc.load(spec([{"op": "neg", "in": "w", "out": "y"}], weights=declared))
    wanted = torch.randn(shape).bfloat16()
    stored = wanted.mT if transpose else wanted
    shrink()
    assert torch.equal(Checkpoint(graph, {"a": stored[:21], "b": stored[21:]})["w"], wanted.half())


@pytest.mark.parametrize("op", ["linear", "matmul"])
@pytest.mark.parametrize("cause", ["transposed", "the last term of each sum dropped"])
def test_a_fault_in_a_blocked_product_is_named(shrink, op, cause):
    nodes = [{"op": op, "in": ["x", "w"], "out": "y"}]
    graph = graphc.load(spec(nodes, dtype="float16", inputs={"x": [3, 120]}, weights={"w": [120, 120]}))
    dump = golden(graph)
    x, w = dump["x"].double(), dump["w"].double().T if op == "linear" else dump["w"].double()
    shrink()
    wrong = x @ w.T if cause == "transposed" else x[:, :-1] @ w[:-1]
    assert cause in graphc.verify(graph, against=dump | {"y": wrong.half()}).results[0].first_bad.cause


@pytest.mark.slow
def test_gradients_pass_through_blocks(verify_on, shrink):
    shrink()
    assert_verified(verify_on("torch", graphc.load("mlp", SMALL["mlp"], "float16"), grad=True))


def most_held(depth):
    """The bytes of the tensors that are alive as the judge reads the last layer's weights."""
    graph = graphc.load("llama_prefill", {**SMALL["llama_prefill"], "depth": depth, "blocks": 400})
    dump, most = {name: tensor.numpy() for name, tensor in golden(graph).items()}, []

    def read(name):
        if name in (f"layers.{depth - 1}.down_w", "final_norm"):
            tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
            sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
            most.append(sum(sizes.values()))
        return torch.tensor(dump[name])

    gc.collect()
    gc.freeze()  # what other tests left is then not listed
    try:
        assert graphc.verify(graph, against=Lazy({name: lambda name=name: read(name) for name in dump})).passed
    finally:
        gc.unfreeze()
    return max(most)


@pytest.mark.slow
def test_what_the_judge_holds_does_not_grow_with_depth(shrink):
    shrink()
    most_held(1)  # this makes the pool of noise, which stays
    assert most_held(5) < 1.2 * most_held(1)


@pytest.mark.slow
def test_written_caches_count_against_the_memory_for_advice(shrink, monkeypatch):
    shrink()
    monkeypatch.setattr(against, "ADVICE_BYTES", 2_000_000)  # room for every activation, but for few caches
    most_held(1)
    assert most_held(8) < most_held(1) + against.ADVICE_BYTES


def test_the_goldens_dump_holds_every_tensor_and_the_state_that_it_started_from(command, tmp_path):
    graph = graphc.load("llama_decode", SMALL["llama_decode"])
    start = {**sampled(graph)[0], "layers.1.k_cache": torch.rand(graph.state["layers.1.k_cache"].type.shape).half()}
    write_tensors(tmp_path / "x.npz", start)
    params = [f"-p{name}={value}" for name, value in SMALL["llama_decode"].items()]
    command("run", "llama_decode", *params, "-t", "golden", "--inputs", "x.npz", "--dump", "-o", "d.safetensors")
    wanted = golden(graph, start) | {"layers.1.k_cache[before]": start["layers.1.k_cache"]}
    dump = read_tensors(tmp_path / "d.safetensors")
    assert dump.keys() == wanted.keys() and all(torch.equal(dump[name], wanted[name]) for name in wanted)


@pytest.fixture
def machine(monkeypatch):
    def machine(memory, disk):
        monkeypatch.delenv(footprint.SKIP, raising=False)
        monkeypatch.setattr(system_limits, "memory", lambda: Room(memory, "on this machine"))
        monkeypatch.setattr(system_limits, "scratch", lambda: Room(disk, "in /scratch"))
        monkeypatch.setattr(system_limits, "scratch_is_memory", lambda: False)

    return machine


def test_a_model_too_large_for_a_target_is_refused_with_the_estimate_and_the_ways_out(command, machine):
    machine(16 * GIB, 1000 * GIB)
    params = [f"-p{name}={value}" for name, value in {**SEVENTY_B, "depth": 16}.items()]
    said = command("verify", "llama_prefill", "-t", "torch", *params, status=2)
    assert "needs about 28." in said and "16.0 GiB is left" in said
    assert "--nodes 'layers.0.*'" in said and "--against" in said
    assert "needs about 2" in command("run", "llama_prefill", "-t", "torch", *params, "-o", "y.npz", status=2)


def test_a_full_scratch_disk_or_one_in_memory_is_named(machine, monkeypatch):
    machine(GIB, 1000)
    with pytest.raises(graphc.GraphcError, match=r"(?s)of scratch disk.* in /scratch.*TMPDIR"):
        graphc.verify(PREFILL, "torch")
    machine(GIB, 100 * GIB)
    monkeypatch.setattr(system_limits, "scratch_is_memory", lambda: True)
    with pytest.raises(graphc.GraphcError, match="scratch folder is itself in memory"):
        footprint.require_fit(footprint.Need(0, 0, 2 * GIB, ""), {}, [])


def test_a_dump_too_large_to_judge_names_the_node_and_the_check_can_be_skipped(machine, monkeypatch):
    machine(1000, 0)
    with pytest.raises(graphc.GraphcError, match=r"(?s)at linear 'logits'.*tokens is 20"):
        graphc.verify(PREFILL, against=golden(PREFILL))
    monkeypatch.setenv(footprint.SKIP, "1")
    assert graphc.verify(PREFILL, against=golden(PREFILL)).passed


def test_what_fits_is_not_refused(machine):
    machine(4 * GIB, 6 * GIB)
    for graph in map(graphc.load, shipped_specs()):
        footprint.require_fit(footprint.verifying(graph, graph.dims, "cpu"), graph.dims, [])
    deep = graphc.load("llama_prefill", SEVENTY_B)
    footprint.require_fit(footprint.judging(deep, deep.dims), deep.dims, [])


MACHINE = {"proc/meminfo": f"MemAvailable:  {8 << 20} kB\nSwapFree:  0 kB\n"}


@pytest.mark.parametrize(
    ("files", "left"),
    [
        ({"proc/self/cgroup": "0::/a", "cgroup/a/memory.max": "max", "cgroup/a/memory.current": 5}, 8),
        ({"proc/meminfo": f"MemAvailable: {1 << 20} kB\nSwapFree: {2 << 20} kB\n"}, 3),
        (
            {
                "proc/self/cgroup": "0::/pod/own",
                "cgroup/pod/memory.max": 4 * GIB,
                "cgroup/pod/memory.current": 3 * GIB,
                "cgroup/pod/memory.stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {GIB}\n",
            },
            3,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/not/mounted",
                "cgroup/memory/memory.limit_in_bytes": 2 * GIB,
                "cgroup/memory/memory.usage_in_bytes": 2 * GIB,
                "cgroup/memory/memory.stat": f"total_inactive_file {GIB}\n",
            },
            1,
        ),
    ],
)
def test_the_memory_left_follows_the_machine_and_either_kind_of_cgroup(tmp_path, monkeypatch, files, left):
    for name, text in (MACHINE | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n".replace("\n\n", "\n"))
    monkeypatch.setattr(system_limits, "PROC", tmp_path / "proc")
    monkeypatch.setattr(system_limits, "CGROUPS", tmp_path / "cgroup")
    assert system_limits.memory().size == left * GIB


def test_a_limit_for_each_process_is_not_charged_with_torch_again_nor_with_other_ranks(machine, monkeypatch):
    machine(100 * GIB, 100 * GIB)
    monkeypatch.setattr(system_limits, "address_space", lambda: Room(150 << 20, "under `ulimit -d`"))
    weights = {"w": {"shape": [8192, 8192], "shard": 0}}
    graph = graphc.load(spec([{"op": "linear", "in": ["x", "w"], "out": "y"}], inputs={"x": [8192]}, weights=weights))
    footprint.require_fit(footprint.verifying(PREFILL, PREFILL.dims, "cpu"), {}, [])
    footprint.require_fit(footprint.running(replace(graph, ranks=2), {}, "cpu", []), {}, [])
    with pytest.raises(graphc.GraphcError, match="256 MiB of address space"):
        footprint.require_fit(footprint.running(graph, {}, "cpu", []), {}, [])


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="it needs Linux")
@pytest.mark.parametrize(("kind", "flag"), [(resource.RLIMIT_AS, "-v"), (resource.RLIMIT_DATA, "-d")])
def test_a_limit_on_the_address_space_counts(kind, flag):
    limits = resource.getrlimit(kind)
    resource.setrlimit(kind, (200 * GIB, limits[1]))
    try:
        with pytest.raises(graphc.GraphcError, match=f"left under `ulimit {flag}`"):
            footprint.require_fit(footprint.Need(1, 200 * GIB - 1000, 0, ""), {}, [])
        footprint.require_fit(footprint.Need(1, GIB, 0, ""), {}, [])
    finally:
        resource.setrlimit(kind, limits)
