"""The kernels of quantised layers at sizes that are off every tile and block boundary, against torch in float64."""

import re
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from support import case, spec

import graphc

tvm = pytest.importorskip("tvm")
from support.relax_kernels import assert_accurate, build, random, runner  # noqa: E402

from graphc.compiler.targets.relax import shipped as kernels  # noqa: E402
from graphc.compiler.targets.relax.shipped.codegen.integer_dots import IntegerDot  # noqa: E402
from graphc.compiler.targets.relax.shipped.formulas.dtypes import convert, even_and_odd_lanes  # noqa: E402

ROWS = (1, 2, 7, 27, 131, 290)


def integers(*shape, bound=128):
    return torch.randint(-bound, bound, shape, dtype=torch.int8, generator=torch.Generator().manual_seed(sum(shape)))


def choices(tokens):
    """Every token chooses expert 3, only the first chooses expert 0, and none chooses expert 2."""
    ids = torch.tensor([1, 3]).repeat(tokens, 1)
    ids[:1, 0] = 0
    return ids


def of_chosen(x, matrices, ids):
    x = x if x.ndim == 3 else x[:, None].expand(-1, ids.shape[1], -1)
    return torch.einsum("tkd,end->tken", x.double(), matrices.double()).take_along_dim(ids[..., None, None], 2)[:, :, 0]


def weight_only(bits, groups, *shape):
    """The packed operands, and the float64 weights that they stand for."""
    levels, zero = integers(*shape, bound=1 << bits - 1), integers(*shape[:-1], groups, bound=1 << bits - 1)
    scale = 2 + random(*shape[:-1], groups).sin()
    packed = levels if bits == 8 else (levels[..., ::2] & 15) | (levels[..., 1::2] << 4)
    matrix = (levels.double().unflatten(-1, (groups, -1)) - zero[..., None]) * scale[..., None]
    return [packed, scale, zero], matrix.flatten(-2)


@pytest.mark.parametrize(
    ("bits", "groups", "columns", "depth"),
    [
        (4, 23, 531, 23 * 96),
        (8, 1, 67, 1101),
        (4, 3, 5, 18),
        case(4, 18, 21, 576, slow=True),
        case(4, 3, 70, 1536, slow=True),
        case(8, 9, 70, 144, slow=True),
        case(4, 1, 6, 1102, slow=True),
        case(8, 7, 3, 7, slow=True),
    ],
)
def test_weight_only_layer_serves_any_row_count(bits, groups, columns, depth):
    (operands, matrix), bias = weight_only(bits, groups, columns, depth), random(columns)
    layer, weights = partial(kernels.weight_only_linear, bits=bits), [*operands, bias]
    run = runner(build(kernels.Machine.cpu(), layer, [random(1, depth)], weights), weights)
    assert run(random(0, depth)).shape == (0, columns)
    for rows in ROWS:
        x = random(rows, depth)
        assert_accurate(run(x), x.double() @ matrix.T + bias)


def hard_rows(depth):
    """Rows of x that one int16 part cannot hold, or no integer at all. The weights ignore the columns `::64`."""
    x = random(12, depth)
    x[1, 64], x[2, ::64], x[3, 128], x[4] = 30_000, 3000, 200, x[4] * 1e-3
    x[5, 1::2], x[5, 0], x[6], x[6, ::64], x[6, 1] = 0, 500, 0, 1000, 0.01
    x[7] *= 10 ** torch.linspace(-3, 3, depth)
    x[8, 5], x[9, 64], x[10, 7], x[10, 300], x[11, 9] = torch.inf, torch.inf, -torch.inf, torch.inf, torch.nan
    return x


