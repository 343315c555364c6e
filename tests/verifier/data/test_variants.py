"""The rounds of harder data."""

import pytest
from support import SMALL, assert_verified, case, spec

import graphc
from graphc.cli.verifying import with_bare_data
from graphc.compiler.targets import NAMES
from graphc.verifier.settings import Settings

PREFILL = graphc.load("llama_prefill", {**SMALL["llama_prefill"], "depth": 1})


def variants(graph, **settings):
    return next(Settings(**settings).each_data(graph)).variants


def test_the_default_is_two_sizes_and_small_values_only_for_an_eps():
    assert [variant.label for variant in variants(graphc.load("mlp"))] == ["batch=4096", "batch=515"]
    assert [variant.kind for variant in variants(PREFILL)] == ["", "", "small"]


def test_the_default_never_changes_given_data():
    first = variants(PREFILL)[0]
    assert len(variants(PREFILL, inputs=first.inputs)) == 1
    weights = dict(next(Settings().each_data(PREFILL)).weights)
    assert not any(variant.replaced.keys() & weights.keys() for variant in variants(PREFILL, weights=weights))


def test_each_kind_is_what_it_says():
    by_kind = {}
    for variant in variants(PREFILL, data=["all"]):
        by_kind.setdefault(variant.kind, []).append(variant)
    assert by_kind["ragged"][0].inputs["seq_len"].tolist() == [1, 1, 1, 1, 18]
    assert [variant.sizes for variant in by_kind["odd"]] == [{"tokens": 1, "batch": 1}, {"tokens": 21, "batch": 17}]
    assert by_kind["small"][0].replaced["embed"].abs().max() < 0.01 < 10 < by_kind["large"][0].replaced["embed"].max()
    assert by_kind[""][1].inputs["slots"].min() == -1


def test_large_data_stays_where_honest_kernels_do_not_overflow():
    graph = graphc.load(spec([{"op": "mul", "in": ["x", "x"], "out": "y"}], dtype="float16", inputs={"x": [99]}))
    assert 16 < variants(graph, data=["large"])[1].inputs["x"].abs().max() < 128


def test_a_kind_that_does_not_apply_is_said_and_an_unknown_one_refused():
    assert "no ragged round" in next(Settings(data=["ragged"]).each_data(graphc.load("lenet5"))).notes[0]
    with pytest.raises(graphc.GraphcError, match="did you mean 'small'"):
        variants(PREFILL, data=["smal"])


@pytest.mark.parametrize("name", ["llama_prefill", "llama_decode", "lenet5"])
@pytest.mark.parametrize("target", [case(name, slow=name != "atb") for name in NAMES])
def test_honest_targets_pass_every_round(verify_on, target, name):
    params = {**SMALL[name], "depth": 1} if SMALL[name] else {}
    assert_verified(verify_on(target, graphc.load(name, params, "float16"), data=["all"]))


def test_the_default_exposes_a_wrong_eps_in_half_precision(verify_on, sabotage):
    sabotage("self.post_norm, eps=1e-05", "self.post_norm, eps=1e-06")
    bad = verify_on("torch", PREFILL).first_bad
    assert (bad.node, bad.cause) == (
        "layers.0.mlp_in",
        "the values match a run with eps 1e-06 instead of 1e-05",
    ) and "small" in bad.sizes


def test_trials_vary_the_seed(verify_on):
    result = verify_on("torch", graphc.load("lenet5"), seed=3, seeds=2)
    assert [finding.sizes for finding in result.end_to_end][::2] == ["batch=1, seed 3", "batch=1, seed 4"]
    assert len({finding.relative_error for finding in result.end_to_end}) == 4


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("verify m --data", "verify m --data all"),
        ("verify m --data -t atb", "verify m --data all -t atb"),
        ("audit --data mlp", "audit --data all mlp"),
        ("verify -t atb --data m.yaml", "verify -t atb --data all m.yaml"),
        ("verify --data small -t atb m.yaml", None),
        ("verify --data small m", None),
        ("verify m --data small,odd", None),
        ("simulate s.py --data", None),
    ],
)
def test_data_alone_means_all(given, meant):
    assert with_bare_data(given.split()) == (meant or given).split()
