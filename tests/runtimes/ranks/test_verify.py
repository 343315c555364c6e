"""Verification on ranks: right programs pass, and each planted fault is found at its node and its rank."""

from pathlib import Path

import psutil
import pytest
import torch
from support import ROOT, SMALL, assert_verified, case, spec

import graphc
from graphc.compiler.parallel import on_ranks
from graphc.compiler.parallel.plan import plan
from graphc.verifier.data.part import part_of
from graphc.verifier.judge.ranks import divided

BIASED = {**SMALL["llama_prefill"], "depth": 1, "qkv_bias": True, "o_bias": True, "mlp_bias": True, "qk_norm": True}
ZOO = Path(__file__).with_name("zoo.yaml")


@pytest.fixture(scope="module")
def llama():
    return graphc.load("llama_prefill", BIASED)


def two_products():
    nodes = [{"op": "linear", "in": ["x", "a"], "out": "h"}, {"op": "linear", "in": ["h", "b"], "out": "y"}]
    weights = {"a": {"shape": [12, 8], "shard": 0}, "b": {"shape": [8, 12], "shard": 1}}
    return graphc.load(spec(nodes, inputs={"x": [4, 8]}, weights=weights))


@pytest.mark.parametrize(
    ("target", "name"), [("torch", "llama_decode"), ("atb", "llama_decode"), case("atb", "llama_prefill", slow=True)]
)
def test_llama(verify_ranks, target, name):
    assert_verified(verify_ranks(target, graphc.load(name, {**SMALL[name], "o_bias": True, "qkv_bias": True}), 2))


@pytest.mark.parametrize(
    ("target", "dtype", "ranks"),
    [
        case("torch", "float32", 3, slow=False),
        case("atb", "float16", 2, slow=False),
        case("torch", "bfloat16", 6, slow=True),
        case("torch", "float64", 2, slow=True),
        case("atb", "bfloat16", 6, slow=True),
    ],
)
def test_other_graphs(verify_ranks, target, dtype, ranks):
    graph = graphc.load(ZOO, dtype=dtype)
    gathered = {"embedded", "up", "flat", "up_w", graph.updates["total"].name}
    assert plan(on_ranks(graph, ranks)).gathered == gathered
    assert_verified(verify_ranks(target, graph, ranks))


def test_a_part_is_cut_as_the_whole_model_is(verify_ranks, llama, plant):
    plant("manifest.json", '{"axis": 0, "parts": [96, 32, 32]}', '{"axis": 0, "parts": [160]}')
    assert verify_ranks("torch", llama, 2, nodes=["layers.0.qkv"]).first_bad_node == "layers.0.qkv"


@pytest.mark.parametrize("name", [ZOO, "llama_decode"], ids=["zoo", "llama_decode"])
def test_each_node_alone_is_divided_as_in_the_whole_model(name):
    whole = divided(on_ranks(graphc.load(name, None if name is ZOO else {**SMALL[name], "depth": 1}), 2))
    for node in whole.nodes:
        own = divided(part_of(whole, [node]).graph).shardings
        assert [own.get(y.name) for y in node.outputs] == [whole.shardings.get(y.name) for y in node.outputs], node


@pytest.mark.parametrize("target", ["atb", case("torch", slow=True)])
def test_a_part_with_no_weight_runs_on_slices(verify_ranks, llama, plant, target):
    assert_verified(verify_ranks(target, llama, 2, nodes=["layers.0.attended"]))
    plant("ranks.py", "size, own_rank(), COUNT", "size, 0, COUNT")
    assert verify_ranks(target, llama, 2, nodes=["layers.0.attended"]).first_bad.ranks == (1,)


