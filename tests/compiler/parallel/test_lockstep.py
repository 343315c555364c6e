"""A rank's graph means what the whole graph does. The ranks take each node in turn here, in one process."""

import contextlib
import math
import random
from dataclasses import replace

import pytest
import torch
from conformance.cases import CASES
from support import case, spec
from support.lockstep import assert_divides_rightly, sample

import graphc
from graphc.compiler.parallel.plan import plan


@pytest.mark.slow
def test_every_case_of_every_op_with_each_axis_of_each_operand_marked():
    carried = set()
    for written in CASES.values():
        graph = graphc.load(written, dtype="float64")
        tensors, sizes = sample(graph)
        for name, each in graph.declarations().items():
            for axis, ranks in ((a, n) for a in range(each.type.rank) for n in (2, 3)):
                if not isinstance(each.type.shape[axis], int):
                    continue
                state = {key: replace(s, shard=axis if key == name else 2) for key, s in graph.state.items()}
                state = {key: s if s.shard < s.type.rank else graph.state[key] for key, s in state.items()}
                weights = graph.weights if name in state else {**graph.weights, name: replace(each, shard=axis)}
                inputs = {key: other for key, other in graph.inputs.items() if key != name}
                marked = replace(graph, inputs=inputs, weights=weights, state=state, ranks=ranks)
                try:
                    carried |= {node.op.name for node in plan(marked).work}
                except graphc.GraphcError:
                    continue
                assert_divides_rightly(marked, tensors, sizes)
    assert carried >= {"attention", "sdpa", "rope", "cache_write", "paged_attention", "conv2d", "pad", "group_norm"}
    assert carried >= {"extend_attention", "latent_attention"}


def moves(dice):
    """A spec that merges, splits, joins and reorders the axes of a sharded product at random."""
    shapes = {"h": [4, dice.choice([24, 36, 48])]}
    weights = {"w": {"shape": [shapes["h"][1], 3], "shard": -2}}
    nodes = [{"op": "linear", "in": ["x", "w"], "out": "h"}]
    for number in range(dice.randint(2, 8)):
        x = dice.choice([*shapes, *[*shapes][-1:] * 4])
        y, shape = f"t{number}", list(shapes[x])
        axis, other = dice.randrange(len(shape)), dice.choice([n for n in shapes if shapes[n] == shape])
        size, node = shape[axis], {"op": "sub", "in": [x, other]}
        cut = dice.choice([n for n in (1, size // 2, size // 3, size // 4, size - size // 3) if n])
        match dice.choice(["reshape"] * 3 + ["transpose", "split", "slice", "concat", "sum", "linear", "bias", "sub"]):
            case "reshape":
                rest, shape = math.prod(shape), []
                for _ in range(dice.randrange(4)):
                    shape.append(dice.choice([n for n in range(1, 25) if rest % n == 0]))
                    rest //= shape[-1]
                shape.append(rest)
                node = {"op": "reshape", "in": x, "shape": shape}
            case "transpose":
                perm = dice.sample(range(len(shape)), len(shape))
                node, shape = {"op": "transpose", "in": x, "perm": perm}, [shape[a] for a in perm]
            case "split" if cut < size:
                shapes[f"{y}_rest"], shape[axis] = [*shape[:axis], size - cut, *shape[axis + 1 :]], cut
                node = {"op": "split", "in": x, "out": [y, f"{y}_rest"], "axis": axis, "sizes": [cut, size - cut]}
            case "slice":
                node, shape[axis] = {"op": "slice", "in": x, "axis": axis - len(shape), "start": -cut}, cut
            case "concat":
                node, shape[axis] = {"op": "concat", "in": [other, x], "axis": axis}, 2 * size
            case "sum" if len(shape) > 1:
                node = {"op": "sum", "in": x, "axes": [axis]}
                del shape[axis]
            case "linear":
                weights |= {f"w{y}": {"shape": [12, shape[-1]], "shard": dice.choice([0, 1, False])}, f"b{y}": [12]}
                node, shape[-1] = {"op": "linear", "in": [x, f"w{y}", f"b{y}"]}, 12
            case "bias":
                weights[f"b{y}"] = {"shape": shape[axis:], "shard": dice.choice([-1, False, False])}
                node = {"op": "add", "in": [f"b{y}", x]}
        nodes.append({"out": y, **node})
        shapes[y] = shape
    return spec(nodes, [y, dice.choice([*shapes][:-1])], dtype="float64", inputs={"x": [4, 3]}, weights=weights)


@pytest.mark.parametrize("seeds", [case(range(150), slow=False), case(range(150, 3000), slow=True)], ids=str)
def test_random_moves_of_a_sharded_axis(seeds):
    carried = []
    for seed in seeds:
        graph = replace(graphc.load(moves(random.Random(seed))), ranks=2 + (seed % 3 == 0))
        with contextlib.suppress(graphc.GraphcError):
            plan(graph)
            carried.append(graph)
    assert len(carried) > len(seeds) / 4
    for graph in carried:
        tensors = {name: torch.randn(each.type.shape).double() for name, each in graph.declarations().items()}
        assert_divides_rightly(graph, tensors, {})
