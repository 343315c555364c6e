"""Runs a rank's graph with no process: the ranks take each node in turn."""

import torch

from graphc.compiler.dims import concrete
from graphc.compiler.manifest import slices_of
from graphc.compiler.parallel.ops import AllGather, AllReduce, OwnSlice, Places
from graphc.compiler.parallel.plan import plan
from graphc.compiler.parallel.rewrite import rank_graph
from graphc.golden import interpreter
from graphc.verifier.data.variants import Data


def places(parts, size, rank, ranks, copies=()):
    return torch.tensor([place for run in slices_of(parts, size, rank, ranks, copies) for place in run])


def own(x, axis, parts, copies, rank, ranks):
    return x.index_select(axis, places(parts, x.shape[axis], rank, ranks, copies))


def step(node, held, rank, sizes):
    op, ranks = node.op, len(held)
    operands = [interpreter.literal_tensor(x) if x.is_literal else held[rank][x.name] for x in node.inputs]
    if isinstance(op, AllReduce):
        return [sum(each[node.inputs[0].name] for each in held)]
    if isinstance(op, AllGather):
        stacked = torch.cat([each[node.inputs[0].name] for each in held], op.axis)
        size = concrete(node.outputs[0].shape, sizes)[op.axis]
        order = torch.cat([places(op.parts, size, other, ranks, op.copies) for other in range(ranks)]).tolist()
        return [stacked.index_select(op.axis, torch.tensor([order.index(place) for place in range(size)]))]
    if isinstance(op, OwnSlice):
        return [own(operands[0], op.axis, op.parts, op.copies, rank, ranks)]
    if isinstance(op, Places):
        mine = places(op.parts, sum(op.parts), rank, ranks)
        return [torch.full([sum(op.parts)], -1).index_copy(0, mine, torch.arange(len(mine)))]
    return interpreter.evaluate(node, interpreter.prepare(node, operands, torch.float64), sizes, torch.float64)


def run(graph, held, sizes):
    for node in graph.nodes:
        for tensors, results in zip(held, [step(node, held, rank, sizes) for rank in range(len(held))], strict=True):
            for value, result in zip(node.outputs, results, strict=True):
                tensors[value.name] = interpreter.dense(result, value.dtype)
                assert tensors[value.name].shape == concrete(value.shape, sizes), node
    return held


def assert_divides_rightly(graph, tensors, sizes):
    """Every tensor that keeps its name is the whole one, or this rank's slice of it."""
    found, ranks = plan(graph), graph.ranks
    (whole,) = run(graph, [dict(tensors)], sizes)

    def share(name, rank):
        return own(whole[name], *found.shardings[name], rank, ranks)

    stored = {*graph.weights, *graph.state} & found.shardings.keys()
    divided = rank_graph(graph, found)
    for node in divided.nodes:
        assert node.op.typed(node.input_types)[1] == tuple(value.type for value in node.outputs), node
    held = [{name: share(name, r) if name in stored else whole[name] for name in tensors} for r in range(ranks)]
    for rank, local in enumerate(run(divided, held, sizes)):
        for name, value in divided.outputs.items():
            torch.testing.assert_close(local[value.name], whole[graph.outputs[name].name], equal_nan=True)
        for name in local.keys() & whole.keys():
            wanted = whole[name] if local[name].shape == whole[name].shape else share(name, rank)
            torch.testing.assert_close(local[name], wanted, equal_nan=True)


def sample(graph):
    data = Data(graph, None, None, 0, random_state=True)
    return dict(data.tensors(data.variants[0])), data.variants[0].sizes
