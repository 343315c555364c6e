"""Each way in which attention, rope and the norms reach ATB's kernels, at real and at tiny sizes."""

import re

import pytest
import torch
from support import assert_verified, case, spec

import graphc
from graphc.compiler.targets import Options, get_target
from graphc.compiler.targets.atb import partition
from graphc.runtimes.atb_sim.bindings import GraphOperation

ATB = get_target("atb")
DTYPES = ("float16", "bfloat16")
PHASES = {"prefill": "attention", "extend": "extend_attention", "decode": "paged_attention"}
NEW, CACHED = (1, 300, 37), (150, 0, 291)
"""For each sequence, the tokens of this call and those before it. The longest takes more than one tile."""

FORMS = {
    "tiny window": {"size": 8, "window": 5},
    "tiny sinks": {"size": 8, "window": 21, "sinks": True},
    "tiny cap": {"size": 8, "window": 5, "softcap": 2, "sinks": True},
    "small blocks": {"size": 8, "value_size": 12, "block": 4, "window": 6},
    "gemma2": {"size": 256, "softcap": 50},
    "gemma2 window": {"size": 256, "softcap": 50, "window": 128},
    "gemma3": {"size": 256},
    "gemma3 window": {"size": 256, "window": 128},
    "gpt_oss": {"size": 64, "heads": 8, "kv_heads": 1, "sinks": True},
    "gpt_oss window": {"size": 64, "heads": 8, "kv_heads": 1, "sinks": True, "window": 128},
    "deepseek_v3": {"size": 192, "value_size": 128, "kv_heads": 4},
    "wide heads": {"size": 640, "heads": 2},
    "no scale": {"size": 8, "scale": 0, "sinks": True},
}
QUICK = ("tiny window", "tiny sinks", "tiny cap", "small blocks")


def indices(phase, block):
    """The integer inputs, with each sequence's blocks scattered and an invalid one in each unused place."""
    new = torch.tensor((1, 1, 1) if phase == "decode" else NEW, dtype=torch.int32)
    if phase == "prefill":
        return {"seq_len": new}
    lengths = new + torch.tensor(CACHED, dtype=torch.int32)
    width = 352 // block
    tables = torch.randperm(3 * width, generator=torch.Generator().manual_seed(0)).view(3, width).int()
    tables[torch.arange(width) * block >= lengths[:, None]] = -1
    return {"block_tables": tables, "context_lens": lengths, **({"seq_len": new} if phase == "extend" else {})}