@pytest.mark.parametrize(
    ("dtype", "bits"), [("float16", 4), case("bfloat16", 8, slow=True), case("float32", 4, slow=True)]
)
def test_outliers_and_sparse_weights_cost_no_accuracy(dtype, bits):
    """Each result is within a few roundings of its own terms, however large the elements that its weights skip."""
    depth, kind = 576, getattr(torch, dtype)
    dense = integers(40, depth, bound=1 << bits - 1)
    dense[:, ::64] = 0
    scale, zero, x = 0.01 + random(40, 9).abs() / 100, torch.zeros(40, 9, dtype=torch.int8), hard_rows(depth).to(kind)
    layer, executable = partial(kernels.weight_only_linear, bits=bits), None
    for levels in (dense, torch.eye(depth, dtype=torch.int8)[5:45]):
        weights = [levels if bits == 8 else (levels[:, ::2] & 15) | (levels[:, 1::2] << 4), scale, zero]
        executable = executable or build(kernels.Machine.cpu(), layer, [x], weights)
        terms = x.double()[:, None] * levels * scale.double().repeat_interleave(64, 1)
        expected, run = terms.sum(2), runner(executable, weights)
        limit = (
            4 * torch.finfo(kind).eps * terms.norm(dim=2) + torch.finfo(kind).smallest_normal * torch.finfo(kind).eps
        )
        for actual in (torch.cat([run(row.clone()) for row in x.split(1)]), run(x.repeat(2, 1))[12:]):
            assert ((actual - expected).abs() <= limit)[:8].all()
            torch.testing.assert_close(actual[8:].double(), expected[8:], equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_outliers_of_every_size_pass_the_verifier(dtype):
    """Somewhere in this range an outlier is just too small to get a second part."""
    (packed, scale, zero), _ = weight_only(4, 9, 160, 576)
    packed[:, ::32], x = 0, random(96, 576)
    x[:, ::64] = 1.1 ** torch.arange(96)[:, None]
    weights = {"w": packed, "s": scale / 100, "z": zero * 0}
    declared = {name: {"shape": list(each.shape), "dtype": str(each.dtype)[6:]} for name, each in weights.items()}
    nodes = [{"op": "weight_only_linear", "in": ["x", *weights], "out": "y", "bits": 4}]
    graph = graphc.load(spec(nodes, dtype=dtype, dims={"n": 1}, inputs={"x": ["n", 576]}, weights=declared))
    model, x = graphc.compile(graph, "relax", weights), x.to(getattr(torch, dtype))
    for y in (model(x=x)["y"], torch.cat([model(x=row)["y"] for row in x.split(1)])):
        for rows in torch.arange(96).split(8):
            report = graphc.verify(graph, weights=weights, inputs={"x": x[rows]}, against={"y": y[rows]})
            assert report.passed, report


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [4, 16])
def test_layers_with_the_tiles_of_other_cpus(lanes):
    """LLVM splits or joins the vectors to fit the host."""
    machine = replace(kernels.Machine.cpu(), lanes=lanes, registers=32, threads=3, integer_dot=IntegerDot())
    (weights, matrix), levels = weight_only(4, 23, 67, 23 * 96), integers(67, 4501)
    problems = [
        (partial(kernels.weight_only_linear, bits=4), random, weights, matrix),
        (partial(kernels.weight_only_linear, bits=4), random, *weight_only(4, 20, 67, 640)),
        (partial(kernels.static_linear, dtype="float32"), integers, [levels, torch.ones(67)], levels.double()),
    ]
    for layer, sample, operands, expected in problems:
        run = runner(build(machine, layer, [sample(1, expected.shape[1])], operands), operands)
        for rows in ROWS:
            x = sample(rows, expected.shape[1])
            assert_accurate(run(x), x.double() @ expected.T)


@dataclass(frozen=True)
class UnsignedBytes(IntegerDot):
    """What x86's vpdpbusd computes, for a host that lacks it."""

    def add_to(self, total, a, b):
        pairs = even_and_odd_lanes(convert(convert(a, "uint8"), "int32") * convert(b, "int32"))
        even, odd = even_and_odd_lanes(pairs[0] + pairs[1])
        return total + even + odd


