"""The sizes that a dump shows, and the dtypes that it may not have."""

import numpy as np
import pytest
import torch
from support import SMALL, golden, spec

import graphc

PARAMS = {**SMALL["llama_prefill"], "depth": 1}


def computed(graph):
    return {name: tensor for name, tensor in golden(graph).items() if name not in graph.declarations()}


def test_sampled_inputs_take_the_sizes_of_the_dump():
    tensors = computed(graphc.load("llama_prefill", PARAMS | {"tokens": 7}))
    report = graphc.verify(graphc.load("llama_prefill", PARAMS), against={"logits": tensors["logits"]})
    assert report.passed and "the sizes of the dump's tensors: tokens=7." in " ".join(report.results[0].notes)


def test_the_headline_says_that_a_failed_dump_was_compared_on_random_weights():
    graph = graphc.load("llama_prefill", PARAMS)
    logits = computed(graph)["logits"]
    assert "random weights" not in str(graphc.verify(graph, against={"logits": logits}))
    (result,) = graphc.verify(graph, against={"logits": logits}, seed=1).to_dict()["results"]
    assert "the golden used random weights. If the run used others, give --weights." in result["summary"]


def test_a_part_of_a_dump_with_a_batch_axis_and_fewer_tokens_than_sequences():
    tensors = computed(graphc.load("llama_prefill", PARAMS | {"tokens": 2, "batch": 1}))
    dump = {name: tensors[name][None] for name in ("decoded", "normed")}
    assert graphc.verify(graphc.load("llama_prefill", PARAMS), against=dump, nodes=["normed"]).passed


def test_a_tensor_of_a_wrong_size_is_outvoted_and_given_inputs_decide():
    tensors = golden(small := graphc.load("mlp", {"batch": 6}))
    (output,) = small.outputs
    short = {output: tensors[output][:5]}
    for dump in (computed(small) | short, {name: tensors[name] for name in small.inputs} | short):
        (result,) = graphc.verify("mlp", against=dump).results
        assert result.first_bad.tensor == output and "its shape is [5, " in result.first_bad.reason


def judge(op, x, y):
    declared = {"shape": list(x.shape), "dtype": str(x.dtype).removeprefix("torch.")}
    model = spec([{"op": op, "in": "x", "out": "y"}], inputs={"x": declared})
    return graphc.verify(model, inputs={"x": x}, against={"y": y})


X = torch.tensor([0.25, -1.5, 2.75])


@pytest.mark.parametrize(
    ("y", "said"),
    [
        (X.abs().cfloat(), "is complex64"),
        (X.abs().cdouble().numpy(), "complex128"),
        (np.array(["0.25", "1.5", "2.75"]), "not an array of numbers"),
        (np.array([0.25, None, 2.75]), "not an array of numbers"),
        (np.zeros(3, "datetime64[s]"), "not an array of numbers"),
        (torch.zeros(3, dtype=torch.uint8).view(torch.bits8), "is bits8"),
        (X.abs().long(), "holds integers"),
        (X.abs().bfloat16().view(torch.uint16).numpy(), "the raw bits of the values"),
        (X > 0, "holds booleans"),
        ([True, False, True], "holds booleans"),
    ],
)
def test_an_impossible_dtype_is_refused_by_name(y, said):
    with pytest.raises(graphc.GraphcError, match=f"'y' in tensors.*{said}"):
        judge("abs", X, y)


def test_integers_cannot_be_complex_or_booleans_either():
    for y in (torch.tensor([3, 1]).cfloat(), torch.tensor([True, True])):
        with pytest.raises(graphc.GraphcError, match="'y' in tensors"):
            judge("abs", torch.tensor([-3, 1]), y)


def test_a_dtype_that_can_be_meant_is_judged():
    assert judge("abs", X.round(), torch.tensor([0, 2, 3])).passed
    assert not judge("abs", X.round(), torch.tensor([0, 2, 4])).passed
    assert judge("abs", torch.tensor([-1.0, 0.0]), torch.tensor([True, False])).passed
    assert not judge("abs", X, [0, 0, 0]).passed
    assert "float8_e5m2 in the file" in judge("abs", X, X.abs().to(torch.float8_e5m2)).results[0].first_bad.cause


def test_a_file_names_the_tensor_and_may_hold_anything_under_other_names(tmp_path):
    np.savez(path := tmp_path / "d.npz", y=np.array([0.25, None, 2.75]))
    model = spec([{"op": "abs", "in": "x", "out": "y"}], inputs={"x": [3]})
    with pytest.raises(graphc.GraphcError, match="'y'"):
        graphc.verify(model, against=path)
    np.savez(path, x=X, y=X.abs(), comment=np.array("run 4"), spectrum=np.ones(2, complex))
    assert graphc.verify(model, against=path).passed
