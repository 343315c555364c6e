"""Products in pairs, held to the verifier's limits on data that could defeat the identity."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import case

pytest.importorskip("tvm")
from support.relax_kernels import assert_accurate, build, random, runner

from graphc.compiler.dtypes import F32
from graphc.compiler.ops import Linear
from graphc.compiler.ops.contract.tensors import Noise
from graphc.compiler.targets.relax import shipped as kernels
from graphc.verifier.judge.criterion import PEAK, WORST_LIMIT
from graphc.verifier.judge.rms import RMS_LIMIT

ROWS, DEPTH, COLUMNS = 67, 384, 250
X, W = random(ROWS, DEPTH), random(COLUMNS, DEPTH) / 20
STEPS = torch.arange(DEPTH)
AVX2, AVX512 = {"lanes": 8, "registers": 16}, {"lanes": 16, "registers": 32}


def machine(has_spare_adders=True, tiles=AVX2):
    """The tile decides which rows pass together and how each column rounds, so the host does not choose it."""
    host = kernels.Machine.cpu()
    if host.lanes < AVX2["lanes"]:
        pytest.skip("products in pairs need an x86 processor with AVX2")
    return replace(host, has_spare_adders=has_spare_adders, threads=1, **tiles)


def scaled(x, factor, rows=slice(None), columns=slice(None)):
    x = x.clone()
    x[rows, columns] *= factor
    return x


USUAL = {
    "normal": (X, W),
    "after a ReLU": (X.relu(), W),
    "after a GELU": (F.gelu(X), W),
    "all of one sign": (X + 3, W.abs()),
    "rows of unlike sizes": (X * torch.logspace(-4, 4, ROWS)[:, None], W),
    "outlier channels": (scaled(X, 15, columns=[7, 100, 301]), W),
}
AWKWARD = {
    "massive values": (scaled(X, 1000, [0, 33], slice(5, 6)), W),
    "neighbouring outliers": (scaled(X, 30, columns=[6, 7, 10, 11]), W),
    "large channels with small weights": (
        scaled(X, 30, columns=STEPS % 5 == 0),
        scaled(W, 1 / 30, columns=STEPS % 5 == 0),
    ),
    "signs in step with the pattern": (X.abs() * torch.where((STEPS % 8 > 3) & (STEPS % 2 == 1), -1, 1), W),
    "signs partly in step": (X * torch.where(STEPS % 8 == 1, X.roll(1, 1).sign() * X.sign(), 1), W),
    "columns of unlike sizes": (X, W * torch.logspace(-1.5, 1.5, COLUMNS)[:, None]),
    "one small column": (X, scaled(W, 1e-3, 17)),
    "zeros that meet": (X * (STEPS < 96), scaled(W, 0, slice(0, None, 9), slice(96))),
    "rows of zeros": (scaled(X, 0, slice(0, None, 7)), W),
    "selection": (X * torch.logspace(-3, 3, DEPTH), torch.eye(COLUMNS, DEPTH)),
    "tiny rows": (X * 1e-25, W),
    "huge rows": (X * 1e30, W),
    "huge weights": (X, W * 1e20),
}


@pytest.fixture(scope="module")
def in_pairs():
    return build(machine(), kernels.linear, [X], [W])


def errors(executable, x, weight):
    """In yardsticks: of the worst element, and the RMS of the worst row or column."""
    truth = F.linear(x.double(), weight.double())
    yardstick = Linear().kernel_error(torch, Noise.of(F32), truth, x.double(), weight.double())
    ratios = (runner(executable, [weight])(x) - truth).abs() / yardstick.clamp(min=1e-300)
    return ratios.max(), max(ratios.square().mean(axis).sqrt().max() for axis in (0, 1))


@pytest.mark.parametrize("name", [*USUAL, *AWKWARD])
def test_every_row_and_column_is_within_the_verifiers_limits(in_pairs, name):
    worst, rms = errors(in_pairs, *(USUAL | AWKWARD)[name])
    assert worst < PEAK * WORST_LIMIT / 2
    assert rms < RMS_LIMIT


@pytest.mark.slow
def test_the_tiles_of_avx512_use_pairs_within_the_verifiers_limits():
    in_pairs, plain = (build(machine(adders, AVX512), kernels.linear, [X], [W]) for adders in (True, False))
    assert (runner(in_pairs, [W])(X) != runner(plain, [W])(X)).float().mean() > 0.4
    for name, (x, weight) in (USUAL | AWKWARD).items():
        worst, rms = errors(in_pairs, x, weight)
        assert worst < PEAK * WORST_LIMIT, name
        assert rms < RMS_LIMIT, name


def test_usual_data_is_multiplied_in_pairs(in_pairs):
    """The identity rounds in its own way, so few results have the bits of the plain sum."""
    plain = build(machine(has_spare_adders=False), kernels.linear, [X], [W])
    for name, (x, weight) in USUAL.items():
        assert (runner(in_pairs, [weight])(x) != runner(plain, [weight])(x)).float().mean() > 0.4, name


def test_nan_and_infinity_reach_only_their_own_rows_and_columns(in_pairs):
    x, weight = X.clone(), W.clone()
    x[3, 8], x[40, 9], weight[100, 20] = torch.nan, torch.inf, -torch.inf
    for each in (W, weight):
        expected = F.linear(x.double(), each.double()).float()
        torch.testing.assert_close(runner(in_pairs, [each])(x), expected, equal_nan=True)


@pytest.mark.parametrize("tiles", [case(AVX2, slow=False), case(AVX512, slow=True)], ids=str)
def test_a_convolution_of_several_depth_blocks_matches_torch(tiles):
    x, weight, pool = random(2, 160, 19, 13), random(150, 160, 2, 4) / 30, kernels.Pool("max", (2, 2), (2, 2))
    executable = build(
        machine(tiles=tiles), lambda x, w: kernels.conv2d(x, w, padding=(1, 1), pool=pool), [x], [weight]
    )
    assert "kernel_weight_extras" in executable.mod.imports[0].inspect_source()
    assert_accurate(runner(executable, [weight])(x), F.max_pool2d(F.conv2d(x.double(), weight.double(), padding=1), 2))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_last_short_depth_block_and_any_row_count_match_torch(dtype):
    weight = (random(COLUMNS, 1184) / 30).to(dtype)
    run = runner(build(machine(), kernels.linear, [random(ROWS, 1184).to(dtype)], [weight]), [weight])
    for rows in (1, 17, 301):
        x = random(rows, 1184).to(dtype)
        torch.testing.assert_close(run(x), F.linear(x.double(), weight.double()).to(dtype))
