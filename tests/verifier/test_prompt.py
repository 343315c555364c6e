"""`graphc verify --prompt`, with faults that show only in a later step."""

import contextlib
import json
from xml.etree import ElementTree

import pytest
from support import SMOLLM2
from support.tiny_llama import write_checkpoint

import graphc
from graphc.compiler.targets import NAMES
from graphc.compiler.targets.base import Target
from graphc.runtimes.process.worker import Worker
from graphc.verifier import prompt
from graphc.verifier.execute import expose_batches

IDS = [5, 9, 2, 7, 100, 3, 8, 41, 77, 12, 13, 200, 6, 30, 31]
"""The second step of decode is the first in another block."""
STEPS = ["prefill", "first chunk", "extend", "decode 1", "decode 2", "decode 3"]
WRAPPED = """

honest_load = load


def load(weights, state, device):
    {at_load}
    run = honest_load(weights, state, device)

    def call(inputs):
        {at_call}
        return run(inputs)

    return call
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def worker():
    with Worker() as worker:
        yield worker


@pytest.fixture
def plant(monkeypatch, worker):
    """`plant(spec, ...)` adds a statement to the loading or to each call of that spec's artifacts."""
    monkeypatch.setattr(prompt, "Worker", lambda: contextlib.nullcontext(worker))
    generate, built = Target.generate, []

    def plant(spec, at_load="pass", at_call="pass"):
        def edited(self, graph, options):
            files = generate(self, graph, options)
            built.append(graph.name)
            if graph.name == f"llama_{spec}":
                files["model.py"] += WRAPPED.format(at_load=at_load, at_call=at_call)
            return files

        monkeypatch.setattr(Target, "generate", edited)
        return built

    return plant


def verdict(model, target="torch", **options):
    return graphc.verify(model, [target], prompt=IDS, **options).to_dict()["results"][0]


def statuses(result):
    return [step["status"] for step in result["steps"]]


def test_an_honest_target_passes_and_each_spec_is_built_twice(model, plant):
    built, result = plant("none"), verdict(model)
    assert [step["name"] for step in result["steps"]] == STEPS and result["passed"] and not result["unjudged"]
    assert len(built) == 6 and result["first_bad_step"] is None
    fed = [step["golden_token"] for step in result["steps"][2:]]
    assert fed == [token.id for token in graphc.generate(model, "torch", IDS, max_new_tokens=4)]
    assert all(step["token"] == step["golden_token"] and (step["drift"] or 0) < 1e-5 for step in result["steps"])


def test_a_fault_in_a_later_step_is_named_in_every_report(model, plant, command, tmp_path):
    plant("decode", at_call="inputs = {**inputs, 'context_lens': inputs['context_lens'].clamp(max=16)}")
    reports = "--json", "r.json", "--junit", "r.xml", "--html", "r.html"
    printed = command("verify", model, "-t", "torch", "--prompt-ids", str(IDS)[1:-1], *reports, status=1)
    assert "failed in decode 2 at 'layers.0.attended'" in printed and "the newest token left out" in printed
    (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert (result["first_bad_step"], result["first_bad_node"]) == ("decode 2", "layers.0.attended")
    assert statuses(result) == ["passed"] * 4 + ["failed"] * 2
    failed = [case.attrib for case in ElementTree.parse(tmp_path / "r.xml").findall(".//failure/..")]
    assert {"classname": "llama.torch.decode 2.node by node", "name": "layers.0.attended"} in failed
    assert not [case for case in failed if "decode 1" in case["classname"]]
    page = (tmp_path / "r.html").read_text()
    assert '"first_bad_step":"decode 2"' in page and '"op":"paged_attention"' in page


def test_a_cache_that_is_not_shared_shows_in_the_step_that_lacks_it(model, plant):
    plant("extend", at_load="state = {**state, 'layers.1.v_cache': state['layers.1.v_cache'].clone()}")
    result = verdict(model, generate=1)
    assert (result["first_bad_step"], result["first_bad_node"]) == ("extend", "layers.1.cache_write")


@pytest.mark.slow
def test_a_crash_is_that_of_its_step(model, plant):
    plant("decode", at_call="assert inputs['position_ids'][0] < 16, 'too far'")
    result = verdict(model)
    assert statuses(result) == ["passed"] * 4 + ["crashed"] and "in decode 2, AssertionError" in result["error"]


@pytest.mark.slow
def test_many_windows_give_the_same_verdict(model, plant, monkeypatch):
    monkeypatch.setattr(expose_batches, "WINDOW_BYTES", 4000)
    built, result = plant("none"), verdict(graphc.load(model, dtype="float16"), "atb", generate=2)
    assert result["passed"] and not result["unjudged"] and len(built) > 30


@pytest.mark.slow
def test_a_repro_starts_from_the_step(model, sabotage, command, tmp_path):
    sabotage("context_lens, scale=0.25", "context_lens, scale=0.3")
    printed = command("verify", model, "-t", "torch", "--prompt-ids", "5,9,2", "--repro", "small", status=1)
    assert "failed in decode 1" in printed
    assert "paged_attention" in next((tmp_path / "small").glob("*.yaml")).read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("target", "ranks"), [*((name, 1) for name in NAMES[1:]), ("atb", 2)])
def test_the_other_targets_pass(model, target, ranks):
    loaded = graphc.load(model, dtype="bfloat16" if target == "atb" else None)
    result = verdict(loaded, target, generate=2, tensor_parallel=ranks)
    assert result["passed"] and not result["unjudged"], result["summary"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--prompt", "hi"), "no tokenizer"),
        (("--generate", 2), "--generate needs --prompt"),
        (("--prompt-ids", "1,2", "--generate", 63), "64 positions"),
        (("--prompt-ids", "1", "--trials", 2), "--trials cannot be used with a prompt"),
        (("--prompt-ids", "1", "--step", "decode"), "leave out --step"),
    ],
)
def test_refusals(model, command, arguments, message):
    assert message in command("verify", model, *arguments, status=2)


@pytest.mark.slow
def test_smollm2_on_real_text(command):
    options = "--dtype", "float16", "--prompt", "The capital of France is", "--generate", 2
    assert "atb (simulated): passed" in command("verify", f"hf:{SMOLLM2}", "-t", "atb", *options)
