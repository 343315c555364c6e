# The verifier had margins for a cache's written rows only, and a comparison reads every row.
graphc: 1
description: '{"target": "torch"}'
inputs: {x: [3, 1, 4], slots: {shape: [3], dtype: int32}}
state: {keys: [2, 4, 1, 4], values: [2, 4, 1, 4]}
nodes:
  - {op: tanh, in: x, out: k}
  - {op: cache_write, in: [k, k, keys, values, slots], out: [keys, values]}
  - {op: greater, in: [keys, 0], out: y}
outputs: [y]
