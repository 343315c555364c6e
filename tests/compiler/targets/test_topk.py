"""`topk` on what sample data never holds: ties, infinities, NaN of either sign, and the ends of each dtype's range."""

import pytest
import torch
from support import case, spec

import graphc

BUILDS = [
    case("torch", {}, slow=False),
    case("onnx", {}, slow=False),
    case("tensorflow", {}, slow=False),
    case("tensorflow", {"xla": True}, slow=True),
    case("relay", {}, slow=False),
]
FLOATS, INTEGERS = ("float16", "bfloat16", "float32", "float64"), ("int8", "int32", "int64")


def extremes(name):
    dtype = getattr(torch, name)
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        return torch.tensor([info.min, info.min + 1, -1, 0, 1, info.max - 1, info.max], dtype=dtype)
    info = torch.finfo(dtype)
    positive = torch.tensor([0, info.tiny, 1, 1 + info.eps, info.max, torch.inf, torch.nan], dtype=dtype)
    return torch.cat([positive, -positive])


@pytest.mark.parametrize(("target", "options"), BUILDS)
@pytest.mark.parametrize(("k", "axis"), [case(5, 0, slow=True), case(20, 1, slow=False)])
def test_extreme_values_are_ranked(target, options, k, axis):
    names, generator = (*FLOATS, *INTEGERS), torch.Generator().manual_seed(0)
    nodes = [{"op": "topk", "in": [x], "out": [f"{x}_top", f"{x}_at"], "k": k, "axis": axis} for x in names]
    declared = {name: {"shape": ["n", 20], "dtype": name} for name in names}
    source = spec(nodes, [out for node in nodes for out in node["out"]], dims={"n": 9}, inputs=declared)
    pools = {name: extremes(name) for name in names}
    inputs = {name: pool[torch.randint(len(pool), [9, 20], generator=generator)] for name, pool in pools.items()}
    outputs = graphc.compile(source, target, options=options)(inputs)
    for name, x in inputs.items():
        expected, indices = x.sort(axis, descending=True).values.narrow(axis, 0, k), outputs[f"{name}_at"]
        for actual in (outputs[f"{name}_top"], x.gather(axis, indices)):
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        assert indices.sort(axis).values.diff(dim=axis).all(), f"a position of {name} is given twice"
