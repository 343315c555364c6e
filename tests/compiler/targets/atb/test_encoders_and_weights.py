"""Padded attention on SelfAttention, and work on weights alone at load."""

import math

import pytest
import torch
from conformance.cases import CASES, cases_of
from support import assert_verified, golden, spec

import graphc
from graphc.compiler.ops import OPS
from graphc.compiler.targets import Options, get_target
from graphc.compiler.targets.atb.ops import Kernel

ATB = get_target("atb")


def lowered(graph):
    for step in ATB.passes(graph, Options()):
        graph = step(graph)
    return graph


def kernels(graph):
    return [node.op.kind for node in lowered(graph).nodes if isinstance(node.op, Kernel)]


def kernels_on_weights(graph):
    fixed, found = set(graph.weights), []
    for node in lowered(graph).nodes:
        if all(x.is_constant or x.name in fixed for x in node.inputs) and not getattr(node.op, "each_call", False):
            fixed.update(x.name for x in node.outputs)
            found += [node.op.kind] if isinstance(node.op, Kernel) else []
    return found


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("bool", [3, 1, 1, 5]),
        ("bool", [5, 5]),
        ("bool", [3, 2, 5, 5]),
        ("float16", [3, 1, 1, 5]),
        ("bfloat16", [2, 5, 5]),
        ("bfloat16", [3, 1, 5, 1]),
    ],
)
def test_a_mask_goes_to_self_attention(kind, shape, causal):
    """Some queries see no key. A float mask also holds the lowest number, which blocks less than -inf does."""
    dtype = torch.bfloat16 if kind == "bfloat16" else torch.float16
    inputs = {**{name: [3, 2, 5, 8] for name in "qkv"}, "mask": {"shape": shape, "dtype": kind}}
    node = {"op": "sdpa", "in": [*inputs], "out": "y", "causal": causal}
    graph = graphc.load(spec([node], inputs=inputs, dtype=str(dtype).removeprefix("torch.")))
    assert kernels(graph).count("SelfAttention") == 1 and not {"Sort", "Softmax"} & set(kernels(graph))

    torch.manual_seed(0)
    given = {name: torch.randn(3, 2, 5, 8).to(dtype) for name in "qkv"}
    keep = torch.rand(shape) > 0.4
    keep.view(-1, shape[-1])[0] = False
    bias = torch.randn(shape).masked_fill(torch.rand(shape) > 0.7, torch.finfo(dtype).min).masked_fill(~keep, -math.inf)
    given["mask"] = keep if kind == "bool" else bias.to(dtype)
    expected = golden(graph, given)["y"]
    assert (expected == 0).all(-1).any()
    torch.testing.assert_close(graphc.compile(graph, "atb")(given)["y"], expected, rtol=2**-7, atol=2**-7)


def test_the_layers_of_an_encoder_share_one_mask_and_move_no_heads():
    inputs = {"x": ["b", "n", 2, 8], "mask": {"shape": ["b", 1, 1, "n"], "dtype": "bool"}}
    nodes = [
        {"op": "transpose", "in": "x", "out": "heads", "perm": [0, 2, 1, 3]},
        {"op": "sdpa", "in": ["heads", "heads", "heads", "mask"], "out": "attended"},
        {"op": "transpose", "in": "attended", "out": "y", "perm": [0, 2, 1, 3]},
    ]

    def encoder(depth):
        call = {"call": "layer", "name": "layers", "repeat": depth, "in": ["x", "mask"], "out": "y"}
        graphs = {"layer": {"inputs": inputs, "nodes": nodes, "outputs": ["y"]}}
        return graphc.load(spec([call], inputs=inputs, dims={"b": 2, "n": 5}, dtype="float16", graphs=graphs))

    assert kernels(encoder(3)) == [*kernels(encoder(2)), "SelfAttention", "Fill"]
    given = {"x": torch.randn(2, 5, 2, 8).half(), "mask": (torch.arange(5) < torch.tensor([[5], [2]])).view(2, 1, 1, 5)}
    result = graphc.compile(encoder(3), "atb")(given)["y"]
    torch.testing.assert_close(result, golden(encoder(3), given)["y"], rtol=2**-7, atol=2**-7)


