# Every way that a sharding is carried, gathered or summed, beyond those of Llama.
graphc: 1
name: zoo
params: {heads: 6, size: 16, width: heads * size}
dims: {batch: 2, tokens: 5}
inputs:
  ids: {shape: [batch, tokens], dtype: int64}
  image: [batch, 4, 6, 6]
  row: [width]
weights:
  table: {shape: [50, width], shard: 1}
  places: {shape: [6, 12, width], shard: 1}
  gain: [width]
  qkv_w: {shape: [width, 3 * width], shard: 1}
  qkv_b: [3 * width]
  o_w: {shape: [width, width], shard: 0}
  o_b: [width]
  up_w: {shape: [36, width], shard: 0}
  down_w: {shape: [width, 24], shard: 1}
  down_b: [width]
  direct_w: {shape: [8, width], shard: -1}
  first_w: {shape: [12, 4, 3, 3], shard: 0}
  first_b: {shape: [12], shard: 0}
  depthwise_w: {shape: [12, 2, 3, 3], shard: 0}
  last_w: {shape: [5, 12, 1, 1], shard: 1}
  last_b: [5]
state:
  total: {shape: [36], shard: 0}
nodes:
  - {op: gather, in: [table, ids], out: embedded}
  - {op: constant, out: picks, value: [-1, 0, 7], dtype: int32}
  - {op: gather, in: [places, picks], out: picked, axis: 1}
  - {op: layer_norm, in: [embedded, gain], out: normed}
  - {op: matmul, in: [normed, qkv_w], out: product}
  - {op: add, in: [product, qkv_b], out: qkv}
  - {op: reshape, in: qkv, out: packed, shape: [batch, tokens, 3, heads, size]}
  - {op: transpose, in: packed, out: stacked, perm: [2, 0, 3, 1, 4]}
  - {op: split, in: stacked, out: [q1, k1, v1]}
  - {op: reshape, in: q1, out: q, shape: [batch, heads, tokens, size]}
  - {op: reshape, in: k1, out: k, shape: [batch, heads, tokens, size]}
  - {op: reshape, in: v1, out: v, shape: [batch, heads, tokens, size]}
  - {op: sdpa, in: [q, k, v], out: attended, causal: true}
  - {op: transpose, in: k, out: k_t, perm: [0, 1, 3, 2]}
  - {op: matmul, in: [q, k_t], out: scores}
  - {op: softmax, in: scores, out: shares}
  - {op: matmul, in: [shares, v], out: by_hand}
  - {op: add, in: [attended, by_hand], out: both}
  - {op: transpose, in: both, out: by_token, perm: [0, 2, 1, 3]}
  - {op: flatten, in: by_token, out: merged, start_axis: 2}
  - {op: matmul, in: [merged, o_w], out: projected}
  - {op: add, in: [projected, o_b], out: biased}
  - {op: add, in: [embedded, biased], out: residual}
  - {op: linear, in: [residual, up_w], out: up}
  - {op: slice, in: up, out: head, axis: 2, stop: 12}
  - {op: slice, in: up, out: tail, axis: 2, start: 24}
  - {op: slice, in: up, out: uneven, axis: 2, stop: 7}
  - {op: concat, in: [tail, head], out: swapped, axis: 2}
  - {op: gelu, in: swapped, out: activated}
  - {op: linear, in: [activated, down_w, down_b], out: y}
  - {op: mean, in: up, out: typical, axes: [0, 1]}
  - {op: add, in: [total, typical], out: total}
  - {op: linear, in: [row, direct_w], out: direct}
  - {op: conv2d, in: [image, first_w, first_b], out: features, padding: 1}
  - {op: conv2d, in: [features, depthwise_w], out: filtered, groups: 6}
  - {op: max_pool2d, in: filtered, out: pooled, kernel: 2}
  - {op: conv2d, in: [pooled, last_w, last_b], out: classes}
  - {op: transpose, in: pooled, out: channels_last, perm: [0, 2, 3, 1]}
  - {op: flatten, in: channels_last, out: flat}
outputs: [y, picked, uneven, direct, classes, flat, total, up_w]
