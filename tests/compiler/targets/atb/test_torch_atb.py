"""The code for `torch_atb`, and the other ways that it takes for the kernels which that interface lacks."""

import json

import pytest
import torch
from safetensors.torch import save_file
from support import SMALL, TORCH_ATB, assert_verified, case, sampled, spec

import graphc
from graphc.compiler.targets import Options, get_target


def compiled(nodes, outputs, **sections):
    dims = {"n": 3} if "'n'" in str(sections) else {}
    graph = graphc.load(spec(nodes, outputs, dims=dims, **sections))
    return graphc.compile(graph, "atb", options=TORCH_ATB.settings)


def source(graph, options=TORCH_ATB):
    return get_target("atb").generate(graph, options)["model.py"]


def test_a_repeated_layer_is_built_by_one_class():
    text = source(graphc.load("llama_decode", {"depth": 30}))
    assert text.count("atb.PagedAttentionParam(") == 1 and "_libatb_torch" not in text


def test_an_unknown_interface_is_refused():
    with pytest.raises(graphc.GraphcError, match=r"no interface 'torch-atb'.*torch_atb"):
        source(graphc.load("mlp"), Options(settings={"atb_api": "torch-atb"}))


@pytest.mark.parametrize(
    ("size", "k", "dtype"),
    [
        case(1000, 1, "float16", slow=False),
        case("n", 3, "bfloat16", slow=False),
        *(case(*row, slow=True) for row in [(1000, 5, "float32"), (256, 8, "float32"), ("n", 1, "float32")]),
    ],
)
def test_ranking_gives_what_a_stable_sort_gives(size, k, dtype):
    model = compiled([{"op": "topk", "in": "x", "out": ["v", "i"], "k": k}], "vi", dtype=dtype, inputs={"x": [5, size]})
    for length in (k, 16, 257, 700) if size == "n" else (size,):
        x = (torch.randn(5, length, generator=torch.Generator().manual_seed(length)) * 4).round()
        x[0], x[1, -1], x[2, -1], x[2, 0], x[3] = -torch.inf, 99, torch.nan, torch.inf, torch.arange(length) / 8
        x = x.to(getattr(torch, dtype))
        results, wanted = model({"x": x}), x.sort(descending=True, stable=True)
        assert torch.equal(results["i"], wanted.indices[:, :k])
        torch.testing.assert_close(results["v"], wanted.values[:, :k], rtol=0, atol=0, equal_nan=True)


def test_a_maximum_of_integers_is_exact():
    inputs = {"x": {"shape": ["n", 50], "dtype": "int32"}}
    model = compiled([{"op": "max", "in": "x", "out": "y", "axes": 1}], "y", inputs=inputs)
    x = 2**31 - 1 - torch.randperm(150, dtype=torch.int32).view(3, 50)
    assert torch.equal(model({"x": x})["y"], x.amax(1))


def test_every_byte_is_unpacked():
    node = {"op": "weight_only_linear", "in": ["x", "w", "s", "z"], "out": "y", "bits": 4}
    inputs = {"x": [2, 2], "w": {"shape": [256, 1], "dtype": "int8"}, "s": [256, 1]}
    model = compiled([node], "y", dtype="float16", inputs={**inputs, "z": inputs["w"]})
    w = torch.arange(-128, 128).to(torch.int8)[:, None]
    y = model({"x": torch.eye(2), "w": w, "s": torch.ones(256, 1), "z": w * 0})["y"]
    assert torch.equal(y.T, torch.cat([w << 4 >> 4, w >> 4], 1).half())


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 11008), ("float16", 64)])
def test_long_rows_and_small_values_are_quantised(verify_on, dtype, width):
    nodes = [{"op": "quantize_per_token", "in": "x", "out": ["q", "s"]}]
    graph = graphc.load(spec(nodes, "qs", dtype=dtype, inputs={"x": [3, width]}))
    x = torch.randn(3, width, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1], [1e-4], [0]])
    assert_verified(verify_on("atb", graph, inputs={"x": x}, options=TORCH_ATB))


@pytest.mark.parametrize(
    ("node", "inputs", "way_out"),
    [
        ({"op": "topk", "in": "x", "out": ["y", "i"], "k": 2049}, {"x": [4096]}, "--atb-api libatb_torch"),
        (
            {"op": "static_linear", "in": ["q", "q", "s", "b"], "out": "y"},
            {name: {"shape": [4] * rank, "dtype": dtype} for name, rank, dtype in
             [("q", 2, "int8"), ("s", 1, "float32"), ("b", 1, "int32")]},
            "make the scale a weight",
        ),
    ],
)  # fmt: skip
def test_a_refusal_names_the_node_and_the_way_out(node, inputs, way_out):
    graph = graphc.load(spec([node], dtype="float16", inputs=inputs))
    source(graph, Options())
    with pytest.raises(graphc.UnsupportedError, match=f"'y'.*{way_out}"):
        source(graph)


@pytest.mark.slow
def test_two_ranks():
    graph = graphc.load("llama_decode", SMALL["llama_decode"], "float16")
    assert_verified(graphc.verify(graph, "atb", tensor_parallel=2, options=TORCH_ATB.settings).results[0])


@pytest.mark.slow
def test_the_artifact_runs_by_itself(cli, tmp_path):
    cli("build", "lenet5", "-t", "atb", "--dtype", "float16", "--atb-api", "torch_atb", "-o", "out")
    (manifest,) = tmp_path.glob("out/**/manifest.json")
    assert json.loads(manifest.read_text())["settings"] == TORCH_ATB.settings
    for name, tensors in zip("iw", sampled(graphc.load("lenet5", dtype="float16")), strict=True):
        save_file(tensors, tmp_path / f"{name}.safetensors")
    cli("simulate", manifest.with_name("run.py"), "i.safetensors", "o.safetensors", "--weights", "w.safetensors")
    files = ("--inputs", "i.safetensors", "--weights", "w.safetensors", "--against", "o.safetensors")
    cli("verify", "lenet5", "--dtype", "float16", *files)
