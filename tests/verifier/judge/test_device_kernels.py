"""What honest devices do: Winograd, flushing subnormal numbers, and shortening float32 factors."""

import pytest
import torch
from support import SMALL, spec
from support.judging import node, normal, result_of, status_of
from torch.nn import functional

import graphc

CONV = [node("conv2d", "x", "w", padding=1)]
LINEAR = [node("linear", "x", "w")]
POINTS = {2: [0, 1, -1], 4: [0, 1, -1, 2, -2], 6: [0, 1, -1, 2, -2, 0.5, -0.5]}


def winograd(x, w, tile):
    """F(tile, 3) in float32. Its matrices multiply polynomials by their values at POINTS and infinity."""
    points, size = torch.tensor(POINTS[tile], dtype=torch.float64), tile + 2

    def values(degree):
        return torch.cat([points[:, None] ** torch.arange(degree), torch.eye(degree, dtype=torch.float64)[-1:]])

    out, of_filter, of_image = values(tile).T.float(), values(3).float(), values(size).inverse().T.float()
    tiles = functional.pad(x, [1] * 4).unfold(2, size, tile).unfold(3, size, tile)
    summed = torch.einsum("ocij,nchwij->nohwij", of_filter @ w @ of_filter.T, of_image @ tiles @ of_image.T)
    return (out @ summed @ out.T).transpose(3, 4).reshape(len(x), -1, *x.shape[2:])


@pytest.mark.parametrize("tile", POINTS)
@pytest.mark.parametrize("pixel", [1, 100, 10000])
def test_winograd_passes_and_a_large_pixel_loosens_only_its_tiles(tile, pixel):
    x, w = normal("float32", (1, 32, 24, 24), (16, 32, 3, 3))
    x = x.relu()
    x[0, :, 4, 4] *= pixel
    y = winograd(x, w, tile)
    assert status_of(CONV, {"x": x, "w": w}, y) == "passed"
    y[:, :, 16:] *= 1.001
    assert status_of(CONV, {"x": x, "w": w}, y) == "failed"


def flushed(x, below=2**-14):
    return x.masked_fill(x.abs() < below, 0)


@pytest.mark.parametrize(("below", "status"), [(2**-14, "passed"), (2**-11, "failed")])
def test_only_subnormal_results_may_be_flushed(below, status):
    s, v = normal("float16", (64, 256), (256, 32))
    weights = flushed((s * 3).softmax(-1), below)
    assert status_of([node("softmax", "s")], {"s": s * 3}, weights) == status
    nodes = [node("softmax", "s", out="p"), node("matmul", "p", "v")]
    assert status_of(nodes, {"s": s * 3, "v": v}, weights @ v) == status


def test_subnormal_inputs_may_be_read_as_zero():
    x, w = normal("float16", (16, 64), (32, 64))
    inputs = {"x": x * 2e-4, "w": w * 100}
    assert status_of(LINEAR, inputs, flushed(inputs["x"]) @ inputs["w"].T) == "passed"
    assert status_of(LINEAR, inputs, flushed(inputs["x"], 2**-13) @ inputs["w"].T) == "failed"


@pytest.mark.parametrize("spread", [2, 4, 6])
def test_subnormal_results_do_not_loosen_the_verdict_on_the_others(spread):
    x, w = normal("float16", (16, 128), (1000, 128))
    nodes, inputs = [node("linear", "x", "w", out="z"), node("softmax", "z")], {"x": x, "w": w * (spread / 11)}
    y = functional.linear(*inputs.values()).softmax(-1)
    assert [status_of(nodes, inputs, each) for each in (y, flushed(y), y * 0.95)] == ["passed", "passed", "failed"]


def test_a_result_that_is_mostly_flushed_shows_nothing():
    (s,) = normal("float16", (2, 50000))
    assert status_of([node("softmax", "s")], {"s": s / 2}, flushed((s / 2).softmax(-1))) == "inconclusive"


@pytest.mark.parametrize("unread", [[1], [6000, 6000]], ids=["small graph", "large graph"])
@pytest.mark.parametrize("nodes", [LINEAR, [node("mul", "x", 1, out="t"), node("linear", "t", "w")]], ids=len)
def test_subnormal_weights_may_be_read_as_zero(nodes, unread):
    x, w = normal("float16", (16, 256), (512, 256))
    sections = {"inputs": {"x": [16, 256]}, "weights": {"w": [512, 256], "unread": unread}}
    graph = graphc.load(spec(nodes, dtype="float16", **sections))
    given = {"inputs": {"x": x}, "weights": {"w": w * 0.003, "unread": torch.zeros(()).half().expand(unread)}}
    for below, passed in ((2**-14, True), (2**-11, False)):
        assert graphc.verify(graph, against={"y": x @ flushed(w * 0.003, below).T}, **given).passed is passed


