# A rule with nothing to do gave the state itself, and the write that followed changed the output.
graphc: 1
description: '{"target": "atb"}'
dtype: float16
inputs: {x: [2, 16]}
state: {s: [2, 16]}
nodes:
  - {op: reshape, in: s, out: flat, shape: [32]}
  - {op: concat, in: [flat], out: y}
  - {op: pad, in: s, out: z, pads: [[0, 0], [0, 0]]}
  - {op: add, in: [s, x], out: s}
outputs: [y, z]
