"""A real checkpoint on every target, against the transformers library, which shares nothing with graphc."""

import subprocess
import sys

import pytest
import torch
from support import ROOT, SMOLLM2, assert_verified, case

import graphc
from graphc.compiler.targets import NAMES
from graphc.runtimes.files.tensor_files import read_tensors

PROMPTS = ["The capital of France is", "Here is a Python function that returns the sum of the squares in a list:"]
LIMITS = {"float32": 1e-4, "float16": 1e-2}


@pytest.fixture(scope="module")
def original():
    """The prompts' token ids, their packed logits, and the 20 greedy tokens after each."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    prompts = AutoTokenizer.from_pretrained(SMOLLM2)(PROMPTS)["input_ids"]
    with torch.no_grad():
        logits = torch.cat([model(torch.tensor([prompt])).logits[0] for prompt in prompts])
        greedy = [model.generate(torch.tensor([p]), max_new_tokens=20, do_sample=False)[0, len(p) :] for p in prompts]
    return prompts, logits, [tokens.tolist() for tokens in greedy]


def packed(prompts):
    ids = [token for prompt in prompts for token in prompt]
    positions = [position for prompt in prompts for position in range(len(prompt))]
    return {"input_ids": ids, "position_ids": positions, "seq_len": [*map(len, prompts)], "slots": [*range(len(ids))]}


@pytest.mark.parametrize("target", [case(name, slow=name != "atb") for name in NAMES])
def test_logits_and_greedy_tokens(original, target):
    prompts, expected, greedy = original
    dtype = "float16" if target == "atb" else "float32"
    prefill = graphc.compile(graphc.load("llama_prefill", dtype=dtype), target, f"hf:{SMOLLM2}")
    error = float((prefill(packed(prompts))["logits"].float() - expected).norm() / expected.norm())
    print(f"{target}, {dtype}: relative L2 error {error:.2g}")
    assert error < LIMITS[dtype]
    assert [len(tokens) for tokens in greedy] == [20, 20]
    del prefill
    model = graphc.load(f"hf:{SMOLLM2}", dtype=dtype)
    for text, tokens in zip(PROMPTS[: 1 if target == "atb" else 2], greedy, strict=False):
        assert [token.id for token in graphc.generate(model, target, text, max_new_tokens=20, raw=True)] == tokens


@pytest.mark.slow
def test_the_example(original):
    printed = subprocess.check_output([sys.executable, ROOT / "examples" / "generate.py", *PROMPTS], text=True)
    assert "simulated" in printed and all(str(tokens) in printed for tokens in original[2])


@pytest.mark.slow
@pytest.mark.parametrize(("target", "dtype"), [("atb", "float16"), ("atb", "bfloat16"), ("torch", "float32")])
def test_it_verifies_on_real_weights_and_text(original, verify_on, target, dtype):
    graph, weights = graphc.load("llama_prefill", dtype=dtype), read_tensors(f"hf:{SMOLLM2}")
    assert_verified(verify_on(target, graph, weights=weights, inputs=packed(original[0])))
