# Only the named blocks of the state were copied to TensorFlow, although the result holds every block.
graphc: 1
dtype: float32
inputs:
  k: {shape: [2, 1, 6], dtype: float32}
  slots: {shape: [2], dtype: int32}
state:
  keys: {shape: [6, 16, 1, 6], dtype: float32}
  values: {shape: [6, 16, 1, 6], dtype: float32}
nodes:
  - {op: cache_write, in: [k, k, keys, values, slots], out: [new_keys, new_values]}
outputs: [new_keys, new_values]
description: '{"target": "tensorflow"}'
