"""The report page in a browser, with real clicks and key presses."""

import dataclasses

import pytest
import torch
from support import golden, spec
from support.browser import opened

import graphc
from graphc.verifier.judge.error_map import LEVELS
from graphc.verifier.report.cost import Cost, LayerShare, LinearShare
from graphc.verifier.report.matches import Doubt
from graphc.verifier.report.page import page
from graphc.verifier.report.verification import Advice, Finding, Report, Result, Step
from graphc.verifier.settings import Settings
from graphc.verifier.steps import joined
from graphc.verifier.verify import verify

MARKUP = '</script><img src="x">'
DESKTOP, PHONE = 1280, 420
BLOCK = {
    "inputs": {"a": [8, 40]},
    "nodes": [{"op": "tanh", "in": "a", "out": "b"}, {"op": "add", "in": ["a", "b"], "out": "c"}],
    "outputs": ["c"],
}


def layers(depth):
    call = {"call": "block", "name": "layers", "repeat": depth, "in": "x", "out": "y"}
    return graphc.load(spec([call], dtype="float16", inputs={"x": [8, 40]}, graphs={"block": BLOCK}))


GRAPH = layers(20)
NAMES = [node.name for node in GRAPH.nodes]


def judged(tensors):
    (result,) = verify(GRAPH, None, tensors, Settings(error_maps=True)).results
    return result


@pytest.fixture(scope="module")
def honest():
    return judged(golden(GRAPH))


@pytest.fixture(scope="module")
def wrong():
    """One node of layer 12 is wrong, and the next reads its result. Nothing after layer 17 was recorded."""
    tensors = golden(GRAPH)
    tensors["layers.12.b"] = tensors["layers.12.b"] * 1.5
    return judged({name: tensors[name] for name in ["x", *NAMES[:36]]})


@pytest.fixture
def shown(tmp_path):
    def show(*results, graph=GRAPH, width=DESKTOP, **more):
        report = Report("test", "float16", "sampled inputs", "RMS error within 3 yardsticks", list(results), **more)
        (tmp_path / "r.html").write_text(page(graph, report))
        return opened(tmp_path / "r.html", width)

    return show


def chosen(browser):
    return browser.texts("#detail h2")[0].split("'")[1]


def test_a_click_on_a_strip_opens_the_node_under_it_on_that_target(shown, wrong, honest):
    browser = shown(wrong, dataclasses.replace(honest, target="other"))
    for depth in (7, 24, 31, 39):
        browser.click(".strip", across=(depth + 0.5) / len(NAMES))
        assert chosen(browser) == NAMES[depth]
    browser.click("tbody:last-child .strip", across=10.5 / len(NAMES))
    browser.press("ArrowRight", "ArrowRight", "ArrowLeft")
    assert browser.text("#detail h2").endswith(f"'{NAMES[11]}' on other")


@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_a_choice_shows_its_details_and_keeps_the_focus_and_the_precision_list(shown, wrong, width):
    advice = [Advice("error", (name,), "tanh", None, 0.5, "makes half of the error") for name in NAMES[4:8:2]]
    browser = shown(wrong, width=width, advice=advice)
    browser.click("#precision summary")
    browser.click("#precision button", NAMES[4])
    assert chosen(browser) == browser.focused() == NAMES[4] and browser.in_view("#detail h2")
    browser.press("Tab", "Enter")
    assert chosen(browser) == browser.focused() == NAMES[6] and browser.in_view(":focus")
    browser.click(".outcome button")
    assert chosen(browser) == "layers.12.b" and browser.in_view("#detail h2") and browser.in_view(".outcome button")
    assert NAMES[4] in browser.text("#precision")
    browser.press("Escape")
    assert browser.value('all("#detail")[0].checkVisibility()') == (width == DESKTOP)


def test_the_graph_is_one_tab_stop_and_the_arrow_keys_move_in_it(shown, wrong):
    browser = shown(wrong)
    browser.press("/", "Tab")
    assert browser.focused().startswith("layers.12.b")
    browser.press("ArrowLeft", "ArrowLeft", *["ArrowDown"] * 5, "ArrowRight", "ArrowDown")
    assert chosen(browser) == "layers.17.b" and browser.focused().startswith("layers.17.b")
    assert browser.in_view(":focus") and not any("layers.12.b" in row for row in browser.texts(".row"))
    browser.press("ArrowUp", "Enter")
    assert browser.focused().startswith("\u25b8 layers.17")
    browser.press("Tab")
    assert browser.value('document.activeElement.closest("#graph") === null')