@pytest.mark.parametrize("store", [lambda x: x, flushed])
def test_a_norm_may_round_to_a_subnormal_number_before_its_gain(store):
    (x,) = normal("float16", (16, 512))
    x[:, 3], gain = 2000, torch.full((512,), 20.0).half()
    y = store(functional.rms_norm(x.float(), [512], eps=1e-5).half()) * gain
    nodes, inputs = [node("rms_norm", "x", "gain")], {"x": x, "gain": gain}
    assert (status_of(nodes, inputs, y), status_of(nodes, inputs, y * 1.01)) == ("passed", "failed")


def short(x, bits, how):
    dropped = 24 - bits
    return (x.view(torch.int32) + (how == "rounded") * (1 << dropped - 1) >> dropped << dropped).view(torch.float32)


def product(kind):
    if kind == "conv2d":
        return CONV, *normal("float32", (2, 16, 12, 12), (8, 16, 3, 3)), lambda x, w: functional.conv2d(x, w, padding=1)
    x, w = normal("float32", (32, 200), (48, 200))
    if kind == "matmul":
        return [node("matmul", "x", "w")], x, w.T.contiguous(), torch.matmul
    return LINEAR, x, w, functional.linear


@pytest.mark.parametrize("kind", ["linear", "matmul", "conv2d"])
@pytest.mark.parametrize("how", ["rounded", "truncated"])
@pytest.mark.parametrize(("name", "bits"), [("TF32", 11), ("HF32", 12)])
def test_short_factors_are_named_and_an_option_accepts_them(kind, how, name, bits):
    nodes, x, w, compute = product(kind)
    inputs, y = {"x": x, "w": w}, compute(short(x, bits, how), short(w, bits, how))
    result = result_of(nodes, inputs, {"y": y}, "float32")
    assert result["status"] == "failed"
    assert f"{how} to {bits} bits, as {name}" in result["cause"] and "--allow-tf32" in result["cause"]
    assert status_of(nodes, inputs, y, allow_tf32=True) == "passed"


@pytest.mark.parametrize("kind", ["linear", "conv2d"])
def test_the_option_accepts_no_more_than_that(kind):
    nodes, x, w, compute = product(kind)
    y = compute(short(x, 8, "truncated"), short(w, 8, "truncated"))
    assert status_of(nodes, {"x": x, "w": w}, y, allow_tf32=True) == "failed"


def test_short_factors_are_named_across_several_products():
    x, *weights = normal("float32", (32, 96), *[(96, 96)] * 3)
    inputs, nodes, y = {"h0": x}, [], x
    for place, w in enumerate(weights):
        inputs[f"w{place}"] = w / 8
        nodes += [
            node("linear", f"h{place}", f"w{place}", out=f"p{place}"),
            node("silu", f"p{place}", out=f"h{place + 1}"),
        ]
        y = functional.silu(short(y, 11, "truncated") @ short(w / 8, 11, "truncated").T)
    nodes[-1]["out"] = "y"
    assert "truncated to 11 bits, as TF32" in result_of(nodes, inputs, {"y": y}, "float32")["cause"]
    assert status_of(nodes, inputs, y, allow_tf32=True) == "passed"


def test_short_factors_are_named_in_attention():
    q, k, v = (short(x, 11, "rounded") for x in normal("float32", *[(1, 4, 32, 64)] * 3))
    y = short((q @ k.mT / 8).softmax(-1), 11, "rounded") @ v
    inputs = dict(zip("qkv", normal("float32", *[(1, 4, 32, 64)] * 3), strict=True))
    assert "as TF32" in result_of([node("sdpa", *inputs)], inputs, {"y": y}, "float32")["cause"]
    assert status_of([node("sdpa", *inputs)], inputs, y, allow_tf32=True) == "passed"


def test_the_option_is_only_for_a_dump():
    with pytest.raises(graphc.GraphcError, match="--against"):
        graphc.verify(graphc.load("mlp", SMALL["mlp"]), ["torch"], allow_tf32=True)
