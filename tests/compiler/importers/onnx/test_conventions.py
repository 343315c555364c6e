"""ONNX's pads and resizes on free sizes, and its writes at computed places, against onnxruntime."""

import io

import numpy as np
import onnx
import pytest
import torch
from support.onnx_graphs import checked, model_of, refusal

import graphc

IMAGE = "float[1, 2, h, w] x"
CACHE = "float[n, 2, 8, 3] x, float[n, 2, t, 3] new"
SCALES = "scales = Constant<value_floats = [1.0, 1.0, 0.75, 1.5]>()"
SIZES = "sizes = Constant<value_ints = [1, 2, 5, 16]>()"


@pytest.mark.parametrize(
    "nodes",
    [
        f'{SCALES} y = Resize(x, "", scales)',
        f'{SCALES} y = Resize<mode = "cubic", exclude_outside = 1>(x, "", scales)',
        f'{SIZES} y = Resize<mode = "linear", antialias = 1>(x, "", "", sizes)',
        f'{SIZES} y = Resize<mode = "linear", coordinate_transformation_mode = "asymmetric">(x, "", "", sizes)',
        'y = Conv<auto_pad = "SAME_LOWER", strides = [2, 3]>(x, k)',
        'y = AveragePool<auto_pad = "SAME_UPPER", kernel_shape = [4, 3], strides = [2, 2]>(x)',
        "y = LpPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 0, 1], p = 3>(x)",
        "p = Constant<value_ints = [0, 0, 1, -2, 0, 0, 2, 1]>() v = ReduceMax<keepdims = 0>(x) y = Pad(x, p, v)",
    ],
)
def test_images_whose_free_sizes_are_odd(nodes):
    example = np.random.default_rng(0).normal(size=(1, 2, 13, 11)).astype("f")
    imported = checked(model_of(f"({IMAGE}) => (y) {{ {nodes} }}", 19, k=(3, 2, 4, 2)), example)
    assert list(imported.spec["dims"]) == ["h", "w"]


def test_a_fractional_scale_leaves_the_sizes_free_without_an_example():
    imported = checked(model_of(f'({IMAGE}) => (y) {{ {SCALES} y = Resize<mode = "linear">(x, "", scales) }}', 19))
    assert list(imported.spec["dims"]) == ["h", "w"]


@pytest.mark.parametrize(
    ("places", "nodes"),
    [
        *(
            ("int64[n, 2, t, 3]", f'y = ScatterElements<axis = 2, reduction = "{reduction}">(x, at, new)')
            for reduction in ("none", "add", "max")
        ),
        *(("int64[n, 2, t, 3]", f'y = ScatterND<reduction = "{kind}">(x, at, new)') for kind in ("none", "add", "min")),
    ],
)
def test_scatters_to_places_that_an_input_gives(places, nodes):
    checked(model_of(f"({CACHE}, {places} at) => (y) {{ {nodes} }}"))


class Cache(torch.nn.Module):
    def forward(self, cache, new, places, start):
        sliced, indexed = cache.clone(), cache.clone()
        sliced[:, :, start : start + new.shape[2]] = new
        indexed[:, :, places] = new
        return sliced, indexed, cache.index_copy(2, places, new), cache[:, :, start : start + 2]


@pytest.mark.filterwarnings("ignore")
def test_the_writes_of_a_cache_as_torch_exports_them():
    inputs = torch.randn(2, 2, 8, 3), torch.randn(2, 2, 3, 3), torch.tensor([6, 1, 4]), torch.tensor(5)
    free = {"cache": {0: "batch"}, "new": {0: "batch", 2: "tokens"}, "places": {0: "tokens"}}
    names, file = ["cache", "new", "places", "start"], io.BytesIO()
    torch.onnx.export(Cache(), inputs, file, input_names=names, dynamic_axes=free, dynamo=False)
    checked(onnx.load_from_string(file.getvalue()), inputs)


def test_a_slice_whose_length_the_values_decide_is_refused():
    nodes = "zero = Constant<value_ints = [0]>() y = Slice(x, zero, stop)"
    assert "its length must be known" in refusal(model_of(f"(float[8] x, int64[1] stop) => (y) {{ {nodes} }}"))


@pytest.mark.parametrize("fill", [np.finfo("f").min, -1e9])
def test_a_mask_that_the_exporter_folded_runs_in_half_precision(fill):
    scores = "k = Transpose<perm = [0, 1, 3, 2]>(x) s = MatMul(x, k) m = Add(s, mask)"
    model = model_of(f"(float[1, 2, 8, 4] x) => (y) {{ {scores} p = Softmax(m) y = MatMul(p, x) }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.triu(np.full((8, 8), fill, "f"), 1), "mask"))
    imported, x = checked(model), torch.randn(1, 2, 8, 4, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    expected = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True, scale=1)
    for dtype in ("float16", "bfloat16"):
        y = graphc.compile(graphc.load(imported.spec, dtype=dtype), "torch", imported.weights)(x=x)["y"]
        assert (y - expected).norm() < 0.01 * expected.norm()