def test_a_search_finds_a_name_an_op_and_a_dump_path(shown, wrong):
    browser = shown(dataclasses.replace(wrong, dump_paths={"layers.3.b": "Module.mlp.Act.pt"}))
    for query, found, first in (("layers.1*tanh", 11, "layers.1.b"), ("mlp.act", 1, "layers.3.b")):
        browser.click("h1")
        browser.press("/", *query, "Enter")
        assert len(browser.texts(".row")) == found and chosen(browser) == first
    browser.press("?", "Enter")
    assert browser.text("#found") == "0 nodes match." and chosen(browser) == "layers.3.b"
    browser.click(".outcome button")
    assert browser.text(".row[aria-selected]").startswith("layers.12.b") and not browser.value('one("#search").value')


def test_the_page_explains_its_words_and_its_colours(shown, wrong):
    browser = shown(wrong)
    text = browser.text("body")
    definitions = browser.text("p:has(dfn)")
    assert browser.texts("header dfn") == ["golden", "yardstick"]
    assert "golden" not in (before := text[: text.index(definitions)]) and "yardstick" not in before
    assert [float(level) for level in browser.text(".scale").split()] == list(LEVELS)
    grey = '["#colours .unjudged", "#drawing circle.unjudged", ".cell.unjudged"].map((s) => getComputedStyle(one(s)))'
    assert len(set(browser.value(f"{grey}.map((style, index) => index ? style.fill : style.backgroundColor)"))) == 1
    assert "grey: not judged" in browser.text("#colours") and "grey: not judged" in browser.text("#targets")
    browser.click(".strip", across=0.99)
    assert "was not judged" in browser.text("#detail")


def test_the_golden_is_not_said_to_be_float64_after_a_first_pass_in_float32(shown, honest):
    assert "in float64" in shown(honest).text("p:has(dfn)")
    nodes = [dataclasses.replace(finding, first_pass=True) for finding in honest.nodes]
    assert "in float64" not in shown(dataclasses.replace(honest, nodes=nodes)).text("p:has(dfn)")


def test_the_charts_keep_their_labels_readable_when_the_window_narrows(shown, wrong):
    shares = [
        LayerShare(f"layers.{n}", n / 190, 0.01, 0.02, (LinearShare((NAMES[2 * n],), n / 190),)) for n in range(20)
    ]
    browser = shown(wrong, cost=Cost(MARKUP, "prompt", 10, 0.1, 0.2, 0.9, tuple(reversed(shares)), ()))
    heights = browser.value('all("#shares .bar").map((bar) => bar.getBoundingClientRect().height)')
    assert heights == sorted(set(heights)) and len(heights) == 20 and MARKUP in browser.text("#cost")
    browser.click("#shares .bar", "layers.15")
    assert chosen(browser) == "layers.15.b"
    browser.resize(PHONE, 800)
    browser.settle()
    for chart in ("#errors", "#shares"):
        labels = browser.value(f'all("{chart} text").map((label) => label.getBoundingClientRect().toJSON())')
        assert len(labels) > 4 and all(label["height"] >= 11 and label["right"] <= PHONE for label in labels)
    assert browser.value('all("html, header, section").every((part) => part.scrollWidth <= part.clientWidth)')
    browser.click("#errors circle.failed")
    assert chosen(browser) == "layers.12.b"


def test_choosing_a_step_shows_only_its_results(shown, honest, wrong):
    honest, wrong = (dataclasses.replace(each, end_to_end=[], nodes=list(each.nodes)) for each in (honest, wrong))
    steps = [Step("prefill", "a", honest, range(3), 5, 5, 1e-4), Step("decode 1", "b", wrong, range(3, 4), 7, 8, 0.3)]
    browser = shown(joined(steps))
    assert "first goes wrong in decode 1 at layers.12.b" in browser.text(".outcome")
    assert "decode 1\tfailed\t3\t7\t8\t0.3\tlayers.12.b" in browser.text("#steps") and browser.texts("mark") == ["7"]
    browser.click("#steps button", "prefill")
    assert browser.focused() == "prefill" and not browser.texts("#graph .failed, #errors .failed, #detail .failed")
    browser.click("#steps button", "all steps")
    assert browser.texts("#detail summary b") == ["failed", "passed"]


