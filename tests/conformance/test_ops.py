"""Every case of every op, and every trap, on every target and in every dtype.

A target gives the golden's values or refuses at compile time. `refusals/TARGET.txt` lists exactly which cases it
refuses, so a gap cannot open or close unnoticed. `make generated` rewrites the lists.
"""

import pytest
import torch
from conformance.cases import CASES, DTYPES, TRAPS, refusals
from generated import STALE
from support import assert_verified, case, golden

import graphc
from graphc.compiler.targets import NAMES, Options, get_target

TURNS = {"relay": (0,), "relax": (2,), "tensorflow": (1, 7)}
"""Of every eight cases, those that a target with a slow compiler takes by default. `make test-long` runs the others."""


def combinations():
    """The default run takes each case in one dtype, and the dtypes in turn. It also takes every refusal."""
    for target in NAMES:
        refused = refusals(target)
        for index, name in enumerate(CASES):
            taken = [dtype for dtype in DTYPES if f"{name} {dtype}" not in refused]
            for dtype in DTYPES:
                later = dtype in taken and dtype != taken[index % len(taken)]
                later |= target in TURNS and dtype in taken and index % 8 not in TURNS[target]
                yield case(target, name, dtype, slow=later)


@pytest.mark.parametrize(("target", "name", "dtype"), list(combinations()))
def test_case_matches_the_golden(verify_on, target, name, dtype):
    graph = graphc.load(CASES[name], dtype=dtype)
    if f"{name} {dtype}" in refusals(target):
        with pytest.raises(graphc.UnsupportedError) as refusal:
            get_target(target).generate(graph, Options())
            pytest.fail(f"{target} takes this case, which is listed as refused; {STALE}")
        assert any(f"'{node.name}'" in str(refusal.value) for node in graph.nodes)
        return
    trap = TRAPS.get(name)
    try:
        assert_verified(verify_on(target, graph, inputs=trap and trap.inputs))
    except graphc.UnsupportedError as refusal:
        pytest.fail(f"{refusal}\nThis case is not listed as refused. If that is meant, {STALE}")
    if trap:
        model = graphc.compile(graph, target)
        results = {**model(trap.inputs), **model.state}
        for tensor, values in trap.expected.items():
            actual = results[tensor]
            rtol = 4 * torch.finfo(actual.dtype).eps if actual.is_floating_point() else 0
            torch.testing.assert_close(actual.double(), torch.as_tensor(values).double(), rtol=rtol, atol=rtol / 8)


@pytest.mark.parametrize("name", TRAPS)
def test_the_golden_gives_the_known_values_of_a_trap(name):
    trap = TRAPS[name]
    results = golden(graphc.load(trap.spec, dtype="float32"), trap.inputs)
    for tensor, values in trap.expected.items():
        torch.testing.assert_close(results[tensor].float(), torch.as_tensor(values).float())
