"""What the tests of the torch importer and of the shared patterns have in common."""

import collections

import torch

import graphc
from graphc import _import
from graphc.verifier.original import check_original


def imported(source, example_inputs=None, shapes=None, dynamic_shapes=None):
    """The spec and its graph, once the golden has been shown to match the original."""
    result = _import.translated(source, example_inputs, shapes or {}, None, (), (), dynamic_shapes)
    graph = graphc.load(result.spec)
    (verdict,) = check_original(graph, result.weights, result.original, 0).results
    wrong = [(each.tensor, each.reason) for each in verdict.end_to_end if each.status != "passed"]
    assert verdict.passed, (verdict.error, wrong)
    return result, graph


def op_counts(graph):
    return collections.Counter(node.op.name for node in graph.nodes)


def unsettled(module):
    """The module with no weight or statistic left at 0 or 1, which would hide its absence."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim == 1:
            noise = torch.rand(tensor.shape, generator=generator)
            tensor += 0.3 * (noise if name.endswith("var") else noise - 0.5)
    return module


class Function(torch.nn.Module):
    """A module that is one function of its inputs, with these modules and parameters as attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)
