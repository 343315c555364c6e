"""Folders of one quantised linear: worked examples of each packing, and what is refused."""

import json
import time

import pytest
import torch
from safetensors.torch import save_file
from support.stored_layers import product

from graphc.compiler.errors import GraphcError, UnsupportedError
from graphc.runtimes.files.quantized import dequantized, describe
from graphc.runtimes.files.safetensors_format import Reader
from graphc.runtimes.files.tensor_files import read_tensors

ROW, BYTES = [-8, -1, 0, 7, 1, 2, -3, 4], [-8, 112, 33, 77]
WORD, AWQ_WORD, SEVENS, EIGHTS = -978716560, -889759360, 0x77777777, 0x88888888 - (1 << 32)
NAN, SLIM = float("nan"), "quant_model_description.json"


def i8(values):
    return torch.tensor(values, dtype=torch.int8)


def i32(values):
    return torch.tensor(values, dtype=torch.int32)


def group(inputs=None, **weights):
    weights = {"num_bits": 4, "strategy": "group", "group_size": 4, "symmetric": False} | weights
    return {"config_groups": {"g": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}}


def slim(kind):
    return {"version": "1.0.0", "p.weight": kind}


EXAMPLES = {
    "ct": (
        {"quant_method": "compressed-tensors", "format": "pack-quantized", **group()},
        {
            "weight_packed": i32([[WORD]]),
            "weight_shape": torch.tensor([1, 8]),
            "weight_scale": torch.ones(1, 2),
            "weight_zero_point": i32([[8, 8]]),
        },
    ),
    "gptq": (
        {"quant_method": "gptq", "bits": 4, "group_size": 4},
        {
            "qweight": i32([[WORD] * 8]),
            "qzeros": i32([[SEVENS]] * 2),
            "scales": torch.ones(2, 8).half(),
            "g_idx": i32([0] * 4 + [1] * 4),
        },
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 2, "version": "GEMM"},
        {"qweight": i32([[AWQ_WORD]] * 2), "qzeros": i32([[EIGHTS]]), "scales": torch.ones(1, 8).half()},
    ),
    "w4a16": (
        slim("W4A16"),
        {"weight": i8([BYTES]), "weight_scale": torch.ones(1, 1), "weight_offset": torch.zeros(1, 1)},
    ),
    "w8a8": (
        slim("W8A8"),
        {
            "weight": i8([[10, -20, 30, 5]]),
            "input_scale": torch.tensor([0.05]),
            "input_offset": torch.tensor([3.0]),
            "deq_scale": torch.tensor([981668463]),
            "quant_bias": i32([175]),
            "bias": torch.tensor([0.25]),
        },
    ),
    "fp8": (
        {"quant_method": "fp8", "weight_block_size": [2, 2]},
        {"weight": torch.ones(3, 3).to(torch.float8_e4m3fn), "weight_scale_inv": torch.tensor([[1.0, 2], [3, 4]])},
    ),
}


@pytest.fixture
def write(tmp_path):
    """Writes an example with some settings and tensors changed. A tensor that is None is left out."""

    def write(example, settings=None, prefixes=("p",), others=None, **changes):
        settings, tensors = EXAMPLES[example][0] | (settings or {}), EXAMPLES[example][1] | changes
        stored = {f"{p}.{key}": value.clone() for p in prefixes for key, value in tensors.items() if value is not None}
        for old in tmp_path.iterdir():
            old.unlink()
        config, name = {"rms_norm_eps": 1e-6, "quantization_config": settings}, "model"
        if "quant_method" not in settings:
            (tmp_path / SLIM).write_text(json.dumps(config.pop("quantization_config")))
            name = "quant_model_weights"
        save_file(stored | (others or {}), tmp_path / f"{name}.safetensors")
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("example", "settings", "changes"),
    [
        ("ct", {}, {}),
        ("gptq", {}, {}),
        ("gptq", {"checkpoint_format": "gptq_v2"}, {"qzeros": i32([[EIGHTS]] * 2), "g_idx": None}),
        ("gptq", {"bits": 8, "dynamic": {"-:q": {}, "+:p": {"bits": 4}}}, {}),
        ("w4a16", {}, {}),
        ("w4a16", {"version": None}, {"weight": i8([ROW])}),
    ],
)
def test_one_row_in_each_packing(write, example, settings, changes):
    tensors = read_tensors(folder := write(example, settings, **changes))
    assert tensors["p.quant.weight"][0].tolist() == BYTES and not tensors["p.quant.zero"].any()
    assert dequantized(folder)["p.weight"][0].tolist() == ROW