@pytest.mark.parametrize(
    "dot", [None, IntegerDot(), UnsignedBytes("int8", is_unsigned=True)], ids=["host", "portable", "unsigned bytes"]
)
def test_integer_sums_are_exact(dot):
    """The bias takes away all but a little of sums that float32 cannot hold."""
    machine = replace(kernels.Machine.cpu(), integer_dot=dot) if dot else kernels.Machine.cpu()
    weight, q = integers(37, 4501), integers(290, 4501)
    weight[0], weight[1], q[0], q[1] = -128, 127, -128, 127
    sums = q.double() @ weight.double().T
    layer = partial(kernels.static_linear, dtype="float32")
    executable = build(machine, layer, [q], [weight, torch.ones(37), sums[0].int()])
    for row in (0, 1):
        weights = [weight, torch.ones(37), (1 - sums[row]).int()]
        run, expected = runner(executable, weights), (sums + weights[2]).float()
        for rows in ROWS:
            assert torch.equal(run(q[row:][:rows].clone()), expected[row:][:rows])


def dynamic_experts(q, token_scale, ids, weight, scale, bias):
    return kernels.dynamic_linear(q, token_scale, weight, scale, bias, dtype="float32", ids=ids)


@pytest.mark.parametrize(("columns", "depth"), [(70, 203), case(3, 5, slow=True)])
def test_dynamic_experts_take_a_row_for_each_choice(columns, depth):
    weights = weight, scale, bias = integers(4, columns, depth), random(4, columns).sign() / 4096, random(4, columns)
    inputs = {rows: (integers(rows, 2, depth), 2 + random(rows, 2).sin(), choices(rows)) for rows in ROWS}
    run = runner(build(kernels.Machine.cpu(), dynamic_experts, inputs[1], weights), weights)
    for q, token_scale, ids in inputs.values():
        expected = of_chosen(q, weight, ids) * scale[ids] * token_scale[..., None] + bias[ids]
        assert_accurate(run(q, token_scale, ids), expected)
    with pytest.raises(ValueError, match="expert_dynamic_linear: an id is not the number of an expert"):
        run(*inputs[1][:2], torch.tensor([[0, 4]]))


def four_bit_experts(x, ids, *weights):
    return kernels.weight_only_linear(x, *weights, bits=4, ids=ids)


def test_four_bit_experts_share_a_tokens_row():
    weights, matrices = weight_only(4, 5, 4, 70, 160)
    run = runner(build(kernels.Machine.cpu(), four_bit_experts, [random(1, 160), choices(1)], weights), weights)
    for rows in ROWS:
        x, ids = random(rows, 160), choices(rows)
        assert_accurate(run(x, ids), of_chosen(x, matrices, ids))


def test_the_weights_are_read_where_they_lie():
    """So models that share them hold them once."""
    weights, _ = weight_only(4, 5, 4, 70, 160)
    executable = build(kernels.Machine.cpu(), four_bit_experts, [random(1, 160), choices(1)], weights)
    prepared = tvm.relax.VirtualMachine(executable, tvm.cpu())["prepare"](*map(tvm.runtime.from_dlpack, weights))
    large = [tensor for tensor in map(torch.from_dlpack, prepared) if tensor.numel() > 2]
    assert {each.data_ptr() for each in large} == {each.data_ptr() for each in weights}


