# One Llama layer with its own paged cache, for prefill, extend or decode.
graphc: 1
name: llama_block
params:
  decode: false
  extend: false
  i: 0
  hidden: 576
  heads: 9
  kv_heads: 3
  head_dim: 64
  intermediate: 1536
  eps: 1e-5
  qkv_bias: false
  o_bias: false
  mlp_bias: false
  qk_norm: false
  window: inf
  full_layers: 0
  blocks: 128
  block_size: 16
  q_width: heads * head_dim
  kv_width: kv_heads * head_dim
  reach: inf if i < full_layers else window
dims: {tokens: 16, batch: 2, max_blocks: 4}
inputs:
  x: [tokens, hidden]
  cos: {shape: [tokens, head_dim], dtype: float32}
  sin: {shape: [tokens, head_dim], dtype: float32}
  slots: {shape: [tokens], dtype: int32}
  seq_len: {shape: [batch], dtype: int32, when: not decode}
  block_tables: {shape: [batch, max_blocks], dtype: int32, when: decode or extend}
  context_lens: {shape: [batch], dtype: int32, when: decode or extend}
weights:
  input_norm: {shape: [hidden], from: "model.layers.{i}.input_layernorm.weight"}
  qkv_w:
    shape: [q_width + 2 * kv_width, hidden]
    shard: 0
    from: ["model.layers.{i}.self_attn.q_proj.weight", "model.layers.{i}.self_attn.k_proj.weight",
           "model.layers.{i}.self_attn.v_proj.weight"]
  qkv_b:
    when: qkv_bias
    shape: [q_width + 2 * kv_width]
    shard: 0
    from: ["model.layers.{i}.self_attn.q_proj.bias", "model.layers.{i}.self_attn.k_proj.bias",
           "model.layers.{i}.self_attn.v_proj.bias"]
  q_norm: {shape: [head_dim], from: "model.layers.{i}.self_attn.q_norm.weight", when: qk_norm}
  k_norm: {shape: [head_dim], from: "model.layers.{i}.self_attn.k_norm.weight", when: qk_norm}
  o_w: {shape: [hidden, q_width], shard: 1, from: "model.layers.{i}.self_attn.o_proj.weight"}
  o_b: {shape: [hidden], from: "model.layers.{i}.self_attn.o_proj.bias", when: o_bias}
  post_norm: {shape: [hidden], from: "model.layers.{i}.post_attention_layernorm.weight"}
  gate_up_w:
    shape: [2 * intermediate, hidden]
    shard: 0
    from: ["model.layers.{i}.mlp.gate_proj.weight", "model.layers.{i}.mlp.up_proj.weight"]
  gate_up_b:
    when: mlp_bias
    shape: [2 * intermediate]
    shard: 0
    from: ["model.layers.{i}.mlp.gate_proj.bias", "model.layers.{i}.mlp.up_proj.bias"]
  down_w: {shape: [hidden, intermediate], shard: 1, from: "model.layers.{i}.mlp.down_proj.weight"}
  down_b: {shape: [hidden], from: "model.layers.{i}.mlp.down_proj.bias", when: mlp_bias}
state:
  k_cache: {shape: [blocks, block_size, kv_heads, head_dim], shard: 2}
  v_cache: {shape: [blocks, block_size, kv_heads, head_dim], shard: 2}
nodes:
  - {op: rms_norm, in: [x, input_norm], out: attention_in, eps: eps}
  - {op: linear, in: [attention_in, qkv_w, qkv_b], out: qkv}
  - {op: reshape, in: qkv, out: qkv_heads, shape: [tokens, -1, head_dim]}
  - {op: split, name: qkv_split, in: qkv_heads, out: [q, k, v], axis: 1, sizes: [heads, kv_heads, kv_heads]}
  - {op: rope, name: rope, in: [q, k, cos, sin], out: [q_rotated, k_rotated], when: not qk_norm}
  - {op: rms_norm, in: [q, q_norm], out: q_normed, eps: eps, when: qk_norm}
  - {op: rms_norm, in: [k, k_norm], out: k_normed, eps: eps, when: qk_norm}
  - {op: rope, name: rope, in: [q_normed, k_normed, cos, sin], out: [q_rotated, k_rotated], when: qk_norm}
  - {op: cache_write, in: [k_rotated, v, k_cache, v_cache, slots], out: [k_cache, v_cache]}
  - {op: attention, in: [q_rotated, k_rotated, v, seq_len], out: attended, causal: true, window: reach,
     when: not (decode or extend)}
  - {op: extend_attention, in: [q_rotated, k_cache, v_cache, block_tables, context_lens, seq_len], out: attended,
     window: reach, when: extend}
  - {op: paged_attention, in: [q_rotated, k_cache, v_cache, block_tables, context_lens], out: attended, window: reach,
     when: decode}
  - {op: flatten, in: attended, out: merged}
  - {op: linear, in: [merged, o_w, o_b], out: attention_out}
  - {op: add, in: [x, attention_out], out: residual}
  - {op: rms_norm, in: [residual, post_norm], out: mlp_in, eps: eps}
  - {op: linear, in: [mlp_in, gate_up_w, gate_up_b], out: gate_up}
  - {op: split, name: gate_up_split, in: gate_up, out: [gate, up], axis: 1}
  - {op: silu, in: gate, out: activated}
  - {op: mul, in: [activated, up], out: gated}
  - {op: linear, in: [gated, down_w, down_b], out: mlp_out}
  - {op: add, in: [residual, mlp_out], out: y}
outputs: [y]
