"""The HTML and JUnit reports. The page is run in headless Chromium."""

import json
from xml.etree import ElementTree

import pytest
from safetensors.torch import save_file
from support import golden, spec
from support.browser import in_browser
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
    found = in_browser(
        failing / "r.html",
        """const all = (selector) => [...document.querySelectorAll(selector)], text = (s) => all(s)[0].textContent;
        const map = all("canvas")[0], red = (x) => map.getContext("2d").getImageData(x, 0, 1, 1).data[1] < 120;
        const seen = {title: text("h1"), detail: text("#detail"), images: all("img").length, red: [red(0), red(31)],
            points: [all("#depth circle").length, all("#depth circle.failed").length], open: all(".row").length,
            band: all("#depth .band").length, edges: all("#drawing path").length};
        all(".row[aria-expanded=true]")[0].click();
        return {...seen, folded: all(".row").map((row) => [row.firstChild.textContent, row.matches(".failed")])};""",
    )
    assert found["title"] == f"{MARKUP}: failed" and found["images"] == 0
    for text in (f"silu 'layers.1.{MARKUP}'", "only the last 3 columns are wrong", "cosine", "yardsticks", "m.json:"):
        assert text in found["detail"]
    assert found["red"] == [False, True] and found["points"] == [6, 2] and found["band"] == 6
    assert (found["open"], found["edges"]) == (7, 5) and found["folded"] == [
        ["x", False],
        ["\u25b8 layers \u2717", True],
    ]


def test_check_draws_the_graph_alone_under_a_policy_that_loads_nothing(command, tmp_path):
    command("check", "llama_model", "--html", "graph.html")
    drawn = in_browser(tmp_path / "graph.html", None)
    assert "default-src 'none'" in drawn and drawn.count('class="row ') == 12
    assert '<section id="targets"></section>' in drawn


def test_junit_has_a_case_for_each_node_and_keeps_names_as_text(failing):
    root = ElementTree.parse(failing / "r.xml").getroot()
    failed = {case.get("name"): case.find("failure").text for case in root.iter("testcase") if len(case)}
    assert (root.get("name"), root.get("tests"), root.get("failures")) == (MARKUP, "8", "3")
    assert set(failed) == {"verdict", f"layers.1.{MARKUP}", "layers.1.c"}
    assert "only the last 3 columns" in failed[f"layers.1.{MARKUP}"]


def test_the_page_opens_at_a_cause_inside_a_span_and_says_how_much_it_shows(command, tmp_path):
    nodes = [{"op": "silu", "in": "x", "out": "gate"}, {"op": "add", "in": ["x", "gate"], "out": "y"}]
    (tmp_path / "m.yaml").write_text(json.dumps(spec(nodes, inputs={"x": [8, 40]})).replace('{"op"', '\n {"op"'))
    x = golden(graphc.load(tmp_path / "m.yaml"))["x"]
    save_file({"y": x + x.sigmoid(), "a": x + 1, "b": x + 2}, tmp_path / "d.safetensors")
    command("verify", "m.yaml", "--against", "d.safetensors", "--html", "r.html", status=1)
    steps = 'return ["#verdict", "#detail", ".row.picked.failed"].map((s) => document.querySelector(s).textContent);'
    verdict, detail, row = in_browser(tmp_path / "r.html", steps)
    for text in (
        "failed (most tensors unmatched)",
        "wrong at gate, seen at y",
        'm.yaml:2  {"op": "silu"',
        "0 of 2 nodes",
    ):
        assert text in verdict
    assert detail.startswith("silu 'gate'") and "Cause: it equals sigmoid" in detail and row.startswith("gate")


@pytest.mark.slow
def test_the_page_opens_at_the_first_bad_step_of_a_prompt(tmp_path, command, sabotage):
    sabotage("context_lens, scale=0.25", "context_lens, scale=0.3")
    options = "--prompt-ids", "5,9,2", "--generate", 1, "-p", "last_logits=true", "--html", "r.html"
    command("verify", write_checkpoint(tmp_path / "model"), "-t", "torch", *options, status=1)
    texts = 'return ["#verdict", "#targets", "#detail"].map((id) => document.querySelector(id).textContent);'
    verdict, targets, detail = in_browser(tmp_path / "r.html", texts)
    assert "torch first goes wrong in decode 1 at layers.0.attended" in verdict
    assert "extend1 to 2passed" in targets and "decode 13 to 3failed" in targets
    assert "paged_attention 'layers.0.attended'" in detail