def test_awq_packs_a_column_with_its_even_rows_first(write):
    assert dequantized(write("awq"))["p.weight"].T.tolist() == [ROW, ROW]


def test_gptq_adds_one_to_each_zero_point_with_no_carry(write):
    zeros = read_tensors(write("gptq", qzeros=i32([[0x7777770F]] * 2)))["p.quant.zero"]
    assert zeros[:, 0].tolist() == [-8, -7, 0, 0, 0, 0, 0, 0]


def test_a_static_layer_has_its_bias_once(write):
    folder = write("w8a8")
    found = product(read_tensors(folder), "p", describe(folder).linears["p"], torch.tensor([1, -0.5, 0.3, 7]))
    assert found.item() == pytest.approx(1.45)
    assert dequantized(folder)["p.weight"][0].tolist() == pytest.approx([0.2, -0.4, 0.6, 0.1])
    assert dequantized(folder)["p.bias"].item() == 0.25


def test_ordered_columns_of_compressed_tensors_are_sorted_by_group(write):
    index = [1, 0, 0, 1, 1, 0, 1, 0]
    folder = write("ct", group(actorder="group"), weight_g_idx=i32(index), weight_scale=torch.tensor([[1.0, 10]]))
    wanted = [value * 10**each for value, each in zip(ROW, index, strict=True)]
    assert dequantized(folder)["p.weight"].tolist() == [wanted]
    assert product(read_tensors(folder), "p", describe(folder).linears["p"], torch.eye(8))[:, 0].tolist() == wanted


def test_a_quantised_router_keeps_its_correction_bias(write):
    assert describe(write("w4a16", e_score_correction_bias=torch.ones(1))).shapes["p.e_score_correction_bias"] == (1,)


def test_a_row_may_end_within_a_word(write):
    folder = write("ct", weight_shape=torch.tensor([1, 6]), weight_scale=torch.tensor([[1.0, 10]]))
    assert dequantized(folder)["p.weight"].tolist() == [[-8, -1, 0, 7, 10, 20]]
    assert read_tensors(folder)["p.quant.scale"].tolist() == [[1, 1, 10]]


def test_fp8_blocks_may_be_cut_short_and_experts_stacked(write):
    wanted = torch.tensor([[1.0, 1, 2], [1, 1, 2], [3, 3, 4]])
    assert torch.equal(read_tensors(write("fp8"))["p.weight"], wanted)
    weight, scale = EXAMPLES["fp8"][1].values()
    stacked = {"experts.up": weight.expand(2, 3, 3).contiguous(), "experts.up_scale_inv": torch.stack([scale, -scale])}
    assert torch.equal(read_tensors(write("fp8", others=stacked))["experts.up"], torch.stack([wanted, -wanted]))


def test_only_fp8_is_described_without_tensors(write):
    ((folder := write("fp8")) / "model.safetensors").unlink()
    assert describe(folder).float_spec_serves and "widened" in describe(folder).notes[0]
    (write("gptq") / "model.safetensors").unlink()
    with pytest.raises(GraphcError, match="has no tensor files"):
        describe(folder)


def test_settings_are_found_beside_the_configuration_and_weights_in_a_pickle(write):
    folder = write("gptq")
    (folder / "config.json").write_text("{}")
    assert describe(folder) is None and "p.qweight" in read_tensors(folder)
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 4}')
    (folder / "model.safetensors").unlink()
    torch.save({f"p.{key}": value for key, value in EXAMPLES["gptq"][1].items()}, folder / "pytorch_model.bin")
    assert describe(folder).format == "gptq" and dequantized(folder)["p.weight"][0].tolist() == ROW


def test_modelslim_shards_come_before_the_float_weights_beside_them(write):
    folder = write("w4a16")
    (folder / "quant_model_weights.safetensors").rename(folder / "quant_model_weights-1.safetensors")
    index = {"weight_map": {"p.weight": "quant_model_weights-1.safetensors"}}
    (folder / "quant_model_weights.safetensors.index.json").write_text(json.dumps(index))
    save_file({"p.weight": torch.zeros(1, 8)}, folder / "model.safetensors")
    assert dequantized(folder)["p.weight"].tolist() == [ROW]
    (folder / "quant_model_description_w8a8.json").write_text("{}")
    with pytest.raises(GraphcError, match="several msModelSlim checkpoints"):
        describe(folder)


