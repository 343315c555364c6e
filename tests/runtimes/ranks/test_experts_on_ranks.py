"""A mixture of experts whose matrices are divided among the ranks."""

import pytest
from support import assert_verified, case, spec
from support.judging import node
from support.moe_by_hand import moe_spec

import graphc
from graphc.compiler.parallel import on_ranks
from graphc.compiler.parallel.ops import AllGather, AllReduce
from graphc.compiler.targets import Options, get_target


def interleaved(inner=12):
    """As in gpt_oss: the gate and the up projection take turns, and both products have biases."""
    weights = {
        "router_w": [4, 16],
        "gate_up_w": {"shape": [4, 2 * inner, 16], "shard": 1},
        "gate_up_b": {"shape": [4, 2 * inner], "shard": 1},
        "down_w": {"shape": [4, 16, inner], "shard": 2},
        "down_b": [4, 16],
    }
    nodes = [
        node("linear", "x", "router_w", out="logits"),
        node("route", "logits", out=["shares", "ids"], k=2, renormalize=True),
        node("expert_linear", "x", "gate_up_w", "ids", "gate_up_b", out="gate_up"),
        node("slice", "gate_up", out="gate", axis=-1, step=2),
        node("slice", "gate_up", out="up", axis=-1, start=1, step=2),
        node("silu", "gate", out="activated"),
        node("mul", "activated", "up", out="inner"),
        node("expert_linear", "inner", "down_w", "ids", "down_b", out="down"),
        node("expert_sum", "down", "shares"),
    ]
    return spec(nodes, dims={"tokens": 9}, inputs={"x": ["tokens", 16]}, weights=weights)


BLOCKS = {"fused": moe_spec("deepseek", depth=1), "interleaved": interleaved()}


@pytest.mark.parametrize("block", BLOCKS)
def test_the_ranks_exchange_only_the_weighted_sum(block):
    graph = on_ranks(graphc.load(BLOCKS[block]), 2)
    for step in get_target("torch").passes(graph, Options()):
        graph = step(graph)
    (total,) = (node for node in graph.nodes if isinstance(node.op, AllReduce | AllGather))
    assert [node.op.name for node in graph.nodes if total.inputs[0] in node.outputs] == ["expert_sum"]


@pytest.mark.parametrize(
    ("block", "dtype", "ranks"),
    [
        case("fused", "bfloat16", 2, slow=True),
        case("interleaved", "float32", 2, slow=False),
        case("interleaved", "bfloat16", 3, slow=True),
    ],
)
def test_a_block_verifies(verify_ranks, block, dtype, ranks):
    assert_verified(verify_ranks("torch", graphc.load(BLOCKS[block], dtype=dtype), ranks))


@pytest.mark.slow
def test_a_bias_that_every_rank_adds_whole_is_named(verify_ranks, plant):
    plant("model.py", "down_b / 2.0", "down_b")
    result = verify_ranks("torch", graphc.load(BLOCKS["interleaved"]), 2)
    assert result.first_bad_node == "down"
    assert "bias added" in result.first_bad.cause
