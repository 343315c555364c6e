"""Folds the nodes that follow a linear layer or a convolution into its epilogue.

Elementwise ops and data movement need no pass: the kernel library fuses those as the module is built.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ... import ops
from ...builder import Builder, Values, rewrite
from ...ir import Graph, Node, Value
from ...ops.spatial.windows import Pool2d
from ...passes.fuse import Flow

ACTIVATIONS = (ops.Relu, ops.Sigmoid, ops.Silu, ops.Tanh, ops.Gelu, ops.Clip, ops.Hardsigmoid, ops.Hardswish)
NARROW_HEAD = 4
"""A linear layer with at most this many outputs is applied to each row of the one before, as that is made."""


class Fused(ops.Op):
    """`product`, then whichever of these it has, in order: bias, norm, residual, activation, and pool or head."""

    name, operands = "fused", ("x...",)
    product: ops.Op
    keywords: tuple[str, ...]
    """What each operand is."""
    norm: ops.BatchNorm | None = None
    activation: ops.Op | None = None
    pool: Pool2d | None = None
    head: ops.Op | None = None


class GatedLinear(ops.Op):
    """`activation(linear(x, gate)) * linear(x, up)`. A single weight holds both, and `gate_first` says how."""

    name, operands = "gated_linear", ("x", "weight", "up?")
    activation: ops.Op
    gate_first: bool = True


@dataclass(frozen=True)
class _Chain:
    op: Fused
    operands: tuple[Value, ...]

    def with_operands(self, **operands: Value) -> _Chain:
        return _Chain(self.op.replace(keywords=(*self.op.keywords, *operands)), (*self.operands, *operands.values()))

    def with_steps(self, **steps: ops.Op) -> _Chain:
        return _Chain(self.op.replace(**steps), self.operands)

    def has(self, *steps: str) -> bool:
        return any(step in self.op.keywords or getattr(self.op, step, None) for step in steps)


def fuse_epilogues(graph: Graph) -> Graph:
    flow = Flow(graph)
    chains: dict[str, _Chain] = {}

    def fuse(b: Builder, node: Node) -> Values | None:
        private = [(i, v) for i, v in enumerate(node.inputs) if v.name in chains and flow.feeder(node, v, ops.Op)]
        longer = next(filter(None, (_extended(chains[value.name], node, i) for i, value in private)), None)
        if chain := longer or _started(node):
            chains[node.outputs[0].name] = chain
        return b.add(replace(node, op=longer.op, inputs=longer.operands)) if longer else None

    return rewrite(graph, fuse)


def _is_linear(node: Node) -> bool:
    return isinstance(node.op, ops.Linear | ops.Matmul) and node.inputs[1].rank == 2


def _started(node: Node) -> _Chain | None:
    if not (_is_linear(node) or isinstance(node.op, ops.Conv2d)):
        return None
    return _Chain(Fused(product=node.op, keywords=("x", "weight", "bias")[: len(node.inputs)]), node.inputs)


def _extended(chain: _Chain, node: Node, position: int) -> _Chain | None:
    """The chain with one more node, which reads its result at `position`, if an epilogue can express that."""
    is_convolution, op = isinstance(chain.op.product, ops.Conv2d), node.op
    if isinstance(op, ops.Add):
        return _with_addend(chain, node.inputs[position], node.inputs[1 - position])
    if position != 0 or chain.has("pool", "head"):
        return None
    if isinstance(op, ACTIVATIONS) and not chain.has("activation"):
        return chain.with_steps(activation=op)
    if isinstance(op, ops.BatchNorm) and is_convolution and not chain.has("norm", "residual", "activation"):
        statistics = zip(("norm_weight", "norm_bias", "mean", "variance"), node.inputs[1:], strict=True)
        return chain.with_steps(norm=op).with_operands(**dict(statistics))
    if isinstance(op, Pool2d) and is_convolution:
        return chain.with_steps(pool=op)
    if _is_linear(node) and not is_convolution and node.outputs[0].shape[-1] in range(NARROW_HEAD + 1):
        weights = zip(("head_weight", "head_bias"), node.inputs[1:], strict=False)
        return chain.with_steps(head=op).with_operands(**dict(weights))
    return None


def _with_addend(chain: _Chain, total: Value, addend: Value) -> _Chain | None:
    is_bias = addend.shape == total.shape[-1:] and not isinstance(chain.op.product, ops.Conv2d)
    if chain.has("head"):
        return chain.with_operands(head_bias=addend) if is_bias and not chain.has("head_bias") else None
    if chain.has("residual", "activation", "pool"):
        return None
    if is_bias and not chain.has("bias"):
        return chain.with_operands(bias=addend)
    return chain.with_operands(residual=addend) if addend.shape == total.shape else None


def fuse_gated_linear(graph: Graph) -> Graph:
    """SwiGLU and its kin, whether the gate and the value come from two linear layers or from the halves of one."""
    flow = Flow(graph)

    def unbiased(reader: Node, value: Value) -> Node | None:
        linear = flow.feeder(reader, value, ops.Linear)
        return linear if linear and len(linear.inputs) == 2 else None

    def fuse(b: Builder, node: Node) -> Values | None:
        for activated, up in (node.inputs, node.inputs[::-1]) if isinstance(node.op, ops.Mul) else ():
            activation = flow.feeder(node, activated, ACTIVATIONS)
            if activation is None or activated.type != up.type:
                continue
            (gate,), op = activation.inputs, GatedLinear(activation=activation.op)
            first, second = unbiased(activation, gate), unbiased(node, up)
            if first and second and first.inputs[0].name == second.inputs[0].name:
                return b.add(replace(node, op=op, inputs=(*first.inputs, second.inputs[1])))
            split = flow.feeder(node, up, ops.Split)
            if split and flow.feeder(activation, gate, ops.Split) is split and len(split.outputs) == 2:
                both = unbiased(split, split.inputs[0])
                if both and both.outputs[0].shape[:-1] == up.shape[:-1]:
                    gate_first = split.outputs[0].name == gate.name
                    return b.add(replace(node, op=op.replace(gate_first=gate_first), inputs=both.inputs))
        return None

    return rewrite(graph, fuse)
