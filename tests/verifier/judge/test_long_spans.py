"""The search for a cause in a dump that has only the logits."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from support import case, golden, sampled, spec

import graphc
from graphc.golden import blocks, replay
from graphc.golden.interpreter import operands_of
from graphc.runtimes.files.tensor_files import write_tensors
from graphc.verifier import verify as verifier
from graphc.verifier.judge import cause, experiment, tensors
from graphc.verifier.settings import Settings

SIZES = {"hidden": 32, "heads": 4, "kv_heads": 2, "intermediate": 48, "vocab": 64, "blocks": 2, "tokens": 8}


def llama(depth, dtype="float32"):
    return graphc.load("llama_prefill", params={"depth": depth, **SIZES}, dtype=dtype)


def logits_with(graph, planted):
    known = golden(graph)
    known |= {name: torch.zeros_like(known[name]) for name in graph.state}
    for node in graph.nodes:
        results = replay.apply(node, operands_of(node, known), graph.dims, planted.get(node))
        known.update(zip((value.name for value in node.outputs), results, strict=True))
    return {"logits": known["logits"]}


def scrambled(graph):
    logits = golden(graph)["logits"].clone()
    logits[-1] = logits[-1].flip(0)
    return {"logits": logits}


@pytest.mark.slow
def test_the_work_grows_no_faster_than_the_depth():
    def nodes_run(graph):
        dump, count = scrambled(graph), mock.Mock(side_effect=blocks.apply)
        with mock.patch.object(blocks, "apply", count):
            assert graphc.verify(graph, against=dump).results[0].first_bad.cause == "only the last row is wrong"
        return count.call_count / len(graph.nodes)

    shallow, deep = nodes_run(llama(2)), nodes_run(llama(6))
    assert deep < shallow and deep < 200


@pytest.mark.parametrize(
    ("place", "op", "says"),
    [
        case("layers.0.", "rope", "interleaved", slow=True),
        case("layers.2.", "linear", "transposed", slow=True),
        case("layers.1.", "rms_norm", "eps 0.001", slow=True),
        case("rope.", "cos", "sin in place", slow=True),
        case("layers.3.", "attention", None, slow=False),
    ],
)
def test_a_cause_is_still_named_deep_in_the_span(place, op, says):
    graph = llama(5)
    node = next(n for n in graph.nodes if n.name.startswith(place) and op in n.op.name)
    mistakes = replay.mistakes_of(node, graph.dims)
    mistake = next(m for m in mistakes if says in m.says) if says else experiment.setting(node, 0.1)
    bad = graphc.verify(graph, against=logits_with(graph, {node: mistake})).results[0].first_bad
    assert (bad.cause_node, bad.cause) == (node.name, f"the values match a run with {mistake.says}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "says"),
    [("layers.1.rope", "interleaved rope instead"), ("rope.cos_table", "cos not"), ("rope.periods", "swapped")],
)
def test_the_shortest_list_holds_mistakes_that_act_far_from_linearly(name, says):
    sizes = {"hidden": 64, "intermediate": 128, "vocab": 128, "tokens": 16}
    graph = graphc.load("llama_prefill", params={"depth": 3, **SIZES, **sizes}, dtype="float32")
    node = next(n for n in graph.nodes if n.name == name)
    mistake = next(m for m in replay.mistakes_of(node, graph.dims) if says in m.says)
    with mock.patch.object(cause, "SMALL_WORK", 1):
        assert graphc.verify(graph, against=logits_with(graph, {node: mistake})).results[0].blamed == name


def test_the_verdict_comes_before_the_search():
    graph, events = llama(1), []
    with mock.patch.object(tensors, "explain", lambda finding, *_: events.append("search") or finding):
        verifier.verify(graph, None, scrambled(graph), Settings(announce=events.append))
    assert events[0].startswith("The verification failed, first at 'logits'") and events[1:] == ["search"]


def test_no_verdict_is_announced_that_an_unsure_operand_would_overturn():
    nodes = [{"op": "linear", "in": ["x", "w"], "out": "a"}, {"op": "tanh", "in": "a", "out": "b"}]
    nodes.append({"op": "exp", "in": "b", "out": "y"})
    graph, events = graphc.load(spec(nodes, inputs={"x": [6, 16]}, weights={"w": [24, 16]})), []
    inputs, weights = sampled(graph, 1)
    dump = weights | {"first": inputs["x"], "second": inputs["x"].flip(1), "b": golden(graph)["b"].flip(0)}
    (result,) = verifier.verify(graph, None, dump, Settings(announce=events.append)).results
    assert result.status == "inconclusive" and "no sure match" in result.nodes[0].reason and not events


@pytest.mark.slow
def test_the_command_prints_that_verdict_first(tmp_path):
    write_tensors(tmp_path / "dump.safetensors", scrambled(llama(1)))
    params = [f"-p{name}={size}" for name, size in {"depth": 1, **SIZES}.items()]
    command = ["verify", "llama_prefill", "--dtype", "float32", *params, "--against", tmp_path / "dump.safetensors"]
    done = subprocess.run([sys.executable, "-m", "graphc", *command], capture_output=True, text=True, check=False)
    assert done.returncode == 1 and done.stdout.startswith("The verification failed")
    assert "cause: only the last row is wrong" in done.stdout
