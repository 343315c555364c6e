"""The memory that `graphc verify --against` takes at two depths of a wide Llama, beside its own estimate. For Linux."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

import graphc
from graphc.compiler.dims import concrete
from graphc.golden.interpreter import dense, torch_dtype, walk
from graphc.golden.sample import Sampler
from graphc.runtimes.files.tensor_files import read_tensors, write_tensors
from graphc.verifier.bench.worker.timing import machine
from graphc.verifier.data.variants import Data
from graphc.verifier.execute import footprint

WIDE = {"hidden": 4096, "heads": 32, "kv_heads": 8, "intermediate": 8192, "vocab": 128256, "batch": 1}
TINY = {"hidden": 64, "heads": 2, "kv_heads": 1, "intermediate": 64, "vocab": 64, "batch": 1, "depth": 1, "tokens": 4}
DEPTH = 20


def write_checkpoint(folder: Path, params: Mapping[str, int]) -> None:
    """As the Hub stores one: bfloat16, a shard for each layer, and q, k and v apart. The layers are all alike."""
    graph = graphc.load("llama_prefill", {**params, "depth": 1})
    sampler, first = Sampler(graph, 0), {}
    kv_width = params["hidden"] // params["heads"] * params["kv_heads"]
    for name, weight in graph.weights.items():
        tensor, count = sampler[name].bfloat16(), len(weight.sources)
        sizes = [params["hidden"], kv_width, kv_width] if count == 3 else len(tensor) // count
        first |= zip(weight.sources, tensor.split(sizes), strict=True)
    shards = {"rest.safetensors": {key: tensor for key, tensor in first.items() if ".layers." not in key}}
    for layer in range(params["depth"]):
        own = {key.replace(".0.", f".{layer}."): tensor for key, tensor in first.items() if ".layers." in key}
        shards[f"layer{layer}.safetensors"] = own
    for shard, tensors in shards.items():
        write_tensors(folder / shard, tensors)
    places = {key: shard for shard, tensors in shards.items() for key in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def write_dump(path: Path, graph: graphc.Graph, checkpoint: Path) -> None:
    """Every tensor of an honest run: in float32, with each result rounded to float16."""
    data = Data(graph, read_tensors(checkpoint), None, 0, random_state=False)
    (variant,) = data.variants

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        yield from variant.inputs.items()
        for node, _, results in walk(graph.nodes, data.operands(variant), variant.sizes):
            yield from ((v.state or v.name, dense(r, v.dtype)) for v, r in zip(node.outputs, results, strict=True))

    values = [*(input.value for input in graph.inputs.values()), *graph.computed()]
    layout = {v.state or v.name: (torch_dtype(v.dtype), concrete(v.shape, variant.sizes)) for v in values}
    write_tensors(path, tensors(), layout)


def peaks(command: list[str]) -> tuple[int, int]:
    """The most private memory, sampled every 5 ms, and the kernel's own record of the largest resident set."""
    most = {"RssAnon": 0, "VmHWM": 0}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            for key, size in re.findall(r"(RssAnon|VmHWM):\s+(\d+)", status):
                most[key] = max(most[key], int(size) * 1024)
            time.sleep(0.005)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} exited with status {process.returncode}")
    return most["RssAnon"], most["VmHWM"]


def measure(params: Mapping[str, int], checkpoint: Path, idle: int) -> int:
    graph, dump = graphc.load("llama_prefill", params), checkpoint.parent / "dump.safetensors"
    write_dump(dump, graph, checkpoint)
    flags = [*(f"-p{name}={value}" for name, value in params.items()), f"--weights={checkpoint}", f"--against={dump}"]
    private, resident = peaks([sys.executable, "-m", "graphc", "verify", "llama_prefill", *flags])
    estimate = footprint.judging(graph, graph.dims).memory + (idle or private)
    sizes = (2 * graph.parameter_count(), private, resident, estimate)
    figures = " | ".join(f"{size / 1e9:.2f}" for size in sizes)
    print(f"| {params['depth']} | {params['tokens']} | {figures} |", flush=True)
    return private


def main() -> None:
    print(machine())
    print("| layers | tokens | weights, GB | private, GB | resident, GB | estimate, GB |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        tiny, wide = Path(folder, "tiny"), Path(folder, "wide")
        write_checkpoint(tiny, TINY)
        idle = measure(TINY, tiny, 0)
        write_checkpoint(wide, {**WIDE, "depth": DEPTH})
        shallow, deep = (measure({**WIDE, "depth": depth, "tokens": 4}, wide, idle) for depth in (DEPTH // 10, DEPTH))
        measure({**WIDE, "depth": 1, "tokens": 256}, wide, idle)
    print(f"ten times the depth takes {deep / shallow:.2f} times the private memory (the aim is 1.2 at most, and 3 GB)")


if __name__ == "__main__":
    main()
