"""The tiled kernels at sizes that are off every tile and block boundary, against torch in float64."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import case

pytest.importorskip("tvm")
from support.relax_kernels import assert_accurate, build, random, runner

from graphc.compiler.targets.relax import shipped as kernels

POOL = kernels.Pool("max", (2, 2), (2, 2))
WINDOWED = {"window": 101, "softcap": 0.7}
DEPTHWISE = {"stride": (2, 1), "padding": (3, 4), "dilation": (2, 3), "groups": 147}


def packed_attention(q, k, v, lengths):
    sequences = zip(*(x.transpose(0, 1).split(lengths.tolist(), 1) for x in (q, k, v)), strict=True)
    attend = partial(F.scaled_dot_product_attention, scale=0.1, is_causal=True, enable_gqa=True)
    return torch.cat([attend(*sequence) for sequence in sequences], 1).transpose(0, 1)


def paged_attention(q, tables, lengths, keys, values):
    def attend(query, table, length):
        k, v = (cache[table].flatten(0, 1)[:length].transpose(0, 1) for cache in (keys, values))
        return F.scaled_dot_product_attention(query[:, None], k, v, scale=0.1, enable_gqa=True)[:, 0]

    return torch.stack(list(map(attend, q, tables, lengths)))


def attend(q, k, v, window=None, softcap=None, sinks=None):
    """Causal attention of one sequence, whose queries belong to its last keys."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * 0.1
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    age = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    weights = scores.exp() * ((age >= 0) & (age < (window or len(k))))
    totals = weights.sum(2, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / totals, v)


def over_pages(q, tables, lengths, new, keys, values, **options):
    sequences = zip(q.split(new.tolist()), tables.clamp(min=0), lengths, strict=True)
    return torch.cat(
        [attend(q, *(x[table].flatten(0, 1)[:n] for x in (keys, values)), **options) for q, table, n in sequences]
    )


def pages(*missing):
    """Three sequences of 40 blocks. Reading one of the `missing` first blocks of a sequence is an error."""
    tables = torch.randperm(120, generator=torch.Generator().manual_seed(0)).reshape(3, 40)
    return tables.masked_fill(torch.arange(40) < torch.tensor(missing)[:, None], -1)


def by_experts(x, ids, weight, bias=None):
    x = x if x.ndim == 3 else x[:, None].expand(-1, ids.shape[1], -1)
    y = torch.einsum("tkd,end->tken", x, weight) + (0 if bias is None else bias)
    return y.take_along_dim(ids[..., None, None], 2)[:, :, 0]


def expert_linear(x, ids, weight, bias=None):
    return kernels.expert_linear(x, weight, ids, bias)


def choices(tokens):
    """Three of seven experts, with repeats. Every token chooses expert 5, and none chooses expert 2."""
    ids = torch.tensor([0, 1, 3, 4, 6])[(random(tokens, 3).abs() * 1.5).long().clamp(max=4)]
    return ids.index_fill(1, torch.tensor(1), 5)


