"""How much each quantiser with a static scale clips."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from ...compiler.ir import Graph, Node
from ...golden.interpreter import Held, operands_of, prepare, torch_dtype
from ..report.cost import Saturation


def cached_tensors(graph: Graph) -> set[str]:
    return {value.name for node in graph.nodes if node.op.moves_rows for value in node.inputs}


def saturation_at(node: Node, known: Mapping[str, Held], cached: set[str]) -> Saturation | None:
    """None for any other node."""
    if not node.op.rounds:
        return None
    steps = node.op.unclipped(torch, *prepare(node, operands_of(node, known), torch.float64))
    if steps is None:
        return None
    limits, nearest = torch.iinfo(torch_dtype(node.outputs[0].dtype)), steps.round()
    clipped = float(((nearest < limits.min) | (nearest > limits.max)).double().mean())
    span = float(steps.max() - steps.min()) / (limits.max - limits.min)
    kind = "cache" if node.outputs[0].name in cached else "activations"
    return Saturation(node.name, node.inputs[0].name, kind, clipped, span)
