# onnxruntime's Pow takes int64 through float64.
graphc: 1
description: '{"target": "onnx"}'
inputs:
  x: {shape: [5], dtype: int64, init: {values: [3, -3, -1, 0, 1]}}
  exponents: {shape: [5], dtype: int64, init: {values: [37, 35, 1001, 0, 64]}}
nodes:
  - {op: pow, in: [x, exponents], out: y}
  - {op: pow, in: [x, 37], out: z}
outputs: [y, z]
