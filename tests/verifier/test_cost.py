"""`graphc verify --baseline`: what quantising cost."""

import dataclasses
import functools
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import SMOLLM2, quantizing
from support.browser import opened
from support.decoders import tiny_config, tiny_model
from support.tiny_llama import write_tokenizer

import graphc
from graphc import _baseline
from graphc.cli.verdict import show
from graphc.runtimes.files import hub
from graphc.runtimes.files.tensor_files import read_tensors
from graphc.runtimes.process import system_limits
from graphc.verifier.progress import silent
from graphc.verifier.report.page import page
from graphc.verifier.report.verification import Report, Result

IDS = torch.randint(2, 96, (24,), generator=torch.Generator().manual_seed(3)).tolist()
DEPTH = 4
SETTINGS = {"vocab_size": 260}
loaded = functools.cache(graphc.load)


@pytest.fixture(scope="module", autouse=True)
def each_baseline_is_traced_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_baseline, "Pretrained", functools.cache(_baseline.Pretrained))
        yield


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    tiny_model(tiny_config("llama", **SETTINGS), folder := tmp_path_factory.mktemp("float"))
    return folder


@pytest.fixture(scope="module")
def static(floats, tmp_path_factory):
    """Its norms are smoothed, and the projections of one layer are not quantised alike."""
    types = {r"\.2\.self_attn\.k_proj": "FLOAT"}
    return quantizing.modelslim(floats, tmp_path_factory.mktemp("static"), "W8A8", smooth=True, types=types)


def report_of(folder, baseline, weights=None, prompt=IDS):
    """With no verification. `weights` is a folder whose tensors replace those of the first."""
    compared = _baseline.Baseline(loaded(folder), baseline, read_tensors(weights or folder), prompt, raw=False)
    return compared.add_cost(Report("model", "float32", "given weights", "none"), silent)


def cost_of(*arguments, **options):
    return report_of(*arguments, **options).to_dict()["cost"]


def scaled(folder, out, factors):
    """A copy of the checkpoint, in which some tensors are multiplied."""
    (path,) = shutil.copytree(folder, out, dirs_exist_ok=True).glob("*.safetensors")
    tensors = load_file(path)
    save_file(tensors | {key: tensors[key] * factor for key, factor in factors.items()}, path, {"format": "pt"})
    return out


def library_figures(baseline, model, ids=IDS):
    p, q = (each(torch.tensor([ids])).logits[0].double().log_softmax(-1) for each in (baseline, model))
    divergences = torch.nn.functional.kl_div(q, p, reduction="none", log_target=True).sum(-1)
    return float(divergences.mean()), float(divergences.max()), float((p.argmax(-1) == q.argmax(-1)).double().mean())


def one_layer_at_a_time(baseline, model, ids):
    """The mean KL divergence if only that layer is quantised."""
    truth, layers, found = baseline(torch.tensor([ids])), baseline.model.layers, {}
    for index, kept in enumerate(list(layers)):
        layers[index] = model.model.layers[index]
        found[f"layers.{index}"], _, _ = library_figures(lambda _: truth, baseline, ids)
        layers[index] = kept
    return found


@pytest.mark.parametrize(("layer", "linear"), [(0, "mlp.down_proj"), (2, "self_attn.v_proj"), (3, "self_attn.o_proj")])
@pytest.mark.parametrize("scale", ["weight", "input"])
def test_a_badly_scaled_layer_is_ranked_first(floats, static, tmp_path, layer, linear, scale):
    """The input's scale is a quarter of what it should be, and the product's scale agrees with it."""
    factors = {"deq_scale": 1.5} if scale == "weight" else {"deq_scale": 0.25, "input_scale": 0.25}
    factors = {f"model.layers.{layer}.{linear}.{key}": factor for key, factor in factors.items()}
    if scale == "input" and linear.endswith("v_proj"):  # it shares its quantiser with q_proj
        factors |= {key.replace("v_proj", "q_proj"): factor for key, factor in factors.items()}
    cost = cost_of(static.folder, floats, scaled(static.folder, tmp_path, factors))
    first = cost["layers"][0]
    assert first["name"] == f"layers.{layer}" and first["share"] > 0.5 and f"layers.{layer} causes" in cost["summary"]
    (node,) = first["linears"][0]["nodes"]
    assert linear.rpartition(".")[2] in node
    assert sum(each["share"] for each in cost["layers"]) == pytest.approx(1)
    if scale == "input":
        (own,) = (each for each in cost["saturation"] if each["node"].startswith(node))
        assert own["clipped"] > 0 and own["span"] > 2


