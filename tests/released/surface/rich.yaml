# The stored surfaces were recorded with this spec. Never change it.
# It fills every list of a manifest and of a report: guards, checks, shardings, state, and advice on float16.
graphc: 1
name: rich
dtype: float16
dims: {tokens: 3, others: 3}
inputs:
  ids: {shape: [tokens], dtype: int64}
  x: [others, 16]
weights:
  table: [8, 16]
  gain: [16]
  w: {shape: [32, 16], shard: 0}
state: {total: [16]}
nodes:
  - {op: gather, in: [table, ids], out: rows}
  - {op: rms_norm, in: [rows, gain], out: normed}
  - {op: linear, in: [normed, w], out: wide}
  - {op: mul, in: [wide, 12000], out: scores}
  - {op: slice, in: x, out: head, axis: 0, stop: 2}
  - {op: reshape, in: head, out: flat, shape: [32]}
  - {op: add, in: [total, gain], out: total}
outputs: [scores, flat]
