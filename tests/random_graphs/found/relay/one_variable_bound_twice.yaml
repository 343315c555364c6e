# TVM bound one variable to two values in the floor divisions of an index, and then refused its own code.
graphc: 1
description: '{"target": "relay"}'
dtype: bfloat16
inputs: {x: [3, 3, 6, 8]}
weights: {w: [3, 3, 5, 5]}
nodes:
  - {op: conv_transpose2d, in: [x, w], out: wide, padding: [2, 1], dilation: 2}
  - {op: slice, in: wide, out: y, axis: 3, start: 9, step: -1}
outputs: [y]
