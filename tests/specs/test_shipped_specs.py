"""Every shipped spec verifies on every target: small by default, and at its own sizes in `make test-long`."""

import pytest
from support import SMALL, assert_verified, case

import graphc
from graphc.compiler.spec.loader import shipped_specs
from graphc.compiler.targets import NAMES

DTYPES = {
    "torch": ("float32", "float16", "bfloat16"),
    "atb": ("float16", "bfloat16"),
    "relay": ("float32", "float16", "bfloat16"),
    "relax": ("float32", "float16", "bfloat16"),
    "tensorflow": ("float32", "float16"),
    "onnx": ("float32", "float16"),
}
QUICK = {
    "relay": ("lenet5", "llama_decode"),
    "relax": ("simple_cnn", "llama_prefill"),
    "tensorflow": ("lenet5", "llama_decode"),
}


def combinations():
    """The default run takes every dtype on atb, and the dtypes in turn on the others.

    A target with a slow compiler takes up to half a minute over a spec, so it runs one CNN and one Llama.
    """
    for target in NAMES:
        dtypes = DTYPES[target]
        for index, name in enumerate(shipped_specs()):
            for dtype in dtypes:
                later = target != "atb" and dtype != dtypes[index % len(dtypes)]
                later |= target in QUICK and name not in QUICK[target]
                yield case(target, name, dtype, "small", slow=later)
                if SMALL[name]:
                    yield case(target, name, dtype, "whole", slow=True)


@pytest.mark.parametrize(("target", "name", "dtype", "size"), list(combinations()))
def test_it_verifies(verify_on, target, name, dtype, size):
    if size == "small":
        assert_verified(verify_on(target, graphc.load(name, SMALL[name], dtype)))
    else:  # in a worker of its own, because a framework keeps gigabytes that it has freed until its process ends
        assert_verified(graphc.verify(graphc.load(name, dtype=dtype), target).results[0])
