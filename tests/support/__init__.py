"""What several test files share."""

from pathlib import Path

import pytest

from graphc.compiler.targets import Options
from graphc.golden import interpreter
from graphc.verifier.data.variants import Data

ROOT = Path(__file__).resolve().parents[2]
"""The checkout."""

SLOW_TO_COMPILE = ("relay", "relax", "tensorflow")
"""Targets whose compiler takes long. The default run gives them fewer cases."""

TORCH_ATB = Options(settings={"atb_api": "torch_atb"})

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

_LLAMA = {"depth": 2, "hidden": 96, "heads": 6, "kv_heads": 2, "intermediate": 80, "vocab": 200, "max_positions": 128}
_DEMO = {"heads": 2, "head_dim": 32, "max_positions": 64, "blocks": 4, "block_size": 16, "tokens": 24}
SMALL = {
    "llama_layer": _DEMO,
    "llama_model": {**_DEMO, "depth": 3, "vocab": 100},
    "llama_prefill": {**_LLAMA, "blocks": 24, "tokens": 20},
    "llama_extend": {**_LLAMA, "blocks": 36, "tokens": 12},
    "llama_decode": {**_LLAMA, "blocks": 36},
    "lenet5": {},
    "mlp": {"batch": 40},
    "simple_cnn": {"batch": 1},
    "ranker": {},
}
"""Params that make each shipped spec quick to verify."""


def spec(nodes, outputs=("y",), **sections):
    return {"graphc": 1, "name": "test", **sections, "nodes": nodes, "outputs": list(outputs)}


def sampled(graph, seed=0):
    """The graph's sample inputs and weights."""
    data = Data(graph, None, None, seed, random_state=False)
    return dict(data.variants[0].inputs), dict(data.weights)


def golden(graph, inputs=None, weights=None):
    """Every tensor of the graph by name, with the final state."""
    data = Data(graph, weights or None, inputs or None, 0, random_state=False)
    (variant,) = data.variants
    tensors = dict(data.tensors(variant))
    computed = interpreter.run(graph, tensors, variant.sizes)
    tensors |= {value.name: interpreter.dense(held, value.dtype) for value, held in computed}
    return tensors | {name: tensors[value.name] for name, value in graph.updates.items()}


def case(*values, slow):
    return pytest.param(*values, marks=[pytest.mark.slow] if slow else [])


def in_turn(names, dtypes):
    """Each name in each dtype. The default run takes one dtype for each name, and the dtypes in turn."""
    return [
        case(name, dtype, slow=index % len(dtypes) != turn)
        for index, name in enumerate(names)
        for turn, dtype in enumerate(dtypes)
    ]


def explain(result):
    """Why a Result did not pass, for an assertion's message."""
    findings = [finding for finding in (*result.nodes, *result.end_to_end) if finding.status != "passed"]
    return result.error or [(f.tensor, f.reason, f.at, f.actual, f.expected) for f in findings[:4]] or result.notes


def assert_verified(result):
    """It passed, with every node judged."""
    assert result.passed, explain(result)
    assert not result.unjudged, explain(result)
