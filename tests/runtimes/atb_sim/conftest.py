"""Fixtures that drive the simulator through the same interface as a program on an Ascend host."""

import json

import pytest
import torch

from graphc.runtimes.atb_sim import simulated

DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "i8": torch.int8,
    "i32": torch.int32,
    "i64": torch.int64,
    "bool": torch.bool,
}


def parse_tensor(text):
    """`f16:2x3` is zeros of that shape, `i32:2=3,4` gives the values, and a final `*` asks for a host copy."""
    dtype, _, rest = text.rstrip("*").partition(":")
    shape, _, values = rest.partition("=")
    tensor = torch.zeros([int(size) for size in shape.split("x") if size], dtype=DTYPES[dtype])
    if values:
        tensor.view(-1)[:] = torch.tensor([float(value) for value in values.split(",")])
    return tensor


def moved(tensor):
    """On the device, in the ND format at any rank."""
    return tensor.view(-1).npu().view(tensor.shape)


@pytest.fixture
def atb():
    torch.manual_seed(0)
    with simulated():
        import _libatb_torch

        yield _libatb_torch


@pytest.fixture
def make_op(atb):
    def make(op_type, **params):
        return atb.BaseOperation(op_type, json.dumps(params), "node")

    return make


@pytest.fixture
def run_op(make_op):
    """Run one operation on host tensors. `like` gives the outputs' shapes and dtypes, `bind` input positions."""

    def run(op_type, params, inputs, like, bind=()):
        op = make_op(op_type, **params)
        fed = {f"in{index}": tensor.npu() for index, tensor in enumerate(inputs)}
        outputs = {f"out{index}": torch.empty(t.shape, dtype=t.dtype, device="npu") for index, t in enumerate(like)}
        results = op.forward(fed, outputs, {f"in{index}": inputs[index] for index in bind})
        return [results[name].cpu() for name in outputs]

    return run


@pytest.fixture
def run_case(make_op):
    """Run a row of a table, written `inputs -> outputs`. An output `@2` is input 2 itself."""

    def run(op_type, params, signature):
        op = make_op(op_type, **params)
        left, _, right = signature.partition("->")
        inputs = {f"in{index}": moved(parse_tensor(text)) for index, text in enumerate(left.split())}
        bind = {f"in{index}": parse_tensor(text) for index, text in enumerate(left.split()) if text.endswith("*")}
        # A row that is refused for its inputs need not spell out any outputs.
        texts = right.split() or ["f16:1"] * len(op.output_names)
        outputs = {
            f"out{index}": inputs[f"in{text[1:]}"] if text.startswith("@") else moved(parse_tensor(text))
            for index, text in enumerate(texts)
        }
        return op.forward(inputs, outputs, bind)

    return run
