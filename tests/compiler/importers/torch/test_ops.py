"""torch's ops through the importer. Many share one export, which is what takes the time."""

import math

import pytest
import torch
from support.importing import Function, imported, op_counts, unsettled
from torch import nn
from torch.nn import functional as F

import graphc


def elementwise(_, x, y, n):
    positive, flag = x.abs() + 0.5, x > y
    unary = "neg exp sin cos tan erf tanh sigmoid relu sign floor ceil round trunc square expm1 exp2 isnan isinf"
    activations = "silu gelu mish elu selu celu relu6 hardswish hardsigmoid softplus leaky_relu softsign hardtanh"
    return {
        **{name: getattr(torch, name)(x) for name in unary.split()},
        **{name: getattr(torch, name)(positive) for name in ("log", "log2", "log10", "sqrt", "rsqrt", "reciprocal")},
        **{name: getattr(F, name)(x * 3) for name in activations.split()},
        **{name: getattr(torch, name)(x, y) for name in ("eq", "ne", "lt", "le", "gt", "ge", "max", "min")},
        "log1p": torch.log1p(positive * 1e-6),
        "softplus_beta": F.softplus(x, beta=3, threshold=2),
        "prelu": F.prelu(x, y[0, :1]),
        "glu": F.glu(x),
        "alpha": torch.add(x, y, alpha=2) - torch.sub(1 - x, n, alpha=3),
        "promoted": n * 0.5 + n / 3 + flag,
        "int_against_float": n > 0.5,
        "floor_divided": (n - 4) // 3 + (n - 4) % 3 + torch.fmod(n - 4, 3) + torch.div(n - 4, 3, rounding_mode="trunc"),
        "powers": 2**x + positive**y + x**3,
        "logic": (flag & (x > 0)) | (~flag ^ (y < 0)),
        "bool_arithmetic": flag * (x > 0) + (y > 1),
        "chosen": torch.where(flag, x, 2) + x.masked_fill(flag, -1) + torch.where(flag, 1, 0),
        "clamped": x.clamp(min=-0.5) + x.clamp(y, y + 1) + n.clamp(max=2),
        "lerp": torch.lerp(x, y, 0.25) + torch.addcmul(x, x, y, value=2),
        "of_a_size": x / math.sqrt(x.shape[1]) + x * x.shape[0] + x / x.shape[0] ** 0.5,
    }