def test_matched_and_doubtful_dump_paths_are_shown_as_text(shown, honest):
    doubts = [Doubt("layers.4.b", (MARKUP, "other.pt"), "its values are near")]
    matches = {"dump_paths": {"layers.2.b": f"{MARKUP}.pt"}, "doubts": doubts, "unmatched": [f"left {MARKUP}"]}
    browser = shown(dataclasses.replace(honest, **matches))
    assert browser.text("h1") == "test: inconclusive (doubtful matches)" and "1 doubtful" in browser.text(".outcome")
    browser.click("#dump button", "layers.4.b")
    assert f"may be {MARKUP} or other.pt: its values are near" in browser.text("#detail")
    browser.click("#dump summary", "no match")
    browser.click("#dump summary", "matched")
    browser.click("#dump button", "layers.2.b")
    assert f"{MARKUP}.pt" in browser.text("#detail") and f"left {MARKUP}" in browser.text("#dump")
    assert not browser.texts("img")


def test_a_crash_leads_the_page_and_the_other_target_can_be_read(shown, honest):
    browser = shown(honest, Result("relax", "cpu", error=f"it ended with SIGSEGV\n{MARKUP}"))
    assert browser.text("h1") == "test: crashed" and browser.text(".outcome b") == "relax crashed."
    assert browser.text(".outcome pre") == f"it ended with SIGSEGV\n{MARKUP}" and not browser.texts("#errors")
    browser.click("tbody:last-child .strip")
    assert "because the run crashed" in browser.text("#detail")
    browser.click("#targets button", honest.target)
    assert browser.texts("#detail summary b") == ["passed"] and browser.texts("#errors circle")


def test_an_inconclusive_report_says_why(shown):
    nodes = [{"op": "add", "in": ["x", 1e4], "out": "lifted"}, {"op": "sub", "in": ["lifted", 1e4], "out": "y"}]
    graph = graphc.load(spec(nodes, dtype="bfloat16", inputs={"x": [500]}))
    (hidden,) = graphc.verify(graph, against={"y": golden(graph)["y"]}).results
    (partial,) = graphc.verify(graph, against={"lifted": golden(graph)["lifted"]}).results
    browser = shown(hidden, partial, graph=graph)
    first, second = browser.texts(".outcome.inconclusive")
    assert browser.text("h1").startswith("test: inconclusive") and "These outputs are missing: y" in second
    assert f"y could not be judged: {hidden.nodes[0].reason}" in first
    assert chosen(browser) == "y" and browser.text("#detail summary b") == "inconclusive"


def test_a_wrong_gradient_leads_the_page(shown, verify_on, sabotage):
    sabotage("torch.tanh(a)", "torch.tanh(2 * a - a.detach())")
    graph = layers(1)
    browser = shown(result := verify_on("torch", graph, grad=True), graph=graph)
    (finding,) = result.gradients
    assert "wrong gradient: grad(x)" in browser.text(".outcome") and "grad(x)\tfailed" in browser.text("#whole")
    assert browser.texts('[data-heading="gradients"]') == ["0 of 1"] and chosen(browser) == finding.node
    assert browser.text("#detail details[open]").startswith("failed grad(x)")


def test_a_failure_end_to_end_alone_is_called_so(shown, honest):
    (finding,) = judged({"y": torch.zeros(8, 40)}).end_to_end
    browser = shown(dataclasses.replace(honest, end_to_end=[finding]))
    assert "a wrong 'y' end to end. No single node was found wrong" in browser.text(".outcome")


@pytest.mark.slow
def test_one_bad_node_among_thousands_can_be_clicked_and_a_choice_redraws_no_list(shown):
    nodes = [{"op": "tanh", "in": f"t{n}", "out": f"t{n + 1}"} for n in range(5000)]
    graph = graphc.load(spec(nodes, ["t5000"], inputs={"t0": [4]}))
    findings = [Finding.about(node.outputs[0], node, [node.name]) for node in graph.nodes]
    findings = [dataclasses.replace(finding, relative_error=1e-7, allowed_error=1e-6) for finding in findings]
    findings[3210] = findings[3210].failed("it is wrong")
    browser = shown(Result("torch", "cpu", nodes=findings), graph=graph)
    browser.value('window.kept = all(".row, #errors circle"), 0')
    browser.click(".strip", across=0.1)
    assert abs(int(chosen(browser)[1:]) - 500) < 10
    browser.click(".cell.failed", across=0.2)
    assert chosen(browser) == "t3211" and browser.value("kept.length > 1e4 && kept.every((each) => each.isConnected)")
    browser.press("/", "t")
    assert browser.text("#found") == "5,000 nodes match. The first 200 are shown."