def test_the_clipped_share_is_that_of_the_librarys_activations(floats, static, tmp_path):
    cost, seen = cost_of(static.folder, floats), []
    linear = static.model.model.layers[0].self_attn.q_proj
    with linear.register_forward_pre_hook(lambda _, given: seen.append(given[0]), prepend=True):
        kl, _, _ = library_figures(quantizing.library_model(floats), static.model)
    narrow = scaled(static.folder, tmp_path, {f"model.layers.0.self_attn.{x}_proj.input_scale": 0.5 for x in "qkv"})
    stored, saturation = read_tensors(narrow), cost_of(static.folder, floats, narrow)["saturation"]
    scale, offset = (stored[f"model.layers.0.self_attn.q_proj.quant.input_{word}"] for word in ("scale", "offset"))
    steps = (seen[0] / scale + offset).round()
    found = next(each for each in saturation if each["node"].startswith("layers.0.self_attn.qkv"))
    assert found["clipped"] == pytest.approx(float(((steps < -128) | (steps > 127)).double().mean())) != 0
    assert cost["kl"] == pytest.approx(kl, rel=0.3), "a rounding that goes the other way changes the later ones"
    assert all(each["own_error"] < 0.1 for each in cost["layers"]), "smoothing is no error"


def test_the_figures_are_those_of_the_librarys_logits(floats, tmp_path):
    folder = quantizing.compressed(floats, tmp_path, "W4A16", group_size=32, symmetric=False)
    cost, baseline, model = cost_of(folder, floats), *map(quantizing.library_model, (floats, folder))
    expected = library_figures(baseline, model)
    assert (cost["kl"], cost["worst_kl"], cost["top1_agreement"]) == pytest.approx(expected, rel=1e-4)
    assert 0 < cost["top1_agreement"] < 1 and cost["saturation"] == []
    alone = one_layer_at_a_time(baseline, model, IDS)
    assert len(alone) == len(cost["layers"]) == DEPTH
    assert all(1 / 2 < layer["estimated_kl"] / alone[layer["name"]] < 2 for layer in cost["layers"])


@pytest.mark.slow
def test_smollm2_has_the_librarys_worst_layers(tmp_path):
    from transformers import AutoTokenizer

    source = hub.located(f"hf:{SMOLLM2}")
    folder = quantizing.compressed(source, tmp_path, "W4A16", group_size=64, dtype=torch.bfloat16)
    cost, ids = cost_of(folder, f"hf:{SMOLLM2}", prompt=None), AutoTokenizer.from_pretrained(SMOLLM2)(_baseline.PASSAGE)
    models = [quantizing.library_model(each) for each in (source, folder)]
    assert cost["kl"] == pytest.approx(library_figures(*models, ids.input_ids)[0], rel=5e-3)
    alone = one_layer_at_a_time(*models, ids.input_ids)
    assert [layer["name"] for layer in cost["layers"][:2]] == sorted(alone, key=alone.get, reverse=True)[:2]
    assert all(1 / 2.5 < layer["estimated_kl"] / alone[layer["name"]] < 2.5 for layer in cost["layers"])