def convolution(channels, filters, kernel, size, **options):
    return (
        lambda x, w, b: kernels.conv2d(x, w, b, activation="relu", pool=POOL, **options),
        lambda x, w, b: F.max_pool2d(F.conv2d(x, w, b, **options).relu(), 2),
        [random(3, channels, *size)],
        [random(filters, channels // options.get("groups", 1), *kernel), random(filters)],
    )


def padded_image(x):
    return kernels.pad(kernels.transpose(x, (0, 3, 1, 2)), [(0, 0), (0, 0), (0, 3), (2, 1)])


PROBLEMS = {
    "linear": (
        lambda x, r, w, b: kernels.linear(x, w, b, residual=r, activation="gelu"),
        lambda x, r, w, b: F.gelu(F.linear(x, w, b) + r),
        [random(211, 1101), random(211, 1061)],
        [random(1061, 1101), random(1061)],
    ),
    "linear of a few rows": (
        lambda x, w, b: kernels.linear(x, w, b, activation=kernels.Clip(-20, None)),
        lambda x, w, b: F.linear(x, w, b).clamp(min=-20),
        [random(13, 1101)],
        [random(70, 1101), random(70)],
    ),
    "one row times an unpacked matrix": (
        lambda a, b: kernels.matmul(kernels.matmul(a, kernels.transpose(b, (0, 2, 1))), b),
        lambda a, b: a @ b.mT @ b,
        [random(3, 1, 45), random(3, 301, 45)],
        [],
    ),
    "gated linear": (
        lambda x, w: kernels.gated_linear(x, *kernels.halves(w), "sigmoid"),
        lambda x, w: (x @ w[:101].T).sigmoid() * (x @ w[101:].T),
        [random(29, 70) / 8],
        [random(202, 70)],
    ),
    "linear with a head": (
        lambda x, w, v, b: kernels.linear(x, w, activation="relu", head=kernels.Head(v, b)),
        lambda x, w, v, b: F.linear((x @ w.T).relu(), v, b),
        [random(203, 70)],
        [random(101, 70), random(3, 101), random(3)],
    ),
    "matmul of free depth and width": (
        lambda a, b: kernels.matmul(kernels.matmul(a, kernels.transpose(b, (1, 0))), b),
        lambda a, b: a @ b.T @ b,
        [random(531, 7), random(531, 7).flip(0)],
        [],
    ),
    "convolution in place": convolution(6, 22, (3, 2), (13, 27), stride=(2, 1), dilation=(1, 2), groups=2),
    "convolution by copies": convolution(70, 37, (3, 4), (9, 12), padding=(1, 2)),
    "winograd 2x2": convolution(21, 37, (3, 3), (15, 13), padding=(1, 0)),
    "winograd 4x4": convolution(131, 75, (3, 3), (23, 18), padding=(1, 1)),
    "depthwise convolution": (
        lambda x, w, b: kernels.conv2d(x, w, b, activation=kernels.Clip(0, 6), **DEPTHWISE),
        lambda x, w, b: F.relu6(F.conv2d(x, w, b, **DEPTHWISE)),
        [random(3, 147, 11, 9)],
        [random(147, 1, 5, 3), random(147)],
    ),
    "depthwise convolution after a pad": (
        lambda x, w: kernels.conv2d(padded_image(x), w, stride=(2, 2), padding=(0, 1), dilation=(1, 2), groups=21),
        lambda x, w: F.conv2d(F.pad(x.permute(0, 3, 1, 2), (2, 1, 0, 3)), w, None, 2, (0, 1), (1, 2), 21),
        [random(3, 12, 61, 21)],
        [random(21, 1, 3, 4)],
    ),
    "winograd and patches after a pad": (
        lambda x, w: kernels.concat([kernels.conv2d(padded_image(x), w, dilation=(1, n)) for n in (1, 2)], 3),
        lambda x, w: torch.cat(
            [F.conv2d(F.pad(x.permute(0, 3, 1, 2), (2, 1, 0, 3)), w, dilation=(1, n)) for n in (1, 2)], 3
        ),
        [random(3, 12, 9, 21)],
        [random(19, 21, 3, 3)],
    ),
    "pointwise convolution": (
        lambda x, r, w: kernels.conv2d(x, w, padding=(1, 0), residual=r, activation="silu"),
        lambda x, r, w: F.silu(F.conv2d(x, w, padding=(1, 0)) + r),
        [random(3, 20, 9, 13), random(3, 48, 11, 13)],
        [random(48, 20, 1, 1)],
    ),
    "layer norm between transpositions": (
        lambda x, w, b: kernels.apply(
            "add",
            x,
            kernels.transpose(kernels.layer_norm(kernels.transpose(x, (0, 2, 3, 1)), w, b, 1e-5), (0, 3, 1, 2)),
        ),
        lambda x, w, b: x + F.layer_norm(x.permute(0, 2, 3, 1), [48], w, b).permute(0, 3, 1, 2),
        [random(3, 48, 5, 7) + 2],
        [random(48), random(48).flip(0)],
    ),
    "attention": (
        lambda q, k, v, lengths: kernels.attention(q, k, v, lengths, 0.1, causal=True),
        packed_attention,
        [random(301, 4, 21), random(301, 2, 21), random(301, 2, 19), torch.tensor([1, 171, 129])],
        [],
    ),
    "attention of one query": (
        lambda q, k, v: kernels.sdpa(q, k, v, None, 0.1, causal=False),
        partial(F.scaled_dot_product_attention, scale=0.1, enable_gqa=True),
        [random(2, 4, 1, 21), random(2, 2, 77, 21), random(2, 2, 77, 19)],
        [],
    ),
    "paged attention": (
        lambda q, tables, lengths, keys, values: kernels.paged_attention(q, keys, values, tables, lengths, 0.1),
        paged_attention,
        [random(2, 4, 21), torch.tensor([[3, 1, 0], [4, 2, 0]]), torch.tensor([37, 3])],
        [random(5, 16, 2, 21), random(5, 16, 2, 19)],
    ),
    "attention in a window": (
        lambda q, k, v, lengths, sinks: kernels.attention(q, k, v, lengths, 0.1, True, sinks=sinks, **WINDOWED),
        lambda q, k, v, lengths, sinks: torch.cat(
            [
                attend(*one, sinks=sinks, **WINDOWED)
                for one in zip(*(x.split([1, 400, 9]) for x in (q, k, v)), strict=True)
            ]
        ),
        [random(410, 4, 21), random(410, 2, 21), random(410, 2, 19), torch.tensor([1, 400, 9])],
        [random(4) * 3],
    ),
    "paged attention in a window": (
        lambda q, tables, n, k, v, sinks: kernels.paged_attention(q, k, v, tables, n, 0.1, sinks=sinks, **WINDOWED),
        lambda q, tables, n, k, v, sinks: over_pages(q, tables, n, n * 0 + 1, k, v, sinks=sinks, **WINDOWED),
        [random(3, 4, 21), pages(25, 0, 1), torch.tensor([279, 3, 108])],
        [random(120, 7, 2, 21), random(120, 7, 2, 19), random(4) * 3],
    ),
    "extend attention": (
        lambda q, *rest: kernels.extend_attention(q, *rest[3:5], *rest[:3], 0.1, sinks=rest[5], **WINDOWED),
        lambda q, *rest: over_pages(q, *rest[:5], sinks=rest[5], **WINDOWED),
        [random(132, 6, 21), pages(6, 40, 0), torch.tensor([279, 50, 1]), torch.tensor([131, 0, 1])],
        [random(120, 7, 2, 21), random(120, 7, 2, 19), random(6) * 3],
    ),
    "latent attention": (
        lambda q, tables, lengths, cache: kernels.latent_attention(q, cache, tables, lengths, scale=0.1, value_size=29),
        lambda q, tables, lengths, cache: over_pages(q, tables, lengths, lengths * 0 + 1, cache, cache[..., :29]),
        [random(3, 19, 37), pages(0, 0, 0), torch.tensor([279, 1, 97])],
        [random(120, 7, 1, 37)],
    ),
    "experts": (expert_linear, by_experts, [random(203, 701), choices(203)], [random(7, 531, 701), random(7, 531)]),
    "experts of a row for each choice": (expert_linear, by_experts, [random(5, 3, 3), choices(5)], [random(7, 5, 3)]),
}
TILED = [name for name in PROBLEMS if name not in ("one row times an unpacked matrix", "attention of one query")]
TILED.remove("experts of a row for each choice")


def check(machine, name):
    function, reference, inputs, weights = PROBLEMS[name]
    expected = reference(*(x.double() if x.is_floating_point() else x for x in (*inputs, *weights)))
    assert_accurate(runner(build(machine, function, inputs, weights), weights)(*inputs), expected)


@pytest.mark.parametrize("name", PROBLEMS)
def test_kernel_matches_torch(name):
    check(kernels.Machine.cpu(), name)


@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["haswell", "x86-64-v2"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_kernel_matches_torch_with_narrower_vectors(name, cpu):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this CPU cannot run AVX2 code")
    check(kernels.Machine.cpu(cpu), name)


def test_one_library_serves_any_row_count_and_compacts_only_exact_weights():
    weight = random(333, 204)
    executable = build(kernels.Machine.cpu(), kernels.linear, [random(1, 204)], [weight])
    nearly_exact = weight.bfloat16().float()
    nearly_exact[-1, -1] = 1000 + 2**-4
    for each in (weight, weight.bfloat16().float(), nearly_exact):
        run = runner(executable, [each])
        for rows in (1, 3, 4, 16, 17, 50):
            x = random(rows, 204)
            x[:, -1] = 1 / 16
            assert_accurate(run(x), x.double() @ each.double().T)


@pytest.mark.parametrize("threads", [3, case(1, slow=True)])
def test_decoding_merges_the_pieces_of_a_context(threads):
    """A piece may be empty, or hold only a key whose score is minus infinity."""
    function, reference, _, (keys, values) = PROBLEMS["paged attention"]
    q, tables, keys = random(1, 4, 21).abs(), torch.tensor([[3, 1, 0]]), keys.clone()
    keys[3, 0] = -torch.inf
    machine, weights = replace(kernels.Machine.cpu(), threads=threads), [keys, values]
    run = runner(build(machine, function, [q, tables, torch.tensor([1])], weights), weights)
    assert not run(q, tables, torch.tensor([0])).any()
    assert run(q, tables, torch.tensor([1])).isnan().all()
    for length in torch.tensor([[2], [3], [17], [48]]):
        assert_accurate(run(q, tables, length), reference(q.double(), tables, length, keys.double(), values.double()))


def test_experts_serve_any_row_count_and_compact_only_exact_weights():
    weight = random(7, 333, 204)
    executable = build(kernels.Machine.cpu(), expert_linear, [random(1, 204), choices(1)], [weight])
    for each in (weight, weight.bfloat16().float()):
        run = runner(executable, [each])
        for rows in (1, 2, 3, 4, 50):
            x, ids = random(rows, 204), choices(rows)
            assert_accurate(run(x, ids), by_experts(x.double(), ids, each.double()))
    for wrong in (-1, 7):
        with pytest.raises(ValueError, match="expert_linear: an id is not the number of an expert"):
            run(random(1, 204), torch.tensor([[0, wrong, 1]]))


@pytest.mark.parametrize(
    "name", [case(name, slow=name != "extend attention") for name in PROBLEMS if "attention" in name]
)
def test_attention_with_stored_scores_matches_torch(name):
    """float64 takes the formulas that a GPU takes."""
    function, reference, *operands = PROBLEMS[name]
    inputs, weights = ([x.double() if x.is_floating_point() else x for x in each] for each in operands)
    actual = runner(build(kernels.Machine.cpu(), function, inputs, weights), weights)(*inputs)
    torch.testing.assert_close(actual, reference(*inputs, *weights), rtol=1e-12, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PROBLEMS if "attention" in name or "experts" in name])
def test_kernel_compiles_for_cuda(name):
    function, _, *operands = PROBLEMS[name]
    inputs, weights = ([x.bfloat16() if x.is_floating_point() else x for x in each] for each in operands)
    executable = build(kernels.Machine.cuda(), function, inputs, weights)
    assert "__global__" in executable.mod.imports[0].imports[0].inspect_source()


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 3, 1, 2), (0, 3, 2, 1)])
def test_transposition_moves_every_element(order):
    x = random(2, 150, 17, 67).half()
    assert torch.equal(
        runner(build(kernels.Machine.cpu(), partial(kernels.transpose, order=order), [x]), [])(x), x.permute(order)
    )


