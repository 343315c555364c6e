"""Checkpoints that msModelSlim, AutoGPTQ and AutoAWQ write on the CPU, beside what their own layers compute."""

import os
import subprocess
import sys

import pytest
import torch
from support import quantizer_tools
from support.decoders import tiny_config, tiny_model
from support.stored_layers import largest_error

from graphc.runtimes.files.quantized import describe
from graphc.runtimes.files.tensor_files import read_tensors

PACKAGES = {
    "msmodelslim": "msmodelslim==26.1.0 accelerate==1.16.0 bracex easydict einops pygtrie scipy wcmatch",
    "auto_gptq": "auto-gptq==0.7.1",
    "awq": "autoawq==0.2.9 accelerate==1.16.0",
}


@pytest.mark.slow
@pytest.mark.parametrize("tool", PACKAGES)
def test_each_layer_computes_what_the_tool_does(tool, tmp_path):
    config = tiny_config("llama", num_hidden_layers=2, attention_bias=True)
    tiny_model(config, tmp_path / "float")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site"]
    subprocess.run([*install, *PACKAGES[tool].split()], check=True)
    path = os.pathsep.join([str(tmp_path / "site"), os.path.dirname(os.path.dirname(quantizer_tools.__file__))])
    write = [sys.executable, "-m", quantizer_tools.__name__, tool, tmp_path / "float", tmp_path / "out"]
    subprocess.run(write, check=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path})

    for case in quantizer_tools.CASES[tool]:
        folder = tmp_path / "out" / case
        error = largest_error(folder, torch.load(folder / "seen.pt"), config.rms_norm_eps)
        print(f"{tool} {case}: {error:.1e}")
        # msModelSlim's own static layer keeps the float bias, and its checkpoint rounds that to an integer.
        assert error < (2**-10 if case in quantizer_tools.IN_FLOAT16 else 5e-5 if "w8a8" in case else 2e-6), case
        found = describe(folder)
        assert len(found.linears) >= 13
        assert len(found.norm_biases) == (5 if "smoothed" in case else 0), case  # the last norm too
        assert all(read_tensors(folder)[f"{norm}.bias"].any() for norm in found.norm_biases - {"model.norm"}), case
        assert list(found.caches.values()) == ([2 * config.head_dim] * 2 if "c8" in case else []), case
