# XLA has no int8 Cumsum.
graphc: 1
description: '{"target": "tensorflow", "xla": true}'
inputs: {x: {shape: [2, 3], dtype: int8}}
nodes:
  - {op: cumsum, in: x, out: y}
outputs: [y]
