# A false alarm: the yardstick took a float64 quotient that rounds to a whole number for an exact one.
graphc: 1
description: '{"target": "onnx"}'
dtype: float64
inputs: {x: {shape: [3], init: {values: [17, 100, -50]}}}
nodes:
  - {op: div, in: [x, -1.7], out: y, rounding: floor}
outputs: [y]
