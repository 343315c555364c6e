"""Products, norms, and the ops on images."""

from random_graphs.operands import (
    FLOATS,
    any_shape,
    any_size,
    broadcastable,
    fixed_size,
    is_fixed,
    known_size,
    like,
    partner,
    positive,
    subject,
)

EPS = (1e-6, 1e-3, 0.1)


def bias(d, x, *shape):
    return [like(d, x.dtype, *shape)] if d.dice.chance(50) else []


def linear(d, op="linear", x=None, rows=None):
    x = x or subject(d, FLOATS, range(1, 6))
    rows = rows or any_size(d, True, 8)
    return d.node(op, x, like(d, x.dtype, rows, x.shape[-1]), *bias(d, x, rows))


def matmul(d, op):
    x = subject(d, FLOATS, range(1, 6))
    batch = broadcastable(d, x.shape[:-2]) if d.dice.chance(60) else ()
    size, is_vector = any_size(d, True, 15), d.dice.chance(12)
    if d.dice.chance(25):
        terms = x.shape[-2:][0]
        d.node(op, like(d, x.dtype, *([terms] if is_vector else [*batch, size, terms])), x)
    else:
        d.node(op, x, like(d, x.dtype, *([x.shape[-1]] if is_vector else [*batch, x.shape[-1], size])))


def trailing_norm(d, op):
    x = subject(d, FLOATS, range(1, 6))
    shape = x.shape[-d.dice.pick((1, 1, 1, 2, 3)) :]
    biases = bias(d, x, *shape) if op == "layer_norm" else []
    gain = d.dice.maybe(30, plus_one=[True]) if op == "rms_norm" else {}
    d.node(op, x, like(d, x.dtype, *shape), *biases, **d.dice.maybe(eps=EPS), **gain)


def batch_norm(d, op="batch_norm", x=None):
    x = x or subject(d, FLOATS, range(2, 6))
    statistics = [like(d, x.dtype, x.shape[1]) for _ in range(3)]
    return d.node(op, x, *statistics, positive(d, x.dtype, x.shape[1:2]), **d.dice.maybe(eps=EPS))


def group_norm(d, op):
    def shape():
        return any_size(d), fixed_size(d, True), *any_shape(d, d.dice.between(0, 2))

    x = subject(d, FLOATS, range(2, 6), lambda x: is_fixed(x.shape[1]), shape)
    weights = like(d, x.dtype, x.shape[1]), *bias(d, x, x.shape[1])
    d.node(op, x, *weights, groups=divisor(d, x.shape[1]), **d.dice.maybe(eps=EPS))


def divisor(d, count):
    return d.dice.pick([n for n in range(1, count + 1) if count % n == 0])


def image(d, axes=2):
    def shape():
        channels = d.dice.pick((1, 2, 3, 4, 6, 16, 17))
        sides = (any_size(d, False, 15) + d.dice.pick((0, 2, 5)) for _ in range(axes))
        return any_size(d, False, 50), channels, *sides

    return subject(d, FLOATS, [axes + 2], lambda x: is_fixed(x.shape[1]), shape)


def per_axis(d, axes, options):
    return d.dice.pick(options) if axes == 1 or d.dice.chance(50) else [d.dice.pick(options) for _ in range(axes)]


def spread(value, axes):
    return value if isinstance(value, list) else [value] * axes


