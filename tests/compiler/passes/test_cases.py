"""Each pass, text in and text out. support/pass_cases.py describes the files."""

import pytest
from support.ir_parser import parse
from support.pass_cases import FOLDER, UNCHANGED, read

from graphc.compiler.ir_text import graph_text
from graphc.compiler.targets import NAMES, Options, get_target

CASES = [case for path in sorted(FOLDER.glob("*/*.txt")) for case in read(path)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_pass_gives_the_text(case):
    assert case.result() == case.after


def test_the_texts_are_read_as_they_are_written():
    texts = [text for case in CASES for text in (case.before, case.after) if text.startswith("graph ")]
    for text in (text for text in texts if ", ...]" not in text):
        assert graph_text(parse(text)) == text


@pytest.mark.parametrize("name", NAMES)
def test_every_pass_has_a_case_that_it_acts_on_and_one_that_it_leaves(name):
    target = get_target(name)
    graph = parse(f"graph g: float32 on {2 if target.parallel else 1} ranks")
    for step in target.passes(graph, Options(expose=["x"])):
        paths = [FOLDER / folder / f"{step.__name__}.txt" for folder in (name, "shared")]
        results = [case.after for case in CASES if case.path in paths]
        assert set(results) - {UNCHANGED}, f"{paths[0]} needs a case that the pass changes or refuses"
        assert UNCHANGED in results, f"{paths[0]} needs a case that the pass leaves alone"
