"""Whole quantised decoders, read layer by layer."""

import pytest
import torch
from safetensors.torch import load_file
from support import quantizing
from support.decoders import calls, tiny_config, tiny_model
from support.stored_layers import IDS, largest_error, watched

import graphc
from graphc.runtimes.files.quantized import dequantized, describe
from graphc.runtimes.files.tensor_files import read_tensors

ATTENTION, EPS = "model.layers.0.self_attn", 1e-6
MIXED = {"down_proj": "W8A8_DYNAMIC", "k_proj": "FLOAT", "o_proj": "W8A16"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("float")
    tiny_model(tiny_config("llama", num_hidden_layers=1, attention_bias=True, rms_norm_eps=EPS), folder)
    return folder


def shapes(tensors):
    return {key: tuple(tensors[key].shape) for key in tensors}


@pytest.mark.parametrize(
    ("scheme", "options", "wanted"),
    [
        ("W8A8", {}, (8, 1, "dynamic", False)),
        ("W8A8", {"symmetric": False}, (8, 1, "dynamic", True)),
        ("W8A8-static", {"strategy": "tensor"}, (8, 1, "static", False)),
        ("W8A8-static", {"symmetric_input": False}, (8, 1, "static", False)),
        ("W8A8-static", {"symmetric_input": False, "group_size": 32}, (8, 2, "static", True)),
        ("W8A16", {"symmetric": False}, (8, 1, "float", True)),
        ("W4A16", {"strategy": "tensor", "symmetric": False}, (4, 1, "float", True)),
        ("W4A16", {"group_size": 16, "symmetric": False}, (4, 4, "float", True)),
        ("W4A8", {"group_size": 32}, (4, 2, "dynamic", True)),
    ],
)
def test_compressed_tensors_matches_its_library(source, tmp_path, scheme, options, wanted):
    model = quantizing.library_model(quantizing.compressed(source, tmp_path, scheme, **options))
    assert largest_error(tmp_path, watched(model), EPS) < 2e-6
    found, theirs = describe(tmp_path), model.state_dict()
    linear = found.linears[f"{ATTENTION}.q_proj"]
    assert (linear.bits, linear.groups, linear.activations, linear.weight_only) == wanted
    assert found.shapes == shapes(read_tensors(source)) == shapes(floats := dequantized(tmp_path))
    assert all(torch.equal(floats[key], theirs[key]) for key in floats)


@pytest.mark.parametrize(
    "weights",
    [{"strategy": "tensor"}, {"strategy": "channel"}, {"strategy": "block", "block_structure": [32, 16]}],
)
def test_fp8_of_compressed_tensors_is_widened_as_its_library_does(source, tmp_path, weights):
    from compressed_tensors.quantization import QuantizationScheme

    inputs = {"type": "float", "strategy": "tensor"}
    scheme = QuantizationScheme(targets=["Linear"], weights={"type": "float", **weights}, input_activations=inputs)
    model = quantizing.library_model(quantizing.compressed(source, tmp_path, scheme))
    model(IDS)  # the library widens its weights at the first call
    found, tensors = describe(tmp_path), read_tensors(tmp_path)
    assert found.float_spec_serves and "widened" in found.notes[0]
    assert tensors.keys() == read_tensors(source).keys()
    assert all(torch.equal(tensors[key], model.state_dict()[key]) for key in tensors)


def test_the_most_exact_target_gives_a_linear_its_scheme(source, tmp_path):
    from compressed_tensors.quantization import QuantizationScheme

    targets = {"Linear": 8, r"re:.*mlp\.": 4, "model.layers.0.mlp.up_proj": 8}
    groups = [
        QuantizationScheme(targets=[target], weights={"num_bits": bits, "strategy": "channel"})
        for target, bits in targets.items()
    ]
    model = quantizing.library_model(quantizing.compressed(source, tmp_path, groups, ignore=["re:.*o_proj"]))
    bits = {prefix.rpartition(".")[2]: linear.bits for prefix, linear in describe(tmp_path).linears.items()}
    assert bits == {"q_proj": 8, "k_proj": 8, "v_proj": 8, "gate_proj": 4, "up_proj": 8, "down_proj": 4}
    assert largest_error(tmp_path, watched(model), EPS) < 2e-6


@pytest.mark.parametrize(("strategy", "width"), [("tensor", 1), ("attn_head", 64)])
def test_an_int8_cache_of_compressed_tensors_is_scaled_by_channel(source, tmp_path, strategy, width):
    quantizing.compressed(source, tmp_path, "W8A8", kv_cache={"strategy": strategy, "symmetric": False})
    stored, tensors = load_file(tmp_path / "model.safetensors"), read_tensors(tmp_path)
    assert describe(tmp_path).caches == {ATTENTION: width}
    for ours, theirs in {"k_scale": "k_scale", "v_scale": "v_scale", "v_zero": "v_zero_point"}.items():
        found, by_head = tensors[f"{ATTENTION}.quant.{ours}"], stored[f"{ATTENTION}.{theirs}"].view(-1, 1)
        assert found.shape == (1, width) and (found.view(len(by_head), -1) == by_head).all()


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (quantizing.modelslim, {"kind": "W8A8", "smooth": True, "types": MIXED, "kv_cache": True}),
        (quantizing.modelslim, {"kind": "W8A8", "smooth": True, "old": True}),
        (quantizing.modelslim, {"kind": "W8A8_MIX"}),
        (quantizing.modelslim, {"kind": "W8A8_DYNAMIC", "group_size": 32}),
        (quantizing.modelslim, {"kind": "W4A16"}),
        (quantizing.modelslim, {"kind": "W4A16", "group_size": 16}),
        (quantizing.modelslim, {"kind": "W4A16", "group_size": 16, "old": True}),
        (quantizing.modelslim, {"kind": "W4A8_DYNAMIC"}),
        (quantizing.modelslim, {"kind": "W4A8_DYNAMIC", "group_size": 32}),
        (quantizing.gptq, {"group_size": -1, "format": "gptq_v2"}),
        (quantizing.gptq, {"group_size": 40, "desc_act": True}),
        (quantizing.gptq, {"bits": 8, "desc_act": True}),
        (quantizing.awq, {}),
        (quantizing.float8, {}),
    ],
)
def test_a_format_stands_for_the_model_that_was_written(source, tmp_path, write, options):
    model = write(source, tmp_path, **options).model
    assert largest_error(tmp_path, watched(model), EPS) < 2e-6
    floats, found = dequantized(tmp_path), describe(tmp_path)
    for key in read_tensors(source):
        if key.endswith(".weight"):
            torch.testing.assert_close(floats[key], model.state_dict()[key], rtol=3e-7, atol=0)
    assert found.shapes.keys() == floats.keys() - {f"{norm}.bias" for norm in found.norm_biases}
    assert found.shapes.items() >= shapes(read_tensors(source)).items()
    assert len(found.norm_biases) == 2 * options.get("smooth", 0)
    assert found.caches == ({ATTENTION: 64} if options.get("kv_cache") else {})


def test_linears_share_an_input_only_if_they_treat_it_alike(source, tmp_path):
    static = describe(quantizing.modelslim(source, tmp_path / "static", "W8A8").folder).linears
    keys = {name: static[f"{ATTENTION}.{name}_proj"].input_key for name in "qkvo"}
    assert keys["q"] == keys["k"] == keys["v"] != keys["o"] and len({*keys.values()}) == 2
    ordered = describe(quantizing.gptq(source, tmp_path / "ordered", desc_act=True).folder).linears
    assert len({linear.input_key for linear in ordered.values()}) == 3  # the widths are 64, 96 and 128


@pytest.mark.slow
def test_ranks_read_their_slices_of_the_converted_tensors(source, tmp_path):
    folder, inputs = quantizing.awq(source, tmp_path, group_size=16).folder, calls(96)[1][0][1]
    whole = graphc.compile(folder, "torch")(inputs)["logits"]
    shared = graphc.compile(graphc.load(folder), "torch", folder, tensor_parallel=2)(inputs)["logits"]
    torch.testing.assert_close(shared, whole, rtol=1e-4, atol=1e-4)