def test_softmax_of_a_free_length_keeps_nan_and_infinity_to_their_rows():
    def by_columns(x):
        return kernels.softmax(kernels.transpose(x, (1, 0)), -1)

    run = runner(build(kernels.Machine.cpu(), by_columns, [random(100, 5)]), [])
    for length in (1, 31, 32, 20_001):
        x = random(length, 5) * 4
        x[-1, :3], x[:, 3] = torch.tensor([torch.nan, torch.inf, -torch.inf]), -torch.inf
        torch.testing.assert_close(run(x), x.double().T.softmax(-1).float(), rtol=1e-5, atol=0, equal_nan=True)


def awkward_columns(length, dtype):
    """Random, rising, falling, tied and equal values; for floats also infinities, both zeros and NaN of both signs."""
    noise = random(length) * 40
    columns = [noise, noise.sort().values, -noise.sort().values, (noise / 40).round(), torch.full((length,), -3.0)]
    if dtype.is_floating_point:
        special = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, -0.0, 0.0, -1.0])
        columns += [special[noise.long() % 7], special[3 + noise.long() % 4], special[3].expand(length)]
        columns += [torch.cat([noise[2:], special[:2]])]
    return torch.stack(columns, 1).to(dtype)


@pytest.mark.parametrize(
    ("dtype", "k"),
    [(torch.float32, 50), (torch.bfloat16, 8), (torch.float64, 3), (torch.int8, 2), (torch.int64, 1)],
    ids=str,
)
def test_topk_of_a_free_length_ranks_as_a_stable_sort(dtype, k):
    run = runner(build(kernels.Machine.cpu(), lambda x: kernels.topk(x, k, 0)[1], [awkward_columns(64, dtype)]), [])
    for length in (max(k, 2), k + 1, 64, 50_000):
        x = awkward_columns(length, dtype)
        assert torch.equal(run(x), x.sort(dim=0, descending=True, stable=True).indices[:k])