def convolution(d, op="conv2d"):
    axes = 1 if op == "conv1d" else 2
    x = image(d, axes)
    channels = x.shape[1]
    groups = divisor(d, channels) if d.dice.chance(35) else 1
    filters = groups * (d.dice.pick((1, 2, 3)) if groups > 1 else d.dice.pick((1, 2, 3, 5, 16, 17, 33)))
    options = {"stride": (1, 2, 3), "padding": (1, 0, 2), "dilation": (1, 2)}
    attributes = {key: per_axis(d, axes, values) for key, values in options.items() if d.dice.chance(45)}
    kernel = spread(per_axis(d, axes, (1, 3, 3, 2, 5)), axes)
    stride, padding, dilation = (spread(attributes.get(key, int(key != "padding")), axes) for key in options)
    if op == "conv_transpose2d":
        attributes["output_padding"] = [d.dice.between(0, step - 1) for step in stride]
        layout = channels, filters // groups
    else:
        room = [(d.size(size) + 2 * p - 1) // e + 1 for size, p, e in zip(x.shape[2:], padding, dilation, strict=True)]
        kernel, layout = map(min, kernel, room), (filters, channels // groups)
    return d.node(op, x, like(d, x.dtype, *layout, *kernel), *bias(d, x, filters), groups=groups, **attributes)


def pool(d, op, x=None):
    x = x or image(d)
    kernel = [min(k, d.size(n) + 1) for k, n in zip(spread(per_axis(d, 2, (2, 3, 1, 4)), 2), x.shape[2:], strict=True)]
    padding = [d.dice.between(int(k > d.size(n)), k // 2) for k, n in zip(kernel, x.shape[2:], strict=True)]
    more = d.dice.maybe(stride=[per_axis(d, 2, (1, 2, 3))], ceil_mode=[True])
    more |= d.dice.maybe(count_include_pad=[False]) if op == "avg_pool2d" else {}
    d.node(op, x, kernel=kernel, padding=padding, **more)


def adaptive_pool(d, op):
    d.node(op, image(d), size=per_axis(d, 2, (1, 2, 3, 5, 7)))


def resize(d, op):
    mode = d.dice.pick(("nearest", "nearest_exact", "bilinear", "bicubic"))
    corners = d.dice.maybe(align_corners=[True]) if mode.startswith("bi") else {}
    x = image(d)
    d.node(op, x, size=[2 * side if d.dice.chance(30) else known_size(d) for side in x.shape[2:]], mode=mode, **corners)


def activated(d, x):
    op = d.dice.pick(("relu", "silu", "gelu", "tanh", "sigmoid", "clip"))
    return d.node(op, x, **({"min": 0, "max": 1.5} if op == "clip" else {}))


def with_residual(d, x):
    return d.node("add", *d.dice.shuffled([x, partner(d, x)]))


def dense_block(d):
    x = subject(d, FLOATS, range(1, 5))
    y = d.node("matmul", x, like(d, x.dtype, x.shape[-1], fixed_size(d, True))) if d.dice.chance(40) else linear(d, x=x)
    y = d.node("add", y, like(d, y.dtype, y.shape[-1])) if d.dice.chance(50) else y
    y = with_residual(d, y) if d.dice.chance(40) else y
    y = activated(d, y) if d.dice.chance(70) else y
    if d.dice.chance(50):
        linear(d, x=y, rows=d.dice.between(1, 5))


def gated_block(d):
    x, rows = subject(d, FLOATS, range(1, 5)), fixed_size(d, True)
    if d.dice.chance(50):
        parts = [d.node("linear", x, like(d, x.dtype, rows, x.shape[-1])) for _ in range(2)]
    else:
        parts = d.node("split", d.node("linear", x, like(d, x.dtype, 2 * rows, x.shape[-1])), axis=-1, parts=2)
    gate, up = d.dice.shuffled(parts)
    d.node("mul", *d.dice.shuffled([activated(d, gate) if d.dice.chance(40) else d.node("silu", gate), up]))


def image_block(d):
    y = convolution(d)
    y = batch_norm(d, x=y) if d.dice.chance(40) else y
    y = with_residual(d, y) if d.dice.chance(30) else y
    y = activated(d, y) if d.dice.chance(60) else y
    if y.rank == 4 and d.dice.chance(50):
        pool(d, d.dice.pick(("max_pool2d", "avg_pool2d")), y)
    elif d.dice.chance(40):
        linear(d, x=d.node("flatten", y), rows=fixed_size(d))


RECIPES = {
    "linear": linear,
    "matmul": matmul,
    **dict.fromkeys(("layer_norm", "rms_norm"), trailing_norm),
    "batch_norm": batch_norm,
    "group_norm": group_norm,
    **dict.fromkeys(("conv1d", "conv2d", "conv_transpose2d"), convolution),
    **dict.fromkeys(("max_pool2d", "avg_pool2d"), pool),
    **dict.fromkeys(("adaptive_max_pool2d", "adaptive_avg_pool2d"), adaptive_pool),
    "resize": resize,
}
IDIOMS = [dense_block, gated_block, image_block]
