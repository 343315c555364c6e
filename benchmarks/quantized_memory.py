"""The memory that a loaded relax model takes with 4-bit and 8-bit weights, beside the same in 16 bits. For Linux."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import graphc
from graphc.golden.interpreter import torch_dtype
from graphc.runtimes.files.tensor_files import write_tensors
from graphc.verifier.bench.worker.timing import machine

HIDDEN, INTERMEDIATE, DEPTH, PROMPT = 2048, 8192, 6, 16
GROUP = 128
SCHEMES = {"float16": 16, "W8A16": 8, "W4A16": 4}
AIM = 0.35


def model(bits: int, hidden: int, intermediate: int, depth: int) -> graphc.Graph:
    """Gated MLPs, each behind a norm and with a residual. 8-bit weights have one scale for each channel."""
    weights: dict[str, Any] = {}
    nodes: list[dict[str, Any]] = []

    def linear(name: str, x: str, rows: int, columns: int) -> None:
        if bits == 16:
            weights[f"{name}_weight"] = [rows, columns]
            nodes.append({"op": "linear", "in": [x, f"{name}_weight"], "out": name})
            return
        steps = [rows, columns // GROUP if bits == 4 else 1]
        own = {
            f"{name}_weight": {"shape": [rows, columns * bits // 8], "dtype": "int8"},
            f"{name}_scale": {"shape": steps, "dtype": "float32"},
            f"{name}_zero": {"shape": steps, "dtype": "int8"},
        }
        weights.update(own)
        nodes.append({"op": "weight_only_linear", "in": [x, *own], "out": name, "bits": bits})

    for i in range(depth):
        weights[f"gain{i}"] = [hidden]
        nodes.append({"op": "rms_norm", "in": [f"x{i}", f"gain{i}"], "out": f"normed{i}"})
        linear(f"gate{i}", f"normed{i}", intermediate, hidden)
        linear(f"up{i}", f"normed{i}", intermediate, hidden)
        nodes.append({"op": "silu", "in": f"gate{i}", "out": f"active{i}"})
        nodes.append({"op": "mul", "in": [f"active{i}", f"up{i}"], "out": f"gated{i}"})
        linear(f"down{i}", f"gated{i}", hidden, intermediate)
        nodes.append({"op": "add", "in": [f"x{i}", f"down{i}"], "out": f"x{i + 1}"})
    sections = {"dims": {"tokens": 1}, "inputs": {"x0": ["tokens", hidden]}, "weights": weights, "nodes": nodes}
    return graphc.load({"graphc": 1, "name": "mlps", "dtype": "float16", **sections, "outputs": [f"x{depth}"]})


def write_weights(graph: graphc.Graph, path: Path) -> None:
    layout = {name: (torch_dtype(each.type.dtype), tuple(each.type.shape)) for name, each in graph.weights.items()}

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        for name, (dtype, shape) in layout.items():
            row = torch.rand(shape[-1]) / 100 if dtype.is_floating_point else torch.randint(-8, 8, shape[-1:])
            yield name, row.to(dtype).expand(shape).contiguous()

    write_tensors(path, tensors(), layout)


def memory() -> dict[str, int]:
    status = Path("/proc/self/status").read_text()
    return {key: int(size) * 1024 for key, size in re.findall(r"(RssAnon|VmRSS|VmHWM):\s+(\d+)", status)}


def loaded_and_called(graph: graphc.Graph, weights: str | None) -> graphc.Model:
    loaded = graphc.compile(graph, "relax", weights)
    for tokens in (PROMPT, 1):
        loaded(x0=torch.randn(tokens, graph.inputs["x0"].type.shape[1]).half())
    return loaded


def measure(bits: int, weights: str) -> None:
    """In a fresh process. A tiny model comes first, so that the libraries and the compiler are in the baseline."""
    models = [loaded_and_called(model(bits, GROUP, GROUP, 1), None)]
    before = memory()
    models.append(loaded_and_called(model(bits, HIDDEN, INTERMEDIATE, DEPTH), weights))
    after = memory()
    growth = {"private": after["RssAnon"] - before["RssAnon"], "resident": after["VmRSS"] - before["VmRSS"]}
    print(json.dumps({**growth, "peak": after["VmHWM"] - before["VmRSS"], "baseline": before["VmRSS"]}))


def main() -> None:
    print(machine())
    print("| weights | file, MB | private, MB | resident, MB | peak, MB | baseline, MB |\n|---|---|---|---|---|---|")
    found = {}
    for scheme, bits in SCHEMES.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "weights.safetensors")
            write_weights(model(bits, HIDDEN, INTERMEDIATE, DEPTH), path)
            command = [sys.executable, __file__, str(bits), str(path)]
            answer = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
            found[scheme] = {"file": path.stat().st_size, **json.loads(answer)}
        print(f"| {scheme} | {' | '.join(f'{size / 1e6:.0f}' for size in found[scheme].values())} |", flush=True)
    half = found.pop("float16")
    for scheme, sizes in found.items():
        shares = ", ".join(f"{key} {sizes[key] / half[key]:.1%}" for key in ("private", "resident", "peak"))
        print(f"{scheme} over float16: {shares}; private over one float16 copy {sizes['private'] / half['file']:.1%}")
    print(f"the aim for W4A16 is {AIM:.0%} at most")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        measure(int(sys.argv[1]), sys.argv[2])
    else:
        main()
