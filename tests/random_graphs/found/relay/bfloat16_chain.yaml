# Each rounding reads its operand three times, and fused into one formula these took minutes to compile.
graphc: 1
description: '{"target": "relay"}'
dtype: bfloat16
inputs: {x: [4]}
nodes:
  - {call: step, repeat: 10, in: [x], out: [y]}
outputs: [y]
graphs:
  step:
    inputs: {x: [4]}
    nodes:
      - {op: add, in: [x, 0.3], out: y}
    outputs: [y]
