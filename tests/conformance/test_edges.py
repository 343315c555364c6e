"""The values that sample data does not hold, against plain torch. Many ops share one graph, to spare compilations."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import SLOW_TO_COMPILE, assert_verified, case, golden, spec

import graphc
from graphc.compiler.targets import NAMES

FLOATS = [math.nan, math.inf, -math.inf, 0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, -0.25, 3, -3, 7.25, 21, -30, 1025, 6e4]
INTEGERS = [-(2**63), -(2**62) - 1, -7, -1, 0, 5, 2**53 + 1, 2**63 - 1]
TARGETS = [case(name, slow=name in SLOW_TO_COMPILE) for name in NAMES]
DIVISORS = [-7, -2, 3, 2**53 + 1]


def check(target, dtype, inputs, expected):
    """`expected` pairs `op operand...` with the result, or with that and the attributes."""
    declared = {name: {"shape": list(x.shape), "dtype": str(x.dtype)} for name, x in inputs.items()}
    nodes, results = [], {}
    for position, (text, given) in enumerate(expected):
        op, *operands = text.split()
        result, attributes = given if isinstance(given, tuple) else (given, {})
        nodes.append({"op": op, "in": operands, "out": f"{op}_{position}", **attributes})
        results[nodes[-1]["out"]] = result
    actual = graphc.compile(graphc.load(spec(nodes, results, inputs=declared), dtype=dtype), target)(inputs)
    wrong = {}
    for name, result in results.items():
        tolerance = 2 * torch.finfo(result.dtype).eps if result.is_floating_point() else 0
        same = torch.isclose(actual[name], result, tolerance, tolerance, True) if tolerance else actual[name] == result
        if not same.all():
            wrong[name] = (~same).nonzero()[:4].tolist(), actual[name][~same][:4], result[~same][:4]
    assert not wrong
    return actual


@pytest.mark.parametrize("target", NAMES)
def test_nan_infinity_zeros_and_halves(target):
    dtype = "float16" if target == "atb" else "float32"
    x = torch.tensor(FLOATS, dtype=getattr(torch, dtype))
    column, rows = x[:, None], torch.stack([x[3:8], x[1:6], x[2:7], x[[3, 0, 4, 2, 0]]])
    expected = [(f"{op} x", getattr(torch, op)(x)) for op in ("floor", "ceil", "round", "sign", "sqrt", "rsqrt")]
    expected += [(f"{op} x", getattr(F, op)(x)) for op in ("leaky_relu", "hardsigmoid", "hardswish")]
    expected += [
        (f"{op} column x", getattr(torch, op)(column, x)) for op in ("not_equal", "less_equal", "greater_equal")
    ]
    expected += [("cumsum rows", rows.cumsum(1)), ("min numbers", (rows[:3].amin(1), {"axes": 1}))]
    expected += [("argmin numbers", rows[:3].argmin(1)), ("maximum column x", column.maximum(x))]
    if target != "atb":
        expected += [("elu x", F.elu(x)), ("softplus x", F.softplus(x)), ("mod column x", column.remainder(x))]
        expected += [("mod column x", (column.fmod(x), {"rounding": "trunc"}))]
    actual = check(target, dtype, {"x": x, "column": column, "rows": rows, "numbers": rows[:3]}, expected)
    for position, op in enumerate(("floor", "ceil", "round")):
        assert torch.equal(actual[f"{op}_{position}"][1:].signbit(), getattr(torch, op)(x)[1:].signbit()), op


def test_float32_that_atb_makes_from_other_kernels():
    lowest = torch.finfo(torch.float32).min
    x = torch.tensor([*FLOATS, math.pi, 1 + 2**-23, -1e-20, 1e30, lowest, -lowest])
    column, pairs = x[:, None], torch.cartesian_prod(x, x)
    expected = [(f"{op} x", getattr(torch, op)(x)) for op in ("sqrt", "rsqrt")]
    expected += [("mul column x", column * x), ("maximum column x", column.maximum(x))]
    expected += [("sum pairs", (pairs.sum(1), {"axes": 1})), ("transpose pairs", (pairs.T, {"perm": [1, 0]}))]
    expected += [("concat x x", torch.cat([x, x]))]
    actual = check("atb", "float32", {"x": x, "column": column, "pairs": pairs}, expected)
    torch.testing.assert_close(actual["transpose_5"], pairs.T, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("target", TARGETS)
def test_a_number_beside_half_precision_gives_the_result_of_torch(target, dtype):
    x = torch.tensor([25000, -60000, 3, 0.1, -0.001, 0, 1e-6, 777], dtype=getattr(torch, dtype))
    expected = {
        ("mul", "x", 1e-8): x * 1e-8,
        ("mul", 1e-8, "x"): 1e-8 * x,
        ("mul", "x", 1e6): x * 1e6,
        ("mul", "x", 0.3): x * 0.3,
        ("div", "x", 1e6): x / 1e6,
        ("div", "x", 1e-8): x / 1e-8,
        ("div", 1e5, "x"): (1e5 / x.float()).to(x.dtype),
        ("add", "x", -1e9): x + -1e9,
        ("sub", "x", 0.1): x - 0.1,
        ("equal", "x", 0.1): x == 0.1,
        ("less", "x", 1e6): x < 1e6,
        ("maximum", "x", -1e9): x,
    }
    nodes = [{"op": op, "in": operands, "out": f"y{n}"} for n, (op, *operands) in enumerate(expected)]
    graph = graphc.load(spec(nodes, [node["out"] for node in nodes], inputs={"x": [8]}), dtype=dtype)
    for results in (graphc.compile(graph, target)(x=x), golden(graph, {"x": x})):
        for node, result in zip(nodes, expected.values(), strict=True):
            assert torch.equal(results[node["out"]], result), node


@pytest.mark.parametrize("target", [target for target in TARGETS if target.values != ("atb",)])
def test_integers_that_no_float_holds(target):
    x, divisors = torch.tensor(INTEGERS), torch.tensor(DIVISORS)[:, None]
    expected = [
        ("mod x divisors", x.remainder(divisors)),
        ("mod x divisors", (x.fmod(divisors), {"rounding": "trunc"})),
        ("sign x", x.sign()),
        ("min x", x.min()),
        ("min tail", x[6:].min()),
        ("argmin x", x.argmin()),
        ("cumsum middle", x[1:7].cumsum(0)),
        ("less_equal x divisors", x <= divisors),
        ("not_equal x divisors", x != divisors),
    ]
    check(target, "float32", {"x": x, "divisors": divisors, "tail": x[6:], "middle": x[1:7]}, expected)


@pytest.mark.parametrize("target", TARGETS)
def test_masks_move_like_any_tensor(target):
    a, b = torch.tensor([[True, False, True], [False, False, True]]), torch.tensor([True, True, False])
    places = torch.tensor([[2, -2], [0, -1]])
    expected = [
        ("transpose a", (a.T, {"perm": [1, 0]})),
        ("expand b", (b.expand(4, 3), {"shape": [4, 3]})),
        ("slice a", (a.flip(1), {"axis": 1, "step": -1})),
        ("concat a a", torch.cat([a, a])),
        ("pad b", (F.pad(b, (1, 2), value=True), {"pads": [[1, 2]], "value": True})),
        ("pad b", (b[[1, 0, 1, 2]], {"pads": [[1, 0]], "mode": "reflect"})),
        ("gather b places", b[places]),
        ("take_along a places", (a.gather(1, places % 3), {"axis": 1})),
        ("where b a b", torch.where(b, a, b)),
        ("equal a b", a == b),
        ("less a b", a < b),
        ("greater_equal a b", a >= b),
        ("logical_and a true", a),
        ("cast a", (a.long(), {"to": "int64"})),
        ("cast places", (places.half(), {"to": "float16"})),
    ]
    check(target, "float16", {"a": a, "b": b, "places": places}, expected)


@pytest.mark.parametrize("target", TARGETS)
def test_resize_takes_the_elements_that_torch_takes(target):
    """At these sizes, exact arithmetic or a division by the scale would pick others."""
    x = torch.arange(2 * 14 * 26.0).reshape(1, 2, 14, 26)
    sizes = ([46, 22], [41 * 14, 26], [1, 44], [49, 11])
    expected = [
        ("resize x", (F.interpolate(x, size, mode=mode.replace("_", "-")), {"size": size, "mode": mode}))
        for mode in ("nearest", "nearest_exact")
        for size in sizes
    ]
    check(target, "float32", {"x": x}, expected)


def test_an_index_out_of_range_is_refused_before_the_run():
    inputs = {"x": [2, 3], "places": {"shape": [2, 1], "dtype": "int64"}}
    graph = graphc.load(spec([{"op": "take_along", "in": ["x", "places"], "out": "y", "axis": 1}], inputs=inputs))
    with pytest.raises(graphc.GraphcError, match="places"):
        graphc.compile(graph, "torch")({"x": torch.zeros(2, 3), "places": torch.tensor([[0], [3]])})


def test_torch_keeps_a_log_probability_near_zero():
    graph = graphc.load(spec([{"op": "log_softmax", "in": "x", "out": "y"}], inputs={"x": [2]}))
    y = graphc.compile(graph, "torch")({"x": torch.tensor([0.0, -20.0])})["y"]
    torch.testing.assert_close(y, torch.tensor([-math.exp(-20), -20]), rtol=1e-6, atol=0)


def test_a_row_that_a_huge_mask_hides_wholly_is_still_judged(verify_on):
    inputs = {name: [1, 2, 4, 8] for name in "qkv"}
    inputs["mask"] = {"shape": [4, 4], "init": {"values": [[0, 0, -1e30, -1e30]] * 2 + [[-1e30] * 4] * 2}}
    graph = graphc.load(spec([{"op": "sdpa", "in": list(inputs), "out": "y"}], inputs=inputs))
    assert_verified(verify_on("torch", graph))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", case("bfloat16", slow=True)])
def test_tiny_results_keep_their_digits(target, dtype):
    """Down to the smallest normal number, and past it. A large value beside them does not excuse an error."""
    dtype = "float16" if (target, dtype) == ("atb", "float32") else dtype
    ops = ["softmax", "sigmoid", "silu", "gelu", "tanh"] + ["log_softmax", "exp", "softplus"] * (target != "atb")
    nodes = [{"op": op, "in": "x", "out": op} for op in ops]
    graph = graphc.load(spec(nodes, ops, inputs={"x": [1, 241]}), dtype=dtype)
    x = torch.linspace(-120, 0, 241)[None].to(getattr(torch, dtype))
    assert_verified(graphc.verify(graph, [target], inputs={"x": x}).results[0])
