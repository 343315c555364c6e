"""The size and the speed of one quantised linear layer in an ONNX file, beside the same layer in float32.

The times are CPU time on one thread.
"""

from __future__ import annotations

import os
import statistics
import tempfile
import time
import timeit
from functools import partial
from typing import Any

import numpy as np

import graphc
from graphc.runtimes.backends.base import import_artifact
from graphc.verifier.bench.worker.timing import machine

WIDTH, GROUP, TOKENS, ROUNDS = 2048, 128, (1, 64), 9
ROWS = [("float32", 17), ("W8A8", 17), ("W8A16", 17), ("W4A16", 17), ("W4A16", 21)]


def layer(scheme: str) -> graphc.Graph:
    bits, groups = (4, WIDTH // GROUP) if scheme == "W4A16" else (8, 1)
    weights: dict[str, Any] = {"w": {"shape": [WIDTH, WIDTH * bits // 8], "dtype": "int8"}}
    nodes: list[dict[str, Any]]
    if scheme == "float32":
        weights, nodes = {"w": [WIDTH, WIDTH]}, [{"op": "linear", "in": ["x", "w"], "out": "y"}]
    elif scheme == "W8A8":
        weights["scale"] = [WIDTH]
        nodes = [{"op": "quantize_per_token", "in": "x", "out": ["q", "steps"]}]
        nodes.append({"op": "dynamic_linear", "in": ["q", "steps", *weights], "out": "y"})
    else:
        zero = {"shape": [WIDTH, groups], "dtype": "int8", "init": {"integers": [-8, 8]}}
        weights |= {"scale": [WIDTH, groups], "zero": zero}
        nodes = [{"op": "weight_only_linear", "in": ["x", *weights], "out": "y", "bits": bits}]
    sections = {"dims": {"tokens": 1}, "inputs": {"x": ["tokens", WIDTH]}, "weights": weights, "nodes": nodes}
    return graphc.load({"graphc": 1, "name": "layer", "dtype": "float32", **sections, "outputs": ["y"]})


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    print(machine())
    print("| Layer | Opset | File, MiB |", *(f"{count} token(s), ms |" for count in TOKENS))
    print("|---" * (3 + len(TOKENS)) + "|")
    for scheme, opset in ROWS:
        with tempfile.TemporaryDirectory() as name:
            folder = graphc.build(layer(scheme), "onnx", name, options={"opset": opset})
            session = import_artifact(folder, "session").open_session(folder / "model.onnx", "cpu")
            cells = [f"{(folder / 'model.onnx').stat().st_size / 2**20:.1f}"]
        for count in TOKENS:
            call = partial(session.run, None, {"x": np.random.default_rng(0).normal(size=(count, WIDTH)).astype("f")})
            times = timeit.repeat(call, timer=time.process_time, number=1, repeat=ROUNDS)
            cells.append(f"{statistics.median(times) * 1e3:.1f}")
        print(f"| {scheme} | {opset} |", *(f"{cell} |" for cell in cells))


if __name__ == "__main__":
    main()
