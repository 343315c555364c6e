"""The conformance cases and the shipped specs under the options that the suite's own run leaves at their defaults."""

import itertools

import pytest
from conformance.cases import CASES, DTYPES, TRAPS, refusals
from support import SMALL, assert_verified, case

import graphc
from graphc.compiler.targets import Options

VARIANTS = {"opset23": ("onnx", {"opset": 23}), "xla": ("tensorflow", {"xla": True})}
CHANGED_BY_OPSET = {"attention", "sdpa", "paged_attention", "extend_attention", "latent_attention", "rope", "rms_norm"}
CHANGED_BY_OPSET |= {"gelu", "mean", "max", "trap"}
QUICK_SPECS = (("opset23", "llama_decode", "float16"), ("xla", "ranker", "float16"))


def combinations():
    """By default: each case that opset 23 lowers differently, and every fourth op on XLA, with the dtypes in turn."""
    last_of_op = {name.partition(":")[0]: name for name in CASES}
    on_xla = list(last_of_op.values())[::4]
    for variant, (target, _) in VARIANTS.items():
        for index, name in enumerate(CASES):
            op = name.partition(":")[0]
            chosen = op in CHANGED_BY_OPSET if variant == "opset23" else name in on_xla
            for dtype in DTYPES:
                if f"{name} {dtype}" not in refusals(target):
                    quick = chosen and dtype == DTYPES[index % len(DTYPES)]
                    yield case(variant, name, dtype, slow=not quick)


@pytest.mark.parametrize(("variant", "name", "dtype"), list(combinations()))
def test_case_matches_the_golden(verify_on, variant, name, dtype):
    (target, settings), trap = VARIANTS[variant], TRAPS.get(name)
    graph = graphc.load(CASES[name], dtype=dtype)
    assert_verified(verify_on(target, graph, inputs=trap and trap.inputs, options=Options(settings=settings)))


@pytest.mark.parametrize(
    ("variant", "name", "dtype"),
    [case(*run, slow=run not in QUICK_SPECS) for run in itertools.product(VARIANTS, SMALL, DTYPES)],
)
def test_shipped_spec_verifies(verify_on, variant, name, dtype):
    target, settings = VARIANTS[variant]
    assert_verified(verify_on(target, graphc.load(name, SMALL[name], dtype), options=Options(settings=settings)))
