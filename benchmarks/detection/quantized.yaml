# The quantised ops, in layers that decode one token over an int8 cache.
graphc: 1
name: quantized
params: {width: 128, heads: 4, size: 32, inner: 256, experts: 4}
dims: {batch: 6, max_blocks: 3}
inputs:
  hidden: [batch, width]
  block_tables: {shape: [batch, max_blocks], dtype: int32}
  context_lens: {shape: [batch], dtype: int32}
graphs:
  block:
    inputs:
      x: [batch, width]
      block_tables: {shape: [batch, max_blocks], dtype: int32}
      context_lens: {shape: [batch], dtype: int32}
    weights:
      gain: [width]
      shift: [width]
      in_scale: {shape: [1], dtype: float32}
      in_offset: {shape: [1], dtype: int8}
      q_w: {shape: [width, width], dtype: int8}
      q_scale: {shape: [width], dtype: float32}
      q_bias: {shape: [width], dtype: int32}
      kv_scales: {shape: [2, heads, size], dtype: float32}
      kv_zeros: {shape: [2, heads, size], dtype: int8}
      o_w: {shape: [width, width], dtype: int8}
      o_scale: {shape: [width], dtype: float32}
      o_bias: [width]
      post_gain: [width]
      up_w: {shape: [inner, width // 2], dtype: int8}
      up_scale: {shape: [inner, 4], dtype: float32}
      up_zero: {shape: [inner, 4], dtype: int8}
      router_w: [experts, width]
      down_w: {shape: [experts, width, inner], dtype: int8}
      down_scale: {shape: [experts, width, 1], dtype: float32}
      down_zero: {shape: [experts, width, 1], dtype: int8}
    state:
      keys: {shape: [24, 16, heads, size], dtype: int8}
      values: {shape: [24, 16, heads, size], dtype: int8}
    nodes:
      - {op: rms_norm, in: [x, gain], out: normed}
      - {op: add, in: [normed, shift], out: smoothed}
      - {op: quantize, in: [smoothed, in_scale, in_offset], out: codes}
      - {op: static_linear, in: [codes, q_w, q_scale, q_bias], out: projected}
      - {op: reshape, in: projected, out: q, shape: [batch, heads, size]}
      - {op: int8_attention, in: [q, keys, values, block_tables, context_lens, kv_scales, kv_zeros], out: attended}
      - {op: flatten, in: attended, out: merged, start_axis: 1}
      - {op: quantize_per_token, name: by_token, in: merged, out: [token_codes, token_scale]}
      - {op: dynamic_linear, in: [token_codes, token_scale, o_w, o_scale, o_bias], out: attention_out}
      - {op: add, in: [x, attention_out], out: residual}
      - {op: rms_norm, in: [residual, post_gain], out: mlp_in}
      - {op: weight_only_linear, in: [mlp_in, up_w, up_scale, up_zero], out: up, bits: 4}
      - {op: silu, in: up, out: activated}
      - {op: linear, in: [mlp_in, router_w], out: scores}
      - {op: route, name: route, in: scores, out: [shares, ids], k: 2}
      - {op: expert_weight_only_linear, in: [activated, down_w, down_scale, down_zero, ids], out: down}
      - {op: expert_sum, in: [down, shares], out: mlp_out}
      - {op: add, in: [residual, mlp_out], out: y}
    outputs: [y]
nodes:
  - {call: block, name: layers, repeat: 4, in: [hidden, block_tables, context_lens], out: decoded}
outputs: [decoded]
