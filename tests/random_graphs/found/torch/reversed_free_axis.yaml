# The rule used a dim that no attribute mentions, and so none had been worked out.
graphc: 1
description: '{"target": "torch"}'
dims: {n: 2}
inputs: {x: [n, 2]}
nodes:
  - {op: slice, in: x, out: y, start: 0, step: -1}
outputs: [y]
