"""What a batch and a large KV cache cost on the targets that have no attention kernel of graphc's own.

Usage: python benchmarks/packed_attention.py [onnx] [tensorflow] [relay]
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial

import numpy as np

import graphc
from graphc.verifier.bench.worker.timing import interleaved

HEADS, SIZE, BLOCK, CONTEXT = 2, 64, 16, 512
ROUNDS = 9


def ratio(small: Callable[[], object], large: Callable[[], object]) -> tuple[float, float]:
    """The milliseconds of `small`, and how many times longer `large` takes. Both are medians of interleaved rounds."""
    times = interleaved({"small": small, "large": large}, ROUNDS)
    return 1e3 * times["small"].median.value, times["large"].over(times["small"]).value


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


def batch_cost(target: str, length: int, causal: bool) -> tuple[float, float]:
    x = ["tokens", HEADS, SIZE]
    spec = {
        "graphc": 1,
        "name": "packed",
        "dims": {"tokens": length, "batch": 1},
        "outputs": ["y"],
        "inputs": {"q": x, "k": x, "v": x, "lengths": {"shape": ["batch"], "dtype": "int32"}},
        "nodes": [{"op": "attention", "in": ["q", "k", "v", "lengths"], "out": "y", "causal": causal}],
    }
    model = graphc.compile(spec, target)
    one, ten = (
        partial(model, **dict.fromkeys("qkv", noise(length * count, HEADS, SIZE)), lengths=[length] * count)
        for count in (1, 10)
    )
    return ratio(one, ten)


def decode_step(target: str, blocks: int) -> Callable[[], object]:
    x, cache, used = [1, 8, 128], [blocks, BLOCK, 8, 128], CONTEXT // BLOCK
    given = {"slots": [CONTEXT - 1], "tables": [list(range(used))], "lengths": [CONTEXT]}
    integers = {name: {"shape": list(np.shape(value)), "dtype": "int32"} for name, value in given.items()}
    spec = {
        "graphc": 1,
        "name": "step",
        "outputs": ["y"],
        "inputs": {"q": x, "k": x, "v": x, **integers},
        "state": {"keys": cache, "values": cache},
        "nodes": [
            {"op": "cache_write", "in": ["k", "v", "keys", "values", "slots"], "out": ["keys", "values"]},
            {"op": "paged_attention", "in": ["q", "keys", "values", "tables", "lengths"], "out": "y"},
        ],
    }
    return partial(graphc.compile(spec, target), **dict.fromkeys("qkv", noise(*x)), **given)


def main() -> None:
    print("| Target | Work | Time of the smaller, ms | Ratio |\n|---|---|---|---|")
    for target in sys.argv[1:] or ("onnx", "tensorflow", "relay"):
        rows = {
            "10 causal sequences of 512 tokens, over one": batch_cost(target, 512, causal=True),
            "10 bidirectional sequences of 500 tokens, over one": batch_cost(target, 500, causal=False),
            "A decode step with a 256 MiB cache, over 4 MiB": ratio(decode_step(target, 32), decode_step(target, 2048)),
        }
        for work, (milliseconds, times) in rows.items():
            print(f"| {target} | {work} | {milliseconds:.1f} | {times:.1f} |", flush=True)


if __name__ == "__main__":
    main()
