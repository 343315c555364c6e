"""`graphc bench --mode train`, against the same network in plain torch."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import case, sampled, spec
from torch import nn

import graphc
from graphc.compiler.targets import NAMES
from graphc.verifier.bench.batches import given_batches
from graphc.verifier.data.variants import Data


def plain_cnn(weights):
    layers, channels = {}, (3, 64, 128, 256)
    for number in (1, 2, 3):
        layers[f"conv{number}"] = nn.Conv2d(*channels[number - 1 : number + 1], 3, padding=1)
        layers |= {f"relu{number}": nn.ReLU(), f"pool{number}": nn.MaxPool2d(2)}
    layers |= {"flat": nn.Flatten(), "fc1": nn.Linear(4096, 512), "relu4": nn.ReLU(), "fc2": nn.Linear(512, 10)}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    model.load_state_dict(weights)
    return model


@pytest.mark.parametrize(("target", "rtol"), [("torch", 1e-4), case("tensorflow", 2e-2, slow=True)])
@pytest.mark.slow
def test_simple_cnn_follows_plain_torchs_loss_curve(bench, tmp_path, target, rtol):
    _, weights = sampled(graphc.load("simple_cnn"))
    generator = torch.Generator().manual_seed(0)
    images, labels = torch.randn(5, 3, 32, 32, generator=generator), torch.randint(10, [5], generator=generator)
    save_file({"image": images, "labels": labels}, tmp_path / "data.safetensors")
    options = ["--inputs", "data.safetensors", "--epochs", 2, "--lr", 1e-4, "--save", "trained.safetensors"]
    shown, (result,) = bench("simple_cnn", "-p", "batch=2", "-t", target, "--mode", "train", *options)

    model, losses = plain_cnn(weights), []
    optimiser = torch.optim.Adam(model.parameters(), 1e-4)
    for x, y in [*zip(images.split(2), labels.split(2), strict=True)] * 2:
        optimiser.zero_grad()
        (loss := nn.functional.cross_entropy(model(x), y)).backward()
        optimiser.step()
        losses.append(loss.item())
    assert result["losses"] == pytest.approx(losses, rel=rtol) and "s/epoch" in shown
    trained = graphc.compile("simple_cnn", "torch", tmp_path / "trained.safetensors")
    torch.testing.assert_close(trained(image=images)["logits"], model(images), rtol=0, atol=10 * rtol)


@pytest.mark.parametrize("target", ["torch", case("tensorflow", slow=True)])
@pytest.mark.slow
def test_mixed_precision_trains_beside_float32_on_sampled_data(bench, target):
    _, (plain, mixed) = bench("mlp", "-p", "batch=16", "-t", target, "--mode", "train", "--amp", "--steps", 2)
    assert mixed["label"] == f"{target} amp" and len(mixed["losses"]) == 6 and mixed["losses"][4] < mixed["losses"][0]
    assert mixed["losses"] != plain["losses"] and mixed["losses"] == pytest.approx(plain["losses"], rel=0.05)


@pytest.mark.slow
def test_trained_weights_load_into_every_target(bench, verify_on, tmp_path):
    bench("lenet5", "-p", "batch=4", "-t", "tensorflow", "--mode", "train", "--save", "trained.safetensors")
    graph, weights = graphc.load("lenet5", dtype="float16"), load_file(tmp_path / "trained.safetensors")
    assert [target for target in NAMES if verify_on(target, graph, weights=weights).passed] == list(NAMES)


@pytest.mark.parametrize(("labels", "cause"), [([0, 1], r"has shape \[2\]"), ([0, 1, 10], "has 10 classes")])
def test_labels_that_do_not_fit(labels, cause):
    whole = Data(graphc.load("lenet5"), None, {"image": torch.zeros(3, 1, 28, 28)}, 0, random_state=False)
    with pytest.raises(graphc.GraphcError, match=cause):
        given_batches(whole, labels, {"batch": 2}, "cross_entropy")


@pytest.mark.parametrize("target", ["torch", case("tensorflow", slow=True)])
@pytest.mark.slow
def test_a_batch_norms_statistics_are_not_learnt(bench, tmp_path, target):
    weights = {name: [3] for name in ("gain", "shift", "mean", "var")}
    model = spec([{"op": "batch_norm", "in": ["x", *weights], "out": "y"}], inputs={"x": [4, 3]}, weights=weights)
    (tmp_path / "m.json").write_text(json.dumps(model))
    bench("m.json", "-t", target, "--mode", "train", "--loss", "mse", "--save", "w.safetensors")
    before, after = sampled(graphc.load(model))[1], load_file(tmp_path / "w.safetensors")
    assert [name for name in weights if torch.equal(before[name], after[name])] == ["mean", "var"]


@pytest.mark.slow
def test_training_that_diverges_fails_and_saves_nothing(bench, tmp_path):
    shown, _ = bench(
        "mlp", "-p", "batch=4", "-t", "torch", "--mode", "train", "--lr", 1e30, "--save", "w.npz", status=1
    )
    assert "the loss is" in shown and "at step 2" in shown and not (tmp_path / "w.npz").exists()