@pytest.mark.slow
def test_an_error_that_the_output_does_not_see_ranks_low(floats, static, tmp_path):
    """The final norm drops channel 0, and the last layer's scale for that channel is far too large."""
    mute, loud = (torch.ones(64).index_fill(0, torch.tensor(0), value) for value in (0, 2.5))
    factors = {"model.norm.weight": mute, "model.layers.1.mlp.down_proj.deq_scale": 1.1}
    model = scaled(static.folder, tmp_path / "model", factors | {"model.layers.3.mlp.down_proj.deq_scale": loud})
    layers = cost_of(static.folder, scaled(floats, tmp_path / "float", {"model.norm.weight": mute}), model)["layers"]
    assert max(layers, key=lambda each: each["own_error"])["name"] == "layers.3" != layers[0]["name"]


def test_a_scale_that_moved_between_two_linears_is_no_error(floats, static, tmp_path):
    up, down = (f"model.layers.1.mlp.{name}_proj" for name in ("up", "down"))
    moved = scaled(static.folder, tmp_path, {f"{up}.deq_scale": 4, f"{down}.input_scale": 4})
    plain, smoothed = (cost_of(static.folder, floats, weights)["layers"] for weights in (None, moved))
    assert [each["share"] for each in smoothed] == pytest.approx([each["share"] for each in plain], rel=1e-3)
    joined = [linear["nodes"] for layer in smoothed for linear in layer["linears"] if len(linear["nodes"]) > 1]
    assert [[name.split(".")[3] for name in names] for names in joined] == [["gate_up_proj", "down_proj"]]


def test_a_scale_of_nan_is_ranked_first_and_the_json_stays_valid(floats, static):
    weights = dict(read_tensors(static.folder))
    weights["model.layers.1.mlp.down_proj.quant.scale"] = torch.full((64,), torch.nan)
    compared = _baseline.Baseline(loaded(static.folder), floats, weights, IDS, raw=False)
    report = compared.add_cost(Report("model", "float32", "given weights", "none"), silent)
    cost = json.loads(json.dumps(report.to_dict(), allow_nan=False))["cost"]
    assert (cost["kl"], cost["top1_agreement"], cost["layers"][0]["name"]) == ("nan", 0, "layers.1")


@pytest.mark.slow
def test_another_embedding_leaves_the_layers_unranked(floats, static, tmp_path):
    cost = cost_of(static.folder, floats, scaled(static.folder, tmp_path, {"model.embed_tokens.weight": -1}))
    assert cost["layers"] == [] and cost["kl"] > 0.1 and "the embeddings differ" in cost["notes"][0]


@pytest.mark.slow
def test_an_int8_cache_has_its_own_share_and_saturation(floats, tmp_path):
    folder = quantizing.modelslim(floats, tmp_path / "model", "W8A16", kv_cache=True).folder
    bad = scaled(folder, tmp_path / "bad", {"model.layers.2.self_attn.v_proj.kv_cache_scale": 0.2})
    cost = cost_of(folder, floats, bad)
    assert cost["layers"][0]["linears"][0]["nodes"] == ["layers.2.self_attn.attention"]
    assert [each["kind"] for each in cost["saturation"]] == ["cache"] * 2 * DEPTH
    assert cost["saturation"][0]["tensor"].startswith("layers.2.self_attn.v_proj")
    assert cost["saturation"][0]["clipped"] > 0.3


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v3", "qwen2", "gemma2"])
def test_other_decoders(tmp_path, model_type):
    tiny_model(tiny_config(model_type), tmp_path / "float")
    folder = quantizing.compressed(tmp_path / "float", tmp_path / "model", "W8A8")
    keys = [key for key in load_file(folder / "model.safetensors") if key.endswith("gate_proj.weight_scale")]
    bad = scaled(folder, tmp_path / "bad", {key: 3 for key in keys if ".layers.2." in key})
    assert cost_of(folder, tmp_path / "float", bad)["layers"][0]["name"] == "layers.2"


