"""Small Keras models of ordinary kinds, and freezing by TensorFlow itself."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2


def cnn():
    """A stem, a ResNet block, and an inverted residual with squeeze and excitation."""
    image = keras.Input((18, 17, 3), name="image")
    x = layers.Rescaling(0.5, offset=-0.25)(image)
    x = layers.Conv2D(8, 3, strides=2, padding="same", name="stem")(x)
    x = layers.ReLU()(layers.BatchNormalization(name="stem_bn")(x))
    x = layers.MaxPooling2D(3, strides=2, padding="same")(x)
    y = layers.Conv2D(8, 3, padding="same", use_bias=False, name="res_conv")(x)
    x = layers.Activation("relu")(x + layers.BatchNormalization(scale=False, name="res_bn")(y))
    y = layers.ReLU(6.0)(layers.Conv2D(16, 1, name="expand")(x))
    y = layers.ZeroPadding2D(((0, 1), (1, 1)))(y)
    y = layers.DepthwiseConv2D(3, strides=2, activation="swish", name="depthwise")(y)
    gate = layers.Reshape((1, 1, 16))(layers.GlobalAveragePooling2D()(y))
    y = y * layers.Conv2D(16, 1, activation="sigmoid", name="excite")(gate)
    y = layers.AveragePooling2D(2, strides=1, padding="same")(layers.Dropout(0.3)(y))
    return keras.Model(image, layers.Dense(5, activation="softmax", name="head")(layers.Flatten()(y)))


def unet():
    image = keras.Input((8, 12, 2), name="image")
    top = layers.Conv2D(4, 3, padding="same", activation="elu", name="down")(image)
    x = layers.SeparableConv2D(6, 3, padding="same", depth_multiplier=2, name="middle")(layers.MaxPooling2D()(top))
    x = layers.LeakyReLU(0.2)(layers.Conv2D(4, 3, padding="same", dilation_rate=2, groups=2, name="wide")(x))
    up = layers.Conv2DTranspose(4, 3, strides=2, padding="same", name="up")(x)
    near, smooth = layers.UpSampling2D()(x), layers.UpSampling2D(interpolation="bilinear")(x)
    x = layers.Cropping2D(1)(layers.Concatenate()([top, up, near, smooth]))
    return keras.Model(image, layers.Conv2D(2, 1, activation="hard_swish", name="mask")(x))


def text_cnn():
    ids = keras.Input((12,), dtype="int32", name="ids")
    x = layers.Embedding(30, 6, name="embedding")(ids)
    x = layers.Conv1D(8, 4, padding="same", activation="relu", name="conv")(x)
    x = layers.MaxPooling1D(2)(layers.BatchNormalization(name="bn")(x))
    x = layers.Conv1D(8, 2, padding="causal", dilation_rate=2, activation="selu", name="causal")(x)
    return keras.Model(ids, layers.Dense(2, name="head")(layers.GlobalMaxPooling1D()(x)))


def ranker():
    user, dense = keras.Input((1,), dtype="int64", name="user"), keras.Input((4,), name="dense")
    history = keras.Input((5,), dtype="int32", name="history")
    who = layers.Flatten()(layers.Embedding(20, 4, name="users")(user))
    seen = layers.GlobalAveragePooling1D()(layers.Embedding(30, 4, mask_zero=False, name="items")(history))
    x = layers.Concatenate()([who, seen, dense, layers.Dot(1)([who, seen])])
    x = layers.BatchNormalization(name="bn")(layers.Dense(8, activation="tanh", name="hidden")(x))
    return keras.Model([user, history, dense], layers.Dense(1, activation="sigmoid", name="score")(x))


def encoder(length=None, causal=False):
    ids = keras.Input((length,), dtype="int32", name="ids")
    x = layers.Embedding(30, 8, name="embedding")(ids)
    for block in ("block_0", "block_1"):
        attended = layers.MultiHeadAttention(2, 4, name=f"{block}_attention")(x, x, use_causal_mask=causal)
        x = layers.LayerNormalization(name=f"{block}_norm")(x + attended)
        y = layers.Dense(16, activation="gelu", name=f"{block}_up")(x)
        x = layers.LayerNormalization(name=f"{block}_out_norm")(x + layers.Dense(8, name=f"{block}_down")(y))
    return keras.Model(ids, layers.Dense(3, name="head")(x[:, 0]))


def randomised(model):
    """No bias is zero, no gain is one, and no statistic is trivial."""
    random = np.random.default_rng(0)
    for weight in model.weights:
        if weight.name in ("gamma", "moving_variance"):
            weight.assign(random.uniform(0.5, 1.5, weight.shape))
        elif "kernel" not in weight.name:
            weight.assign(random.normal(0, 0.5, weight.shape))
    return model


def freeze(function, *signature):
    return convert_variables_to_constants_v2(
        tf.function(function).get_concrete_function(*signature)
    ).graph.as_graph_def()


def freeze_keras(model):
    signature = [tf.TensorSpec(x.shape, x.dtype, name=x.name) for x in model.inputs]
    return freeze(lambda *inputs: model(list(inputs) if len(inputs) > 1 else inputs[0], training=False), *signature)
