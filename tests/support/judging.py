"""Judges tensors that a test computed by hand."""

import torch

import graphc

from . import spec

DTYPES = ("float32", "float16", "bfloat16")


def result_of(nodes, inputs, tensors, dtype="float16", outputs=("y",), options=None, **sections):
    declared = {name: {"shape": list(x.shape), "dtype": str(x.dtype)} for name, x in inputs.items()}
    graph = graphc.load(spec(nodes, outputs, dtype=dtype, inputs=declared, **sections))
    return graphc.verify(graph, inputs=inputs, against=tensors, **options or {}).to_dict()["results"][0]


def status_of(nodes, inputs, y, **options):
    """The verdict on a dump that holds only the output, in the output's dtype."""
    return result_of(nodes, inputs, {"y": y}, str(y.dtype).removeprefix("torch."), options=options)["status"]


def node(op, *operands, out="y", **attributes):
    return {"op": op, "in": list(operands), "out": out, **attributes}


def normal(dtype, *shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(getattr(torch, dtype)) for shape in shapes]
