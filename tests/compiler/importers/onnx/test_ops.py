"""Old versions, rare attributes and onnxruntime's fused ops, against onnxruntime."""

import numpy as np
import onnxruntime
import pytest
from support.onnx_graphs import checked, model_of

import graphc

IMAGE, TOKENS, STEPS = "float[n, 2, 7, 6] x", "float[n, s, 8] x", "float[3, n, 2] x"
WEIGHTS = {"w": (4, 2, 3, 2), "t": (2, 3, 3, 2), "b": (4,), "b3": (3,), "g": (8,), "h": (8,), "m": (8, 8)}
WEIGHTS |= {"qkv": (8, 24), "qkv_b": (24,), "lw": (2, 12, 2), "lr": (2, 12, 3), "lb": (2, 24), "lp": (2, 9)}
WEIGHTS |= {"gw": (1, 9, 2), "gr": (1, 9, 3), "gb": (1, 18), "rows": (2, 2, 7, 6)}
KEPT = "on = Greater(x, limit) all = Cast<to = 6>(on) mask = ReduceMax<axes = [2], keepdims = 0>(all)"


@pytest.mark.parametrize(
    ("opset", "inputs", "nodes"),
    [
        (11, IMAGE, "y = Softmax(x)"),
        (11, IMAGE, "y = LogSoftmax<axis = 2>(x)"),
        (11, IMAGE, "a = ReduceSum<axes = [1]>(x) c = Squeeze<axes = [1]>(a) y = Unsqueeze<axes = [-1, 0]>(c)"),
        (11, IMAGE, "a, y = Split<axis = 2, split = [3, 4]>(x)"),
        (
            9,
            IMAGE,
            'a = Pad<pads = [0, 0, 1, 2, 0, 0, 0, 1], mode = "edge">(x) '
            "y = Slice<starts = [1], ends = [-1], axes = [3]>(a)",
        ),
        (9, IMAGE, "y = Clip<min = -0.5>(x)"),
        (7, IMAGE, 'y = Upsample<mode = "linear", scales = [1.0, 1.0, 2.0, 1.5]>(x)'),
        (13, IMAGE, 'scales = Constant<value_floats = [1.0, 1.0, 2.0, 3.0]>() y = Resize(x, "", scales)'),
        (
            13,
            IMAGE,
            'scales = Constant<value_floats = [1.0, 1.0, 0.7, 1.3]>() y = Resize<mode = "linear">(x, "", scales)',
        ),
        (13, IMAGE, 'y = Conv<auto_pad = "SAME_LOWER", strides = [2, 1]>(x, w, b)'),
        (13, IMAGE, "y = Conv<pads = [0, 2, 1, 0], dilations = [2, 1]>(x, w)"),
        (13, IMAGE, "y = ConvTranspose<pads = [0, 2, 1, 0], strides = [2, 2], output_padding = [0, 1]>(x, t, b3)"),
        (13, IMAGE, 'y = ConvTranspose<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, t, b3)'),
        (
            19,
            "float[n, 2, p, q] x",
            "y = AveragePool<kernel_shape = [3, 3], pads = [0, 1, 2, 0], strides = [2, 2], ceil_mode = 1>(x)",
        ),
        (19, "float[n, 2, p] x", "y = MaxPool<kernel_shape = [3], pads = [2, 0], strides = [2], ceil_mode = 1>(x)"),
        (18, IMAGE, "at = Constant<value = int64[2, 1] {1, -2}>() r = Relu(rows) y = ScatterND(rows, at, r)"),
        (13, TOKENS, 'y = Einsum<equation = "bqd,bkd,de->beq">(x, x, m)'),
        (
            14,
            STEPS,
            'y = LSTM<hidden_size = 3, direction = "bidirectional", clip = 0.9>(x, lw, lr, lb, "", "", "", lp)',
        ),
        (
            14,
            "float[3, 2, 2] x",
            "k = Constant<value = int32[2] {1, 3}>() "
            'y, z = GRU<hidden_size = 3, direction = "reverse">(x, gw, gr, gb, k)',
        ),
        (
            13,
            TOKENS,
            "a = com.microsoft.BiasGelu(x, g) c = com.microsoft.FastGelu(a, h) y = com.microsoft.QuickGelu(c)",
        ),
        (11, TOKENS, "y = LayerNormalization<axis = -1, epsilon = 0.1>(x, g, h)"),
        (13, TOKENS, "y = com.microsoft.FusedMatMul<transB = 1, alpha = 0.5>(x, x)"),
        (13, "float[n, 8] x", 'y = com.microsoft.FusedGemm<activation = "LeakyRelu", activation_alpha = 0.3>(x, m, g)'),
        (13, IMAGE, 'y = com.microsoft.FusedConv<activation = "Clip", activation_params = [0.0, 2.0]>(x, w, b)'),
        (
            13,
            TOKENS,
            'r = Relu(x) a, "", "", c = com.microsoft.SkipLayerNormalization<epsilon = 1e-5>(x, r, g, h, g) '
            "y = Add(a, c)",
        ),
        (
            13,
            TOKENS,
            "r = Relu(x) a = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 1e-5>(x, r, g) "
            "y = SimplifiedLayerNormalization(a, h)",
        ),
        (13, TOKENS, f"{KEPT} y = com.microsoft.Attention<num_heads = 2>(x, qkv, qkv_b, mask)"),
        (13, TOKENS, "y = com.microsoft.Attention<num_heads = 2, unidirectional = 1, scale = 0.1>(x, qkv, qkv_b)"),
        (13, TOKENS, f"{KEPT} r = Relu(x) y = com.microsoft.MultiHeadAttention<num_heads = 4>(x, r, x, qkv_b, mask)"),
    ],
)
def test_what_the_node_tests_leave_out(opset, inputs, nodes):
    checked(model_of(f"({inputs}) => (y) <float limit = {{1.0}}> {{ {nodes} }}", opset, **WEIGHTS))


