"""Fused graphs, state and run-time errors, through the public interface."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_verified, spec

import graphc

pytest.importorskip("tvm")


def node(op, inputs, out, **attributes):
    return {"op": op, "in": inputs, "out": out, **attributes}


@pytest.mark.slow
def test_a_residual_block_with_free_height_verifies(verify_on):
    statistics = {name: [16] for name in ("gain", "shift", "mean", "variance")}
    block = spec(
        [
            node("conv2d", ["x", "first", "bias"], "a", padding=1),
            node("batch_norm", ["a", *statistics], "b"),
            node("add", ["x", "b"], "c"),
            node("silu", "c", "d"),
            node("concat", ["d", "x"], "e", axis=1),
            node("conv2d", ["e", "second"], "f"),
            node("avg_pool2d", "f", "y", kernel=3),
        ],
        dims={"height": 7},
        inputs={"x": [2, 16, "height + 2", 10]},
        weights={"first": [16, 16, 3, 3], "bias": [16], "second": [8, 32, 1, 1], **statistics},
    )
    assert_verified(verify_on("relax", graphc.load(block)))


@pytest.fixture(scope="module")
def accumulator():
    nodes = [
        node("reshape", "total", "before", shape=[3]),
        node("add", ["ids", 1], "next"),
        node("gather", ["x", "next"], "rows"),
        node("sum", "rows", "step", axes=[0], keepdims=True),
        node("add", ["total", "step"], "total"),
        node("identity", "x", "same"),
    ]
    inputs = {"x": ["n", 3], "ids": {"shape": [2], "dtype": "int64"}}
    return graphc.compile(
        spec(nodes, ["before", "same"], dims={"n": 4}, inputs=inputs, state={"total": [1, 3]}), "relax"
    )


def test_state_is_updated_in_place_and_outputs_share_nothing(accumulator):
    total = accumulator.state["total"].zero_()
    x = torch.arange(13.0)[1:].reshape(4, 3)  # aligned to one element only
    first, second = (accumulator(x=x, ids=[0, 1]) for _ in range(2))
    assert total.tolist() == [[22, 26, 30]]
    assert first["before"].tolist() == [0, 0, 0]
    assert second["before"].tolist() == [11, 13, 15]
    assert torch.equal(first["same"], x)
    assert first["same"].data_ptr() != x.data_ptr()


def test_a_computed_index_out_of_range_is_an_error(accumulator):
    with pytest.raises(graphc.GraphcError, match=r"^gather: an index is out of range$") as raised:
        accumulator(x=torch.ones(4, 3), ids=[0, 3])
    assert raised.value.exit_status == 2


def test_threads_may_share_a_model(accumulator):
    total = accumulator.state["total"].zero_()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: accumulator(x=torch.ones(4, 3), ids=[0, 1]), range(400)))
    assert total.tolist() == [[800] * 3]


def test_memory_does_not_grow_with_each_new_size(accumulator):
    process = pytest.importorskip("psutil").Process()
    x = torch.ones(1 << 20, 3)
    before = process.memory_info().rss
    for step in range(40):
        accumulator(x=x[step * 1024 :], ids=[0, 1])
    assert process.memory_info().rss - before < 15 * x.nbytes


def latent_experts(is_decode):
    """Latent attention and a block of experts. A prompt has `seq_len`, and a decode step has not."""
    lengths = ["block_tables", "context_lens", *([] if is_decode else ["seq_len"])]
    nodes = [
        node("latent_write", ["row", "cache", "slots"], "cache"),
        node("latent_attention", ["q", "cache", *lengths], "mixed", value_size=8),
        node("reshape", "mixed", "x", shape=["n", 24]),
        node("linear", ["x", "router"], "logits"),
        node("route", "logits", ["shares", "ids"], k=2),
        node("expert_linear", ["x", "experts", "ids"], "each"),
        node("expert_sum", ["each", "shares"], "y"),
    ]
    indices = {"slots": ["n"], "block_tables": [1, 3], **{name: [1] for name in lengths[1:]}}
    inputs = {name: {"shape": shape, "dtype": "int32"} for name, shape in indices.items()}
    return spec(
        nodes,
        dims={} if is_decode else {"n": 6},
        params={"n": 1} if is_decode else {},
        inputs={"q": ["n", 3, 12], "row": ["n", 1, 12], **inputs},
        weights={"router": [5, 24], "experts": [5, 10, 24]},
        state={"cache": [3, 4, 1, 12]},
    )


@pytest.mark.slow
def test_a_decode_model_shares_the_latent_cache_and_the_experts_with_no_copy():
    generator = torch.Generator().manual_seed(0)
    q, row, router, experts = (
        torch.randn(shape, generator=generator) for shape in ((6, 3, 12), (6, 1, 12), (5, 24), (5, 10, 24))
    )
    prompt = graphc.compile(latent_experts(False), "relax", {"router": router, "experts": experts})
    decode = graphc.compile(latent_experts(True), "relax", share=prompt)

    def run(model, start, stop, **more):
        slots = [8, 9, 10, 11, 0, 1][start:stop]
        tokens = {"q": q[start:stop], "row": row[start:stop], "slots": slots}
        return model(**tokens, block_tables=[[2, 0, 1]], context_lens=[stop], **more)["y"]

    run(prompt, 0, 5, seq_len=[5])
    step = run(decode, 5, 6)
    torch.testing.assert_close(step, run(prompt, 0, 6, seq_len=[6])[5:])
    assert torch.equal(prompt.state["cache"][0, :2], row[4:])
    experts *= 2
    torch.testing.assert_close(run(decode, 5, 6), step * 2)
