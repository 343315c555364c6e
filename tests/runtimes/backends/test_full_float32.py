"""TF32 and HF32 are off in graphc's workers, and stay as they are in the user's process."""

import os
import sys
from unittest import mock

import onnxruntime
import pytest
import torch
from support import assert_verified, case, spec
from support.shipped import import_shipped

import graphc
from graphc.compiler.targets import Target
from graphc.runtimes.backends.base import get_runtime

MODEL = spec(
    [{"op": "linear", "in": ["x", "w"], "out": "y"}], inputs={"x": [3, 8]}, weights={"w": {"shape": [4, 8], "shard": 0}}
)
IS_ON = {
    "torch": "torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32",
    "tensorflow": "tf.config.experimental.tensor_float_32_execution_enabled()",
}


@pytest.fixture
def refusing_tf32(monkeypatch):
    """The user's environment asks for TF32, and every model.py fails to load where it is on."""
    generate = Target.generate

    def edited(self, graph, options):
        files = generate(self, graph, options)
        check = f"os.environ['NVIDIA_TF32_OVERRIDE'] != '0' or {IS_ON[self.name]}"
        files["model.py"] += f"\nimport os\nif {check}:\n    raise RuntimeError('TF32 is on')\n"
        return files

    monkeypatch.setattr(Target, "generate", edited)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("torch", {"grad": True}),
        case("torch", {"tensor_parallel": 2}, slow=True),
        case("tensorflow", {"grad": True}, slow=True),
    ],
)
def test_a_worker_has_tf32_off_and_the_users_process_keeps_it(refusing_tf32, target, options):
    assert_verified(graphc.verify(MODEL, [target], **options).results[0])
    assert torch.backends.cudnn.allow_tf32 and os.environ["NVIDIA_TF32_OVERRIDE"] == "1"
    with pytest.raises(Exception, match="TF32 is on"):
        graphc.compile(MODEL, target, **{key: options[key] for key in options.keys() - {"grad"}})


@pytest.mark.slow
def test_a_timed_worker_has_tf32_off(refusing_tf32, command):
    command("bench", "mlp", "-p", "batch=2", "--target", "torch", "--rounds", 1)


def test_hf32_is_turned_off_once_the_device_is_chosen(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", torch_npu := mock.Mock())
    npu, before = torch_npu.npu, []
    npu.matmul.allow_hf32 = npu.conv.allow_hf32 = True
    npu.set_device = lambda device: before.append((device, npu.matmul.allow_hf32, npu.conv.allow_hf32))
    for device in ("cpu", "npu:1"):
        get_runtime("atb").use_full_float32(device)
    assert before == [("npu:1", True, True)] and not npu.matmul.allow_hf32 and not npu.conv.allow_hf32


def test_the_cuda_provider_is_opened_without_tf32(monkeypatch, tmp_path):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", opened := mock.Mock())
    opened.return_value.get_providers = onnxruntime.get_available_providers
    import_shipped("onnx", "session").open_session(tmp_path / "model.onnx", "cuda:1")
    assert opened.call_args.kwargs["providers"] == [("CUDAExecutionProvider", {"device_id": 1, "use_tf32": 0})]