def test_transposes_of_state_keep_its_old_value():
    nodes = [
        {"op": "transpose", "in": "s", "out": "turned", "perm": [1, 0]},
        {"op": "neg", "in": "x", "out": "s"},
        {"op": "transpose", "in": "turned", "out": "old", "perm": [1, 0]},
        {"op": "add", "in": ["old", "s"], "out": "y"},
    ]
    model = graphc.compile(graphc.load(spec(nodes, inputs={"x": [2, 3]}, state={"s": [2, 3]}, dtype="float16")), "atb")
    assert model(x=torch.ones(2, 3))["y"].tolist() == [[-1] * 3] * 2


def on_weights(*nodes, weights, shape=(4, 16)):
    return graphc.load(spec(list(nodes), inputs={"x": [*shape]}, weights=weights, dtype="float16"))


def test_a_merged_adapter_and_a_normalised_weight_are_made_at_load():
    graph = on_weights(
        {"op": "matmul", "in": ["up", "down"], "out": "change"},
        {"op": "add", "in": ["w", "change"], "out": "merged"},
        {"op": "rms_norm", "in": ["merged", "gain"], "out": "normed"},
        {"op": "softplus", "in": "normed", "out": "positive"},
        {"op": "linear", "in": ["x", "positive"], "out": "y"},
        weights={"w": [8, 16], "up": [8, 2], "down": [2, 16], "gain": [16]},
    )
    assert kernels(graph) == ["Linear"]
    given = {"x": torch.rand(4, 16).half()}
    weights = {name: torch.randn(w.type.shape).half() for name, w in graph.weights.items()}
    result = graphc.compile(graph, "atb", weights)(given)["y"]
    torch.testing.assert_close(result, golden(graph, given, weights)["y"], rtol=2**-7, atol=0)


def test_work_that_leads_to_no_kernel_or_takes_much_memory_stays_on_the_device():
    alone = on_weights({"op": "matmul", "in": ["w", "w"], "out": "y"}, weights={"w": [4, 4]})
    nodes = [{"op": "expand", "in": "w", "out": "large", "shape": [1 << 16, 16]}]
    large = on_weights(*nodes, {"op": "linear", "in": ["x", "large"], "out": "y"}, weights={"w": [1, 16]})
    assert (kernels(alone), kernels(large)) == (["Linear"], ["Gather", "Linear"])


def with_stored_operands(name, first):
    """The case at fixed sizes, with its operands from the `first` on as weights. An input is added to its result."""
    text = dict(CASES[name])
    text["params"] = {**text.get("params", {}), **text.pop("dims", {})}
    operands = list(text.get("inputs", {}).items())
    text["weights"] = {**text.get("weights", {}), **dict(operands[first:])}
    output = text["outputs"][0]
    text["inputs"] = {**dict(operands[:first]), "more": [1]}
    last = [
        {"op": "cast", "in": output, "out": "half", "to": "float16"},
        {"op": "add", "in": ["half", "more"], "out": "last"},
    ]
    return graphc.load({**text, "nodes": [*text["nodes"], *last], "outputs": ["last"]}, dtype="float16")


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("name", [name for op in OPS if not OPS[op].overwritten for name in cases_of(op)[:2]])
def test_no_kernel_reads_only_weights(verify_on, name, first):
    """An int8 weight stays packed, and rows are sorted by expert on the device."""
    graph = with_stored_operands(name, first)
    try:
        left = kernels_on_weights(graph)
    except graphc.UnsupportedError:
        return
    assert (
        not left
        or name.startswith("expert_linear")
        or any(weight.type.dtype == "int8" for weight in graph.weights.values())
    )
    if graph.weights:
        assert_verified(verify_on("atb", graph))
