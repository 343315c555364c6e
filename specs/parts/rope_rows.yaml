# The rope rows of each token. All but the two gathers is folded into constant tables at build time.
graphc: 1
name: rope_rows
params:
  head_dim: 64
  theta: 10000
  max_positions: 2048
  # Scaling slows a frequency by `factor`. With linear, that is every one. With llama3 and yarn, it is those that make
  # fewer than slow_turns in the trained positions; those with more than fast_turns are kept, and the rest are blended.
  scaling: {text: none}
  factor: 1
  trained_positions: max_positions
  slow_turns: 1
  fast_turns: 4
  gain: 1   # on cos and sin
  blended: scaling == 'llama3' or scaling == 'yarn'
  turns: trained_positions / 6.283185307179586   # of the frequency 1
  # yarn blends by the index of a frequency, and llama3 by its turns.
  slow_end: min(ceil(head_dim * log(turns / slow_turns, theta) / 2), head_dim - 1) if scaling == 'yarn' else slow_turns
  ramp_end: max(floor(head_dim * log(turns / fast_turns, theta) / 2), 0) if scaling == 'yarn' else fast_turns
  ramp_start: slow_end + 0.001 if slow_end == ramp_end else slow_end   # a ramp of no width is a step
dims: {tokens: 16}
inputs:
  position_ids: {shape: [tokens], dtype: int64}
nodes:
  - {op: arange, out: even, stop: head_dim, step: 2, dtype: float32}
  - {op: div, in: [even, head_dim], out: exponents}
  - {op: pow, in: [theta, exponents], out: periods}
  - {op: div, in: [1, periods], out: frequencies}
  - {op: mul, in: [frequencies, turns], out: measure, when: scaling == 'llama3'}
  - {op: div, in: [even, 2], out: measure, when: scaling == 'yarn'}
  - {op: sub, in: [measure, ramp_start], out: rise, when: blended}
  - {op: div, in: [rise, ramp_end - ramp_start], out: ramp, when: blended}
  - {op: clip, in: ramp, out: kept, min: 0, max: 1, when: blended}
  - {op: mul, in: [kept, 1 - 1 / factor], out: regained, when: blended}
  - {op: add, in: [regained, 1 / factor], out: speeds, when: blended}
  - {op: mul, in: [frequencies, speeds], out: scaled, when: blended}
  - {op: div, in: [frequencies, factor], out: scaled, when: scaling == 'linear'}
  - {op: concat, in: [frequencies, frequencies], out: row, when: scaling == 'none'}
  - {op: concat, in: [scaled, scaled], out: row, when: scaling != 'none'}
  - {op: arange, out: positions, stop: max_positions, dtype: float32}
  - {op: reshape, in: positions, out: column, shape: [max_positions, 1]}
  - {op: mul, in: [column, row], out: angles}
  - {op: cos, in: angles, out: cos_table}
  - {op: sin, in: angles, out: sin_table}
  - {op: gather, in: [cos_table, position_ids], out: cos, when: gain == 1}
  - {op: gather, in: [sin_table, position_ids], out: sin, when: gain == 1}
  - {op: mul, in: [cos_table, gain], out: cos_gained, when: gain != 1}
  - {op: mul, in: [sin_table, gain], out: sin_gained, when: gain != 1}
  - {op: gather, in: [cos_gained, position_ids], out: cos, when: gain != 1}
  - {op: gather, in: [sin_gained, position_ids], out: sin, when: gain != 1}
outputs: [cos, sin]
