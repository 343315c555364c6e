"""`graphc import` and `graphc.import_model` on each way to name a PyTorch model."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.importing import Function
from torch import nn

import graphc
from graphc.compiler.importers.torch.table import CONVERTERS

SOURCE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.conv, self.drop, self.fc = nn.Conv2d(1, width, 3), nn.Dropout(), nn.Linear(width * 16, 3)

    def forward(self, x):
        return self.fc(self.drop(self.conv(x).relu()).view(x.shape[0], -1))

class Sized(Net):
    def __init__(self, width):
        super().__init__(width)

class Branching(nn.Module):
    def forward(self, x):
        return x + 1 if x.sum() > 0 else x

if __name__ == "__main__":
    raise SystemExit("training")
"""
NET = ("import", "net.py:Net", "--input", "image=batch,1,6,6")


@pytest.fixture
def net(tmp_path):
    (tmp_path / "net.py").write_text(SOURCE)
    names = {"__name__": "net"}
    exec(SOURCE, names)
    module = names["Net"]().eval()
    torch.save({"state_dict": {f"module.{k}": v for k, v in module.state_dict().items()}}, tmp_path / "trained.pt")
    return module


@pytest.mark.parametrize("name", ["out/net.yaml", "out/net.json"])
def test_a_class_with_its_checkpoint(command, net, tmp_path, name):
    assert "matches the original in PyTorch" in command(*NET, "--weights", "trained.pt", "-o", name)
    torch.testing.assert_close(load_file(tmp_path / "out/net.safetensors"), dict(net.state_dict()), rtol=0, atol=0)
    image = torch.randn(5, 1, 6, 6)
    for weights in ("out/net.safetensors", "trained.pt"):
        model = graphc.compile(tmp_path / name, "torch", tmp_path / weights)
        torch.testing.assert_close(model(image=image)["output"], net(image))


def test_a_wrong_translation_is_told_and_fails(command, net, monkeypatch):
    monkeypatch.setitem(CONVERTERS, "relu", CONVERTERS["silu"])
    assert "net.yaml does not match the original" in command(*NET, "-o", "net.yaml", status=1)


def test_an_exported_program_keeps_its_names_and_free_dims(command, tmp_path):
    class Scores(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(9, 4)
            self.head = nn.Linear(4, 9, bias=False)
            self.head.weight = self.table.weight

        def forward(self, ids, *, Bonus):
            return {"scores": self.head(self.table(ids)[:, 1:]) + Bonus[:, None, None], "ids": ids}

    module, batch, length = Scores(), torch.export.Dim("batch"), torch.export.Dim("length", min=3, max=99)
    free = {"ids": {0: batch, 1: length}, "Bonus": {0: batch}}
    program = torch.export.export(module, (torch.ones(2, 5).long(),), {"Bonus": torch.ones(2)}, dynamic_shapes=free)
    torch.export.save(program, tmp_path / "scores.pt2")
    printed = command("import", "scores.pt2", "--input", "ids=rows,tokens=7:int64", "-o", "named.yaml")
    assert "tokens >= 3 and tokens <= 99" in printed
    graph, weights = graphc.import_model(tmp_path / "scores.pt2")
    assert [str(list(each.type.shape)) for each in graph.inputs.values()] == ["[batch, sequence]", "[batch]"]
    assert (list(graph.outputs), len(weights)) == (["scores", "ids_out"], 1)
    ids, bonus = torch.randint(9, (3, 8)), torch.randn(3)
    scores = graphc.compile(graph, "torch", weights)(ids=ids, Bonus=bonus)["scores"]
    torch.testing.assert_close(scores, module(ids, Bonus=bonus)["scores"])


def test_a_module_in_memory_with_torchs_own_dims(tmp_path):
    module, free = nn.Linear(3, 2), {"input": {0: torch.export.Dim("rows")}}
    graph, _ = graphc.import_model(module, torch.randn(4, 3), dynamic_shapes=free, output=tmp_path / "m.yml")
    assert graph.dims == {"rows": 4}
    assert graphc.verify(tmp_path / "m.yml", "torch", weights=tmp_path / "m.safetensors").passed


def test_text_from_a_model_stays_text_in_the_spec(tmp_path):
    names = ["no", "1e5", "a: [b] # c", "批", "depth", "x{y}"]
    layers = nn.ModuleDict({name: nn.Linear(2, 2) for name in names})
    module = Function(lambda m, x: {name: layer(x) for name, layer in m.layers.items()}, layers=layers)
    graph, weights = graphc.import_model(module, shapes={"if": ["lambda", 2]}, output=tmp_path / "m.yaml")
    x = torch.randn(3, 2)
    outputs = graphc.compile(graph, "torch", weights)({"if": x})
    torch.testing.assert_close(list(outputs.values()), list(module(x).values()))


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["net.py"], "as in net.py:Net"),
        (["net.py:Nett", "--input", "x=1,1,6,6"], "did you mean 'Net'"),
        (["nett.py:Net"], "did you mean 'net.py'"),
        (["net.py:Sized", "--input", "x=1,1,6,6"], "calls it with no arguments"),
        (["net.py:Net"], "give --input"),
        (["net.py:Net", "--input", "x"], "NAME=SHAPE"),
        (["net.py:Net", "--input", "x=-1,1,6,6"], "'-1' in the shape of 'x'"),
        (["net.py:Net", "--input", "x=1,1,6,6:uint8"], "unknown dtype"),
        (["net.py:Net", "--input", "x=1x2x6x6"], "net.py:11"),
        (["net.py:Branching", "--input", "x=2"], "net.py:19"),
        (["net.py:Net", "--input", "x=1,1,6,6", "--to-tensors", "y"], "--to-tensors does not apply"),
        (["net.py:Branching", "--input", "x=2", "--weights", "trained.pt"], "the module has no module.conv.weight"),
        (["trained.pt"], "file.py:Name --weights trained.pt"),
        (["damaged.pt2"], "cannot read damaged.pt2"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(command, net, tmp_path, arguments, says):
    (tmp_path / "damaged.pt2").write_bytes(b"PK")
    assert says in command("import", *arguments, "-o", "m.yaml", status=2)
    assert not list(tmp_path.glob("m.*"))


def test_a_checkpoint_is_never_overwritten(command, net, tmp_path):
    (tmp_path / "net.safetensors").write_text("mine")
    assert "would overwrite net.safetensors" in command(*NET, "-o", "net.yaml", status=2)
    (tmp_path / "net.yaml").write_text("graphc: 1")
    assert "which graphc import did not write" in command(*NET, "-o", "net.yaml", status=2)
    assert "would overwrite" in command(*NET, "--weights", "net.safetensors", "-o", "net.yaml", status=2)
    assert (tmp_path / "net.safetensors").read_text() == "mine"
    (tmp_path / "config.json").write_text('{"hidden_size": 8}')
    assert "which is not a spec" in command(*NET, "-o", "config.json", status=2)
    assert "a part of the checkpoint" in command(*NET, "--weights", ".", "-o", "model.yaml", status=2)
    save_file(net.state_dict(), tmp_path / "model.safetensors")
    command(*NET, "--weights", ".", "--no-check", "-o", "beside.yaml")


@pytest.mark.parametrize("name", ["m.yaml", "m.json"])
def test_an_import_replaces_an_earlier_one(tmp_path, name):
    for width in (2, 3):
        graphc.import_model(nn.Linear(4, width), torch.ones(4), output=tmp_path / name)
    assert load_file(tmp_path / "m.safetensors")["bias"].shape == (3,)
