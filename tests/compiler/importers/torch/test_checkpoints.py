"""A module takes a checkpoint as its framework would."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import graphc
from graphc.compiler.importers.torch.checkpoints import with_weights
from graphc.runtimes.files.tensor_files import read_tensors


class Layer(nn.Linear):
    """Its first version stored the weight transposed, and as `kernel`."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}weight"] = state.pop(f"{prefix}kernel").T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def net():
    return nn.Sequential(Layer(3, 3), nn.BatchNorm1d(3)).eval()


def assert_imports_as(trained, fresh, weights):
    x = torch.randn(2, 3)
    graph, found = graphc.import_model(fresh, x, weights=weights)
    torch.testing.assert_close(graphc.compile(graph, "torch", found)(input=x)["output"], trained(x))


@pytest.mark.parametrize("prefix", ["", "module."])
def test_a_load_hook_renames_and_changes_a_tensor(prefix):
    old = dict((trained := net()).state_dict())
    old["0.kernel"] = old.pop("0.weight").T
    assert_imports_as(trained, net(), {prefix + key: tensor for key, tensor in old.items()})


@pytest.mark.parametrize("wrap", [lambda module: module, nn.DataParallel])
def test_a_hook_learns_the_version_that_was_saved(tmp_path, wrap):
    torch.save({"model": wrap(trained := net()).state_dict()}, tmp_path / "last.pt")
    assert_imports_as(trained, net(), tmp_path / "last.pt")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_torchs_own_hook_reads_an_older_weight_norm():
    trained, fresh = nn.utils.weight_norm(nn.Linear(3, 2)), nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))
    assert_imports_as(trained, fresh, trained.state_dict())


@pytest.mark.parametrize("saved_inside", [True, False])
def test_the_keys_may_have_or_lack_the_prefix_of_a_base_model(saved_inside):
    trained, fresh = nn.Linear(3, 2), nn.Linear(3, 2)
    saved, module = nn.ModuleDict({"model": trained}), nn.ModuleDict({"model": fresh})
    with_weights(*((fresh, saved.state_dict()) if saved_inside else (module, trained.state_dict())))
    assert torch.equal(fresh.weight, trained.weight)


def test_every_problem_is_listed_at_once():
    module = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1))
    weights = {"0.weight": torch.ones(3, 2), "0.bias": torch.ones(()), "1.weight": torch.ones(1, 2), "1.bais": [0]}
    with pytest.raises(graphc.GraphcError) as refusal:
        with_weights(module, weights)
    assert [line.strip() for line in str(refusal.value).splitlines()[1:]] == [
        "'0.weight' must be [2, 3], and is [3, 2]",
        "'0.bias' must be [2], and is []",
        "'1.bias' is missing; did you mean '1.bais'?",
        "the module has no 1.bais",
    ]


def test_a_tied_tensor_needs_only_one_of_its_keys():
    module = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    module[1].weight = module[0].weight
    assert torch.equal(with_weights(module, {"1.weight": torch.eye(2)})[0].weight, torch.eye(2))


SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}


@pytest.mark.parametrize(
    ("saved_as", "loaded_as", "settings"),
    [
        ("BertForPreTraining", "BertModel", {}),
        ("MixtralForCausalLM", "MixtralForCausalLM", {"num_key_value_heads": 1, "num_local_experts": 2}),
    ],
)
def test_a_transformers_model_gets_what_from_pretrained_gives(tmp_path, caplog, saved_as, loaded_as, settings):
    import transformers

    kind = getattr(transformers, loaded_as)
    config = kind.config_class(**SIZES, **settings)
    getattr(transformers, saved_as)(config).save_pretrained(tmp_path)
    expected, stored = kind.from_pretrained(tmp_path).state_dict(), load_file(tmp_path / "model.safetensors")
    assert stored.keys() - expected.keys()
    torch.testing.assert_close(
        with_weights(kind(config), read_tensors(tmp_path)).state_dict(), expected, rtol=0, atol=0
    )
    assert ("does not use the weights cls.predictions" in caplog.text) == (saved_as != loaded_as)

    larger = copy.deepcopy(config)
    larger.num_hidden_layers, larger.vocab_size = 2, 10
    with pytest.raises(graphc.GraphcError, match=r"(?s)must be \[10, 8\], and is \[9, 8\].*layers?\.1\..* is missing"):
        with_weights(kind(larger), stored)


def test_a_loader_that_hands_the_weights_to_a_part_leaves_none_out():
    class Holder(nn.Sequential):
        def load_state_dict(self, state, strict=True):
            return self[0].load_state_dict(state, strict)

    trained = nn.Linear(3, 3)
    assert_imports_as(trained, Holder(nn.Linear(3, 3)), trained.state_dict())
    with pytest.raises(graphc.GraphcError, match=r"Missing key.*bias"):
        with_weights(Holder(nn.Linear(3, 3)), {"weight": trained.weight})


def test_a_state_dict_is_found_beside_a_loss_and_a_random_state(tmp_path):
    extras = {"loss": torch.tensor(0.3), "random": torch.get_rng_state()}
    torch.save({"net": (trained := net()).state_dict(), **extras}, tmp_path / "last.pt")
    assert_imports_as(trained, net(), tmp_path / "last.pt")
