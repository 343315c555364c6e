"""Checkpoints of language models, float and quantised, and relax's side of a race on one.

Each file is made once, and stays in build/benchmarks/. All of them take about 15 GB.
"""

from __future__ import annotations

import hashlib
import json
import shutil
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

import graphc
from graphc.compiler.targets import Options, get_target
from graphc.runtimes.files.lazy import copied
from graphc.runtimes.files.tensor_files import read_tensors
from graphc.runtimes.session import Session
from graphc.verifier.bench.worker.timing import processor
from graphc.verifier.data.binding import Checkpoint
from graphc.verifier.data.sequence import Pages

from .workloads import SMOLLM2

CACHE = Path(__file__).resolve().parents[2] / "build" / "benchmarks"
WEIGHTS = "model.safetensors"
BLOCK_SIZE = 16
_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64}
_SMALL = {"hidden_size": 1024, "num_hidden_layers": 8, "vocab_size": 8192, **_HEADS}
_LARGE = {"hidden_size": 2048, "num_hidden_layers": 22, "vocab_size": 32000, **_HEADS, "num_attention_heads": 32}
RANDOM_MODELS = {
    "llama_1b": ("llama", {**_LARGE, "intermediate_size": 5632}),
    "experts": ("qwen3_moe", {**_SMALL, "num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 384}),
    "dense": ("qwen3", {**_SMALL, "intermediate_size": 8 * 384}),
}


class Scheme(NamedTuple):
    bits: int
    head_bits: int
    int8_activations: bool = False
    group: int | None = None


SCHEMES = {
    "float16": Scheme(16, 16),
    "w8a16": Scheme(8, 8),
    "w8a8": Scheme(8, 8, int8_activations=True),
    "w4a16": Scheme(4, 8, group=64),
    "w4a8": Scheme(4, 8, int8_activations=True, group=64),
    "w4a16_float_head": Scheme(4, 16, group=64),
}


@contextmanager
def making(path):
    """Gives the path to write to. A file or folder gets its real name only when it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"unfinished-{path.name}")
    shutil.rmtree(unfinished, ignore_errors=True)
    yield unfinished
    unfinished.rename(path)


def float_checkpoint(name):
    if not (folder := CACHE / name / "float16").exists():
        import transformers

        torch.manual_seed(0)
        if name == "smollm2":
            model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float16)
        else:
            config = transformers.AutoConfig.for_model(RANDOM_MODELS[name][0], **RANDOM_MODELS[name][1])
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
        with making(folder) as unfinished:
            model.save_pretrained(unfinished)
    return folder


def config_of(name):
    return json.loads((float_checkpoint(name) / "config.json").read_text())


def reference(name, length):
    """So many tokens, and the transformers library's float32 logits. SmolLM2 reads English, for its real outliers."""
    if not (path := CACHE / name / f"reference-{length}.safetensors").exists():
        import transformers

        if name == "smollm2":
            text = " ".join(" ".join(topics[topic] for topic in ("execmodel", "objects", "types")).split())
            tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(text, max_length=length, truncation=True)
            tokens = torch.tensor(tokens["input_ids"])
        else:
            tokens = torch.randint(config_of(name)["vocab_size"], (length,), generator=torch.manual_seed(0))
        model = transformers.AutoModelForCausalLM.from_pretrained(float_checkpoint(name), dtype=torch.float32)
        with torch.no_grad(), making(path) as unfinished:
            save_file({"tokens": tokens, "logits": model(tokens[None], logits_to_keep=64).logits[0]}, unfinished)
    stored = load_file(path)
    return stored["tokens"].tolist(), stored["logits"]


def _rounded(weight, bits, group):
    """A linear's tensors in the compressed-tensors format: symmetric, and rounded to the nearest level."""
    groups, top = weight.float().unflatten(1, (-1, group or weight.shape[1])), 2 ** (bits - 1)
    scale = (groups.abs().amax(2, keepdim=True) / (top - 0.5)).half()
    levels = (groups / scale).nan_to_num_().round_().clamp_(-top, top - 1).flatten(1)
    if bits == 8:
        return {"weight": levels.to(torch.int8), "weight_scale": scale[..., 0]}
    nibbles = levels.add_(8).to(torch.uint8)
    words = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int32)
    return {"weight_packed": words, "weight_scale": scale[..., 0], "weight_shape": torch.tensor(weight.shape)}


def _settings(target, bits, group, int8_activations):
    weights = {"num_bits": bits, "strategy": "group" if group else "channel", "group_size": group}
    inputs = {"num_bits": 8, "strategy": "token", "dynamic": True} if int8_activations else None
    layout = "int-quantized" if bits == 8 else "pack-quantized"
    return {"targets": [target], "weights": weights, "input_activations": inputs, "format": layout}


def checkpoint(name, word):
    """A quantised head cannot be tied, so it is a tensor of its own. Routers and embeddings stay in 16 bits."""
    scheme, source, folder = SCHEMES[word], float_checkpoint(name), CACHE / name / word
    if folder.exists():
        return folder
    if not (weights := CACHE / name / f"w{scheme.bits}-head{scheme.head_bits}.safetensors").exists():
        tensors = load_file(source / WEIGHTS)
        linears = {key: (scheme.bits, scheme.group) for key in tensors if key.endswith("_proj.weight")}
        if scheme.head_bits < 16:
            tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
            linears["lm_head.weight"] = scheme.head_bits, None
        for key, form in linears.items():
            parts = _rounded(tensors.pop(key), *form)
            tensors |= {key.removesuffix("weight") + part: each.contiguous() for part, each in parts.items()}
        with making(weights) as unfinished:
            save_file(tensors, unfinished)
    config, groups = (
        config_of(name),
        {"layers": _settings("Linear", scheme.bits, scheme.group, scheme.int8_activations)},
    )
    if scheme.head_bits < 16:
        groups["head"] = _settings("lm_head", scheme.head_bits, None, scheme.int8_activations)
        config["tie_word_embeddings"] = False
    config["quantization_config"] = {"quant_method": "compressed-tensors", "config_groups": groups}
    with making(folder) as unfinished:
        unfinished.mkdir()
        (unfinished / "config.json").write_text(json.dumps(config))
        (unfinished / WEIGHTS).hardlink_to(weights)
    return folder


def _artifact(graph, folder, threads):
    """It is built again when its source, the processor or the number of threads changes."""
    made_from = (get_target("relax").generate(graph, Options()), processor(), threads)
    artifact = folder / hashlib.sha256(repr(made_from).encode()).hexdigest()[:12]
    if not artifact.exists():
        shutil.rmtree(folder, ignore_errors=True)
        graphc.build(graph, "relax", artifact)
    return artifact


class Relax:
    """The imported prefill and decode specs share weights and state. A session is what `graphc.compile` calls."""

    def __init__(self, name, scheme, prompt, new, threads):
        source, self.config = checkpoint(name, scheme), config_of(name)
        if not (specs := CACHE / name / f"{scheme}-specs").exists():
            with making(specs) as unfinished:
                graphc.import_model(source, output=unfinished / "m.yaml")
        pages = Pages(range(-(-(len(prompt) + len(new)) // BLOCK_SIZE)), BLOCK_SIZE)
        params = {"blocks": len(pages.blocks), "block_size": BLOCK_SIZE, "last_logits": True, "batch": 1}
        prefill = graphc.load(specs / "m.yaml", {**params, "tokens": len(prompt)})
        decode = graphc.load(specs / "m_decode.yaml", params)
        self.artifacts = [_artifact(*each, threads) for each in ((prefill, specs / "1"), (decode, specs / "2"))]
        self.weights = copied(Checkpoint(prefill, read_tensors(source), prefill.weights))
        self.prompt_inputs = pages.inputs(prefill, prompt, 0)
        self.step_inputs = [pages.inputs(decode, [token], len(prompt) + n) for n, token in enumerate(new)]

    def load(self):
        self.prefill = Session(self.artifacts[0], "cpu", self.weights, {})
        self.step = Session(self.artifacts[1], "cpu", self.prefill.weights, self.prefill.state)
        return self

    def prompt(self):
        return self.prefill(self.prompt_inputs)["logits"][0]

    def decode(self):
        for inputs in self.step_inputs:
            logits = self.step(inputs)["logits"]
        return logits[0]

    def bytes_read(self):
        """The weights that a token reads. Zero points that are all 0 are not read, nor experts that are not chosen."""
        sizes = []
        for name, weight in self.step.weights.items():
            is_table = "embed" in name and any("lm_head" in other for other in self.step.weights)
            share = self.config["num_experts_per_tok"] / len(weight) if weight.ndim == 3 else 1
            sizes.append(0 if is_table or (name.endswith("zero") and not weight.any()) else weight.nbytes * share)
        return sum(sizes)
