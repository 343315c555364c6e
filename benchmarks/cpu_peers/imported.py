"""Vision models and encoders of the transformers library, with random weights, in float32 and at fixed shapes.

Each is imported by graphc and exported to ONNX once. Those files and the compiled libraries stay in build/benchmarks/.
"""

from __future__ import annotations

import hashlib
import json
import shutil
import sys
import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import graphc
from graphc.compiler.targets import Options, get_target
from graphc.runtimes.session import Session
from graphc.verifier.bench.worker.timing import processor
from graphc.verifier.data.binding import Checkpoint

CACHE = Path(__file__).resolve().parents[2] / "build" / "benchmarks"
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
MODELS = {
    "resnet50": ("ResNetForImageClassification", {"num_labels": 1000}, (1, 224)),
    "mobilenet_v2": ("MobileNetV2ForImageClassification", {"num_labels": 1000}, (1, 224)),
    "convnext_tiny": ("ConvNextForImageClassification", {"num_labels": 1000, "layer_scale_init_value": 0.3}, (1, 224)),
    "vit_base": ("ViTForImageClassification", {"num_labels": 1000}, (1, 224)),
    "minilm": ("BertModel", MINILM, (8, 128)),
    "bert_base": ("BertModel", {}, (1, 128)),
}
"""The class, its changes to the default config, and the batch with the side of an image or the number of tokens."""


class _Images(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixel_values):
        return self.model(pixel_values).logits


class _Texts(_Images):
    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask).last_hidden_state


def _original(name, batch, size):
    """The model and its inputs. Each batch norm gets the statistics of its input, so activations stay near 1."""
    import transformers

    torch.manual_seed(0)
    architecture, changes, _ = MODELS[name]
    kind = getattr(transformers, architecture)
    if architecture == "BertModel":
        model = _Texts(kind(kind.config_class(**changes), add_pooling_layer=False))
        lengths = torch.linspace(size - 1, size // 2, batch)[:, None]
        inputs = {"input_ids": torch.randint(30_000, (batch, size))}
        inputs["attention_mask"] = (torch.arange(size) < lengths).long()
    else:
        model = _Images(kind(kind.config_class(**changes, image_size=size)))
        inputs = {"pixel_values": torch.randn(batch, 3, size, size)}
    model.eval().requires_grad_(False)
    for key, weight in model.named_parameters():
        if key.endswith("bias"):  # an exporter may drop a bias of zeros
            weight.normal_(std=0.05)
    if norms := [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]:
        for norm in norms:
            norm.train().momentum = 1.0
        model(torch.randn(2, 3, size, size))
    return model.eval(), inputs


class Imported:
    """Each contender's method sets it up as its own documents advise for latency, and returns the call to time."""

    def __init__(self, name, batch, size, threads):
        self.folder, self.threads = CACHE / f"{name}_{batch}x{size}", threads
        if not (self.folder / "operations.json").exists():
            self._export(*_original(name, batch, size))
        self.operations = json.loads((self.folder / "operations.json").read_text())
        self.inputs = load_file(self.folder / "inputs.safetensors")
        self.feed = {name: x.numpy() for name, x in self.inputs.items()}

    def _export(self, model, inputs):
        from torch.utils.flop_counter import FlopCounterMode

        self.folder.mkdir(parents=True, exist_ok=True)
        save_file(inputs, self.folder / "inputs.safetensors")
        graphc.import_model(model, inputs, output=self.folder / "model.yaml")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            path = self.folder / "model.onnx"
            torch.onnx.export(model, tuple(inputs.values()), path, input_names=list(inputs), dynamo=False)
        with (
            FlopCounterMode(display=False) as counter,
            torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        ):
            model(**inputs)
        (self.folder / "operations.json").write_text(str(counter.get_total_flops()))

    def artifact(self):
        """The relax artifact. It is built again when its source, the processor or the number of threads changes."""
        graph = graphc.load(self.folder / "model.yaml")
        made_from = (get_target("relax").generate(graph, Options()), processor(), self.threads)
        folder = self.folder / f"relax-{hashlib.sha256(repr(made_from).encode()).hexdigest()[:12]}"
        if not folder.exists():
            for stale in self.folder.glob("relax-*"):
                shutil.rmtree(stale)
            graphc.build(graph, "relax", folder)
        return folder

    def relax(self):
        """A session is what `graphc.compile` calls. It checks the inputs of each call."""
        graph = graphc.load(self.folder / "model.yaml")
        weights = Checkpoint(graph, load_file(self.folder / "model.safetensors"), graph.weights)
        session = Session(self.artifact(), "cpu", weights, {})
        (output,) = session.manifest.outputs
        return lambda: session(self.inputs)[output]

    def onnxruntime(self):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        # Its threads spin during a call, as by default. They stop after the call, and leave the cores to the others.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(self.folder / "model.onnx", options, ["CPUExecutionProvider"])
        return lambda: session.run(None, self.feed)[0]

    def openvino(self):
        sys.modules["openvino_telemetry"] = None  # if that package is installed, importing openvino reports its use
        import openvino

        options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
        options["INFERENCE_NUM_THREADS"] = self.threads
        request = openvino.Core().compile_model(self.folder / "model.onnx", "CPU", options).create_infer_request()
        return lambda: request.infer(self.feed, share_inputs=True, share_outputs=True)[0]