def test_an_early_norm_has_its_first_weight_for_float_linears(write):
    norm, linear = "layers.0.input_layernorm", "layers.0.self_attn.{}_proj"
    others = {
        f"{norm}.{key}": torch.full([4], 1.0 + n) for n, key in enumerate(["weight", "module.weight", "module.bias"])
    }

    def folder(**kinds):
        floats = {f"{linear.format(name)}.weight": torch.ones(1, 4) for name in kinds if kinds[name] == "FLOAT"}
        types = {f"{linear.format(name)}.weight": kind for name, kind in kinds.items()}
        quantized = [linear.format(name) for name in kinds if kinds[name] != "FLOAT"]
        return write("w8a8", types, ["p", *quantized], others | floats)

    smoothed = read_tensors(folder(q="W8A8", k="W8A8", o="FLOAT"))
    assert (smoothed[f"{norm}.weight"][0], smoothed[f"{norm}.bias"][0]) == (2, 3)
    plain = read_tensors(folder(q="FLOAT", k="FLOAT", o="W8A8"))
    assert plain[f"{norm}.weight"][0] == 1 and f"{norm}.bias" not in plain
    with pytest.raises(UnsupportedError, match=f"{norm} .* one weight for its float linears"):
        describe(folder(q="W8A8", k="FLOAT"))


