# Folding gave a part of a nested decomposition the name of its own operand.
graphc: 1
name: random
dtype: bfloat16
inputs:
  x0: {shape: [1], dtype: bfloat16}
  x1: {shape: [], dtype: int32}
nodes:
  - {call: block0_, in: [x0], out: [t2]}
outputs: [t2]
graphs:
  block0_:
    params: {gain: 2}
    inputs:
      x0: {shape: [1], dtype: bfloat16}
    nodes:
      - {op: arange, start: 0.5, stop: 3.5, step: 1, dtype: bfloat16, in: [], out: [t6]}
      - {op: constant, value: [7, 0.1, 1], dtype: bfloat16, in: [], out: [t9]}
      - {op: rms_norm, plus_one: true, in: [t6, t9], out: [t10]}
    outputs: [t10]
description: '{"target": "atb"}'
