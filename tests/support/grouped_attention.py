"""One attention layer with fewer key heads than query heads, in each of the ways that specs write it."""

import graphc

from . import spec

WIDTH = 16
"""The size of a head."""


def _projections(form, heads, kv_heads):
    """The weights and the nodes that make `q`, `k` and `v`, each `[n, heads, WIDTH]`."""
    counts = {"q": heads, "k": kv_heads, "v": kv_heads}
    sizes = [count * WIDTH for count in counts.values()]
    to_heads = [{"op": "reshape", "in": f"{x}_flat", "out": x, "shape": ["n", -1, WIDTH]} for x in counts]
    if form in ("separate", "flat norm", "flat rope"):
        weights = {f"{x}_w": {"shape": [size, 8], "shard": 0} for x, size in zip(counts, sizes, strict=True)}
        weights |= {"q_b": sizes[:1], "k_b": sizes[1:2], "v_b": {"shape": sizes[2:], "shard": 0}}
        nodes = [{"op": "linear", "in": ["x", f"{x}_w", f"{x}_b"], "out": f"{x}_flat"} for x in counts]
        if form == "flat norm":
            weights["flat_gain"] = sizes[1:2]
            nodes.append({"op": "rms_norm", "in": ["k_flat", "flat_gain"], "out": "k_mixed"})
            to_heads[1]["in"] = "k_mixed"
        if form == "flat rope":
            nodes.append({"op": "rope", "in": ["q_flat", "k_flat", "cos", "sin"], "out": ["q_turned", "k_turned"]})
            to_heads[0]["in"], to_heads[1]["in"] = "q_turned", "k_turned"
        return weights, nodes + to_heads
    weights = {"w": {"shape": [sum(sizes), 8], "shard": 0, "from": ["wq", "wk", "wv"]}, "bias": [sum(sizes)]}
    nodes = [{"op": "linear", "in": ["x", "w", "bias"], "out": "qkv"}]
    if form == "split":
        nodes.append({"op": "split", "in": "qkv", "out": ["q_flat", "k_flat", "v_flat"], "axis": -1, "sizes": sizes})
        return weights, nodes + to_heads
    if form == "slices":
        for place, x in enumerate(counts):
            span = {"start": sum(sizes[:place]), "stop": sum(sizes[: place + 1])}
            nodes.append({"op": "slice", "in": "qkv", "out": f"{x}_flat", "axis": 1, **span})
        return weights, nodes + to_heads
    nodes.append({"op": "reshape", "in": "qkv", "out": "packed", "shape": ["n", -1, WIDTH]})
    return weights, [*nodes, {"op": "split", "in": "packed", "out": [*counts], "axis": 1, "sizes": [*counts.values()]}]


FORMS = ("heads first", "split", "slices", "separate", "flat norm", "flat rope")


def layer(form, heads, kv_heads, *, more=(), weights=None, outputs=("y",), dtype="float64"):
    """`more` are further nodes at the end, and `weights` are theirs."""
    own, nodes = _projections(form, heads, kv_heads)
    own |= {"gain": [WIDTH], "o_w": {"shape": [8, heads * WIDTH], "shard": 1}, **(weights or {})}
    nodes += [
        {"op": "rms_norm", "in": ["k", "gain"], "out": "k_normed"},
        {"op": "mul", "in": ["v", 0.5], "out": "v_scaled"},
        {"op": "rope", "in": ["q", "k_normed", "cos", "sin"], "out": ["q_rotated", "k_rotated"]},
        {"op": "cache_write", "in": ["k_rotated", "v_scaled", "keys", "values", "slots"], "out": ["keys", "values"]},
        {"op": "attention", "in": ["q_rotated", "k_rotated", "v_scaled", "seq_len"], "out": "attended", "causal": True},
        {"op": "flatten", "in": "attended", "out": "merged"},
        {"op": "linear", "in": ["merged", "o_w"], "out": "y"},
        *more,
    ]
    inputs = {"x": ["n", 8], "cos": ["n", WIDTH], "sin": ["n", WIDTH]}
    inputs |= {"slots": {"shape": ["n"], "dtype": "int32"}, "seq_len": {"shape": ["b"], "dtype": "int32"}}
    state = {name: {"shape": [4, 4, kv_heads, WIDTH], "shard": 2} for name in ("keys", "values")}
    return graphc.load(
        spec(nodes, outputs, dtype=dtype, dims={"n": 5, "b": 2}, inputs=inputs, weights=own, state=state)
    )
