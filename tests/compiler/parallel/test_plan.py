"""What the compiler makes of `shard` marks. No rank is started here."""

import json
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from support import SMALL, spec

import graphc
from graphc.compiler.ir import Sharding
from graphc.compiler.parallel import on_ranks
from graphc.compiler.parallel.plan import plan
from graphc.compiler.targets import Options, get_target
from graphc.runtimes.backends.base import import_artifact

HEAD = "graphc: 1\ndims: {n: 4}\ninputs: {x: [n, 8]}\n"


def planned(nodes, weights, ranks=2, **more):
    return plan(
        on_ranks(graphc.load(spec(nodes, dims={"n": 4}, inputs={"x": ["n", 8]}, weights=weights, **more)), ranks)
    )


def test_llama_is_divided_by_heads_with_two_sums_a_layer():
    found = plan(on_ranks(graphc.load("llama_decode", {"qkv_bias": True}), 3))
    assert found.shardings["layers.7.qkv_w"] == found.shardings["layers.7.qkv_b"] == Sharding(0, (576, 192, 192))
    assert found.shardings["layers.7.qkv_heads"] == Sharding(1, (9, 3, 3))
    assert found.shardings["layers.7.gate_up_w"] == Sharding(0, (1536, 1536))
    assert found.shardings["layers.7.down_w"] == Sharding(1, (1536,))
    assert sum(work.summed for work in found.work.values()) == 1 + 2 * 30
    assert found.gathered == {"logits"}


@pytest.mark.parametrize(("shape", "axis", "parts"), [([3, 6, 2], 1, (12, 12, 12)), ([6, 3, 2], 2, (36,))])
def test_a_fused_weight_with_no_from_list_is_cut_as_its_readers_take_it_apart(shape, axis, parts):
    nodes = [
        {"op": "linear", "in": ["x", "w"], "out": "qkv"},
        {"op": "reshape", "in": "qkv", "out": "packed", "shape": ["n", *shape]},
        {"op": "split", "in": "packed", "out": ["q", "k", "y"], "axis": axis},
    ]
    found = planned(nodes, {"w": {"shape": [36, 8], "shard": 0}}, ranks=3)
    assert found.shardings["w"] == Sharding(0, parts)
    assert found.shardings["q"] == Sharding(3 - axis, (6,))


@pytest.mark.parametrize(
    ("body", "line", "message"),
    [
        (
            "weights:\n  w: {shape: [7, 8], shard: 0}\nnodes: [{op: linear, in: [x, w], out: y}]",
            5,
            "'w' has 7 along axis 0",
        ),
        (
            "weights:\n  w: {shape: [8, 8], shard: 2}\nnodes: [{op: linear, in: [x, w], out: y}]",
            5,
            "axis 2 is out of range",
        ),
        (
            "weights:\n  w: {shape: [8, 8], shard: true}\nnodes: [{op: linear, in: [x, w], out: y}]",
            5,
            "number of an axis",
        ),
        (
            "weights: {w: {shape: [12, 8], shard: 0}}\nnodes:\n- {op: linear, in: [x, w], out: h}\n"
            "- {op: reshape, in: h, out: y, shape: [n, 3, 4]}",
            7,
            "'y' has 3 along axis 1, which does not divide among 2 ranks",
        ),
        (
            "weights: {w: {shape: [8, 8], shard: 0}}\nnodes:\n- {op: linear, in: [x, w], out: h}\n"
            "- {op: split, in: h, out: [y, z], axis: 1, sizes: [3, 5]}",
            7,
            "'y' has 3 along axis 1",
        ),
        (
            "weights: {g: {shape: [8], shard: 0}}\nnodes:\n- {op: rms_norm, in: [x, g], out: y}",
            6,
            "rms_norm cannot carry",
        ),
        (
            "weights: {w: {shape: [8, 8], shard: 1}, b: {shape: [8], shard: 0}}\nnodes:\n"
            "- {op: linear, in: [x, w, b], out: y}",
            6,
            "'b' is sharded along axis 0, which does not match how 'w' is sharded along axis 1",
        ),
        (
            "weights: {w: {shape: [8, 8], shard: 0}}\nstate: {s: [8, 8]}\nnodes:\n- {op: add, in: [s, w], out: s}\n"
            "- {op: relu, in: x, out: y}",
            7,
            "'s' is whole; give it `shard: 0`",
        ),
        (
            "weights:\n  a: {shape: [8, 8], from: t, shard: 0}\n  b: {shape: [8, 8], from: t}\n"
            "nodes: [{op: linear, in: [x, b], out: y}]",
            6,
            "must have the same `shard`",
        ),
    ],
)
def test_what_cannot_be_divided_is_an_error_at_its_line(command, tmp_path, body, line, message):
    (tmp_path / "m.yaml").write_text(f"{HEAD}{body}\noutputs: [y]\n")
    printed = command("check", "m.yaml", "--tensor-parallel", 2, status=2)
    assert re.search(rf"m\.yaml:{line}:\d+: .*{re.escape(message)}", printed), printed


