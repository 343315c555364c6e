# F.pad takes its value as a float64.
graphc: 1
description: '{"target": "torch"}'
inputs: {x: {shape: [3], dtype: int64}}
nodes:
  - {op: pad, in: x, out: y, pads: [[1, 1]], value: 2 ** 63 - 1}
outputs: [y]
