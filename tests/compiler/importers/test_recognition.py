"""What a person would write as one op comes out as one, and what only looks like it does not."""

import math

import pytest
import torch
from support.importing import Function, imported, op_counts, unsettled
from torch import nn

import graphc


def writers(graph):
    return {value.name: node for node in graph.nodes for value in node.outputs}


@pytest.fixture(scope="module")
def formulas():
    def written_out(m, x):
        centred, y = x - x.mean(-1, keepdim=True), 2 * x
        spread = torch.rsqrt((centred**2).mean(-1, keepdim=True) + 1e-3) * m.gain
        squares = (x * x).mean(-1, keepdim=True)
        return {
            "gelu": x * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
            "gelu tanh": 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
            "gelu tanh, factored": y * (1 + torch.tanh(0.7978845608 * y * (1 + 0.044715 * y * y))) / 2,
            "silu": torch.sigmoid(x) * x,
            "layer_norm": m.gain * (centred / torch.sqrt(x.var(-1, unbiased=False, keepdim=True) + 1e-5)) + m.shift,
            "layer_norm as scale and shift": x * spread + (m.shift - x.mean(-1, keepdim=True) * spread),
            "layer_norm by moments": centred * torch.rsqrt(squares - x.mean(-1, keepdim=True) ** 2 + 1e-3),
            "hardswish": x * (x + 3).clamp(0, 6) / 6,
            "hardsigmoid": (y + 3).clamp(0, 6) / 6,
            "mul: less the square of another mean": x * torch.rsqrt(squares - (x / 4).mean(-1, keepdim=True) ** 2 + 1),
            "rms_norm": x * torch.rsqrt(squares + 1e-6) * (1 + m.gain),
            "linear": x @ m.matrix + m.shift,
            "linear by rows": torch.addmm(m.shift, x.reshape(-1, 8), m.other.T).reshape(x.shape),
            "mul: a gelu with another constant": x * 0.5 * (1 + torch.erf(x * 0.7071)),
            "mul: times the root": x * torch.sqrt(squares + 1e-6),
            "div: eps outside the root": x / (squares.sqrt() + 1e-6),
            "div: over the first axis": x / ((x * x).mean(0, keepdim=True) + 1e-6).sqrt(),
        }

    shapes = {"gain": [8], "shift": [8], "matrix": [8, 8], "other": [8, 8]}
    module = Function(written_out, **{name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()})
    return imported(module, shapes={"x": "batch,3,8"})[1]


def test_each_formula_is_its_op_and_no_near_miss_is(formulas):
    found = {name: node.op.name for name, node in writers(formulas).items() if name in formulas.outputs}
    assert found == {name: name.split()[0].rstrip(":") for name in formulas.outputs}


def test_a_transposed_weight_is_still_read_from_the_models_own_checkpoint(formulas):
    weight = formulas.weights[writers(formulas)["linear"].inputs[1].name]
    assert (weight.sources, weight.transpose) == (("matrix",), True)


def attend(q, masked):
    scores = masked(q @ q.flip(-1).transpose(-1, -2) / 3)
    return scores.softmax(-1) @ (q + 1)


def attentions(m, q, padding):
    n = q.shape[2]
    rows, columns = torch.arange(n)[:, None], torch.arange(n)
    lowest, keep = torch.finfo(q.dtype).min, padding[:, None, None, :]
    return {
        "plain": attend(q, lambda s: s),
        "triangle": attend(q, lambda s: s.masked_fill(torch.ones(n, n).triu(1).bool(), -math.inf)),
        "buffer": attend(q * 2, lambda s: s.masked_fill(m.lower[:, :, :n, :n] == 0, -1e9)),
        "added": attend(q * 3, lambda s: s + torch.full((n, n), -math.inf).triu(1)),
        "padded": attend(q, lambda s: s + (1.0 - keep.float()) * lowest),
        "both": attend(q, lambda s: s.masked_fill(~((columns <= rows) & keep.bool()), -math.inf)),
        "window": attend(q, lambda s: s.masked_fill(~((columns <= rows) & (rows - columns < 40)), -math.inf)),
        "strict": attend(q, lambda s: s.masked_fill(columns >= rows, -1e9)),
        "biased": attend(q, lambda s: s + (rows - columns) * 0.1),
        "one head": attend(q[:, 0], lambda s: s.masked_fill(padding[:, None] == 0, -1e9)),
    }


