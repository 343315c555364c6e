# onnxruntime's ReduceSum adds int64 in float64.
graphc: 1
description: '{"target": "onnx"}'
dims: {n: 3}
inputs: {x: {shape: [n, 2, 3], dtype: int64, init: {integers: [2 ** 54, 2 ** 55]}}}
nodes:
  - {op: sum, in: x, out: y, axes: [0, 2]}
outputs: [y]
