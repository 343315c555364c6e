# A session's callable refuses to fetch a tensor that it is fed.
graphc: 1
description: '{"target": "tensorflow"}'
inputs: {x: [2]}
nodes:
  - {op: neg, in: x, out: y}
outputs: [y, x]
