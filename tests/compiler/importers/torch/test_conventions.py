"""torch's ways to pad, pool and resize, to write at computed places, and to use complex numbers, against torch."""

import itertools
import math

import pytest
import torch
from support.importing import Function, imported
from torch import nn
from torch.nn import functional as F

import graphc

MODES = ("constant", "reflect", "replicate", "circular")


def pads(_, x):
    height, width = x.shape[2:]
    same = max((math.ceil(height / 2) - 1) * 2 + 3 - height, 0)
    for mode, amounts in itertools.product(MODES, [(2, -1, -2, 3), (-4, 3, 0, 0), (0, -width % 4, 1, -height % 3)]):
        yield F.pad(x, amounts, mode)
    yield F.pad(x, (0, 0, same // 2, same - same // 2), value=-2.0)
    yield F.pad(x[None], (1, 2, 2, 1, 1, 0), "reflect")
    yield F.pad(x[..., :3], (3, 3, 0, 0), "circular")


def pools(_, x):
    yield F.max_pool2d(x, (3, 2), 2, 1, dilation=2, ceil_mode=True)
    yield F.max_pool3d(x, 2, padding=(0, 1, 0), ceil_mode=True)
    for ceil_mode, counted in itertools.product([False, True], repeat=2):
        yield F.avg_pool3d(x[None], (2, 3, 3), 2, (0, 1, 1), ceil_mode, counted)
        yield F.avg_pool2d(x, 3, 2, 1, ceil_mode, counted, divisor_override=4)
    yield from (F.adaptive_avg_pool3d(x, (1, 4, 13)), F.adaptive_max_pool3d(x, (3, 5, 2)))


def resizes(_, x):
    for factor, recompute in (((1.5, 0.5), None), ((0.3, 2.6), None), ((1.3, 0.75), True)):
        scaled = {"scale_factor": factor, "recompute_scale_factor": recompute}
        for mode in ("nearest", "nearest-exact", "area", "bilinear", "bicubic"):
            yield F.interpolate(x, mode=mode, **scaled)
        yield F.interpolate(x, mode="bicubic", align_corners=True, **scaled)
        yield F.interpolate(x, mode="bilinear", antialias=True, **scaled)
    for mode, corners in itertools.product(("bilinear", "bicubic"), (False, True)):
        yield F.interpolate(x, (4, 23), mode=mode, align_corners=corners, antialias=True)
    for mode in ("nearest", "bilinear", "bicubic"):
        yield F.interpolate(F.adaptive_avg_pool2d(x, 3), scale_factor=(1.2, 2.3), mode=mode)
    yield F.interpolate(x[0], scale_factor=1.25, mode="linear")
    yield from (F.interpolate(x[None], scale_factor=1.5, mode=mode) for mode in ("nearest", "trilinear"))


def listed(function):
    return Function(lambda *args: list(function(*args)))


@pytest.mark.parametrize("group", [pads, pools, resizes])
def test_images(group):
    imported(listed(group), shapes={"x": "1,2,11,37"})


@pytest.mark.slow
@pytest.mark.parametrize("group", [pads, pools, resizes])
def test_images_of_a_free_size(group):
    imported(listed(group), shapes={"x": "1,2,height=23,width=13"})


def test_a_free_size_whose_scaling_no_expression_follows_is_refused():
    with pytest.raises(graphc.UnsupportedError, match=r"n times 0.7 is rounded: .* exact arithmetic at size 90"):
        graphc.import_model(nn.Upsample(scale_factor=0.7), shapes={"input": "1,1,n"})


def writes(_, cache, new, places, start):
    rows, count = torch.arange(cache.shape[0])[:, None], new.shape[1]
    spread = places[None, :, None].expand_as(new)
    scattered = (new.argmax(-1, keepdim=True) * 2 + torch.arange(3)) % 8
    yield from (cache.index_copy(1, places, new), cache.index_fill(1, places, 2), cache.index_add(1, places, new))
    yield from (cache.scatter(1, spread, new), cache.scatter(1, scattered[:1, :, :2], new))
    yield from (cache.scatter_add(1, scattered, new), cache.scatter(-2, scattered, 1.5))
    for reduce, own in (("amax", False), ("amin", True), ("mean", True), ("mean", False), ("sum", False)):
        yield cache.scatter_reduce(1, scattered, new, reduce, include_self=own)
    yield new.scatter_reduce(2, scattered % 3, new, "prod")
    yield cache.index_put((rows, (places + rows) % 8 - 8), new)
    yield cache.index_put((rows, places), new[0, 0], accumulate=True)
    yield cache.masked_scatter(cache > 0, cache.flip(1))
    apart, sliced, one, narrowed, masked, front, strided = (cache.clone() for _ in range(7))
    apart[rows, :, places % 3] = new[..., :1]
    sliced[:, start : start + count] = new
    one[:, places[0]] = new[:, 0]
    narrowed.narrow(1, start, count).add_(new)
    masked[cache[..., 0] > 0] = new[0, 0]
    front[:, :count] = new
    strided[:, 1 : 2 * count : 2][:, :1] = new[:, :1]
    yield from (apart, sliced, one, narrowed, masked, front, strided)
    at = start.item()
    yield cache[:, at : at + count] * new + cache.roll(at, 1)[:, :1] + torch.arange(at, at + count)[:, None]


@pytest.mark.slow
def test_writes_at_places_that_the_inputs_give():
    inputs = torch.randn(2, 8, 3), torch.randn(2, 3, 3), torch.tensor([5, 0, 2]), torch.tensor(4)
    free = torch.export.Dim.AUTO
    result, graph = imported(listed(writes), inputs, dynamic_shapes=(({0: free}, {0: free, 1: free}, {0: free}, None),))
    assert len(graph.dims) == 2
    inputs = torch.randn(3, 8, 3), torch.randn(3, 4, 3), torch.tensor([7, 1, 7, 3]), torch.tensor(4)
    inputs[1][0, 1] = torch.tensor([math.inf, math.nan, -math.inf])
    model = graphc.compile(graph, "torch", result.weights)
    found = model(dict(zip(graph.inputs, inputs, strict=True)))
    torch.testing.assert_close(list(found.values()), list(writes(None, *inputs)), equal_nan=True)
    with pytest.raises(graphc.GraphcError, match="input_2"):
        model(dict(zip(graph.inputs, (*inputs[:2], torch.tensor([8, 1, 2, 3]), inputs[3]), strict=True)))


def test_a_cache_that_is_written_at_given_places_runs_on_simulated_atb():
    def attend(_, cache, new, places):
        cache[:, :, places] = new
        return cache * 2

    result, _ = imported(Function(attend), (torch.randn(2, 2, 16, 8), torch.randn(2, 2, 3, 8), torch.tensor([4, 9, 6])))
    assert graphc.verify(graphc.load(result.spec, dtype="float16"), "atb", weights=result.weights).passed


def test_a_size_that_the_values_decide_is_refused():
    def prefix(_, x, n):
        return x[: n.item()].sum(), x.new_ones(n.item()).sum()

    with pytest.raises(graphc.UnsupportedError, match=r"(?s)aten.full.*a tensor's values.*aten.slice.*its length"):
        graphc.import_model(Function(prefix), (torch.ones(4), torch.tensor(2)))


def rope(m, x, turns, places):
    z = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    angles = places[:, None] * 100.0 ** (-torch.arange(4) / 4)
    yield torch.view_as_real(z * m.table[: x.shape[1]].view(1, -1, 4)).flatten(2)
    yield torch.view_as_real(z * m.table[places] * turns.conj()).flatten(2)
    turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
    yield torch.cat([turned.real, turned.conj().imag], -1)
    yield (z * torch.polar(torch.ones_like(angles), angles) * 0.5 + 1j - x[..., :4]).abs()
    yield torch.cat([z / (turns + 9), z @ m.table[:4]], 1).sum(1)


def test_complex_rope():
    module = listed(rope)
    module.table = torch.polar(torch.ones(32, 4), torch.randn(32, 4))
    inputs = torch.randn(2, 5, 8), torch.randn(5, 4, dtype=torch.complex64), torch.arange(5) * 3
    free = torch.export.Dim("tokens", max=32)
    result, graph = imported(module, inputs, dynamic_shapes=(({1: free}, {0: free}, {0: free}),))
    assert graph.inputs["input_1"].type.shape[1:] == (4, 2)
    assert any(note.startswith("'output_4' is complex") for note in result.notes)
    with pytest.raises(graphc.UnsupportedError, match=r"aten.sin .*for complex numbers"):
        graphc.import_model(Function(lambda _, x: (x * 1j).sin().real), torch.ones(2))
