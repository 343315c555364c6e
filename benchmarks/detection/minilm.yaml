# sentence-transformers/all-MiniLM-L6-v2, a BERT encoder, over a padded batch.
graphc: 1
name: minilm
params: {width: 384, heads: 12, inner: 1536, eps: 1e-12}
dims: {batch: 2, tokens: 16}
inputs:
  input_ids: {shape: [batch, tokens], dtype: int64}
  position_ids: {shape: [1, tokens], dtype: int64}
  token_type_ids: {shape: [batch, tokens], dtype: int64}
  mask: {shape: [batch, 1, 1, tokens], dtype: bool}
weights:
  words: {shape: [30522, width], from: embeddings.word_embeddings.weight}
  types: {shape: [2, width], from: embeddings.token_type_embeddings.weight}
  positions: {shape: [512, width], from: embeddings.position_embeddings.weight}
  gain: {shape: [width], from: embeddings.LayerNorm.weight}
  shift: {shape: [width], from: embeddings.LayerNorm.bias}
graphs:
  block:
    params: {i: 0}
    inputs:
      x: [batch, tokens, width]
      mask: {shape: [batch, 1, 1, tokens], dtype: bool}
    weights:
      qkv_w:
        shape: [3 * width, width]
        from: ["encoder.layer.{i}.attention.self.query.weight", "encoder.layer.{i}.attention.self.key.weight",
               "encoder.layer.{i}.attention.self.value.weight"]
      qkv_b:
        shape: [3 * width]
        from: ["encoder.layer.{i}.attention.self.query.bias", "encoder.layer.{i}.attention.self.key.bias",
               "encoder.layer.{i}.attention.self.value.bias"]
      o_w: {shape: [width, width], from: "encoder.layer.{i}.attention.output.dense.weight"}
      o_b: {shape: [width], from: "encoder.layer.{i}.attention.output.dense.bias"}
      first_gain: {shape: [width], from: "encoder.layer.{i}.attention.output.LayerNorm.weight"}
      first_shift: {shape: [width], from: "encoder.layer.{i}.attention.output.LayerNorm.bias"}
      up_w: {shape: [inner, width], from: "encoder.layer.{i}.intermediate.dense.weight"}
      up_b: {shape: [inner], from: "encoder.layer.{i}.intermediate.dense.bias"}
      down_w: {shape: [width, inner], from: "encoder.layer.{i}.output.dense.weight"}
      down_b: {shape: [width], from: "encoder.layer.{i}.output.dense.bias"}
      last_gain: {shape: [width], from: "encoder.layer.{i}.output.LayerNorm.weight"}
      last_shift: {shape: [width], from: "encoder.layer.{i}.output.LayerNorm.bias"}
    nodes:
      - {op: linear, in: [x, qkv_w, qkv_b], out: qkv}
      - {op: reshape, in: qkv, out: by_head, shape: [batch, tokens, 3 * heads, -1]}
      - {op: transpose, in: by_head, out: head_first, perm: [0, 2, 1, 3]}
      - {op: split, name: parts, in: head_first, out: [q, k, v], axis: 1}
      - {op: sdpa, in: [q, k, v, mask], out: attended}
      - {op: transpose, in: attended, out: token_first, perm: [0, 2, 1, 3]}
      - {op: flatten, in: token_first, out: merged, start_axis: 2}
      - {op: linear, in: [merged, o_w, o_b], out: attention_out}
      - {op: add, in: [x, attention_out], out: residual}
      - {op: layer_norm, in: [residual, first_gain, first_shift], out: mlp_in, eps: eps}
      - {op: linear, in: [mlp_in, up_w, up_b], out: up}
      - {op: gelu, in: up, out: activated}
      - {op: linear, in: [activated, down_w, down_b], out: mlp_out}
      - {op: add, in: [mlp_in, mlp_out], out: summed}
      - {op: layer_norm, in: [summed, last_gain, last_shift], out: y, eps: eps}
    outputs: [y]
nodes:
  - {op: gather, in: [words, input_ids], out: of_words}
  - {op: gather, in: [types, token_type_ids], out: of_types}
  - {op: gather, in: [positions, position_ids], out: of_positions}
  - {op: add, in: [of_words, of_types], out: typed}
  - {op: add, in: [typed, of_positions], out: placed}
  - {op: layer_norm, in: [placed, gain, shift], out: embedded, eps: eps}
  - {call: block, name: layers, repeat: 6, in: [embedded, mask], out: encoded}
outputs: [encoded]
