# It was decomposed after the pass that flattens a linear for Gemm.
graphc: 1
description: '{"target": "onnx"}'
dtype: float64
inputs: {x: [3, 2, 8]}
weights: {w: {shape: [4, 8], dtype: int8}, scale: [4, 2], zero: {shape: [4, 2], dtype: int8}}
nodes:
  - {op: weight_only_linear, in: [x, w, scale, zero], out: y}
outputs: [y]