@pytest.mark.parametrize(
    ("target", "edits", "node", "ranks", "cause"),
    [
        (
            "torch",
            [("model.py", "all_reduce(mlp_out_linear)", "mlp_out_linear")],
            "layers.0.mlp_out",
            (0, 1),
            "the partial sum of rank 0 alone: the all-reduce is missing",
        ),
        (
            "torch",
            [
                ("model.py", "merged, self.o_w)", "merged, self.o_w, self.o_b)"),
                ("model.py", "attention_out_all_reduce + self.o_b", "attention_out_all_reduce"),
            ],
            "layers.0.attention_out",
            (0, 1),
            "the bias added on each of the 2 ranks",
        ),
        (
            "atb",
            [("manifest.json", '{"axis": 0, "parts": [96, 32, 32]}', '{"axis": 0, "parts": [160]}')],
            "layers.0.qkv",
            (0, 1),
            "the fused weight cut into 2 slices, instead of each part (96, 32, 32) being cut separately",
        ),
        (
            "torch",
            [("model.py", "F.silu(gate)", "(F.gelu if dist.get_rank() else F.silu)(gate)")],
            "layers.0.activated",
            (1,),
            "",
        ),
        (
            "torch",
            [("model.py", "residual + mlp_out", "residual + mlp_out * (1 + dist.get_rank())")],
            "decoded",
            (1,),
            "",
        ),
    ],
    ids=["no all-reduce", "bias on every rank", "QKV cut wrongly", "one rank's slice", "one rank's copy"],
)
def test_planted_faults(verify_ranks, llama, plant, target, edits, node, ranks, cause):
    for edit in edits:
        plant(*edit)
    result = verify_ranks(target, llama, 2)
    failed = [finding for finding in result.nodes if finding.status == "failed"]
    assert {finding.tensor for finding in failed} == {node}
    assert result.first_bad.ranks == ranks == tuple(result.to_dict()["first_bad_ranks"])
    assert result.first_bad.reason.startswith("on ranks 0, 1 of 2" if len(ranks) == 2 else "on rank 1 of 2")
    assert cause in (result.first_bad.cause or "")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_yardstick_of_a_sum_over_ranks_is_the_error_that_it_has(dtype):
    """Partial sums that cancel make it far larger than on one device, and no larger than what they round away."""
    nodes, weights = [{"op": "linear", "in": ["x", "w"], "out": "y"}], {"w": {"shape": [64, 256], "shard": 1}}
    graph = graphc.load(spec(nodes, dtype=dtype, inputs={"x": [64, 256]}, weights=weights))
    generator, stored = torch.Generator().manual_seed(0), getattr(torch, dtype)
    for offset, passes_alone in ((0, True), (3, False)):
        x, w = (torch.randn(64, 256, generator=generator) for _ in range(2))
        x, w = (x + offset * torch.tensor([1, -1] * 4).repeat_interleave(32)).to(stored), (w + offset).to(stored)
        partial = [(a.float() @ b.float().T).to(stored) for a, b in zip(x.chunk(8, 1), w.chunk(8, 1), strict=True)]
        given = {"inputs": {"x": x}, "weights": {"w": w}, "against": {"y": sum(partial)}}
        (finding,) = graphc.verify(graph, tensor_parallel=8, **given).results[0].nodes
        assert 0.5 < finding.rms_yardsticks < 1.2
        assert graphc.verify(graph, **given).passed == passes_alone


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("__import__('os').kill(__import__('os').getpid(), 9)", "rank 1 died of signal 9"),
        ("1 / 0", "rank 1: ZeroDivisionError"),
        case("__import__('time').sleep(999)", "rank 1 gave no result in 8 s, while the others waited", slow=True),
        case("__import__('os').kill(__import__('os').getpid(), 19)", "rank 1 gave no result in 8 s", slow=True),
    ],
    ids=["dies", "raises", "hangs", "is stopped"],
)
def test_a_rank_that_fails_is_named_and_none_is_left(verify_ranks, plant, fault, message):
    before = psutil.Process().children(recursive=True)
    plant("model.py", "    dist.all_reduce(total)", f"    dist.get_rank() == 1 and {fault}\n    dist.all_reduce(total)")
    result = verify_ranks("torch", two_products(), 3, timeout=8 if "8 s" in message else 600)
    assert result.status == "crashed"
    assert message in result.error
    assert psutil.Process().children(recursive=True) == before  # the worker alone


@pytest.mark.slow
def test_ranks_that_are_spawned(verify_on, plant):
    """As on macOS. Here a worker spawns them once it has run a model itself."""
    assert_verified(verify_on("torch", two_products()))
    spawned = "'spawn_main' in str(__import__('psutil').Process().cmdline())"
    plant("model.py", "    dist.all_reduce(total)", f"    assert {spawned}\n    dist.all_reduce(total)")
    assert_verified(verify_on("torch", on_ranks(two_products(), 2)))
    before = psutil.Process().children(recursive=True)
    plant("model.py", "    return total", "    dist.get_rank() and __import__('os').abort()\n    return total")
    assert "rank 1 died of signal 6" in verify_on("torch", on_ranks(two_products(), 2)).error
    assert psutil.Process().children(recursive=True) == before


def test_a_dump_keeps_the_copy_that_differs(command, plant, tmp_path):
    page = (ROOT / "docs/parallel.md").read_text()
    (tmp_path / "m.yaml").write_text(page.partition("```yaml\n")[2].partition("```")[0])
    plant("model.py", "    return total\n", "    return total * (1 + dist.get_rank() // 3)\n")
    command("run", "m.yaml", "-t", "torch", "--tensor-parallel", 4, "--dump", "-o", "dump.npz")
    printed = command("verify", "m.yaml", "--against", "dump.npz", "--repro", "r", status=1)
    assert "test case of 1 node(s)" in printed
    assert "'y' from linear 'y' with tokens=16: on rank 3 of 4" in printed and "not judged" not in printed


@pytest.mark.slow
def test_a_repro_keeps_the_marks_and_the_ranks(command, plant, tmp_path):
    plant("model.py", "    dist.all_reduce(total)\n", "")
    sizes = [f"--param={name}={value}" for name, value in SMALL["llama_decode"].items()]
    printed = command("verify", "llama_decode", *sizes, "-t", "torch", "--tensor-parallel=2", "--repro=r", status=1)
    assert "test case of 1 node(s)" in printed and "--tensor-parallel 2" in printed
    assert "shard: 0" in (tmp_path / "r/spec.yaml").read_text()