def test_attention_and_its_masks():
    module = Function(attentions)
    module.register_buffer("lower", torch.ones(1, 1, 64, 64).tril())
    result, graph = imported(module, shapes={"q": "batch,2,tokens=6,4", "padding": "batch,tokens:int64"})
    nodes = writers(graph)
    found = {name: nodes[name] for name in graph.outputs if name != "one head"}
    assert {
        name: (node.op.causal, [value.dtype.value for value in node.inputs[3:]]) for name, node in found.items()
    } == {
        "plain": (False, []),
        **dict.fromkeys(("triangle", "buffer", "added"), (True, [])),
        "padded": (False, ["bool"]),
        **dict.fromkeys(("both", "window"), (True, ["bool"])),
        **dict.fromkeys(("strict", "biased"), (False, ["float32"])),
    }
    assert "softmax" not in op_counts(graph)
    assert not graph.weights
    assert any("all zeros" in note for note in result.notes)
    # The window shows only past the sizes that were traced and checked.
    q, padding = torch.randn(1, 2, 50, 4), torch.ones(1, 50, dtype=torch.int64)
    torch.testing.assert_close(graphc.compile(graph, "torch")(q=q, padding=padding), module(q, padding))


def test_half_precision_keeps_its_dtype_and_loses_the_casts_around_a_norm():
    def normed(m, x):
        wide = x.float()
        return m.gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    module = Function(normed, gain=nn.Parameter(torch.randn(8))).bfloat16()
    result, graph = imported(module, torch.randn(2, 8).bfloat16())
    assert (graph.dtype, op_counts(graph)) == ("bfloat16", {"rms_norm": 1})
    assert torch.equal(result.weights["gain"], module.gain)


class Residual(nn.Module):
    def __init__(self, scale=0.5):
        super().__init__()
        self.norm, self.fc, self.scale = nn.LayerNorm(4), nn.Linear(4, 4), scale

    def forward(self, x, gate):
        return x + self.fc(self.norm(x)).tanh() * gate.sigmoid() * self.scale


def stack(blocks, tapped=()):
    def through(m, x, gate):
        taps = []
        for index, block in enumerate(m.blocks):
            x = block(x, gate)
            taps += [x] * (index in tapped)
        return x, *taps

    return imported(unsettled(Function(through, blocks=nn.ModuleList(blocks))), (torch.randn(2, 4), torch.randn(4)))


def repeats(result):
    return [result.spec["params"][node["repeat"]] for node in result.spec["nodes"] if "call" in node]


def test_rolled_blocks_keep_their_module_paths():
    result, graph = stack([Residual() for _ in range(3)])
    assert repeats(result) == [3]
    assert list(graph.weights)[-4:] == [f"blocks.2.{name}" for name in Residual().state_dict()]
    assert "blocks.1.fc" in writers(graph)


def test_a_block_that_differs_or_is_read_from_outside_ends_a_repeat():
    result, graph = stack([Residual(0.25), *(Residual() for _ in range(5))], tapped=[2])
    assert repeats(result) == [2, 3]
    assert graph.weights["blocks.rest_2.1.fc.weight"].sources == ("blocks.4.fc.weight",)


def test_one_block_that_runs_again_keeps_one_set_of_weights():
    result, graph = stack([Residual()] * 4)
    assert (repeats(result), len(graph.weights)) == ([4], 4)


def test_two_tensors_are_handed_from_round_to_round():
    def coupled(m, a, b):
        for layer in m.layers:
            a, b = b + layer(a), a.tanh()
        return a, b

    module = Function(coupled, layers=nn.ModuleList(nn.Linear(4, 4) for _ in range(4)))
    assert repeats(imported(module, (torch.randn(2, 4), torch.randn(2, 4)))[0]) == [4]
