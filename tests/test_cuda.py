"""The torch target on an NVIDIA GPU. `make test-cuda` runs these, and they fail without one."""

import json

import pytest
import torch
from conformance.cases import CASES, DTYPES, TRAPS
from support import SMALL, assert_verified
from torch import nn

import graphc
from graphc.compiler.spec.loader import shipped_specs
from graphc.compiler.targets import Options

pytestmark = pytest.mark.cuda
ON_CUDA = Options("cuda")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CASES)
def test_case_matches_the_golden(verify_on, name, dtype):
    inputs = TRAPS[name].inputs if name in TRAPS else None
    assert_verified(verify_on("torch", graphc.load(CASES[name], dtype=dtype), inputs=inputs, options=ON_CUDA))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", shipped_specs())
def test_a_shipped_spec_verifies(verify_on, name, dtype):
    params = {"depth": 2} if name == "llama_model" else {}
    assert_verified(verify_on("torch", graphc.load(name, params, dtype), options=ON_CUDA))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["lenet5", "mlp", "simple_cnn", "ranker"])
def test_gradients(verify_on, name, dtype):
    result = verify_on("torch", graphc.load(name, SMALL[name], dtype), options=ON_CUDA, grad=True)
    assert result.passed, [(each.tensor, each.reason) for each in result.gradients if each.status != "passed"]


def test_a_module_on_the_gpu_is_imported_and_compiled_for_it():
    module, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()).cuda(), torch.randn(2, 8, device="cuda")
    graph, weights = graphc.import_model(module, x)
    output = graphc.compile(graph, "torch", weights, "cuda")(input=x)["output"]
    torch.testing.assert_close(output.cuda(), module(x))


@pytest.mark.parametrize("options", [["--profile"], ["--mode", "train", "--amp", "--steps", 4]])
def test_bench(command, tmp_path, options):
    command("bench", "simple_cnn", "-t", "torch", "--device", "cuda", *options, "--json", "bench.json")
    assert {result["device"] for result in json.loads((tmp_path / "bench.json").read_text())["results"]} == {"cuda"}


def test_more_ranks_than_devices_is_an_error(command):
    ranks = 3 * (torch.cuda.device_count() // 3 + 1)
    sizes = ["-p", "depth=1", "-p", f"heads={3 * ranks}", "-p", f"kv_heads={ranks}", "-p", f"intermediate={8 * ranks}"]
    said = command(
        "verify", "llama_prefill", *sizes, "-t", "torch", "--device=cuda", "--tensor-parallel", ranks, status=3
    )
    assert "device" in said
