"""The shipped specs against the programs that they replace, which share nothing with graphc."""

import ast

import pytest
import torch
from support import SMALL, golden, sampled

import graphc
from graphc.runtimes import atb_sim


@pytest.fixture(scope="module")
def llama(reference_programs):
    """The program's definitions, without the calls that run its tests."""
    tree, names = ast.parse((reference_programs / "llama_atb.py").read_text(encoding="utf-8")), {}
    tree.body = [statement for statement in tree.body if not isinstance(statement, ast.Expr)]
    with atb_sim.simulated():
        exec(compile(tree, "llama_atb.py", "exec"), names)
    return names


def test_the_layers_golden_is_the_programs_torch_layer(llama):
    graph = graphc.load("llama_layer", {"blocks": 4}, "float32")
    inputs, weights = sampled(graph)
    theirs = llama["LlamaTorchLayer"](8, 128).forward({**inputs, **weights})
    torch.testing.assert_close(golden(graph)["layer_out"], theirs, rtol=1e-4, atol=1e-4)


def test_the_models_golden_is_the_programs_torch_model_on_weights_under_its_names(llama):
    graph = graphc.load("llama_model", SMALL["llama_model"], "float32")
    inputs, weights = sampled(graph)
    renamed = {(weight.sources or [name])[0]: weights[name] for name, weight in graph.weights.items()}
    theirs = llama["LlamaTorchModel"](3, 2, 32).forward({**inputs, **renamed})
    torch.testing.assert_close(golden(graph, inputs, renamed)["model_out"], theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_the_atb_program_runs_unchanged_on_the_simulator(cli, reference_programs):
    errors = cli("simulate", reference_programs / "llama_atb.py").stderr
    assert errors.count("precision: True") == 2 and "simulated" in errors
