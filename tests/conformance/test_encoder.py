"""A sentence encoder as importers write one: its mask is made from integers, and it is pooled and normalised."""

import pytest
import torch
import yaml
from support import assert_verified, case, sampled

import graphc
from graphc.compiler.targets import NAMES

ENCODER = yaml.safe_load("""
graphc: 1
name: encoder
dims: {batch: 3, seq: 9}
inputs:
  ids: {shape: [batch, seq], dtype: int64}
  attention_mask: {shape: [batch, seq], dtype: int64}
weights: {words: [50, 32], places: [40, 32], gain: [32], shift: [32], qkv: [96, 32], dense: [32, 32], bias: [32]}
nodes:
  - {op: cast, in: ids, to: int32, out: narrow_ids}
  - {op: gather, in: [words, narrow_ids], out: word}
  - {op: slice, in: places, stop: seq, out: place}
  - {op: add, in: [word, place], out: embedded}
  - {op: layer_norm, in: [embedded, gain, shift], eps: 1.0e-12, out: x}
  - {op: cast, in: attention_mask, to: bool, out: present}
  - {op: reshape, in: present, shape: [batch, 1, 1, seq], out: keys}
  - {op: expand, in: keys, shape: [batch, 1, seq, seq], out: square}
  - {op: arange, stop: seq, out: positions}
  - {op: reshape, in: positions, shape: [seq, 1], out: queries}
  - {op: greater_equal, in: [queries, 0], out: every_query}
  - {op: logical_and, in: [square, every_query], out: mask}
  - {op: linear, in: [x, qkv], out: packed}
  - {op: reshape, in: packed, shape: [batch, seq, 6, 16], out: by_head}
  - {op: transpose, in: by_head, perm: [0, 2, 1, 3], out: heads}
  - {op: split, in: heads, axis: 1, out: [q, k, v]}
  - {op: sdpa, in: [q, k, v, mask], out: once}
  - {op: sdpa, in: [once, k, v, keys], out: twice}
  - {op: transpose, in: twice, perm: [0, 2, 1, 3], out: by_token}
  - {op: reshape, in: by_token, shape: [batch, seq, 32], out: attended}
  - {op: linear, in: [attended, dense, bias], out: projected}
  - {op: gelu, in: projected, out: hidden}
  - {op: constant, value: 0, dtype: int64, out: zero}
  - {op: gather, in: [hidden, zero], axis: 1, out: first}
  - {op: tanh, in: first, out: pooler}
  - {op: reshape, in: attention_mask, shape: [batch, seq, 1], out: column}
  - {op: expand, in: column, shape: [batch, seq, 32], out: wide}
  - {op: cast, in: wide, to: default, out: counted}
  - {op: mul, in: [hidden, counted], out: kept}
  - {op: sum, in: kept, axes: 1, out: total}
  - {op: sum, in: counted, axes: 1, out: count}
  - {op: clip, in: count, min: 1.0e-9, out: divisor}
  - {op: div, in: [total, divisor], out: mean}
  - {op: mul, in: [mean, mean], out: squares}
  - {op: sum, in: squares, axes: 1, keepdims: true, out: square_norm}
  - {op: sqrt, in: square_norm, out: norm}
  - {op: clip, in: norm, min: 1.0e-12, out: length}
  - {op: div, in: [mean, length], out: embedding}
outputs: [embedding, pooler]
""")


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        case(target, dtype, slow=(target, dtype) != ("atb", "float16"))
        for target in NAMES
        for dtype in ("float16", "bfloat16")
    ],
)
def test_it_verifies(verify_on, target, dtype):
    assert_verified(verify_on(target, graphc.load(ENCODER, dtype=dtype)))


def test_its_sample_mask_pads_each_row_at_the_end():
    inputs = sampled(graphc.load(ENCODER))[0]
    mask = inputs["attention_mask"]
    assert torch.equal(mask, (torch.arange(9) < mask.sum(1, keepdim=True)).long())
    assert mask[:, 0].all() and not mask.all()
    assert inputs["ids"].min() >= 0 and 1 < inputs["ids"].max() < 50


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_atbs_square_root_of_every_half(dtype):
    x = torch.arange(2**15, dtype=torch.int16).view(getattr(torch, dtype))
    nodes = [{"op": "sqrt", "in": "x", "out": "y"}]
    graph = graphc.load({"graphc": 1, "inputs": {"x": [2**15]}, "nodes": nodes, "outputs": ["y"]}, dtype=dtype)
    actual, expected = graphc.compile(graph, "atb")({"x": x})["y"], x.double().sqrt()
    torch.testing.assert_close(actual.double(), expected, rtol=0.52 * torch.finfo(x.dtype).eps, atol=0, equal_nan=True)