def movement(_, x, rows):
    written = x.clone()
    written[:, 1] = 2 * x[:, 0]
    written[..., ::2] += 1
    written[written > 1] = 0.25
    written[1:].mul_(3)
    return {
        "written": written,
        "views": x.transpose(0, 2).flatten(1).unflatten(0, (2, 3)).movedim(0, -1).unsqueeze(1).squeeze(1),
        "sliced": x[1:, -1, 1:-1:2] + x[:-1, 0, :2],
        "stacked": torch.stack([*x.unbind(1)][::-1], -1),
        "chunks": torch.cat([*x.chunk(3, -1)[::-1], torch.empty(0)], -1),
        "repeated": x.repeat(2, 1, 3),
        "interleaved": x.repeat_interleave(2, 1),
        "flipped": x.flip(0, 2) + x.roll((1, -2), (1, 2)),
        "windows": x.unfold(2, 3, 2),
        "padded": F.pad(x, (2, -1, 0, 1), value=3.0),
        **{mode: F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular")},
        "triangles": x.tril(1) + x.triu(-1) + torch.eye(4, 6),
        "picked": x[:, rows] + x.index_select(1, rows),
        "pairs": x[:, rows, rows - 2],
        "apart": x[torch.arange(x.shape[0])[:, None], :, rows],
        "gathered": x.gather(2, rows.expand(x.shape[0], 2, -1)),
        "made": x.new_ones(x.shape[0], 2) + torch.full_like(x, 3)[:, 0, :2] + torch.linspace(0, 1, 2),
        "one_hot": F.one_hot(rows, 5),
        "einsum": torch.einsum("bij,bkj->bik", x, x),
    }


def reductions(_, x):
    return {
        "sum": x.sum((0, 2)) + x.mean((0, 2)) + x.amax((0, 2)) + x.amin((0, 2)) + x.sum() + x.max() + x.min(),
        "top": x.max(1, keepdim=True).values + x.min(1, keepdim=True).values,
        "where": x.max(1).indices + x.argmin(1) + x.argmax(),
        "truth": (x > 0).any(1) ^ (x > -1).all(1),
        "count": (x > 0).sum(-1) + (x > 0).cumsum(1)[..., 0],
        "spread": x.var(1) + x.std(1, unbiased=False) + x.var() + torch.var_mean(x, 1)[1],
        "norms": x.norm(dim=1) + x.norm(p=1, dim=1) + x.norm(p=math.inf, dim=1) + F.normalize(x, dim=-1)[:, 0],
        "cosine": F.cosine_similarity(x, x.flip(1)),
        "soft": x.softmax(1) + x.log_softmax(-1) + x.logsumexp(0),
    }


def layers(m, image, line):
    q = image.flatten(2)
    return {
        **{name: layer(image) for name, layer in m.images.items()},
        **{f"line_{name}": layer(line) for name, layer in m.lines.items()},
        **{mode: F.interpolate(image, (5, 13), mode=mode) for mode in ("nearest", "nearest-exact", "bicubic", "area")},
        "doubled": F.interpolate(image, scale_factor=2, mode="bilinear"),
        "halved": F.interpolate(image, scale_factor=0.5, mode="bilinear", align_corners=True),
        "stretched": F.interpolate(line, scale_factor=3, mode="linear"),
        "attention_3d": F.scaled_dot_product_attention(q, q, q, q[:, :, :4] > -1),
        "attention_5d": F.scaled_dot_product_attention(*[image.unflatten(1, (2, 2))] * 3, is_causal=True),
    }


def test_elementwise_ops_and_promotion():
    inputs = torch.randn(3, 6), torch.randn(3, 6), torch.randint(0, 9, (3, 6))
    imported(Function(elementwise), inputs, dynamic_shapes=(({0: torch.export.Dim.DYNAMIC},) * 3,))


def test_movement_indexing_and_writes_in_place():
    free = (({0: torch.export.Dim.DYNAMIC}, None),)
    result = graphc.import_model(
        Function(movement), (torch.randn(4, 4, 6), torch.tensor([3, 0, 1])), dynamic_shapes=free
    )
    x, rows = torch.randn(7, 4, 6), torch.tensor([2, 2, 0])
    outputs = graphc.compile(result[0], "torch", result[1])(input_0=x, input_1=rows)
    torch.testing.assert_close(outputs, movement(None, x, rows))


def test_reductions():
    imported(Function(reductions), shapes={"x": "batch=3,4,5"})


def test_layers():
    images = {
        "grouped": nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2), groups=2),
        "same": nn.Conv2d(4, 2, 4, padding="same"),
        "mirrored": nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"),
        "up": nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2),
        "max": nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        "mean": nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        "adaptive": nn.Sequential(nn.AdaptiveAvgPool2d((5, None)), nn.AdaptiveMaxPool2d(3)),
        "batch": nn.Sequential(nn.BatchNorm2d(4), nn.Dropout2d(), nn.BatchNorm2d(4, affine=False)),
        "group": nn.GroupNorm(2, 4),
        "instance": nn.InstanceNorm2d(4, affine=True),
        "tracked": nn.InstanceNorm2d(4, track_running_stats=True),
        "layer": nn.Sequential(nn.LayerNorm((8, 8)), nn.LayerNorm(8, elementwise_affine=False), nn.RMSNorm(8)),
        "shuffle": nn.PixelShuffle(2),
    }
    lines = {
        "conv": nn.Conv1d(4, 2, 3, stride=2, padding=2, dilation=2),
        "up": nn.ConvTranspose1d(4, 2, 4, stride=2),
        "pools": nn.Sequential(nn.MaxPool1d(2), nn.AvgPool1d(2, 1), nn.AdaptiveAvgPool1d(2)),
        "normed": nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 2, 1)),
    }
    module = unsettled(Function(layers, images=nn.ModuleDict(images), lines=nn.ModuleDict(lines)))
    _, graph = imported(module, shapes={"image": "batch,4,8,8", "line": "batch,4,10"})
    assert {"conv1d", "conv_transpose2d", "resize", "group_norm", "adaptive_avg_pool2d"} <= set(op_counts(graph))
    assert module.training


def test_sizes_that_agree_only_when_even_are_checked_on_each_call():
    def pyramid(_, x):
        return x + F.interpolate(F.avg_pool2d(x, 2), scale_factor=2)

    result, graph = imported(Function(pyramid), shapes={"x": "1,2,height=8,width=6"})
    model = graphc.compile(graph, "torch", result.weights)
    x = torch.randn(1, 2, 4, 10)
    torch.testing.assert_close(model(x=x)["output"], pyramid(None, x))
    with pytest.raises(graphc.GraphcError, match="height"):
        model(x=torch.randn(1, 2, 5, 10))


def test_every_op_that_is_refused_is_listed_with_its_count_and_places():
    def odd(m, x):
        ordered = m.first(x).sort().values + m.second(x).sort().values
        return ordered.atan(), F.conv3d(x[None, None, None], torch.ones(1, 1, 1, 1, 1))

    with pytest.raises(graphc.UnsupportedError) as refusal:
        graphc.import_model(Function(odd, first=nn.Linear(4, 4), second=nn.Linear(4, 4)), torch.randn(2, 4))
    head, *lines = str(refusal.value).splitlines()
    assert "4 nodes" in head
    assert lines[0].startswith("  aten.sort (2 nodes, at ")
    assert "importing.py:" in lines[0]
    assert "aten.atan (1 node" in lines[1]
    assert "3-D is not implemented" in lines[2]
