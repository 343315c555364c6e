"""Builds and runs one call of the relax kernel library. Importing this needs TVM."""

import torch
import tvm

from graphc.compiler.targets.relax import shipped as kernels


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def build(machine, function, inputs, weights=()):
    """The first axis of the first input is free, and so is that of any other input of the same length."""
    m = kernels.Module(machine)
    free = m.dim("n", typical=len(inputs[0]))
    shapes = [(free if len(x) == len(inputs[0]) else len(x), *x.shape[1:]) for x in inputs]
    dtypes = [str(x.dtype).removeprefix("torch.") for x in (*inputs, *weights)]
    operands = [m.input(f"x{i}", shape, dtypes[i]) for i, shape in enumerate(shapes)]
    operands += [m.weight(f"w{i}", w.shape, dtypes[len(inputs) + i]) for i, w in enumerate(weights)]
    m.output("y", function(*operands))
    return kernels.compile_module(m.finish(), machine)


def runner(executable, weights):
    machine = tvm.relax.VirtualMachine(executable, tvm.cpu())
    prepared = machine["prepare"](*map(tvm.runtime.from_dlpack, weights))
    return lambda *inputs: machine["main"](*inputs, prepared)


def assert_accurate(actual, expected):
    """No element is further off than 32 roundings of the typical size."""
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= 32 * torch.finfo(torch.float32).eps * expected.square().mean().sqrt()