@pytest.mark.parametrize("dtype", [torch.float32, case(torch.float64, slow=True)], ids=str)
@pytest.mark.parametrize("new", [None, [9, 0, 1]], ids=["decode", "extend"])
def test_int8_attention_is_attention_over_the_restored_cache(new, dtype):
    caches, scales, zeros = integers(2, 18, 7, 2, 21), 0.02 + random(2, 2, 21).sin() / 100, integers(2, 2, 21, bound=20)
    restored = (caches.double() - zeros[:, None, None]) * scales[:, None, None]
    tables, lengths, counts = torch.arange(18).flip(0).reshape(3, 6), torch.tensor([41, 3, 1]), new or [1, 1, 1]
    q = random(sum(counts), 4, 21).to(dtype)
    expected = []
    for own, table, length in zip(q.double().split(counts), tables, lengths, strict=True):
        k, v = restored[:, table].flatten(1, 2)[:, :length].repeat_interleave(2, 2)
        age = torch.arange(length - len(own), length)[:, None] - torch.arange(length)
        scores = (torch.einsum("qhd,khd->hqk", own, k) * 0.1).masked_fill((age < 0) | (age >= 30), -torch.inf)
        expected.append(torch.einsum("hqk,khd->qhd", scores.softmax(2), v))

    def attend(q, *operands):
        return kernels.int8_attention(q, *operands, scale=0.1, window=30)

    weights = [*(cache.clone() for cache in caches), tables, lengths, scales, zeros]
    weights += [torch.tensor(new)] if new else []
    assert_accurate(runner(build(kernels.Machine.cpu(), attend, [q], weights), weights)(q), torch.cat(expected))


@pytest.mark.parametrize(
    ("cpu", "triple", "instruction"),
    [
        ("cascadelake", "x86_64-linux-gnu", r"vpdpbusd.*zmm"),
        case("skylake-avx512", "x86_64-linux-gnu", r"vpmaddwd.*zmm", slow=True),
        case("alderlake", "x86_64-linux-gnu", r"vpdpbusd.*ymm", slow=True),
        case("znver3", "x86_64-linux-gnu", r"vpmaddwd.*ymm", slow=True),
        case("x86-64-v2", "x86_64-linux-gnu", r"pmaddwd", slow=True),
        case("neoverse-n1", "aarch64-linux-gnu", r"sdot\s+v\d+\.4s", slow=True),
        case("cortex-a72", "aarch64-linux-gnu", r"smull2?\s+v\d+\.4s", slow=True),
    ],
)
def test_integer_layer_compiles_to_the_cpus_dot_product(cpu, triple, instruction):
    layer, weights = partial(kernels.static_linear, dtype="float16"), [integers(8, 256), random(8)]
    executable = build(kernels.Machine.cpu(cpu, triple), layer, [integers(1, 256)], weights)
    assert re.search(instruction, executable.mod.imports[0].inspect_source("asm"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cpu", "triple", "instruction"),
    [
        ("cascadelake", "x86_64-linux-gnu", r"vpdpwssd.*zmm"),
        ("skylake-avx512", "x86_64-linux-gnu", r"vpmaddwd.*zmm"),
        ("x86-64-v2", "x86_64-linux-gnu", r"pmaddwd"),
        ("neoverse-n1", "aarch64-linux-gnu", r"smull2?\s+v\d+\.4s"),
    ],
)
def test_weight_only_layer_compiles_to_the_cpus_dot_product(cpu, triple, instruction):
    layer, (weights, _) = partial(kernels.weight_only_linear, bits=4), weight_only(4, 9, 8, 576)
    executable = build(kernels.Machine.cpu(cpu, triple), layer, [random(1, 576).half()], weights)
    assert re.search(instruction, executable.mod.imports[0].inspect_source("asm"))


@pytest.mark.slow
def test_layers_compile_for_cuda():
    problems = [
        (four_bit_experts, [random(3, 160).bfloat16(), choices(3)], weight_only(4, 5, 4, 70, 160)[0]),
        (dynamic_experts, [integers(3, 64), random(3), choices(3)], [integers(4, 8, 64), random(4, 8), random(4, 8)]),
        (partial(kernels.static_linear, dtype="float16"), [integers(3, 256)], [integers(64, 256), random(64)]),
        (partial(kernels.weight_only_linear, bits=4), [random(3, 160).half()], weight_only(4, 5, 70, 160)[0]),
    ]
    for problem in problems:
        assert "__global__" in build(kernels.Machine.cuda(), *problem).mod.imports[0].imports[0].inspect_source()
