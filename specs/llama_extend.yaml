# Llama over more tokens of each sequence, packed end to end. They also attend to the earlier tokens in the caches.
graphc: 1
name: llama_extend
dtype: float16
params:   # those of HuggingFaceTB/SmolLM2-135M-Instruct
  depth: 30
  hidden: 576
  heads: 9
  kv_heads: 3
  head_dim: hidden // heads
  intermediate: 1536
  vocab: 49152
  eps: 1e-5
  rope_theta: 100000
  rope_scaling: {text: none}   # or linear, llama3 or yarn; parts/rope_rows.yaml explains the next five
  rope_factor: 1
  rope_trained_positions: max_positions
  rope_slow_turns: 1
  rope_fast_turns: 4
  rope_gain: 1
  max_positions: 8192
  window: inf       # a token attends to this many tokens, itself included
  full_layers: 0    # the first layers have no window
  tied: true        # the head shares the embedding table
  qkv_bias: false
  o_bias: false
  mlp_bias: false
  qk_norm: false    # each head of q and k is normed before the rope
  blocks: 128       # each layer's cache holds blocks * block_size tokens
  block_size: 16
  last_logits: false   # logits only for the last token of each sequence
dims: {tokens: 12, batch: 3, max_blocks: 4}
inputs:
  input_ids: {shape: [tokens], dtype: int64}
  position_ids: {shape: [tokens], dtype: int64}
  slots: {shape: [tokens], dtype: int32}   # the cache row of each token: block * block_size + offset
  seq_len: {shape: [batch], dtype: int32}   # the new tokens of each sequence
  block_tables: {shape: [batch, max_blocks], dtype: int32}
  context_lens: {shape: [batch], dtype: int32}   # the new tokens included
weights:
  embed: {shape: [vocab, hidden], shard: 0, from: model.embed_tokens.weight}
  final_norm: {shape: [hidden], from: model.norm.weight}
  lm_head: {shape: [vocab, hidden], shard: 0, from: lm_head.weight, when: not tied}
nodes:
  - {op: gather, in: [embed, input_ids], out: embedded}
  - call: parts/rope_rows.yaml
    name: rope
    params: {head_dim: head_dim, theta: rope_theta, max_positions: max_positions,
             scaling: rope_scaling, factor: rope_factor, trained_positions: rope_trained_positions,
             slow_turns: rope_slow_turns, fast_turns: rope_fast_turns, gain: rope_gain}
    in: position_ids
    out: [cos, sin]
  - call: parts/llama_block.yaml
    name: layers
    repeat: depth
    params: {extend: true, hidden: hidden, heads: heads, kv_heads: kv_heads, head_dim: head_dim,
             intermediate: intermediate, eps: eps, qkv_bias: qkv_bias, o_bias: o_bias, mlp_bias: mlp_bias,
             qk_norm: qk_norm, window: window, full_layers: full_layers, blocks: blocks, block_size: block_size}
    in: [embedded, cos, sin, slots, seq_len, block_tables, context_lens]
    out: decoded
  - {op: cumsum, in: seq_len, out: ends, when: last_logits}
  - {op: sub, in: [ends, 1], out: last_tokens, when: last_logits}
  - {op: gather, in: [decoded, last_tokens], out: last_decoded, when: last_logits}
  - {op: rms_norm, in: [last_decoded, final_norm], out: normed, eps: eps, when: last_logits}
  - {op: rms_norm, in: [decoded, final_norm], out: normed, eps: eps, when: not last_logits}
  - {op: linear, in: [normed, embed], out: logits, when: tied}
  - {op: linear, in: [normed, lm_head], out: logits, when: not tied}
outputs: [logits]