@pytest.mark.parametrize(
    "dtype", [case(dtype, slow=dtype != "bfloat16") for dtype in ("bfloat16", "float16", "float64", "int8", "int64")]
)
def test_topk_compiles_for_cuda(dtype):
    x = torch.zeros(3, 64, 2, dtype=getattr(torch, dtype))
    executable = build(kernels.Machine.cuda(), lambda x: kernels.topk(x, 8, 1)[0], [x])
    assert re.search(r"__global__.* kernel_topk_kernel\(", executable.mod.imports[0].imports[0].inspect_source())


def test_polynomials_are_within_two_units_in_the_last_place():
    def every(x):
        return kernels.concat([kernels.apply(name, x) for name in ("exp", "tanh", "erf")], 0)

    sizes = torch.logspace(-20, 1.94, 50_000)
    x = torch.cat([sizes, -sizes, torch.tensor([0, 88.8, -200, torch.inf, -torch.inf, torch.nan])])
    expected = torch.cat([x.double().exp(), x.double().tanh(), x.double().erf()]).float()
    actual = runner(build(kernels.Machine.cpu(), every, [x]), [])(x)
    torch.testing.assert_close(actual, expected, rtol=2 * torch.finfo(torch.float32).eps, atol=0, equal_nan=True)


def test_gelu_is_within_two_roundings_of_its_input_and_its_tail_reaches_zero():
    x = torch.cat([torch.linspace(-16, 16, 50_001), torch.tensor([1e-30, -1e30, 1e30, torch.inf, torch.nan])])
    actual = runner(build(kernels.Machine.cpu(), partial(kernels.apply, "gelu"), [x]), [])(x)
    error = actual[:-2] - F.gelu(x[:-2].double())
    assert (error.abs() <= torch.finfo(torch.float32).eps * x[:-2].abs()).all()
    assert not actual[x < -12].any()
    assert actual[-2] == torch.inf
    assert actual[-1].isnan()


