"""`verify --grad`."""

import pytest
import torch
from conformance.cases import CASES, DTYPES
from support import SMALL, case, spec

import graphc
from graphc.compiler.ops import OPS
from graphc.runtimes.training import TARGETS
from graphc.verifier.judge.gradients import differentiated


def failures(result):
    return result.error or [(f.tensor, f.sizes, f.reason) for f in result.gradients if f.status != "passed"][:3]


def has_gradient(source):
    try:
        return differentiated(graphc.load(source))
    except graphc.GraphcError:
        return None


def op_cases():
    """By default, each op's first case on torch, taking the dtypes in turn."""
    names = [name for name, source in CASES.items() if name.partition(":")[0] in OPS and has_gradient(source)]
    first = list({name.partition(":")[0]: name for name in reversed(names)}.values())
    for target in TARGETS:
        for name in names:
            for dtype in DTYPES:
                now = target == "torch" and name in first and dtype == DTYPES[first.index(name) % len(DTYPES)]
                yield case(target, name, dtype, slow=not now)


@pytest.mark.parametrize(("target", "name", "dtype"), list(op_cases()))
def test_an_ops_gradients(verify_on, target, name, dtype):
    result = verify_on(target, graphc.load(CASES[name], dtype=dtype), grad=True)
    assert result.passed and result.gradients, failures(result)


READ_THEIR_CACHE = ("llama_decode", "llama_extend")
NOW = [("torch", "lenet5", "float16"), ("torch", "llama_prefill", "float32"), ("tensorflow", "lenet5", "float32")]


@pytest.mark.parametrize(
    ("target", "name", "dtype"),
    [
        case(target, name, dtype, slow=(target, name, dtype) not in NOW)
        for target in TARGETS
        for name in [name for name in SMALL if name not in READ_THEIR_CACHE]
        for dtype in DTYPES
    ],
)
def test_a_shipped_specs_gradients(verify_on, target, name, dtype):
    graph = graphc.load(name, SMALL[name], dtype)
    result = verify_on(target, graph, grad=True)
    floats = [name for name, declared in {**graph.inputs, **graph.weights}.items() if declared.type.dtype.is_float]
    assert {finding.tensor for finding in result.gradients} == {f"grad({name})" for name in floats}
    assert result.passed, failures(result)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_wrong_backward_pass_fails_from_its_node_back(verify_on, sabotage, dtype):
    sabotage("relu(conv2)", "relu(conv2.detach() + 1.1 * (conv2 - conv2.detach()))")
    graph = graphc.load("lenet5", dtype=dtype)
    assert verify_on("torch", graph).passed
    result = verify_on("torch", graph, grad=True)
    nodes = [finding.node for finding in result.gradients if finding.status == "failed"]
    assert not result.passed and list(dict.fromkeys(nodes)) == ["conv2", "conv1"]


def test_tied_weights_have_one_gradient(verify_on):
    weights = {name: {"shape": [3], "from": "w"} for name in "ab"}
    nodes = [{"op": "mul", "in": ["x", "a"], "out": "z"}, {"op": "mul", "in": ["z", "b"], "out": "y"}]
    result = verify_on("torch", graphc.load(spec(nodes, inputs={"x": [3]}, weights=weights)), grad=True)
    assert result.passed and [finding.tensor for finding in result.gradients] == ["grad(x)", "grad(a)"]


def test_what_has_no_gradient_says_so():
    with pytest.raises(graphc.UnsupportedError, match="the onnx target supports only inference"):
        graphc.verify("mlp", ["onnx"], grad=True)
    for name in READ_THEIR_CACHE:
        with pytest.raises(graphc.UnsupportedError, match=r"no gradient passes through 'layers\.0\.k_cache'"):
            graphc.verify(name, ["torch"], grad=True)


def test_attention_over_a_cache_passes_with_tensorflows_tanh_and_fails_with_a_slightly_wrong_slope(verify_on, sabotage):
    name = next(name for name in CASES if name.startswith("extend_attention") and "softcap" in name)
    graph = graphc.load(CASES[name], dtype="float32")
    assert verify_on("tensorflow", graph, grad=True).passed
    sabotage("extend_attention(x0, x1,", "extend_attention(x0, x1 + 1e-5 * (x1 - x1.detach()),")
    result = verify_on("torch", graph, grad=True)
    assert {finding.tensor for finding in result.gradients if finding.status == "failed"} == {"grad(x1)"}


