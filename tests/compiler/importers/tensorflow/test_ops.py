"""Small TensorFlow functions, frozen and imported, against the same functions run eagerly."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from support.frozen import assert_matches, import_graph, kinds

import graphc

RANDOM = np.random.default_rng(0)
nn, math, raw = tf.nn, tf.math, tf.raw_ops


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


K, V, W = floats(4, 3, 3, 6), floats(3), floats(3, 5)


def carried(x):
    """The same image, which the spec holds in NCHW."""
    return nn.max_pool2d(x, 1, 1, "VALID")


def windows(x):
    for size, stride, padding in itertools.product([2, 3, (4, 1)], [1, 2, (3, 1)], ["SAME", "VALID"]):
        yield nn.max_pool2d(x, size, stride, padding)
        yield nn.avg_pool2d(x, size, stride, padding)


def convolutions(x):
    for stride, padding in itertools.product([1, 2, [3, 2]], ["SAME", "VALID", [[0, 0], [2, 0], [1, 3], [0, 0]]]):
        yield nn.conv2d(x, K, stride, padding) + K[0, 0, 0]
    yield nn.conv2d(x, K, 1, "SAME", dilations=2)
    yield nn.conv2d(x, K[:, :, :1], 1, "SAME")
    yield nn.atrous_conv2d(x, K, 2, "SAME")
    yield nn.depthwise_conv2d(x, K, [1, 2, 2, 1], "SAME")
    yield nn.depthwise_conv2d(x, K, [1, 1, 1, 1], "VALID", dilations=[2, 3])
    yield nn.conv1d(x[:, 0], K[:, 0], 2, "SAME")
    yield nn.convolution(x[:, 0], K[:, 0], padding="SAME", dilations=2)


def transposed_convolutions(x):
    for size, stride, padding, less in itertools.product([1, 2, 3], [1, 2, 3], ["SAME", "VALID"], [0, 1]):
        if less < stride:
            sides = [n * stride - less + (size - 1) * (padding == "VALID") for n in x.shape[1:3]]
            kernel = K[:size, :size, :, :2].transpose(0, 1, 3, 2)
            yield nn.conv2d_transpose(x, kernel, [tf.shape(x)[0], *sides, 2], stride, padding) + V[:2]


def slices(x):
    for y in (x, carried(x)):
        yield from (y[:, 1], y[..., -1], y[:, ::-1, 1:-1:2], y[None, :, 2:, None, ..., :2], y[-1, 5:1:-2], y[:, -20:20])
        yield y[..., None, 0]
        yield tf.slice(y, [0, 1, 2, 0], [-1, 3, -1, 2])
        yield tf.reverse(y, [1, -1])


def moves(x):
    for y in (x, carried(x)):
        yield from (*tf.split(y, 3, -1), *tf.split(y, [2, -1, 1], 2), *tf.unstack(y, axis=3))
        yield from (tf.stack([y, x], axis) for axis in (0, 2, -1))
        yield from (tf.concat([x, y], 2), tf.transpose(y, [2, 0, 3, 1]), tf.reshape(y, [-1, 24]))
        yield tf.tile(y, [1, 2, 1, 3])
        yield from (tf.pad(y, [[0, 0], [1, 0], [1, 1], [0, 1]], mode) for mode in ("REFLECT", "SYMMETRIC"))
        yield tf.pad(y, [[0, 0], [1, 2], [0, 3], [0, 0]], constant_values=1.5)
        yield tf.squeeze(tf.expand_dims(y, 2)[..., :1], [2, 4])
        yield nn.depth_to_space(tf.concat([y, x * 2, y * 3, x * 4], 3), 2)
        yield nn.space_to_depth(y[:, :6], 2)
        yield tf.gather(y, [2, 0], axis=2)
        yield tf.linalg.band_part(y, 1, 0)


def reductions(x):
    for y in (x, carried(x)):
        for reduce, keep in itertools.product((tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min), (0, 1)):
            yield reduce(y, [[1], [-1, 2]][keep], bool(keep))
        yield from (tf.reduce_sum(y), tf.reduce_any(y > 1, 2), tf.reduce_all(y > -1, -1), tf.argmax(y, -1))
        yield from (tf.argmin(y, 1, tf.int32), nn.softmax(y), nn.log_softmax(y, 1))
        yield from (tf.cumsum(y, 1, exclusive, reverse) for exclusive in (False, True) for reverse in (False, True))


def arithmetic(x):
    y, whole = carried(x), tf.cast(x * 9, tf.int32)
    yield from (f(y) for f in (nn.selu, nn.elu, nn.softplus, nn.softsign, nn.relu6, nn.leaky_relu, math.erfc))
    yield from (f(y) for f in (math.expm1, tf.round, tf.floor, tf.sign, math.reciprocal, tf.zeros_like, tf.ones_like))
    yield from (math.log1p(tf.abs(y)), y * V, x[0, :, :, :1] - y, tf.add_n([x, y, x]), math.squared_difference(y, V))
    yield from (
        whole // 4,
        whole % -4,
        tf.truncatediv(whole, 4),
        tf.truncatemod(whole, 4),
        tf.cast(whole != 0, "int64"),
    )
    yield from (math.divide_no_nan(y, tf.round(x)), tf.where((y > 0) & ~(x >= 1), y, V), tf.clip_by_value(y, -1, 0.5))
    yield from (math.is_nan(tf.sqrt(y)), raw.Bucketize(input=tf.round(y), boundaries=[-1, 0, 0.3]))
    yield tf.compat.v1.where(x[:, 0, 0, 0] > 0, x, -y)


def products(x):
    y = x[:, :, 0]
    yield from (tf.matmul(y, y, transpose_b=True), tf.matmul(y, y, adjoint_a=True), tf.tensordot(x, W, 1) + W[0])
    yield from (tf.matmul(y[:, 0], W.T, transpose_b=True), tf.matmul(W, y[:, 0], True, True), y @ W + W[:1, :1])
    yield from (tf.einsum(e, x, x) for e in ("bhwc,bhvc->bvhw", "...c,...d->...dc", "bhwc,bijc->b", "bhwc,bhwc->bhwc"))
    yield from (tf.einsum("bhwc->cb", x), tf.einsum("ijce,bhc->bjhie", K, y) + V[:, None, None, None])
    yield tf.einsum("bhc,cd->bhd", y, W) + np.arange(7, dtype="float32")[:, None]
    yield tf.einsum("...wc,wcd->...d", x[:, :, :3], K[0]) + K[0, 0, 0]
    yield tf.matmul(y[:, :5], W) + W[0][:, None]


def images(x):
    yield from (tf.image.resize(x, (11, 5), method) for method in ("bilinear", "nearest"))
    yield raw.ResizeBilinear(images=x, size=(10, 13), align_corners=True)
    yield raw.ResizeNearestNeighbor(images=x, size=(14, 12))
    yield tf.compat.v1.nn.fused_batch_norm(x, V, -V, V * 2, V * V, is_training=False)[0]
    yield tf.compat.v1.nn.fused_batch_norm(x, V, -V)[0]


def indices(x):
    ids = tf.argmax(x[:, :, :, 0], 2)
    yield from (tf.one_hot(ids, 6), tf.one_hot(ids, 8, 2.0, -1.0, axis=1), nn.embedding_lookup(K.reshape(-1, 6), ids))
    yield tf.gather(x, ids % 7, batch_dims=1)
    yield tf.range(tf.shape(x)[0]) + tf.size(x) + tf.rank(x)
    yield tf.fill([tf.shape(x)[0], 2], x[0, 0, 0, 0]) / tf.cast(tf.shape(x)[0], tf.float32)
    yield tf.broadcast_to(V, tf.shape(x))


def roundings(x):
    whole = tf.cast(x * 9, tf.int32)
    yield from (tf.round(x * 3) // 0.1, tf.reduce_mean(whole, [0, 2]), tf.reduce_mean(whole, -1, True))
    yield from (tf.range(0.0, stop, step) + x[0, 0, 0, 0] for stop, step in ((0.3, 0.1), (1.0, 0.1), (-0.3, -0.1)))
    quotients = tf.round(carried(x)) / tf.round(x[..., ::-1])
    yield from (math.is_inf(quotients), math.is_finite(quotients), math.multiply_no_nan(quotients, tf.round(x / 2)))
    yield from (tf.reduce_logsumexp(x, [1, 2]), tf.tan(tf.tanh(x)), tf.argmax(x > 0, 1))


def rearrangements(x):
    y, ids = carried(x), tf.cast(tf.abs(x) * 9, tf.int32)
    for stride, rate, padding in ((3, 1, "VALID"), (1, 2, "VALID"), (2, 1, "SAME"), (3, 2, "SAME")):
        yield tf.image.extract_patches(y, [1, 3, 2, 1], [1, stride, 2, 1], [1, 1, rate, 1], padding)
    yield from (tf.roll(y, [2, -11, 3], [1, 2, -1]), tf.eye(tf.shape(x)[0]), tf.linalg.diag(y, padding_value=2))
    yield from (tf.gather(y, ids[:, 0] % 7, batch_dims=1), tf.gather(y, ids[:, 0, 0] % 8, axis=2, batch_dims=1))
    yield from (tf.gather(y, ids[:, 0, 0, 0] % 7, batch_dims=1), tf.gather(y, ids % 3, batch_dims=-1))
    yield nn.max_pool2d(x - 9, 3, 2, [[0, 0], [1, 2], [0, 1], [0, 0]])
    yield tf.broadcast_dynamic_shape(tf.shape(x[:, :1]), [5, 1, 3])


def calls(x):
    inner = tf.function(lambda a, b: (tf.split(a, 3, 3)[2], a * b))
    yield from tf.function(lambda a: inner(a + 1, a)[::-1])(x)


GROUPS = [windows, convolutions, transposed_convolutions, slices, moves, reductions, arithmetic, products, images]


@pytest.mark.parametrize(
    "group", [*GROUPS, indices, roundings, rearrangements, calls], ids=lambda group: group.__name__
)
def test_ops(tmp_path, group):
    def function(x):
        return list(group(x))

    traced = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([None, 7, 8, 3], name="x"))
    x = floats(3, 7, 8, 3)
    assert_matches(import_graph(tmp_path, traced.graph.as_graph_def()), {"x": x}, function(tf.constant(x)))


def trace(function, *shape):
    traced = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(shape, name="x"))
    return traced.graph.as_graph_def()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: nn.gelu(x, approximate=True), ["gelu"]),
        (lambda x: nn.relu6(x + 3) * (1 / 6), ["hardsigmoid"]),
        (
            lambda x: nn.batch_normalization(x, tf.constant(V), tf.constant(V * V), None, None, 0.1),
            ["transpose", "batch_norm", "transpose"],
        ),
        (lambda x: nn.batch_normalization(x, *nn.moments(x, [2], keepdims=True), -V, V, 0.1), ["layer_norm"]),
        (lambda x: x * math.rsqrt(tf.reduce_mean(tf.square(x), -1, True) + 0.1) * V, ["rms_norm"]),
        (lambda x: nn.batch_normalization(x, *nn.moments(x, [1], keepdims=True), -V, V, 0.1), None),
        (lambda x: x * math.rsqrt(tf.reduce_mean(tf.square(x), -1) + 0.1) * V, None),
        (lambda x: x * tf.sigmoid(x * 1.001), None),
        (lambda x: x * nn.relu6(x + 3) / 6, ["hardswish"]),
        (lambda x: nn.relu6(x + 2) / 6, ["add", "clip", "div"]),
        (lambda x: (x - V) / tf.sqrt(tf.constant(V * V) + 0.1), ["transpose", "batch_norm", "transpose"]),
    ],
)
def test_a_formula_is_one_op_and_a_near_miss_is_not(tmp_path, function, expected):
    imported, x = import_graph(tmp_path, trace(function, 3, 3, 3)), floats(3, 3, 3)
    assert_matches(imported, {"x": x}, [function(tf.constant(x))])
    if expected:
        assert kinds(imported) == expected


def test_a_layer_norm_of_the_channels_is_found_in_an_image_that_is_held_in_nchw(tmp_path):
    def function(x):
        y = nn.conv2d(x, K[..., :3], 1, "SAME")
        mean = tf.reduce_mean(y, -1, True)
        return (y - mean) * math.rsqrt(tf.reduce_mean(tf.square(y), -1, True) - tf.square(mean) + 0.1) * V

    imported, x = import_graph(tmp_path, trace(function, 2, 4, 5, 3)), floats(2, 4, 5, 3)
    assert_matches(imported, {"x": x}, [function(tf.constant(x))])
    assert kinds(imported)[-2:] == ["transpose", "layer_norm"]


def test_free_height_and_width(tmp_path):
    def function(x):
        y = nn.avg_pool2d(nn.atrous_conv2d(x, K, 2, "SAME"), 2, 2, "SAME")
        batch, height, width, _ = tf.unstack(tf.shape(y))
        return nn.conv2d_transpose(y, K, [batch, height * 2, width * 2, 3], 2, "SAME")

    imported = import_graph(tmp_path, trace(function, None, None, None, 3))
    assert list(imported[0].dims) == ["batch", "height", "width"]
    for x in (floats(1, 7, 10, 3), floats(2, 6, 5, 3)):
        assert_matches(imported, {"x": x}, [function(tf.constant(x))])


def test_repeated_integers_are_no_resize(tmp_path):
    def function(x):
        return tf.repeat(tf.repeat(tf.cast(x * 9, tf.int32), 2, 1), 3, 2)

    x = floats(2, 3, 4, 2)
    assert_matches(import_graph(tmp_path, trace(function, 2, 3, 4, 2)), {"x": x}, [function(x)])


@pytest.mark.parametrize("function", [math.log1p, math.expm1])
def test_results_near_zero_keep_their_digits(tmp_path, function):
    x = np.float32([1e-30, -1e-9, 3e-6, 0, -0.5, 30])
    graph, weights = import_graph(tmp_path, trace(function, 6))
    (y,) = graphc.compile(graph, "torch", weights)(x=x).values()
    np.testing.assert_allclose(y, function(x), rtol=1e-6)


def test_a_skip_connection_on_free_sizes_is_checked_on_each_call(tmp_path):
    def function(x):
        return tf.concat([x, tf.image.resize(y := nn.max_pool2d(x, 2, 2, "VALID"), tf.shape(y)[1:3] * 2)], 3)

    imported, x = import_graph(tmp_path, trace(function, None, None, None, 3)), floats(2, 4, 6, 3)
    assert_matches(imported, {"x": x}, [function(x)])
    with pytest.raises(graphc.GraphcError, match="height"):
        assert_matches(imported, {"x": floats(2, 5, 6, 3)}, [])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: nn.max_pool(x, [1, 1, 1, 3], [1, 1, 1, 3], "VALID"), r"ksize=\[1, 1, 1, 3\] is not implemented"),
        (lambda x: raw.Cast(x=x, DstT=tf.float16, Truncate=True), "Truncate=True is not implemented"),
        (
            lambda x: raw.ScaleAndTranslate(images=x, size=(3, 3), scale=(2.0, 2.0), translation=(1.0, 0.0)),
            "only a scale that is the ratio of the sizes",
        ),
        (lambda x: math.lgamma(x) + math.lgamma(-x) + tf.atan(x), r"(?s)3 nodes.*Lgamma \(2 nodes.*Atan \(1 node"),
    ],
)
def test_refusals(tmp_path, function, message):
    with pytest.raises(graphc.GraphcError, match=message):
        import_graph(tmp_path, trace(function, None, None, None, 3))
