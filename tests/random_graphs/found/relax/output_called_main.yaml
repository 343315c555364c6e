# The variable took the name of the module's function.
graphc: 1
description: '{"target": "relax"}'
inputs: {x: [2]}
nodes:
  - {op: neg, in: x, out: main}
outputs: [main]
