# Taking the remainder off before dividing overflowed.
graphc: 1
description: '{"target": "onnx"}'
inputs: {x: {shape: [3], dtype: int8, init: {values: [-128, -127, 127]}}}
nodes:
  - {op: div, in: [x, 3], out: y, rounding: floor}
  - {op: div, in: [x, -100], out: z, rounding: floor}
outputs: [y, z]