def test_a_cache_must_be_marked_where_its_heads_are_sharded():
    nodes = [
        {"op": "linear", "in": ["x", "w"], "out": "flat"},
        {"op": "reshape", "in": "flat", "out": "y", "shape": ["n", 2, 4]},
        {"op": "cache_write", "in": ["y", "y", "a", "b", "slots"], "out": ["a", "b"]},
    ]
    inputs = {"x": ["n", 8], "slots": {"shape": ["n"], "dtype": "int32"}}
    sections = {"weights": {"w": {"shape": [8, 8], "shard": 0}}, "state": {"a": [2, 4, 2, 4], "b": [2, 4, 2, 4]}}
    with pytest.raises(graphc.GraphcError, match="'a' needs `shard: 2`"):
        plan(on_ranks(graphc.load(spec(nodes, dims={"n": 4}, inputs=inputs, **sections)), 2))


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("build llama_decode -t onnx --tensor-parallel 3", 2, "onnx target has no tensor parallelism"),
        ("verify llama_decode -t relay --tensor-parallel 3", 2, "relay target has no tensor parallelism"),
        ("check llama_decode --tensor-parallel 2", 2, "'layers.0.k_cache' has 3 along axis 2"),
        ("check llama_decode --tensor-parallel 0", 2, "integer number of ranks"),
        ("check mlp --tensor-parallel 2", 2, "nothing to shard"),
        ("verify llama_decode --grad --tensor-parallel 3", 2, "--grad or --tensor-parallel"),
        ("verify llama_decode -t torch --device cuda:99 --tensor-parallel 3", 3, "3 ranks need 3 devices"),
        ("run llama_decode -t atb --device npu:99 -o o.npz --tensor-parallel 3", 3, "3 ranks need 3 devices"),
        ("check llama_decode --tensor-parallel 3", 0, "5 all-reduce(s), 1 all-gather(s): logits"),
    ],
)
def test_the_option(command, arguments, status, message):
    sizes = ["-p", "depth=2"] * ("llama" in arguments)
    assert message in command(*arguments.split(), *sizes, status=status)


@pytest.mark.parametrize("target", ["torch", "atb"])
def test_marks_change_nothing_without_the_option(target):
    def source(**mark):
        weights = {"w": {"shape": [8, 8], **mark}}
        nodes = [{"op": "linear", "in": ["x", "w"], "out": "y"}]
        graph = graphc.load(spec(nodes, dtype="float16", inputs={"x": [4, 8]}, weights=weights))
        files = get_target(target).generate(on_ranks(graph, 1), Options())
        return files | {"manifest.json": json.loads(files["manifest.json"]) | {"spec_hash": ""}}

    assert source(shard=1) == source(shard="1 if false else false") == source()


def test_atb_gets_one_layer_class_with_the_vendors_collectives_and_no_torch(tmp_path):
    program = "import sys, graphc; graphc.build('llama_prefill', 'atb', sys.argv[1], tensor_parallel=3)"
    subprocess.run([sys.executable, "-c", f"{program}; assert 'torch' not in sys.modules", tmp_path], check=True)
    source = (tmp_path / "model.py").read_text()
    counts = [source.count(f'"{name}"') for name in ("LinearParallel", "AllReduce", "AllGather", "SelfAttention")]
    assert counts == [2, 1, 1, 1]


def test_a_rank_reads_only_its_slices_of_the_parts_of_a_checkpoint(tmp_path, monkeypatch):
    folder = graphc.build(
        graphc.load("llama_decode", SMALL["llama_decode"]), "torch", tmp_path / "a", tensor_parallel=2
    )
    ranks = import_artifact(folder, "ranks")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    entry = json.loads((folder / "manifest.json").read_text())["weights"]["layers.0.qkv_w"]
    q, k, v = parts = torch.randn(96, 96), torch.randn(32, 96), torch.randn(32, 96)
    expected, read = torch.cat([q[48:], k[16:], v[16:]]), []

    class Stored:
        def __init__(self, tensor):
            self.tensor, self.get_shape = tensor, lambda: tensor.shape

        def __getitem__(self, index):
            read.append(self.tensor[index].numel())
            return self.tensor[index]

    assert torch.equal(ranks.read_own("w", entry, [*map(Stored, parts)]), expected)
    assert sum(read) == expected.numel()

    path, whole = tmp_path / "w.safetensors", torch.cat(parts)
    transposed = {**entry, "from": ["upper", "lower"], "transpose": True}
    for tensors, described in (
        (dict(zip(entry["from"], parts, strict=True)), entry),
        ({"w": whole}, entry),
        ({"upper": whole.T[:40].contiguous(), "lower": whole.T[40:].contiguous()}, transposed),
    ):
        save_file(tensors, path)
        assert torch.equal(ranks.read_weights(tmp_path, {"w": described})["w"], expected)

    # Of two checkpoints in one folder, it takes the one that graphc itself does, or none.
    save_file({"w": -whole}, tmp_path / "z.safetensors")
    save_file({"w": whole}, path)
    with pytest.raises(ValueError, match=r"several files in .* hold 'w'"):
        ranks.read_weights(tmp_path, {"w": entry})
    path.rename(tmp_path / "model.safetensors")
    assert torch.equal(ranks.read_weights(tmp_path, {"w": entry})["w"], expected)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "z.safetensors"}}))
    assert torch.equal(ranks.read_weights(tmp_path, {"w": entry})["w"], expected)
    (tmp_path / "model.safetensors").rename(path)
    assert torch.equal(ranks.read_weights(tmp_path, {"w": entry})["w"], -expected)


def test_run_py_says_how_to_start_it(tmp_path, monkeypatch, capsys):
    folder = graphc.build(graphc.load("llama_decode", SMALL["llama_decode"]), "torch", tmp_path, tensor_parallel=2)
    monkeypatch.setattr(sys, "argv", ["run.py", "in.npz", "out.npz"])
    monkeypatch.setitem(sys.modules, "ranks", import_artifact(folder, "ranks"))
    assert import_artifact(folder, "run").main() == 2
    assert "torchrun --nproc-per-node 2" in capsys.readouterr().err
