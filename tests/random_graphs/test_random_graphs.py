"""Random graphs on every target, and the shrunk cases of the faults that long runs have found.

For a long run: make test-random
"""

import itertools
from collections import Counter
from pathlib import Path

import pytest
from random_graphs import cases, structure
from random_graphs.check import Expected, check
from random_graphs.features import FEATURES, LARGE, features_of, ops_of
from random_graphs.generator import MOST_NODES, case_of
from random_graphs.recipes import RECIPES
from support import SLOW_TO_COMPILE

import graphc
from graphc.compiler.ir import leading_to
from graphc.compiler.ops import OPS
from graphc.compiler.targets import NAMES
from graphc.golden import interpreter

SEEDS = {
    "torch": range(150),
    "atb": range(40),
    "onnx": range(150),
    "tensorflow": range(60),
    "relax": range(20),
    "relay": range(20, 40),
}
"""About as much time for each target."""
FOUND = sorted(Path(__file__).with_name("found").glob("*/*.yaml"))


def test_every_recipe_is_for_an_op():
    assert RECIPES.keys() <= OPS.keys()


def test_any_op_could_be_drawn_from_its_cases_alone(monkeypatch):
    """A new op is, so that way of drawing is tried on all the ops that there are."""
    monkeypatch.setattr(structure, "RECIPES", {})
    monkeypatch.setattr(structure, "_ops", lambda for_atb: [next(in_turn)])
    in_turn, left = itertools.cycle(OPS), set(OPS)
    for seed in range(1000):
        case = case_of(seed)
        if drawn := left & set(ops_of(graphc.load(case.spec))):
            verdict = check(case, "torch")
            assert verdict.status != "failed", (verdict, case.spec)
            left -= drawn if verdict.status == "passed" else set()
        if not left:
            break
    assert not left


def test_specs_are_valid_and_reach_every_op_and_feature():
    ops, features = set(OPS), set(FEATURES)
    for seed in range(2000):
        graph = graphc.load(case_of(seed).spec)
        ops, features = ops - set(ops_of(graph)), features - set(features_of(graph))
        if not ops and not features:
            break
    assert not ops and not features


@pytest.mark.parametrize(
    "target", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_TO_COMPILE)) for name in NAMES]
)
def test_target_gives_the_goldens_values_or_refuses(target):
    verdicts = {seed: check(case_of(seed), target) for seed in SEEDS[target]}
    assert not {seed: verdict.reason for seed, verdict in verdicts.items() if verdict.status == "failed"}
    counts = Counter(verdict.status for verdict in verdicts.values())
    assert counts["passed"] >= len(verdicts) * (0.4 if target == "atb" else 0.85), counts


@pytest.mark.parametrize("api", ["libatb_torch", "torch_atb"])
@pytest.mark.parametrize("seeds", [range(3, 12), pytest.param(range(12, 200), marks=pytest.mark.slow)], ids=len)
def test_graphs_that_are_drawn_for_atb_pass(api, seeds):
    verdicts = {seed: check(case_of(seed, atb_api=api), "atb") for seed in seeds}
    assert not {seed: verdict.reason for seed, verdict in verdicts.items() if verdict.status == "failed"}
    assert sum(verdict.status == "passed" for verdict in verdicts.values()) >= 0.8 * len(seeds)


@pytest.mark.slow
def test_large_graphs_pass_atbs_limits_and_their_results_vary():
    """A node is tested only if it leads to a result, and that result is not one number throughout."""
    specs = (case_of(seed, atb_api="libatb_torch").spec for seed in range(200))
    features, nodes, shown = set(), 0, 0
    for expected in (Expected(spec) for spec in specs if len(graphc.load(spec).nodes) > 128):
        graph, (variant, _) = expected.graph, expected.variants
        held = interpreter.run(graph, expected.data.tensors(variant), variant.sizes)
        varying = {value.name for value, x in held if interpreter.dense(x, value.dtype).unique().numel() > 1}
        shown += len(leading_to(graph.nodes, varying & {value.name for value in graph.results().values()}))
        nodes += len(graph.nodes)
        features.update(features_of(graph))
        assert len(graph.nodes) <= MOST_NODES
    assert features >= set(LARGE) and shown > 0.7 * nodes, (shown, nodes)


def test_a_seed_may_take_any_number_of_choices():
    assert all(graphc.load(case_of(seed, 8).spec).nodes for seed in (918373, 918480))
    assert len(graphc.load(case_of(2, 8, "libatb_torch").spec).nodes) > 200


@pytest.mark.parametrize("path", FOUND, ids=lambda path: f"{path.parent.name}_{path.stem}")
def test_fault_that_was_found_stays_fixed(path):
    assert check(*cases.read(path)) == ("passed", "")