@pytest.mark.parametrize("coordinates", ["half_pixel", "half_pixel_symmetric", "asymmetric"])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("option", ["antialias = 0", "antialias = 1", "antialias = 1, exclude_outside = 1"])
def test_resizing_by_uneven_scales_keeps_the_weights_of_the_original(coordinates, mode, option):
    attributes = f'mode = "{mode}", coordinate_transformation_mode = "{coordinates}", {option}'
    nodes = f'scales = Constant<value_floats = [1.0, 1.0, 0.73, 1.37]>() y = Resize<{attributes}>(x, "", scales)'
    checked(model_of(f"(float[1, 2, 100, 90] x) => (y) {{ {nodes} }}", 19))


def test_the_embedding_and_the_lengths_of_an_optimised_bert():
    graph = """(int32[n, s] ids, int32[n, s] kinds, int32[n, s] mask) => (y) {
        e, lengths = com.microsoft.EmbedLayerNormalization<epsilon = 1e-5>(ids, kinds, words, places, types, g, h, mask)
        y = com.microsoft.Attention<num_heads = 2>(e, qkv, qkv_b, lengths) }"""
    model = model_of(graph, words=(9, 8), places=(9, 8), types=(2, 8), g=(8,), h=(8,), qkv=(8, 24), qkv_b=(24,))
    inputs = {"ids": [[3, 8, 0], [1, 1, 5]], "kinds": [[0, 1, 1], [0, 0, 1]], "mask": [[1, 1, 1], [1, 1, 0]]}
    inputs = {name: np.array(rows, np.int32) for name, rows in inputs.items()}
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    graph, weights = graphc.import_model(model)
    np.testing.assert_allclose(graphc.compile(graph, "torch", weights)(inputs)["y"], expected, rtol=1e-4, atol=1e-4)
