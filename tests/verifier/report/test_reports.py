"""The HTML and JUnit reports of the command. The page is run in headless Chromium."""

import json
from xml.etree import ElementTree

import pytest
from safetensors.torch import save_file
from support import ROOT, golden, spec
from support.browser import opened
from support.tiny_llama import write_checkpoint

import graphc

MARKUP = '</script><img id="x" src="x">&amp;]]><!--'


@pytest.fixture
def failing(command, tmp_path):
    """Both reports of a run that fails in the second of three rounds, at a node whose name is markup."""
    nodes = [{"op": "silu", "name": MARKUP, "in": "a", "out": "b"}, {"op": "add", "in": ["a", "b"], "out": "c"}]
    call = {"call": "block", "name": "layers", "repeat": 3, "in": "x", "out": "y"}
    block = {"inputs": {"a": [8, 40]}, "nodes": nodes, "outputs": ["c"]}
    model = spec([call], name=MARKUP, dtype="float16", inputs={"x": [8, 40]}, graphs={"block": block})
    (tmp_path / "m.json").write_text(json.dumps(model, indent=1))
    dump = golden(graphc.load(model))
    dump["layers.1.b"][:, -3:] = 9
    save_file(dump, tmp_path / "dump.safetensors")
    command("verify", "m.json", "--against", "dump.safetensors", "--html", "r.html", "--junit", "r.xml", status=1)
    return tmp_path


def test_the_page_opens_at_the_bad_node_and_its_calls_fold(failing):
    browser = opened(failing / "r.html")
    assert browser.text("h1") == f"{MARKUP}: failed" and not browser.texts("img")
    for text in (f"silu 'layers.1.{MARKUP}'", "only the last 3 columns are wrong", "cosine", "yardsticks", "m.json:"):
        assert text in browser.text("#detail")
    red = '[0, 31].map((x) => one("canvas").getContext("2d").getImageData(x, 0, 1, 1).data[1] < 120)'
    assert browser.value(red) == [False, True]
    counted = ("#errors circle", "#errors circle.failed", "#errors .band", ".row", "#drawing path")
    assert [len(browser.texts(selector)) for selector in counted] == [6, 2, 1, 7, 5]
    browser.click(".row[aria-expanded=true]")
    assert browser.texts(".row > :first-child") == ["x", "\u25b8 layers \u2717"]
    assert len(browser.texts(".row.failed")) == 1


def test_check_draws_the_graph_alone_under_a_policy_that_loads_nothing(command, tmp_path):
    command("check", "llama_model", "--html", "graph.html")
    browser = opened(tmp_path / "graph.html")
    assert "default-src 'none'" in (tmp_path / "graph.html").read_text() and len(browser.texts(".row")) == 12
    assert browser.texts("#targets") == [""]
    browser.press("/", *"layers.17", "Enter")
    assert "'layers.17." in browser.text("#detail h2")


def test_junit_has_a_case_for_each_node_and_keeps_names_as_text(failing):
    root = ElementTree.parse(failing / "r.xml").getroot()
    failed = {case.get("name"): case.find("failure").text for case in root.iter("testcase") if len(case)}
    assert (root.get("name"), root.get("tests"), root.get("failures")) == (MARKUP, "8", "3")
    assert set(failed) == {"verdict", f"layers.1.{MARKUP}", "layers.1.c"}
    assert "only the last 3 columns" in failed[f"layers.1.{MARKUP}"]


def test_every_report_blames_a_cause_inside_a_span(command, tmp_path):
    """The dump has nothing between the attention's operands and the output."""
    text = (source := ROOT / "examples" / "attention.yaml").read_text()
    (tmp_path / "wrong.yaml").write_text(text.replace("out: attended}", "out: attended, scale: 1}"))
    wrong = golden(graphc.load(tmp_path / "wrong.yaml"))
    kept = {name: tensor.clone() for name, tensor in wrong.items() if name not in ("attended", "merged")}
    save_file({name: tensor.contiguous() for name, tensor in kept.items()}, tmp_path / "d.safetensors")
    printed = command("verify", source, "--against", "d.safetensors", "--html", "r.html", "--junit", "r.xml", status=1)
    place = f"attention.yaml:{text[: text.index('op: attention')].count(chr(10)) + 1}"
    junit = next(ElementTree.parse(tmp_path / "r.xml").iter("failure")).get("message")
    browser = opened(tmp_path / "r.html")
    for report in (printed, junit):
        assert "failed at 'attended'" in report
    for report in (printed, junit, browser.text(".outcome"), browser.text("#detail")):
        assert place in report and "scale" in report and "0.125" in report
    assert "wrong at attended." in browser.text(".outcome") and "first seen at y" in browser.text(".outcome")
    assert browser.text("#detail h2").startswith("attention 'attended'")
    assert browser.text(".row.failed[aria-selected]").startswith("attended")
    browser.click(".row.suspect", "merged")
    assert "in a span that ends at y" in browser.text("#detail") and "span that failed" in browser.text("#colours")


@pytest.mark.slow
def test_the_page_opens_at_the_first_bad_step_of_a_prompt(tmp_path, command, sabotage):
    sabotage("context_lens, scale=0.25", "context_lens, scale=0.3")
    options = "--prompt-ids", "5,9,2", "--generate", 1, "-p", "last_logits=true", "--html", "r.html"
    command("verify", write_checkpoint(tmp_path / "model"), "-t", "torch", *options, status=1)
    browser = opened(tmp_path / "r.html")
    assert "torch first goes wrong in decode 1 at layers.0.attended" in browser.text("#verdict")
    assert "extend\tpassed\t1 to 2" in browser.text("#steps") and "decode 1\tfailed\t3" in browser.text("#steps")
    assert "paged_attention 'layers.0.attended'" in browser.text("#detail")
