# TensorFlow's kernels broadcast over five axes at most.
graphc: 1
description: '{"target": "tensorflow"}'
dims: {n: 2}
inputs: {a: [n, 1, 2, 1, 2, 1], b: [3, 1, 2, 1, 3]}
nodes:
  - {op: less, in: [a, b], out: smaller}
  - {op: where, in: [smaller, a, b], out: y}
  - {op: expand, in: b, out: z, shape: [2, n, 3, 2, 2, 2, 3]}
outputs: [y, z]
