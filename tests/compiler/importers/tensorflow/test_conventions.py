"""TensorFlow's ways to pad, pool and resize, to write at computed places, and to use complex numbers."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from support.importing import imported
from tensorflow.compiler.tf2xla.python import xla

import graphc

nn, raw = tf.nn, tf.raw_ops
K = np.random.default_rng(0).normal(size=(4, 3, 2, 2)).astype(np.float32)


def frozen(folder, function, **specs):
    signature = [tf.TensorSpec(*spec, name=name) for name, spec in specs.items()]
    traced = tf.function(lambda *args: list(function(*args)), autograph=False).get_concrete_function(*signature)
    (folder / "graph.pb").write_bytes(traced.graph.as_graph_def().SerializeToString())
    return folder / "graph.pb"


def windows(x):
    for mode in ("SYMMETRIC", "REFLECT", "CONSTANT"):
        yield tf.pad(x, [[0, 0], [3, 2], [0, 4], [1, 0]], mode)
        yield tf.pad(x, [[0, 0], [1, -tf.shape(x)[1] % 4], [-tf.shape(x)[2] % 3, 0], [0, 0]], mode)
    yield tf.pad(x, [[0, 0], [1, 2], [0, 1], [0, 0]], constant_values=tf.reduce_max(x))
    for size, stride in ((4, 2), (3, 2), (2, 3), (1, 2), (2, 2)):
        yield nn.conv2d(x, K[:size, :size], stride, "SAME")
        yield from (pool(x, size, stride, "SAME") for pool in (nn.max_pool2d, nn.avg_pool2d))
    for pool, padding in itertools.product((nn.max_pool3d, nn.avg_pool3d), ("SAME", "VALID")):
        yield pool(x[..., None], (3, 2, 2), (2, 3, 1), padding)
    yield from (nn.lrn(x, 1, 2.0, 0.5, 0.75), tf.roll(x, -3, 1), tf.reduce_prod(x, -1), tf.sinh(x) + tf.cosh(x))


def resizes(x):
    size = (7, 40)
    for method in ("bilinear", "bicubic", "area", "nearest", "lanczos3", "lanczos5", "gaussian", "mitchellcubic"):
        yield from (tf.image.resize(x, size, method, antialias=antialias) for antialias in (False, True))
    for op in (raw.ResizeBilinear, raw.ResizeBicubic, raw.ResizeArea, raw.ResizeNearestNeighbor):
        yield from (op(images=x, size=size, align_corners=corners) for corners in (False, True))
    yield tf.image.resize(tf.cast(x > 0, tf.int32), size, "nearest")
    yield tf.image.resize(x, (tf.shape(x)[1], 1), "gaussian")


@pytest.mark.parametrize("group", [windows, resizes])
@pytest.mark.parametrize("sizes", [(17, 13), pytest.param((None, None), marks=pytest.mark.slow)])
def test_images(tmp_path, group, sizes):
    imported(
        frozen(tmp_path, group, x=[(1, *sizes, 2)]), np.random.default_rng(1).normal(size=(1, 17, 13, 2)).astype("f")
    )


def test_the_bilinear_resize_of_tf1_raises_no_false_alarm_where_a_weight_is_small(tmp_path):
    imported(frozen(tmp_path, lambda x: [raw.ResizeBilinear(images=x, size=(37, 40))], x=[(4, 61, 47, 2)]))


def writes(cache, new, places, start):
    pairs = tf.stack(tf.meshgrid(tf.range(tf.shape(cache)[0]), places, indexing="ij"), -1)
    for kind in ("update", "add", "sub", "max", "min"):
        yield getattr(tf, f"tensor_scatter_nd_{kind}")(cache, pairs, new)
    yield tf.tensor_scatter_nd_update(cache[0], places[:, None], new[0])
    yield tf.tensor_scatter_nd_update(cache[0], [[start, 1]], [7.0])
    yield from (tf.scatter_nd(pairs, new, tf.shape(cache)), tf.gather_nd(cache, pairs))
    yield from (cache[:, start : start + 2], cache[:, start], tf.slice(cache, [0, start, 0], [-1, 3, 2]))
    yield raw.TensorStridedSliceUpdate(
        input=cache, begin=[0, start], end=[0, start + 3], strides=[1, 1], value=new, begin_mask=1, end_mask=1
    )
    yield xla.dynamic_update_slice(cache, new, [0, start * 7, 0])
    yield xla.dynamic_slice(cache, [0, start * 7, 1], [1, 3, 2])
    yield tf.range(start, start + tf.shape(cache)[0])


def test_writes_at_places_that_the_inputs_give(tmp_path):
    specs = {"cache": [(None, 8, 3)], "new": [(None, 3, 3)], "places": [(3,), "int32"], "start": [(), "int32"]}
    cache, new = np.split(np.random.default_rng(1).normal(size=(2, 11, 3)).astype("f"), [8], 1)
    examples = {"cache": cache, "new": new, "places": np.int32([7, 2, 7]), "start": np.array(4, np.int32)}
    imported(frozen(tmp_path, writes, **specs), examples)


def rope(x, places):
    angles = places[:, None] * np.float32([1, 0.3, 0.1])
    z = tf.complex(x[..., ::2], x[..., 1::2])
    table = tf.constant(np.exp(1j * np.arange(27).reshape(9, 3)), tf.complex64)
    for turns in (tf.exp(1j * tf.cast(angles, tf.complex64)), tf.math.conj(table[: tf.shape(z)[1]])[None]):
        yield tf.reshape(tf.stack([tf.math.real(z * turns), tf.math.imag(z * turns)], -1), tf.shape(x))
    yield tf.abs(tf.reduce_sum(tf.concat([z, z / (table[0] + 2)], 1), 0) - 1j)


def test_complex_rope(tmp_path):
    imported(frozen(tmp_path, rope, x=[(None, 5, 6)], places=[(5,)]))
    with pytest.raises(graphc.UnsupportedError, match=r"Sin .*for complex numbers"):
        graphc.import_model(frozen(tmp_path, lambda x: [tf.abs(tf.sin(tf.complex(x, x)))], x=[(2,)]))
