"""A Llama written by hand, as a port to a device would be, with kernels that a test can swap. It uses no graphc op."""

import functools
import math

import torch
import torch.nn.functional as F

import graphc
from graphc.verifier.data.variants import Data

DEPTH, HEADS, KV_HEADS, HEAD_DIM = 7, 4, 2, 32
PARAMS = {"depth": DEPTH, "hidden": HEADS * HEAD_DIM, "heads": HEADS, "kv_heads": KV_HEADS, "intermediate": 384}
PARAMS |= {"vocab": 64, "max_positions": 64, "blocks": 4, "tokens": 33, "batch": 2}


@functools.cache
def problem(dtype):
    """The graph, and its sampled weights and inputs."""
    graph = graphc.load("llama_prefill", PARAMS, dtype)
    data = Data(graph, None, None, 0, random_state=False)
    return graph, {**data.weights, **data.variants[0].inputs}


def rms_norm(x, weight, eps=1e-5):
    return (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps) * weight.float()).to(x.dtype)


def linear(x, weight):
    return (x.float() @ weight.float().T).to(x.dtype)


def turned(x):
    return torch.cat([-x[..., HEAD_DIM // 2 :], x[..., : HEAD_DIM // 2]], -1)


def rope(x, cos, sin):
    return (x.float() * cos[:, None] + turned(x.float()) * sin[:, None]).to(x.dtype)


def attention(q, k, v, lengths, scale=HEAD_DIM**-0.5, ahead=0, kv_order=(0, 0, 1, 1), rounded=torch.float32):
    """A token sees `ahead` tokens beyond itself. The scores and the probabilities are stored as `rounded`."""
    sequence = torch.arange(len(lengths)).repeat_interleave(lengths)
    visible = (sequence[:, None] == sequence).tril(ahead)
    k, v = k[:, kv_order], v[:, kv_order]
    scores = (torch.einsum("qhd,khd->hqk", q.float(), k.float()) * scale).to(rounded).float()
    probabilities = scores.masked_fill(~visible, -math.inf).softmax(-1).to(rounded).float()
    return torch.einsum("hqk,khd->qhd", probabilities, v.float()).to(q.dtype)


def forward(given, swapped):
    """Every tensor that a port would dump. `swapped` maps a tensor's name, or a kernel, to another kernel."""
    dump = {}

    def run(name, kernel, *operands):
        dump[name] = swapped.get(name, swapped.get(kernel, kernel))(*operands)
        return dump[name]

    frequencies = 1 / 100000 ** (torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    angles = given["position_ids"][:, None] * torch.cat([frequencies, frequencies])
    cos, sin = run("cos", torch.cos, angles), run("sin", torch.sin, angles)
    x = run("embedded", F.embedding, given["input_ids"], given["embed"])
    for layer in range(DEPTH):
        at = f"layers.{layer}."
        normed = run(at + "attention_in", rms_norm, x, given[at + "input_norm"])
        qkv = run(at + "qkv", linear, normed, given[at + "qkv_w"])
        q, k, v = qkv.unflatten(1, (-1, HEAD_DIM)).split([HEADS, KV_HEADS, KV_HEADS], 1)
        q, k = run(at + "q_rotated", rope, q, cos, sin), run(at + "k_rotated", rope, k, cos, sin)
        attended = run(at + "attended", attention, q, k, v, given["seq_len"])
        projected = run(at + "attention_out", linear, attended.flatten(1), given[at + "o_w"])
        residual = run(at + "residual", torch.add, x, projected)
        normed = run(at + "mlp_in", rms_norm, residual, given[at + "post_norm"])
        gate, up = run(at + "gate_up", linear, normed, given[at + "gate_up_w"]).chunk(2, 1)
        gated = run(at + "gated", torch.mul, run(at + "activated", F.silu, gate), up)
        down = run(at + "mlp_out", linear, gated, given[at + "down_w"])
        x = run(at + "y" if layer < DEPTH - 1 else "decoded", torch.add, residual, down)
    run("logits", linear, run("normed", rms_norm, x, given["final_norm"]), given["embed"])
    return dump


def judged(dtype, swapped, keep=lambda name: True, **options):
    """The JSON result for the dump of a port with those kernels."""
    graph, given = problem(dtype)
    dump = {name: tensor for name, tensor in forward(given, swapped).items() if keep(name)}
    return graphc.verify(graph, against={**given, **dump}, **options).to_dict()["results"][0]
