# The first round gets a tensor and the later ones get state, so they cannot share a function.
graphc: 1
description: '{"target": "onnx"}'
inputs: {x: [2]}
nodes:
  - {call: block, repeat: 3, in: [x], out: [y]}
outputs: [y]
graphs:
  block:
    inputs: {x: [2]}
    state: {s: [2]}
    nodes:
      - {op: identity, in: x, out: s}
    outputs: [s]