@pytest.mark.parametrize(
    ("example", "settings", "name"),
    [
        *[("gptq", {"quant_method": name}, name) for name in ("bitsandbytes", "mxfp4", "hqq")],
        ("gptq", {"bits": 3}, "bits as 3"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"adapter": {"name": "lora"}}, "adapter"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("awq", {"zero_point": False}, "zero_point as false"),
        ("ct", {"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
        ("ct", {"format": "dense"}, "dense"),
        ("ct", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("ct", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("ct", {"kv_cache_scheme": {"num_bits": 4}}, "kv_cache_scheme.num_bits as 4"),
        ("ct", group(num_bits=2), "config_groups.g.weights.num_bits as 2"),
        ("ct", group({"num_bits": 4}), "input_activations.num_bits as 4"),
        ("ct", group({"dynamic": True, "strategy": "group"}), 'input_activations.strategy as "group"'),
        ("ct", group({"dynamic": True, "strategy": "token", "symmetric": False}), "symmetric as false"),
        *[("w8a8", slim(kind), f'p.weight as "{kind}"') for kind in ("W8A8S", "W4A4_DYNAMIC", "W8A8_MXFP8")],
        ("w8a8", {"attention.fa_q.scale": "FAQuant"}, "FAQuant"),
        ("w8a8", {"metadata": {"quarot": {"max_tp_size": 4}}}, "metadata.quarot"),
        ("w8a8", {"optional": {"quarot": {}}}, "optional"),
        ("w8a8", {"version": "2.0.0"}, "2.0.0"),
    ],
)
def test_another_scheme_is_refused_by_its_name(write, example, settings, name):
    with pytest.raises(UnsupportedError, match=f"{name}.* graphc does not read"):
        describe(write(example, settings))


def test_the_tensors_of_an_unknown_method_are_given_as_stored_with_a_warning(write, caplog):
    assert "p.qweight" in read_tensors(write("gptq", {"quant_method": "hqq"}))
    assert "method hqq" in caplog.text


NEEDED = [(name, key) for name in EXAMPLES for key in [*EXAMPLES[name][1]][1:] if key not in ("bias", "g_idx")]


def test_a_missing_or_misshapen_tensor_is_refused_with_its_key(write):
    for example, key in NEEDED:
        good = EXAMPLES[example][1][key]
        for wrong, words in [
            (None, f"lacks 'p.{key}'"),
            (good.new_zeros(5, 1), f"'p.{key}' in .* must have the shape"),
        ]:
            with pytest.raises(GraphcError, match=words):
                describe(write(example, **{key: wrong}))


@pytest.mark.parametrize(
    ("example", "settings", "changes", "words"),
    [
        ("gptq", {"desc_act": True}, {"g_idx": None}, "lacks 'p.g_idx'"),
        ("gptq", {}, {"g_idx": i32([0, 1])}, r"'p.g_idx' .* must have the shape \[8\]"),
        ("gptq", {}, {"qweight": None}, "lacks 'p.qweight'"),
        ("gptq", {}, {"qzeros": torch.ones(2, 1)}, "'p.qzeros' .* must be int32, and is float32"),
        ("gptq", {"group_size": "4"}, {}, "group_size .* must be a whole number"),
        ("ct", group(actorder="group"), {}, "lacks 'p.weight_g_idx'"),
        ("ct", {}, {"weight_shape": torch.tensor([1, 16])}, r"'p.weight_shape' .* is \[1, 16\]"),
        ("ct", {}, {"weight_global_scale": torch.ones(1)}, "'p.weight_global_scale' .* do not describe such a tensor"),
        ("ct", {"kv_cache_scheme": {"num_bits": 8}}, {"k_scale": torch.ones(1)}, "lacks 'p.v_scale'"),
        ("ct", {"kv_cache_scheme": {"num_bits": 8}}, {}, "has no k_scale"),
        ("w8a8", slim("FLOAT"), {}, "do not describe such a tensor"),
        ("w8a8", {"a.k_proj.kv_cache_scale": "C8"}, {}, "lacks 'a.k_proj.kv_cache_scale'"),
        ("w8a8", {"norm.bias": "FLOAT"}, {}, "lacks 'norm.bias'"),
        ("w8a8", {}, {"div.mul_scale": torch.ones(4)}, "'p.div.mul_scale' .* scales or rotates"),
        ("fp8", {"weight_block_size": [2]}, {}, "weight_block_size .* must be two sizes"),
    ],
)
def test_a_checkpoint_at_odds_with_its_settings_is_refused(write, example, settings, changes, words):
    with pytest.raises(GraphcError, match=words):
        describe(write(example, settings, **changes))


@pytest.mark.parametrize(
    ("example", "settings", "key", "values", "words"),
    [
        ("ct", {}, "weight_scale", torch.tensor([[1, NAN]]), r"nan at \[0, 1\], and a scale must be finite"),
        ("ct", group(symmetric=True), "weight_zero_point", i8([[0, 2]]), "the scheme is symmetric"),
        ("gptq", {}, "scales", torch.full((2, 8), torch.inf), "inf at"),
        ("gptq", {}, "g_idx", i32([0, 1] * 4), "reorders the columns"),
        ("gptq", {"desc_act": True}, "g_idx", i32([0] * 7 + [9]), "must assign 4 columns to each group"),
        ("w8a8", {}, "deq_scale", torch.tensor([0x7FC00000]), "nan at"),
        ("w8a8", {}, "input_scale", torch.zeros(1), "divided by it"),
        ("w8a8", {}, "input_offset", torch.tensor([200.0]), "from -128 to 127"),
        ("w4a16", {}, "weight_offset", torch.tensor([[0.5]]), "0.5 at .* a whole number"),
        ("w4a16", {"version": None}, "weight", i8([[0, 8]]), "from -8 to 7"),
        ("fp8", {}, "weight_scale_inv", torch.full((2, 2), NAN), "nan at"),
    ],
)
def test_a_bad_value_is_refused_when_it_is_read(write, example, settings, key, values, words):
    tensors = read_tensors(write(example, settings, **{key: values}))
    with pytest.raises(GraphcError, match=f"'p.{key}' in .*{words}"):
        dict(tensors)


def test_only_what_is_asked_for_is_read(write, monkeypatch):
    read, tensor = [], Reader.tensor
    monkeypatch.setattr(Reader, "tensor", lambda self, name: read.append(name) or tensor(self, name))
    folder = write("ct", prefixes=[f"experts.{number}.up" for number in range(50)])
    assert len(describe(folder).linears) == 50 and read == ["experts.0.up.weight_shape"]
    tensors = read_tensors(folder)
    read.clear()
    assert tensors["experts.7.up.quant.scale"].shape == (1, 2) and read == ["experts.7.up.weight_scale"]


@pytest.mark.slow
@pytest.mark.parametrize("example", ["ct", "w8a8", "gptq", "fp8"])
def test_45000_linears_are_described_in_seconds(write, example):
    prefixes = [f"model.layers.{number // 750}.mlp.experts.{number % 750}.up_proj" for number in range(45_000)]
    types = {f"{prefix}.weight": "W8A8" for prefix in prefixes} if example == "w8a8" else {}
    folder, start = write(example, types, ["p", *prefixes]), time.process_time()
    assert len(describe(folder).shapes) > 45_000
    print(f"{example}: {(seconds := time.process_time() - start):.1f} s")
    assert seconds < 20