def test_the_passage_is_read_by_the_baselines_tokenizer_as_far_as_there_are_positions(floats, static):
    with pytest.raises(graphc.GraphcError, match=r"neither checkpoint has a tokenizer.*--prompt-ids"):
        cost_of(static.folder, floats, prompt=None)
    write_tokenizer(floats, "{{ raise_exception('the passage is plain text') }}")
    cost = cost_of(static.folder, floats, prompt=None)
    assert (cost["text"], cost["tokens"]) == ("built-in passage", 256)


@pytest.mark.slow
def test_the_page_shows_it_and_a_path_stays_text(floats, static, tmp_path):
    report = report_of(static.folder, floats)
    report.cost = dataclasses.replace(report.cost, baseline='<img src="x"></script>')
    report.results.append(Result("torch", "cpu"))
    (tmp_path / "r.html").write_text(page(loaded(static.folder), report))
    browser = opened(tmp_path / "r.html")
    text = browser.text("#cost")
    assert str(report.cost) in text and report.cost.baseline in text and "clipped" in text and not browser.texts("img")
    assert len(browser.texts("#shares .bar")) == len(report.cost.layers)
    browser.click("#cost button", report.cost.saturation[0].node)
    assert browser.text("#detail h2") == f"quantize '{report.cost.saturation[0].node}' on torch"


def test_the_terminal_shows_it(floats, static, capsys):
    show(report := report_of(static.folder, floats))
    printed = capsys.readouterr().out
    assert f"What did quantising cost?\n{report.cost}\n" in printed and str(report).endswith(str(report.cost))
    assert f"{report.cost.kl:.3g}" in printed and report.cost.saturation[0].node in printed


@pytest.mark.slow
@pytest.mark.parametrize("wrong_kernel", [False, True])
def test_the_verdict_is_about_the_kernels_alone(floats, static, command, sabotage, tmp_path, wrong_kernel):
    bad = scaled(static.folder, tmp_path / "bad", {"model.layers.1.mlp.down_proj.deq_scale": 20})
    if wrong_kernel:
        sabotage("F.silu(", "F.gelu(")
    arguments = ("-t", "torch", "--prompt-ids", "5", "--generate", 0, "--json", "r.json")
    printed = command("verify", bad, "--baseline", floats, *arguments, status=int(wrong_kernel))
    found = json.loads((tmp_path / "r.json").read_text())
    assert found["passed"] != wrong_kernel and found["cost"]["kl"] > 0.05
    assert "and layers.1 causes the largest share of the error" in printed and "top-1 agreement" in printed


def test_too_little_memory_leaves_a_note_and_no_cost(floats, static, monkeypatch):
    monkeypatch.setattr(system_limits, "memory", lambda: SimpleNamespace(size=1000, bound="in this test"))
    report = report_of(static.folder, floats)
    assert report.cost is None and "was not measured: this run needs" in report.notes[0]


def test_refusals(floats, static):
    model = loaded(static.folder)
    for graph, baseline, message in (
        ("mlp", floats, "mlp is a spec"),
        (floats, static.folder, "is not quantised; the quantised one comes first"),
        (model, static.folder, "must be a float checkpoint, and .* is quantised"),
        (model, "mlp", "must be a checkpoint folder or hf:OWNER/MODEL, and mlp is neither"),
    ):
        with pytest.raises(graphc.GraphcError, match=message):
            graphc.verify(graph, "torch", baseline=baseline, prompt=IDS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("llama", {"num_hidden_layers": 2}, "it has 2 layers, and the model has 4"),
        ("llama", {"intermediate_size": 32}, r"mlp.up_proj has the size \[tokens, 64\] in it"),
        ("llama", {"vocab_size": 96}, "has the size .*96.* in it"),
        ("mistral", {}, "its model_type is mistral, and the model's is llama"),
    ],
)
def test_another_architecture_is_refused(static, tmp_path, model_type, settings, message):
    tiny_model(tiny_config(model_type, **SETTINGS | settings), tmp_path)
    with pytest.raises(graphc.GraphcError, match=f"does not have the architecture of .*{message}"):
        graphc.verify(loaded(static.folder), "torch", baseline=tmp_path, prompt=IDS)
