"""A model of three layers with mixtures of experts: its spec, and a port in plain torch in which faults are planted."""

from functools import cache

import torch
import torch.nn.functional as F

import graphc

from . import sampled, spec
from .judging import node

ROUTERS = {
    "mixtral": {"k": 2, "renormalize": True},
    "deepseek": {
        "k": 4,
        "score": "sigmoid",
        "groups": 4,
        "kept_groups": 2,
        "group_top": 2,
        "renormalize": True,
        "scale": 2.5,
    },
}
TOKENS, HIDDEN, INNER, EXPERTS, DEPTH = 48, 64, 32, 16, 3


def moe_spec(router, depth=DEPTH):
    """Each layer has attention, so that a token's routing reaches the others. deepseek's router is in float32."""
    wide = router == "deepseek"
    weights = {
        "gain": [HIDDEN],
        "qkv_w": [3 * HIDDEN, HIDDEN],
        "mlp_gain": [HIDDEN],
        "router_w": {"shape": [EXPERTS, HIDDEN], "dtype": "float32" if wide else "default"},
        "gate_up_w": {"shape": [EXPERTS, 2 * INNER, HIDDEN], "shard": 1},
        "down_w": {"shape": [EXPERTS, HIDDEN, INNER], "shard": 2},
        **({"bias": {"shape": [EXPERTS], "dtype": "float32"}} if wide else {}),
    }
    nodes = [
        node("rms_norm", "x", "gain", out="attention_in"),
        node("linear", "attention_in", "qkv_w", out="qkv"),
        node("reshape", "qkv", out="heads", shape=["tokens", 3, HIDDEN]),
        node("split", "heads", out=["q", "k", "v"], axis=1),
        node("attention", "q", "k", "v", "seq_len", out="attended", causal=True),
        node("flatten", "attended", out="flat"),
        node("add", "x", "flat", out="residual"),
        node("rms_norm", "residual", "mlp_gain", out="normed"),
        node("cast", "normed", out="router_in", to="float32" if wide else "default"),
        node("linear", "router_in", "router_w", out="logits"),
        node("route", "logits", *["bias"] * wide, out=["scores", "ids"], name="route", **ROUTERS[router]),
        node("cast", "scores", out="shares", to="default"),
        node("expert_linear", "normed", "gate_up_w", "ids", out="gate_up"),
        node("split", "gate_up", out=["gate", "up"], axis=-1),
        node("silu", "gate", out="activated"),
        node("mul", "activated", "up", out="inner"),
        node("expert_linear", "inner", "down_w", "ids", out="down"),
        node("expert_sum", "down", "shares", out="mixed"),
        node("add", "residual", "mixed"),
    ]
    inputs = {"x": ["tokens", HIDDEN], "seq_len": {"shape": [1], "dtype": "int32"}}
    layer = {"inputs": inputs, "weights": weights, "nodes": nodes, "outputs": ["y"]}
    call = {"call": "layer", "name": "layers", "repeat": depth, "in": ["x", "seq_len"], "out": "y"}
    return spec([call], dims={"tokens": TOKENS}, inputs=inputs, graphs={"layer": layer})


def route(logits, bias=None, *, k, score="softmax", groups=1, kept_groups=1, group_top=1, renormalize=False, scale=1):
    """Its choices come in the order of their ids, which is not the golden's."""
    scores = logits.float().softmax(-1) if score == "softmax" else logits.float().sigmoid()
    merit = scores if bias is None else scores + bias
    totals = merit.unflatten(1, (groups, -1)).topk(group_top).values.sum(-1)
    lost = torch.ones_like(totals).scatter(1, totals.topk(kept_groups).indices, 0).bool()
    ids = merit.masked_fill(lost.repeat_interleave(merit.shape[1] // groups, 1), -torch.inf).topk(k).indices
    ids = ids.sort().values
    weights = scores.gather(1, ids)
    return (scale * (weights / weights.sum(1, keepdim=True) if renormalize else weights)).to(logits.dtype), ids


def linear(x, weight):
    return (x.float() @ weight.float().T).to(x.dtype)


def expert_linear(x, weight, ids):
    rows = x if x.ndim == 3 else x[:, None].expand(-1, ids.shape[1], -1)
    return torch.einsum("tjk,tjnk->tjn", rows.float(), weight.float()[ids]).to(x.dtype)


def expert_sum(y, weights):
    """Each term and each running total is rounded, as in transformers."""
    return sum((y * weights[..., None]).unbind(1))


def rms_norm(x, gain):
    return (x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype) * gain


def ported(router, inputs, weights, faults):
    """Every tensor by name. `faults` holds the kernels that replace those of some nodes."""
    tensors, x = {}, inputs["x"]
    for layer in range(DEPTH):
        prefix = f"layers.{layer}."
        own = {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}

        def step(name, kernel, *operands, prefix=prefix, **attributes):
            tensors[prefix + name] = faults.get(prefix + name, kernel)(*operands, **attributes)
            return tensors[prefix + name]

        q, k, v = step("qkv", linear, step("attention_in", rms_norm, x, own["gain"]), own["qkv_w"]).float().chunk(3, 1)
        attended = F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0].to(x.dtype)
        residual = step("residual", torch.add, x, attended)
        normed = step("normed", rms_norm, residual, own["mlp_gain"])
        logits = step("logits", linear, normed.to(own["router_w"].dtype), own["router_w"])
        scores, ids = step("route", route, logits, own.get("bias"), **ROUTERS[router])
        tensors[prefix + "scores"], tensors[prefix + "ids"] = tensors.pop(prefix + "route")
        gate, up = step("gate_up", expert_linear, normed, own["gate_up_w"], ids).chunk(2, -1)
        down = step("down", expert_linear, step("inner", torch.mul, F.silu(gate), up), own["down_w"], ids)
        x = step("y", torch.add, residual, step("mixed", expert_sum, down, scores.to(x.dtype)))
    tensors["y"] = tensors.pop(prefix + "y")
    return tensors


@cache
def loaded(router, dtype):
    return graphc.load(moe_spec(router), dtype=dtype)


def judged(router, dtype, faults=None, keep=lambda name: True, seed=0):
    """The verdict on the port's tensors that `keep` picks, and all of its tensors."""
    graph = loaded(router, dtype)
    inputs, weights = sampled(graph, seed)
    tensors = ported(router, inputs, weights, faults or {})
    kept = {name: tensor for name, tensor in tensors.items() if name == "y" or keep(name)}
    return graphc.verify(graph, inputs=inputs, weights=weights, against=kept).to_dict()["results"][0], tensors
