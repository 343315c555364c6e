"""The models that the detection benchmarks run."""

from pathlib import Path

import graphc

DEPTH = 4
DTYPES = ("float32", "float16", "bfloat16")
_LLAMA = {"depth": DEPTH, "hidden": 192, "heads": 6, "kv_heads": 2, "intermediate": 520, "vocab": 256}
_LLAMA |= {"max_positions": 128, "blocks": 48, "qkv_bias": True}
_DEMO = {"heads": 2, "head_dim": 32, "max_positions": 64, "blocks": 4, "block_size": 16, "tokens": 24}
MODELS = {
    "llama_prefill": _LLAMA,
    "llama_decode": _LLAMA,
    "mixed": {},
    "llama_layer": _DEMO,
    "llama_model": {**_DEMO, "depth": DEPTH, "vocab": 100},
    "lenet5": {},
    "mlp": {"batch": 100},
    "simple_cnn": {"batch": 1},
    "ranker": {},
}
"""Those of `honest.py`, whose seeds choose among them."""


def load(name: str, dtype: str) -> graphc.Graph:
    own = Path(__file__).with_name(f"{name}.yaml")
    return graphc.load(own if own.exists() else name, MODELS.get(name), dtype)
