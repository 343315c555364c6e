# Indexing by a scalar gives a view, so the next call changed the last one's output.
graphc: 1
description: '{"target": "torch"}'
inputs: {x: [3, 2], index: {shape: [], dtype: int64}}
state: {s: [3, 2]}
nodes:
  - {op: add, in: [s, x], out: s}
  - {op: gather, in: [s, index], out: y}
outputs: [y]