def poisoned(cache, given):
    """With NaN in each row that no sequence has."""
    block, used = cache.shape[1], torch.zeros(cache.shape[:2], dtype=torch.bool)
    for table, length in zip(given["block_tables"].long(), given["context_lens"], strict=True):
        used[table[torch.arange(length) // block], torch.arange(length) % block] = True
    return cache.where(used[..., None, None], torch.nan)


def layers(phase, dtype, size, value_size=None, heads=4, kv_heads=2, block=16, sinks=False, depth=2, **attributes):
    """Layers of one attention node each, and their inputs."""
    given = indices(phase, block)
    latent = "latent" in attributes
    rows = ["n"] if phase == "prefill" else [3 * 352 // block, block]
    floats = {"q": ["n", heads, size], "k": [*rows, kv_heads, size]}
    floats |= {} if latent else {"v": [*rows, kv_heads, value_size or size]}
    shapes = {"block_tables": ["n" if phase == "decode" else "b", "width"]}
    shapes |= dict.fromkeys(("seq_len", "context_lens"), shapes["block_tables"][:1])
    inputs = {**floats, **{name: {"shape": shapes[name], "dtype": "int32"} for name in given}}
    node = {"op": PHASES[phase], "in": [*inputs, *["sinks"] * sinks], "out": "mixed", **attributes}
    node |= {"causal": True} if phase == "prefill" and "causal" not in node else {}
    node |= {"op": "latent_attention", "value_size": node.pop("latent")} if latent else {}
    total = ["n", heads, node.get("value_size") or value_size or size]
    layer = {
        "inputs": {"total": total, **inputs},
        "weights": {"sinks": [heads]} if sinks else {},
        "nodes": [node, {"op": "add", "in": ["total", "mixed"], "out": "y"}],
        "outputs": ["y"],
    }
    call = {"call": "layer", "name": "layers", "repeat": depth, "in": ["total", *inputs], "out": "y"}
    sizes = {"n": 3 if phase == "decode" else sum(NEW), "b": 3, "width": 352 // block}
    used = {"n", *(dim for name in given for dim in shapes[name])}
    sections = {"inputs": {"total": total, **inputs}, "dims": {dim: sizes[dim] for dim in sorted(used)}}
    generator = torch.Generator().manual_seed(0)
    for name, shape in {"total": total, **floats}.items():
        values = torch.randn([sizes.get(each, each) for each in shape], generator=generator)
        given[name] = (poisoned(values, given) if values.ndim == 4 else values).to(getattr(torch, dtype))
    return graphc.load(spec([call], dtype=dtype, graphs={"layer": layer}, **sections)), given


def source(graph):
    return ATB.generate(graph, Options())["model.py"]


@pytest.mark.parametrize(
    ("form", "phase", "dtype"),
    [
        case(form, phase, dtype, slow=form not in QUICK or dtype != DTYPES[(row + column) % 2])
        for row, form in enumerate(FORMS)
        for column, phase in enumerate(PHASES)
        for dtype in DTYPES
    ],
)
def test_attention_verifies(verify_on, form, phase, dtype):
    graph, inputs = layers(phase, dtype, **FORMS[form])
    assert_verified(verify_on("atb", graph, inputs=inputs))


@pytest.mark.parametrize("more", [{"sinks": True}, {"softcap": 2}])
def test_attention_that_is_not_causal(verify_on, more):
    graph, inputs = layers("prefill", "float16", 8, causal=False, depth=1, **more)
    assert_verified(verify_on("atb", graph, inputs=inputs))


@pytest.mark.parametrize("phase", ["extend", "decode"])
@pytest.mark.parametrize(
    ("size", "latent", "heads", "block", "dtype"),
    [
        case(24, 16, 2, 16, "float16", slow=False),
        case(24, 16, 2, 8, "bfloat16", slow=True),
        *(case(576, 512, 16, 16, dtype, slow=True) for dtype in DTYPES),
    ],
)
def test_a_latent_cache_verifies(verify_on, phase, size, latent, heads, block, dtype):
    graph, inputs = layers(phase, dtype, size, heads=heads, kv_heads=1, block=block, latent=latent)
    assert ("mlaVHeadSize" in source(graph)) == (block == 16)
    assert_verified(verify_on("atb", graph, inputs=inputs))


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("form", ["gemma3 window", "gpt_oss", "gpt_oss window", "deepseek_v3"])
def test_real_models_get_the_fused_kernel(form, phase):
    text = source(layers(phase, "bfloat16", **FORMS[form])[0])
    assert text.count('"SelfAttention"' if phase == "prefill" else '"PagedAttention"') == 1
    assert ("CALC_TYPE_SPEC" in text) == (phase == "extend") and '"Softmax"' not in text


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("form", ["tiny window", "tiny sinks", "tiny cap"])
def test_the_layers_share_their_mask_and_its_tables(form, phase):
    texts = (source(layers(phase, "float16", depth=depth, **FORMS[form])[0]) for depth in (9, 5))
    deep, shallow = (re.sub(r" *self.tensors\[.*\n", "", text) for text in texts)  # without the work at load
    assert deep == shallow.replace("range(5)", "range(9)").replace("i == 4", "i == 8")
    layer = deep[deep.index("class Layer") :].partition("\n\n\n")[0]
    assert deep.count("ELEWISE_LOGICAL_OR") == ((form, phase) != ("tiny sinks", "decode"))
    assert "ELEWISE_LOGICAL_OR" not in layer


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("form", ["tiny window", "tiny sinks", "tiny cap"])
def test_no_mask_is_uploaded(monkeypatch, form, phase):
    graph, inputs = layers(phase, "float16", **FORMS[form])
    model = graphc.compile(graph, "atb")
    fed, forward = [], GraphOperation.forward
    monkeypatch.setattr(GraphOperation, "forward", lambda op, *maps: fed.append(maps[0]) or forward(op, *maps))
    model(inputs)
    tables = [tensor.numel() for name, tensor in fed[0].items() if name not in graph.inputs]
    assert 0 < max(tables) <= 2 * (sum(NEW) + sum(CACHED))


@pytest.mark.parametrize("phase", PHASES)
def test_a_soft_cap_takes_scores_beyond_float16(verify_on, phase):
    graph, inputs = layers(phase, "float16", 8, softcap=2, window=5, depth=1)
    inputs |= {name: inputs[name] * 2000 for name in "qk"}
    assert_verified(verify_on("atb", graph, inputs=inputs))


@pytest.mark.parametrize("more", [{}, {"softcap": 2}])
def test_a_sink_of_minus_infinity_is_no_sink(more):
    results = []
    for sinks in (False, True):
        graph, inputs = layers("prefill", "float16", 8, sinks=sinks, depth=1, **more)
        weights = {"layers.0.sinks": torch.full((4,), -torch.inf).half()} if sinks else {}
        results.append(graphc.compile(graph, "atb", weights)(inputs)["y"])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("form", ["tiny sinks", "tiny cap"])
def test_a_copy_may_get_its_sinks_in_a_later_stage(monkeypatch, form):
    """A layer that is too large for one graph is cut into stages, and the write is in place."""
    graph, inputs = layers("decode", "float16", **FORMS[form])
    weights = {f"layers.{index}.sinks": torch.arange(4).half() for index in range(2)}
    whole = graphc.compile(graph, "atb", weights)(inputs)["y"]
    monkeypatch.setattr(partition, "MAX_TENSORS", 8)
    monkeypatch.setattr(partition, "_KERNELS_IN_A_STAGE", 1)
    assert "class Layer(" not in source(graph)
    assert torch.equal(graphc.compile(graph, "atb", weights)(inputs)["y"], whole)


def test_block_tables_that_the_graph_computes_are_refused():
    inputs = {"q": ["b", 2, 8], "k": [4, 16, 2, 8], "lengths": {"shape": ["b"], "dtype": "int32"}}
    inputs["first"] = {"shape": ["b", 2], "dtype": "int32"}
    nodes = [
        {"op": "add", "in": ["first", 1], "out": "tables"},
        {"op": "paged_attention", "in": ["q", "k", "k", "tables", "lengths"], "out": "y", "window": 3},
    ]
    with pytest.raises(graphc.UnsupportedError, match="block tables on the host, and 'tables' is computed"):
        source(graphc.load(spec(nodes, dtype="float16", dims={"b": 2}, inputs=inputs)))


@pytest.mark.parametrize(("style", "width", "dtype"), [("half", 4, "bfloat16"), ("interleaved", 8, "float16")])
def test_a_narrow_partial_rope_from_positions(verify_on, style, width, dtype):
    """The angles are made on the host, and the device runs one Rope on wider heads."""
    nodes = [
        {"op": "cast", "in": "positions", "out": "places", "to": "float32"},
        {"op": "mul", "in": ["places", "speeds"], "out": "angles"},
        {"op": "cos", "in": "angles", "out": "cos"},
        {"op": "sin", "in": "angles", "out": "sin"},
        {"op": "rope", "in": ["q", "k", "cos", "sin"], "out": ["y", "z"], "style": style},
    ]
    inputs = {"q": ["n", 4, 12], "k": ["n", 1, 12], "positions": {"shape": ["n", 1], "dtype": "int64"}}
    weights = {"speeds": {"shape": [width], "dtype": "float32"}}
    graph = graphc.load(spec(nodes, ("y", "z"), dtype=dtype, dims={"n": 5}, inputs=inputs, weights=weights))
    assert set(re.findall(r'BaseOperation\(\s*"(\w+)"', source(graph))) <= {"Rope", "Gather", "Split", "Concat"}
    assert source(graph).count('"Rope"') == 1
    assert_verified(verify_on("atb", graph))


@pytest.mark.parametrize(("width", "dtype"), [(24, "bfloat16"), (8, "float16"), (8, "float32")])
def test_a_narrow_norm_with_one_added_to_its_gain(verify_on, width, dtype):
    node = {"op": "rms_norm", "in": ["x", "w"], "out": "y", "plus_one": True}
    graph = graphc.load(spec([node], dtype=dtype, dims={"n": 3}, inputs={"x": ["n", 2, width]}, weights={"w": [width]}))
    assert ("GEMMA_MODEL" in source(graph)) == (dtype != "float32")
    assert_verified(verify_on("atb", graph))


def test_a_slice_of_a_weight_is_taken_at_load_and_not_copied_for_each_token(verify_on):
    nodes = [
        {"op": "reshape", "in": "w", "out": "heads", "shape": [4, 12, 16]},
        {"op": "slice", "in": "heads", "out": "part", "axis": 1, "start": 4},
        {"op": "transpose", "in": "part", "out": "up", "perm": [0, 2, 1]},
        {"op": "matmul", "in": ["x", "up"], "out": "y"},
    ]
    sections = {"dims": {"n": 3}, "inputs": {"x": ["n", 4, 1, 16]}, "weights": {"w": [48, 16]}}
    graph = graphc.load(spec(nodes, dtype="float16", **sections))
    assert re.findall(r'BaseOperation\(\s*"(\w+)"', source(graph)) == ["Transpose", "Linear", "Transpose"]
    assert_verified(verify_on("atb", graph))
