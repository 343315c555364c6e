# oneDNN's fused depthwise convolution loses explicit padding, and the process aborts.
graphc: 1
description: '{"target": "tensorflow"}'
inputs: {x: [1, 4, 5, 5]}
weights: {w: [8, 1, 3, 3], b: [8]}
nodes:
  - {op: conv2d, in: [x, w, b], out: y, groups: 4, padding: 2}
outputs: [y]
