"""The manual says what the product does."""

import re
from pathlib import Path

import pytest
from support import assert_verified, golden, spec
from typer.main import get_command

import graphc
from graphc.cli import benching, commands, generating, importing, verifying
from graphc.compiler import ops

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted(ROOT.glob("docs/**/*.md"))


def test_the_example_of_a_new_op_works_on_a_target_that_never_heard_of_it(monkeypatch):
    names = {"__name__": f"{ops.__name__}.softsign", "__package__": ops.__name__}
    source = re.search("```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)[1]
    exec(source, names)
    monkeypatch.setitem(ops.OPS, "softsign", names["Softsign"])
    graph = graphc.load(spec([{"op": "softsign", "in": "x", "out": "y"}], inputs={"x": [2]}))
    assert graphc.compile(graph, "onnx")(x=[3.0, -1.0])["y"].tolist() == [0.75, -0.5]
    assert golden(graph, {"x": [3.0, -1.0]})["y"].tolist() == [0.75, -0.5]


def test_the_example_spec_verifies(verify_on, tmp_path):
    (tmp_path / "m.yaml").write_text(re.search("```yaml\n(.*?)```", (ROOT / "docs/spec.md").read_text(), re.DOTALL)[1])
    assert_verified(verify_on("atb", graphc.load(tmp_path / "m.yaml")))


def test_every_command_and_option_is_in_the_manual():
    assert commands.app is verifying.app is benching.app is generating.app is importing.app
    manual = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("usage", "bench", "import"))
    for name, command in get_command(commands.app).commands.items():
        options = [option for parameter in command.params for option in parameter.opts if option.startswith("--")]
        assert f"graphc {name}" in manual and not [
            o for o in options if o not in manual and f"--no-{o[2:]}" not in manual
        ]


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_lists_the_page(page):
    prose = re.sub("```.*?```", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert not [link for link in links if not (page.parent / link).exists()]
    assert page.parent == ROOT or f"({page.relative_to(ROOT)})" in (ROOT / "README.md").read_text()
