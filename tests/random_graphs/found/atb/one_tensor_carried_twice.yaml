# The first round had fewer inputs than outputs, so it got an internal tensor twice, which ATB releases too early.
graphc: 1
dtype: float16
inputs:
  x: {shape: [16], dtype: float16}
nodes:
  - {call: outer, in: [x], out: [y]}
outputs: [y]
graphs:
  inner:
    inputs:
      a: {shape: [16], dtype: float16}
      b: {shape: [16], dtype: float16}
    nodes:
      - {op: sin, in: [b], out: [wave]}
      - {op: add, in: [a, wave], out: [next_a]}
      - {op: cos, in: [next_a], out: [next_b]}
    outputs: [next_a, next_b]
  outer:
    inputs:
      x: {shape: [16], dtype: float16}
    nodes:
      - {op: tanh, in: [x], out: [t]}
      - {call: inner, repeat: 2, in: [t, t], out: [a, b]}
      - {op: mul, in: [a, b], out: [y]}
    outputs: [y]
description: '{"target": "atb"}'
