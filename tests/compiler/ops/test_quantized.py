"""The quantised ops: worked examples, sample data, memory, precision, ranks and the names of their mistakes."""

from dataclasses import replace

import pytest
import torch
from conformance.cases import CASES, cases_of
from support import assert_verified, case, golden, spec
from support.judging import node
from support.lockstep import assert_divides_rightly, sample

import graphc
from graphc.compiler.parallel.plan import plan
from graphc.compiler.parallel.rewrite import rank_graph
from graphc.golden import blocks, interpreter, replay
from graphc.verifier.execute import footprint
from graphc.verifier.judge.ranks import divided

LINEARS = ("static_linear", "dynamic_linear", "weight_only_linear")
OPS = ("quantize", "dequantize", "quantize_per_token", *LINEARS, "expert_dynamic_linear", "expert_weight_only_linear")


def int8(*rows):
    return torch.tensor(rows, dtype=torch.int8)


def results(nodes, outputs=("y",), **inputs):
    """The golden's results, which the torch target must give too."""
    declared = {name: {"shape": list(x.shape), "dtype": str(x.dtype)} for name, x in inputs.items()}
    graph = graphc.load(spec(nodes, outputs, inputs=declared))
    found, built = golden(graph, inputs), graphc.compile(graph, "torch")(inputs)
    for name in outputs:
        torch.testing.assert_close(built[name], found[name], rtol=3e-7, atol=0)
    return [found[name].tolist() for name in outputs]


def test_worked_examples():
    q, y = results(
        [node("quantize", "x", "step", "offset", out="q"), node("static_linear", "q", "w", "scale", "bias")],
        ["q", "y"],
        x=torch.tensor([1, -0.5, 0.3, 7]),
        step=torch.tensor([0.05]),
        offset=int8(3),
        w=int8([10, -20, 30, 5]),
        scale=torch.tensor([0.001]),
        bias=torch.tensor([175], dtype=torch.int32),
    )
    assert (q, y) == ([23, -7, 9, 127], [pytest.approx(1.45)])
    rows = torch.tensor([[1, -0.5, 0.3, 2.54], [0, 0, 0, 0]])
    q, scale = results([node("quantize_per_token", "x", out=["q", "s"])], ["q", "s"], x=rows)
    assert (q, scale) == ([[50, -25, 15, 127], [0] * 4], [pytest.approx(0.02), 0])
    four_bits = {"w": int8([-8, 112, 33, 77]), "s": torch.tensor([[1.0, 2.0]]), "z": int8([0, 1])}
    (y,) = results([node("weight_only_linear", "x", *four_bits, bits=4)], x=torch.eye(8), **four_bits)
    assert [value for (value,) in y] == [-8, -1, 0, 7, 0, 2, -8, 6]


def test_sums_are_exact_beyond_float32():
    q, bias = torch.full([1, 4099], 127, dtype=torch.int8), torch.tensor([1 - 4099 * 127**2], dtype=torch.int32)
    assert results([node("static_linear", "q", "w", "s", "b")], q=q, w=q, s=torch.ones(1), b=bias) == [[[1]]]


def block(scheme, experts=False, dtype="float64"):
    """A gated MLP whose first products are sharded by columns, and whose last is sharded by rows."""
    nodes, weights, lead = [], {}, [4] * experts

    def product(name, x, rows, columns, by_rows):
        def weight(key, dtype, *shape):
            shard = (len(shape) == 2 and shape[1] > 1 and len(lead) + 1) if by_rows else -len(shape)
            weights[f"{name}_{key}"] = {"shape": [*lead, *shape], "dtype": dtype, "shard": shard}
            return f"{name}_{key}"

        attributes, bias = {}, "int32" if scheme == "static" else "default"
        if scheme == "static":
            weights[f"{name}_step"] = {"shape": [1], "dtype": "float32"}
            weights[f"{name}_offset"] = {"shape": [1], "dtype": "int8"}
            nodes.append(node("quantize", x, f"{name}_step", f"{name}_offset", out=f"{name}_q"))
            op, given = "static", [f"{name}_q", weight("w", "int8", rows, columns), weight("s", "float32", rows)]
        elif scheme == "dynamic":
            nodes.append(node("quantize_per_token", x, out=(given := [f"{name}_q", f"{name}_t"])))
            op, given = "dynamic", [*given, weight("w", "int8", rows, columns), weight("s", "float32", rows)]
        else:
            groups, attributes = (1, {"bits": 8}) if scheme == "w8" else (columns // 32, {"bits": 4})
            packed = weight("w", "int8", rows, columns * attributes["bits"] // 8)
            op, given = (
                "weight_only",
                [x, packed, weight("s", "float32", rows, groups), weight("z", "int8", rows, groups)],
            )
        given += [*["ids"] * experts, weight("b", bias, rows)]
        nodes.append(node(f"{'expert_' * experts}{op}_linear", *given, out=name, **attributes))

    product("gate", "x", 128, 64, False)
    product("up", "x", 128, 64, False)
    nodes += [node("silu", "gate", out="act"), node("mul", "act", "up", out="inner")]
    product("y", "inner", 64, 128, True)
    inputs = {"x": [40, 64]} | ({"ids": {"shape": [40, 2], "dtype": "int32"}} if experts else {})
    return spec(nodes, dtype=dtype, inputs=inputs, weights=weights)


BLOCKS = [("static", False), *((scheme, experts) for scheme in ("dynamic", "w8", "w4") for experts in (False, True))]


@pytest.mark.parametrize(("scheme", "experts"), BLOCKS)
def test_two_ranks_give_the_results_of_one(scheme, experts):
    graph = replace(graphc.load(block(scheme, experts)), ranks=2)
    assert_divides_rightly(graph, *sample(graph))
    exchanges = [n.op.name for n in rank_graph(graph, plan(graph)).nodes if n.op.name.startswith("all_")]
    assert exchanges == ["all_gather"] * (scheme == "dynamic") + ["all_reduce"]
    last, tensors = divided(graph).nodes[-1], golden(graph)
    operands = interpreter.operands_of(last, tensors)
    wrong = [replay.apply(last, operands, {}, m)[0] for m in replay.mistakes_of(last, {}) if m.kind == "all-reduce"]
    no_bias = replay.apply(last, [*operands[:-1], 0 * operands[-1]], {})[0]
    torch.testing.assert_close(sum(wrong), 2 * tensors["y"] - no_bias)


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "experts"), BLOCKS)
def test_two_ranks_verify_in_half_precision(scheme, experts):
    graph = graphc.load(block(scheme, experts, "float16"))
    assert_verified(graphc.verify(graph, "torch", tensor_parallel=2).results[0])


