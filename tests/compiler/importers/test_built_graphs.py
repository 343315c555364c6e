"""Patterns, rolling and names, on graphs that are built by hand. They are far quicker than an export."""

import math

import numpy as np
import pytest
import torch

import graphc
from graphc.compiler import ops
from graphc.compiler.dtypes import BOOL, F16, F32
from graphc.compiler.importers.to_spec import rolling
from graphc.compiler.importers.to_spec.finishing import conclude
from graphc.compiler.importers.translate.builder import GraphBuilder

X = torch.tensor([[1.0, -2.0], [0.5, 3.0]])


def run(builder, result, weights=None, **inputs):
    builder.output("y", result)
    imported = conclude(builder, None)
    model = graphc.compile(graphc.load(imported.spec), "torch", weights or imported.weights)
    return model(**inputs)["y"], imported


def checkpoint(*keys):
    random = np.random.default_rng(0)
    return {key: random.standard_normal((2, 2), np.float32) for key in keys}


@pytest.mark.parametrize(("first", "second"), [("w", "w_t"), ("a b", "a_b")])
def test_a_weights_name_is_never_the_key_of_another(first, second):
    arrays = checkpoint(first, second)
    g = GraphBuilder("m", checkpoint_keys=arrays)
    a, b = (g.weight(key, array) for key, array in arrays.items())
    product = ops.Matmul() if first == "w" else ops.Mul()
    y, _ = run(g, g(ops.Sub(), g(product, g.input("x", F32, (2, 2)), a), b), x=X)
    scaled = X.numpy() @ arrays[first] if first == "w" else X.numpy() * arrays[first]
    np.testing.assert_allclose(y, scaled - arrays[second], rtol=1e-5)


@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_an_iteration_that_reads_the_next_layers_weight_gets_that_one(from_checkpoint):
    arrays = checkpoint(*(f"layers.{i}.{name}" for i in range(6) for name in ("w", "gain")))
    g = GraphBuilder("m", checkpoint_keys=arrays)
    y, expected = g.input("x", F32, (2, 2)), X.numpy()
    for i in range(5):
        g.path, keys = f"layers.{i}", (f"layers.{i}.w", f"layers.{i + 1}.gain")
        w, gain = (g.weight(key, arrays[key]) for key in keys)
        y = g(ops.Mul(), g(ops.Sub(), y, w), gain)
        expected = (expected - arrays[keys[0]]) * arrays[keys[1]]
    y, imported = run(g, y, arrays if from_checkpoint else None, x=X)
    assert imported.spec["params"] == {"depth": 5}
    np.testing.assert_allclose(y, expected, rtol=1e-5)


def test_a_table_that_every_block_rearranges_does_not_keep_them_from_rolling():
    g = GraphBuilder("m")
    y, table = g.input("x", F32, (2, 2)), g.weight("table", np.arange(4, dtype=np.float32))
    for i in range(3):
        g.path = f"layers.{i}"
        y = g(ops.Erf(), g(ops.Mul(), y, g.weight(f"layers.{i}.w", np.ones(2, np.float32))))
        y = g(ops.Tanh(), g(ops.Sub(), y, g.reshape(table, 2, 2)))
    assert run(g, y, x=X)[1].spec["params"] == {"depth": 3}


def test_infinity_is_not_the_tensor_that_is_called_inf():
    g = GraphBuilder("m")
    x = g.input("inf", F32, (2, 2))
    y, _ = run(g, g(ops.Where(), g(ops.Greater(), x, 0), x, math.inf), inf=X)
    assert y.tolist() == [[1, math.inf], [0.5, 3]]


def test_the_first_key_for_every_query_is_not_a_causal_mask():
    g = GraphBuilder("m")
    n = g.dim("n", 3)
    q = g.input("q", F32, (1, 1, n, 2))
    mask = g.slice(g.slice(g.expand(g.constant(np.arange(80)[None] == 0), 80, 80), 0, 0, n), 1, 0, n)
    y, _ = run(g, g(ops.Sdpa(), q, q, q, mask), q=X[None, None])
    torch.testing.assert_close(y[0, 0], X[[0, 0]])


def test_an_activation_of_a_roots_reciprocal_is_not_that_of_the_root():
    g = GraphBuilder("m")
    root = g(ops.Sqrt(), g.input("x", F32, (2, 2)))
    gate = g(ops.Add(), g(ops.Erf(), g(ops.Div(), math.sqrt(0.5), root)), 1)
    y, _ = run(g, g(ops.Mul(), g(ops.Div(), 0.5, root), gate), x=X.abs())
    torch.testing.assert_close(y, torch.nn.functional.gelu(X.abs().rsqrt()))


@pytest.mark.parametrize(("dtype", "noted"), [(F16, True), (F32, False)])
def test_a_fill_that_sdpa_cannot_follow_in_a_hidden_row_is_noted(dtype, noted):
    g = GraphBuilder("m")
    q, keep = g.input("q", dtype, (2, 2)), g.input("keep", BOOL, (2, 2))
    scores = g(ops.Where(), keep, g(ops.Matmul(), q, g.swap(q, 0, 1)), g.constant(-1e4, dtype))
    g.output("y", g(ops.Matmul(), g(ops.Softmax(), scores), q))
    assert any("all masked" in note for note in conclude(g, None).notes) is noted


def test_a_deep_model_whose_every_block_is_an_output_rolls_within_each(monkeypatch):
    tried, wired = [], rolling._Roller._wired
    monkeypatch.setattr(rolling._Roller, "_wired", lambda *given: tried.append(1) or wired(*given))
    g = GraphBuilder("m")
    x = g.input("x", F32, (2,))
    for block in range(40):
        for _ in range(4):
            x = g(ops.Tanh(), g(ops.Mul(), x, g.weight("w", np.ones(2, np.float32))))
        g.output(f"y{block}", x := g(ops.Neg(), x))
    assert [len(each.iterations) for each in rolling.rolled(g) if isinstance(each, rolling.Loop)] == [4] * 40
    assert len(tried) < 20 * len(g.nodes)