@pytest.mark.parametrize(
    ("cpu", "triple", "instruction"),
    [
        ("skylake-avx512", "x86_64-linux-gnu", r"vfmadd\w+ps.*zmm"),
        ("znver3", "x86_64-linux-gnu", r"vfmadd\w+ps.*ymm"),
        ("neoverse-n1", "aarch64-linux-gnu", r"fmla\s+v\d+\.4s"),
    ],
)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "gated linear" else pytest.mark.slow) for name in TILED]
)
def test_kernel_compiles_to_the_cpus_widest_multiply_add(name, cpu, triple, instruction):
    function, _, inputs, weights = PROBLEMS[name]
    executable = build(kernels.Machine.cpu(cpu, triple), function, inputs, weights)
    assert re.search(instruction, executable.mod.imports[0].inspect_source("asm"))


def test_a_small_model_is_one_call_that_serves_any_size_and_raises_its_errors():
    def small(x, ids, w):
        rows = kernels.gather(kernels.linear(kernels.reshape(x, [x.shape[0], 12]), w), ids, 0)
        return kernels.flatten(kernels.softmax(rows, -1), 0)

    weight, ids = random(9, 12), torch.tensor([0, -1, 1])
    executable = build(kernels.Machine.cpu(), small, [random(2, 3, 4), ids], [weight])
    assert "kernel_chain" in executable.mod.imports[0].inspect_source()
    run = runner(executable, [weight])
    for rows in (2, 30_000):
        x = random(rows, 3, 4)
        assert_accurate(run(x, ids), (x.flatten(1).double() @ weight.double().T)[ids].softmax(-1).flatten())
    with pytest.raises((ValueError, RuntimeError), match="gather: an index is out of range"):
        run(random(1, 3, 4), ids)


def test_a_fused_max_pool_keeps_a_nan_from_any_place_in_its_window():
    x, weight = random(4, 3, 4, 6), random(8, 3, 1, 1)
    for image, (row, column) in enumerate([(0, 0), (0, 3), (1, 4), (3, 1)]):
        x[image, 1, row, column] = torch.nan
    run = runner(build(kernels.Machine.cpu(), partial(kernels.conv2d, pool=POOL), [x], [weight]), [weight])
    torch.testing.assert_close(run(x), F.max_pool2d(F.conv2d(x, weight), 2), equal_nan=True)


def test_a_repeated_layer_compiles_once():
    def kernel_count(depth):
        m = kernels.Module(kernels.Machine.cpu())
        x = m.input("x", [m.dim("n", typical=16_384), 32], "float32")
        for layer in range(depth):
            normed = kernels.rms_norm(x, m.weight(f"norm{layer}", [32], "float32"), 1e-5)
            x = kernels.linear(normed, m.weight(f"weight{layer}", [32, 32], "float32"), residual=x)
        m.output("y", x)
        return len(m.finish().functions)

    assert kernel_count(12) == kernel_count(1)
