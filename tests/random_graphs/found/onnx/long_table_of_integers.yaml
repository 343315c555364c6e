# Shape inference looked for the values of a large weight, which are added after it.
graphc: 1
description: '{"target": "onnx"}'
inputs: {ids: {shape: [3], dtype: int64}}
weights: {table: {shape: [200], dtype: int64}}
nodes:
  - {op: gather, in: [table, ids], out: y}
outputs: [y]
