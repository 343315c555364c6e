"""The functions that make host tables, each against the torch op that it serves."""

import math

import pytest
import torch
import torch.nn.functional as F

from graphc.compiler.targets.atb.shipped import helpers

IMAGE = (7, 6)
X = torch.randn(1, 3, *IMAGE, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
PLANES = F.pad(X[0].flatten(1), (0, 1))
POOL = {"kernel_size": (3, 2), "stride": (2, 2), "padding": (1, 0), "ceil_mode": True}


def pool_geometry(result):
    return {"out": result.shape[2:], "kernel": (3, 2), "stride": (2, 2), "padding": (1, 0), "dilation": (1, 1)}


def test_windows_are_those_of_unfold():
    geometry = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
    table = helpers.windows(3, IMAGE, out=(4, 8), kernel=(3, 2), **geometry)
    assert table.dtype == torch.int32
    assert torch.equal(F.pad(X.flatten(), (0, 1))[table.long()].T, F.unfold(X, (3, 2), **geometry)[0])


def test_clamped_windows_give_the_maximum_of_negative_numbers():
    expected = F.max_pool2d(X - 9, **POOL)
    table = helpers.clamped_windows(IMAGE, **pool_geometry(expected))
    assert torch.equal((X - 9)[0].flatten(1)[:, table.long()].amax(-1), expected[0].flatten(1))


@pytest.mark.parametrize("count_padding", [False, True])
def test_window_sizes_give_the_average(count_padding):
    expected = F.avg_pool2d(X, **POOL, count_include_pad=count_padding)
    geometry = pool_geometry(expected)
    sums = PLANES[:, helpers.windows(1, IMAGE, **geometry).long()].sum(-1)
    torch.testing.assert_close(sums / helpers.window_sizes(count_padding, IMAGE, **geometry), expected[0].flatten(1))


@pytest.mark.parametrize("out", [(3, 4), (9, 1)])
def test_adaptive_places_give_the_average(out):
    table = helpers.adaptive_places(IMAGE, out).long()
    means = PLANES[:, table].sum(-1) / (table < math.prod(IMAGE)).sum(-1)
    torch.testing.assert_close(means, F.adaptive_avg_pool2d(X, out)[0].flatten(1))


def test_a_share_is_a_power_of_two_that_float16_holds_in_full():
    assert [helpers.share(count) for count in (1, 2, 3, 4, 5, 10**6)] == [1, 1 / 2, 1 / 4, 1 / 4, 1 / 8, 2**-14]


@pytest.mark.parametrize("count", [4, 13])
@pytest.mark.parametrize(("mode", "offset"), [("nearest", 0.0), ("nearest-exact", 0.5)])
def test_nearest_places(mode, offset, count):
    places = helpers.nearest_places(6, count, offset).long()
    assert torch.equal(X[..., places], F.interpolate(X, (7, count), mode=mode))


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize(("mode", "taps"), [("bilinear", (0, 1)), ("bicubic", (-1, 0, 1, 2))])
def test_the_taps_of_a_resize_add_up_to_it(mode, taps, align_corners):
    tables = [helpers.resize_tap(6, 11, tap, mode, align_corners) for tap in taps]
    resized = sum(X[..., places.long()] * weights for places, weights in tables)
    torch.testing.assert_close(
        resized.float(), F.interpolate(X, (7, 11), mode=mode, align_corners=align_corners).float()
    )
