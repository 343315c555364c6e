# The stored surfaces were recorded with this spec. Never change it.
graphc: 1
name: plain
dims: {batch: 2}
inputs: {x: [batch, 4]}
weights: {w: {shape: [4, 4], shard: 0}}
nodes:
  - {op: linear, in: [x, w], out: y}
outputs: [y]
