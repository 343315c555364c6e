"""Random graphs with random marks: each is refused with a place, or verifies on ranks as it does on one device."""

import contextlib
import random
from dataclasses import replace

import pytest
from random_graphs.generator import case_of
from support import explain

import graphc
from graphc.compiler.parallel.plan import plan
from graphc.compiler.parallel.rewrite import rank_graph


def marked(seed):
    """The graph with as many marks as can be carried, or None. Float inputs of a fixed size become weights."""
    graph, dice = graphc.load(case_of(seed, 2).spec), random.Random(seed)
    fixed = {n: d for n, d in graph.inputs.items() if d.type.dtype.is_float and isinstance(d.type.numel, int)}
    inputs = {name: each for name, each in graph.inputs.items() if name not in fixed}
    graph = replace(graph, inputs=inputs, weights={**graph.weights, **fixed}, ranks=dice.choice([2, 2, 3]))
    for section in ("weights", "state"):
        for name, each in getattr(graph, section).items():
            for axis in dice.sample(range(each.type.rank), each.type.rank):
                mark = replace(each, shard=axis)
                tried = replace(graph, **{section: {**getattr(graph, section), name: mark}})
                with contextlib.suppress(graphc.GraphcError):
                    plan(tried)
                    graph = tried
                    break
    return graph if len(plan(graph).work) > 2 else None


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(start, start + 50) for start in range(0, 200, 50)], ids=str)
def test_random_marks(verify_on, verify_ranks, seeds):
    graphs = {seed: graph for seed in seeds if (graph := marked(seed))}
    assert graphs
    wrong = {}
    for seed, graph in graphs.items():
        for node in rank_graph(graph, plan(graph)).nodes:
            assert node.op.typed(node.input_types)[1] == tuple(value.type for value in node.outputs), (seed, node)
        for target in ("torch", "atb"):
            try:
                result = verify_ranks(target, graph, graph.ranks)
            except graphc.GraphcError:  # ATB lacks an op, or the golden is undefined on this data
                continue
            print(seed, target, result.status, len(plan(graph).work))
            if result.status in ("failed", "crashed") and verify_on(target, replace(graph, ranks=1)).passed:
                wrong[seed, target] = explain(result)
    assert not wrong