@pytest.mark.parametrize(("scheme", "experts"), BLOCKS)
def test_sample_data_keeps_activations_near_1(scheme, experts):
    tensors = golden(graphc.load(block(scheme, experts, "float16")))
    assert all(0.5 < tensors[name].float().std() < 2 for name in ("gate", "up", "y"))
    assert (tensors["y_w"].min(), tensors["y_w"].max()) == (-128, 127)
    if scheme == "static":
        saturated = torch.cat([tensors[f"{name}_q"].flatten() for name in ("gate", "up", "y")]).int().abs() >= 127
        assert 0 < saturated.float().mean() < 0.05


@pytest.mark.parametrize("scheme", [case("static", slow=True), case("dynamic", slow=False), case("w4", slow=False)])
def test_a_large_weight_is_taken_in_blocks(monkeypatch, scheme):
    graph = graphc.load(block(scheme))
    whole, needed = golden(graph), footprint.judging(graph, {}, yardstick=False).memory
    for limit in ("LARGE", "HUGE", "AT_ONCE"):
        monkeypatch.setattr(blocks, limit, 1000)
    assert blocks.streamable(graph) == {"gate_w", "up_w", "y_w"}
    assert footprint.judging(graph, {}, yardstick=False).memory < needed
    tensors, last = golden(graph), graph.nodes[-1]
    assert len(list(blocks.pieces(last, interpreter.operands_of(last, tensors)))) == 4
    torch.testing.assert_close(tensors["y"], whole["y"])
    (mistake, *_) = (m for m in replay.mistakes_of(last, {}) if m.kind == "scale axis")
    operands = interpreter.prepare(last, interpreter.operands_of(last, tensors), torch.float64)
    tensors["y"] = mistake.compute(torch, *operands)
    (found,) = graphc.verify(graph, against={name: tensors[name] for name in ("x", "inner", "y")}).results
    assert mistake.says in found.nodes[-1].cause


@pytest.mark.parametrize(("scheme", "experts"), BLOCKS)
def test_precision_leaves_the_scales_in_float32(scheme, experts):
    graph = graphc.load(block(scheme, experts, "float32"), precision="*=bfloat16")
    dtypes = {value.name: value.dtype for each in graph.nodes for value in (*each.inputs, *each.outputs)}
    assert {dtypes[name] for name in dtypes if name.endswith(("_s", "_t", "_step"))} == {"float32"}
    assert dtypes["gate"] == dtypes["inner"] == "bfloat16"


def test_gradients_are_refused_by_the_ops_name():
    with pytest.raises(graphc.UnsupportedError, match=r"'gate'.*no gradient passes through weight_only_linear"):
        graphc.verify(graphc.load(block("w4", dtype="float32")), "torch", grad=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", [name for op in OPS for name in cases_of(op)])
def test_each_mistake_fails_and_is_named(name, dtype):
    graph = graphc.load(CASES[name], dtype=dtype)
    tensors, (only,) = golden(graph), graph.nodes
    inputs, missed = {key: tensors[key] for key in graph.inputs}, []
    operands = interpreter.operands_of(only, tensors)
    right = replay.apply(only, operands, graph.dims)
    for mistake in replay.mistakes_of(only, graph.dims):
        wrong = replay.apply(only, operands, graph.dims, mistake)
        if mistake.noise or all(map(torch.equal, right, wrong)):
            continue
        (result,) = graphc.verify(graph, inputs=inputs, against=dict(zip(graph.outputs, wrong, strict=True))).results
        if mistake.kind not in {finding.cause_kind for finding in result.nodes}:
            missed.append((mistake.says, [(finding.status, finding.cause) for finding in result.nodes]))
    assert not missed
