"""What the ops of a mixture of experts mean, and what they cost."""

import importlib

import pytest
import torch
from support import assert_verified, golden, spec
from support.judging import node
from support.moe_by_hand import moe_spec
from torch.utils.flop_counter import FlopCounterMode

import graphc
from graphc.compiler.builder import rewrite
from graphc.compiler.dims import concrete
from graphc.compiler.ops import Matmul
from graphc.golden.interpreter import prepare

SIZES = {"hidden_size": 32, "num_experts_per_tok": 3, "num_local_experts": 16}
GROUPS = {"groups": 4, "kept_groups": 2, "group_top": 2}
DEEPSEEK = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}


@pytest.mark.parametrize(
    ("family", "router", "config", "attributes"),
    [
        ("mixtral", "MixtralTopKRouter", {}, {"renormalize": True}),
        ("qwen3_moe", "Qwen3MoeTopKRouter", {"num_experts": 16, "norm_topk_prob": False}, {}),
        ("qwen3_moe", "Qwen3MoeTopKRouter", {"num_experts": 16, "norm_topk_prob": True}, {"renormalize": True}),
        ("gpt_oss", "GptOssTopKRouter", {}, {"renormalize": True}),
        (
            *("deepseek_v3", "DeepseekV3TopkRouter", DEEPSEEK | {"norm_topk_prob": True}),
            {"score": "sigmoid", **GROUPS, "renormalize": True, "scale": 2.5},
        ),
    ],
)
def test_the_golden_routes_as_transformers_does(family, router, config, attributes):
    transformers = pytest.importorskip("transformers")
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    theirs = getattr(module, router)(transformers.AutoConfig.for_model(family, **SIZES, **config))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for tensor in theirs.state_dict().values():
            tensor.normal_(0, 0.25, generator=generator)
        logits, weights, ids = theirs(torch.randn(200, 32, generator=generator))
    inputs = {"logits": logits} | ({"bias": theirs.e_score_correction_bias} if family == "deepseek_v3" else {})
    nodes = [node("route", *inputs, out=["weights", "ids"], k=3, **attributes)]
    declared = {name: list(x.shape) for name, x in inputs.items()}
    ours = golden(graphc.load(spec(nodes, ["weights", "ids"], inputs=declared)), inputs)
    assert torch.equal(ours["ids"].sort().values, ids.sort().values)
    torch.testing.assert_close(ours["weights"].gather(1, ours["ids"].argsort()), weights.gather(1, ids.argsort()))


def experts(tokens, count, k=2, rank=2, dtype="float32"):
    inputs = {"x": ["n", *[k] * (rank - 2), 8], "ids": {"shape": ["n", k], "dtype": "int64"}}
    nodes, weights = [node("expert_linear", "x", "w", "ids", "b")], {"w": [count, 4, 8], "b": [count, 4]}
    return graphc.load(spec(nodes, dims={"n": tokens}, inputs=inputs, weights=weights), dtype=dtype)


def decomposed(graph):
    return rewrite(graph, lambda b, node: node.op.decompose(b, *node.inputs))


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize(("tokens", "count"), [(1, 1), (1, 9), (4, 8), (5, 9), (37, 5), (16, 4)])
def test_the_decomposition_takes_any_load_of_the_experts(tokens, count, rank):
    graph = experts(tokens, count, rank=rank)
    given = golden(graph)
    weights, places = {name: given[name] for name in graph.weights}, torch.arange(2 * tokens).view(tokens, 2)
    for ids in (given["ids"], places * 0 + count - 1, places.clamp(max=count - 1), places * places % count):
        inputs = {"x": given["x"], "ids": ids}
        expected = (weights["w"][ids] @ given["x"].view(tokens, -1, 8, 1))[..., 0] + weights["b"][ids]
        torch.testing.assert_close(golden(graph, inputs, weights)["y"], expected)
        torch.testing.assert_close(golden(decomposed(graph), inputs, weights)["y"], expected)


@pytest.mark.parametrize(("tokens", "matrices", "rows"), [(1, 8, 8), (4096, 256, 2 * 8 * 4096)])
def test_the_decomposition_multiplies_about_what_was_chosen(tokens, matrices, rows):
    (product,) = (node for node in decomposed(experts(7, 128, k=8)).nodes if isinstance(node.op, Matmul))
    count, _, length = concrete(product.outputs[0].shape, {"n": tokens})
    assert (count, count * length) == (matrices, rows)


def test_the_golden_widens_no_expert_that_it_does_not_use():
    graph = experts(3, 6, dtype="bfloat16")
    given, (product,) = golden(graph), graph.nodes
    assert prepare(product, [given[value.name] for value in product.inputs], torch.float64)[1] is given["w"]


def test_torch_multiplies_only_what_was_chosen():
    graph = experts(5, 64)
    given, model = golden(graph), graphc.compile(graph, "torch")
    with FlopCounterMode(display=False) as counter:
        model(x=given["x"], ids=given["ids"])
    assert counter.get_total_flops() == 2 * 5 * 2 * 4 * 8


@pytest.mark.parametrize("wrong", [-1, 6])
def test_an_id_that_is_out_of_range_is_refused(wrong):
    with pytest.raises(graphc.GraphcError, match=r"'ids', as choices of expert_linear"):
        graphc.compile(experts(1, 6), "torch")(x=torch.zeros(1, 8), ids=[[0, wrong]])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["onnx", "tensorflow", "relay"])
def test_a_block_verifies_where_it_is_decomposed(verify_on, target):
    assert_verified(verify_on(target, graphc.load(moe_spec("deepseek", depth=1), dtype="float16")))
