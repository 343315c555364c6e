"""Every case that the atb target takes, and every shipped spec, through `torch_atb` on the simulator."""

import itertools

import pytest
from conformance.cases import CASES, DTYPES, TRAPS, refusals
from support import SMALL, TORCH_ATB, assert_verified, case

import graphc

QUICK_SPECS = (("llama_decode", "float16"), ("lenet5", "bfloat16"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), [pair for pair in itertools.product(CASES, DTYPES) if " ".join(pair) not in refusals("atb")]
)
def test_case_matches_the_golden(verify_on, name, dtype):
    graph, trap = graphc.load(CASES[name], dtype=dtype), TRAPS.get(name)
    assert_verified(verify_on("atb", graph, inputs=trap and trap.inputs, options=TORCH_ATB))


@pytest.mark.parametrize(
    ("name", "dtype"), [case(*run, slow=run not in QUICK_SPECS) for run in itertools.product(SMALL, DTYPES[1:])]
)
def test_shipped_spec_verifies(verify_on, name, dtype):
    assert_verified(verify_on("atb", graphc.load(name, SMALL[name], dtype), options=TORCH_ATB))
