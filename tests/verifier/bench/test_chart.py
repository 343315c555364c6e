"""The benchmark's page, in a browser at a phone's width."""

from itertools import pairwise

import pytest
from support.browser import opened

from graphc.verifier.bench.chart import chart
from graphc.verifier.bench.report import Benchmark, Row
from graphc.verifier.bench.worker.timing import Timing

PHONE = 420


def row(label, batch, seconds, noise):
    timing = Timing([[[seconds / noise], [seconds], [seconds * noise]]])
    sizes = {"batch": batch, "tokens": 7}
    return Row(label, "lenet5", label, "cpu", sizes, batch, "timed", "verified", timing, 1.0, dtype="bfloat16")


@pytest.mark.parametrize(
    ("sizes", "noise", "cut"), [([1], 1.1, 0), ([1], 50, 1), ([1, 2], 1.01, 0), ([2**n for n in range(12)], 1e5, 24)]
)
def test_the_page_names_the_model_and_marks_each_interval_that_it_cuts(tmp_path, sizes, noise, cut):
    rows = [each for size in sizes for each in (row("torch", size, 0.003, 1.01), row("onnx", size, 0.0023, noise))]
    machine = {"processor": "a CPU", "cores": 1, "load_before": None}
    method = {"threads": 1, "processes": 1, "rounds": 3, "block_seconds": 1}
    (tmp_path / "b.html").write_text(chart(Benchmark("forward", machine, method, rows, "batch" if sizes[1:] else None)))
    browser = opened(tmp_path / "b.html", PHONE)
    assert browser.text("h1") == "lenet5 (bfloat16)" and "tokens=7" in browser.text("header")
    assert len(browser.texts(".cut")) == cut and ("arrowhead" in browser.text("section")) == bool(cut)
    for box in browser.value('all(".plot text, .plot p, .cut").map((each) => each.getBoundingClientRect().toJSON())'):
        assert box["height"] >= 9 and box["left"] >= 0 and box["right"] <= PHONE
    across = browser.value("""all("text[x$='%']").slice(0, -1).map((each) => each.getBoundingClientRect().toJSON())""")
    assert all(left["right"] < right["left"] for left, right in pairwise(across))
    assert browser.value('all("html, section").every((part) => part.scrollWidth <= part.clientWidth)')