@pytest.mark.parametrize("unread", [1.0, 1e6, 1e15])
@pytest.mark.parametrize("op", ["paged_attention", "sdpa"])
def test_keys_that_no_query_reads_do_not_hide_a_wrong_slope(verify_on, sabotage, op, unread):
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 4, 4, 4, 16, generator=generator)
    if op == "sdpa":
        k[:, :, 2:] *= unread
        inputs = {"q": q, "k": k, "v": v, "mask": torch.tensor([[True, True, False, False]])}
    else:
        k[2:] *= unread
        inputs = {"q": q[0, :1], "k": k, "v": v, "tables": torch.tensor([[1, 0]]), "lengths": torch.tensor([7])}
    types = {name: {"shape": [*x.shape], "dtype": str(x.dtype).removeprefix("torch.")} for name, x in inputs.items()}
    graph = graphc.load(spec([{"op": op, "in": list(inputs), "out": "y"}], dtype="float32", inputs=types))
    result = verify_on("torch", graph, grad=True, inputs=inputs)
    assert [finding.status for finding in result.gradients] == ["passed"] * 3, failures(result)
    call = "y = attend(q" if op == "sdpa" else "y = paged_attention(q"
    sabotage(call, f"{call} + 1e-4 * (q - q.detach())")
    result = verify_on("torch", graph, grad=True, inputs=inputs)
    assert {finding.tensor for finding in result.gradients if finding.status == "failed"} == {"grad(q)"}


def test_a_fully_masked_row_has_a_gradient_of_zero(verify_on):
    inputs = {name: [1, 1, 2, 4] for name in "qkv"} | {
        "mask": {"shape": [2, 1], "dtype": "bool", "init": {"values": [[1], [0]]}}
    }
    result = verify_on(
        "torch", graphc.load(spec([{"op": "sdpa", "in": list(inputs), "out": "y"}], inputs=inputs)), grad=True
    )
    assert result.passed and not any(finding.left_out for finding in result.gradients), failures(result)


@pytest.mark.parametrize("target", TARGETS)
def test_a_tie_may_send_the_gradient_to_either_operand(verify_on, target):
    nodes = [{"op": "maximum", "in": ["a", "b"], "out": "y"}, {"op": "minimum", "in": ["a", "b"], "out": "z"}]
    graph = graphc.load(spec(nodes, ["y", "z"], inputs={"a": [64, 64], "b": [64, 64]}))
    a, b = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0))
    b[0, :5] = a[0, :5]
    result = verify_on(target, graph, grad=True, inputs={"a": a, "b": b})
    assert [finding.status for finding in result.gradients] == ["passed"] * 2, failures(result)


@pytest.mark.parametrize("target", TARGETS)
def test_the_gradient_of_a_broadcast_operand_is_summed_in_float32(verify_on, target):
    source = spec([{"op": "add", "in": ["a", "b"], "out": "y"}], inputs={"a": [2048, 3, 8], "b": [3, 1]})
    result = verify_on(target, graphc.load(source, dtype="float16"), grad=True)
    assert [finding.status for finding in result.gradients] == ["passed"] * 2, failures(result)


def test_ties_do_not_hide_a_wrong_gradient(verify_on, sabotage):
    sabotage("torch.maximum(a, b)", "torch.maximum(a.detach() + 1.02 * (a - a.detach()), b)")
    graph = graphc.load(spec([{"op": "maximum", "in": ["a", "b"], "out": "y"}], inputs={"a": [64, 64], "b": [64, 64]}))
    a, b = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0))
    b[:, :8] = a[:, :8]
    result = verify_on("torch", graph, grad=True, inputs={"a": a, "b": b})
    assert [finding.tensor for finding in result.gradients if finding.status == "failed"] == ["grad(a)"]


@pytest.mark.slow
def test_a_fused_backward_kernel_may_compute_large_scores_again():
    inputs = dict.fromkeys("qkv", (300, 2, 32)) | {"lengths": {"shape": [2], "dtype": "int32"}}
    nodes = [{"op": "attention", "in": list(inputs), "out": "y", "causal": True}]
    (result,) = graphc.verify(spec(nodes, inputs=inputs), ["torch"], grad=True, trials=12).results
    assert result.passed and len(result.gradients) == 36, failures(result)
