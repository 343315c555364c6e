# oneDNN's softmax and MirrorPad take five axes at most, and Pad six.
graphc: 1
description: '{"target": "tensorflow"}'
dims: {n: 2}
inputs: {x: [n, 2, 1, 3, 2, 1, 2]}
nodes:
  - {op: softmax, in: x, out: y, axis: 3}
  - {op: pad, in: x, out: z, pads: [[1, 0], [0, 0], [0, 1], [2, 1], [0, 0], [0, 0], [1, 1]], value: 2}
  - {op: pad, in: x, out: w, pads: [[0, 0], [1, 1], [0, 0], [2, 1], [0, 0], [0, 0], [0, 1]], mode: reflect}
outputs: [y, z, w]
