"""The cases of the passes, in tests/compiler/passes/cases/FOLDER/PASS.txt. FOLDER is a target, or `shared`.

    === what the case shows
    options: {"opset": 23}
    the graph, as IR text; or a spec in YAML, which first goes through the earlier passes
    ---
    the graph after the pass, or `changes nothing`, or `refuses: MESSAGE`

The line of options is optional. It takes `fuse`, `expose` and the target's settings. No command rewrites these files:
whoever changes a pass reads the new text, and copies it here if it is right.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple

from ruamel.yaml import YAML

import graphc
from graphc.compiler.ir_text import graph_text
from graphc.compiler.targets import NAMES, Options, get_target
from support import ROOT
from support.graph_check import Checker
from support.ir_parser import parse

FOLDER = ROOT / "tests/compiler/passes/cases"
UNCHANGED = "changes nothing"


class PassCase(NamedTuple):
    path: Path
    title: str
    options: str
    before: str
    after: str

    def __str__(self):
        return f"{self.path.parent.name}/{self.path.stem}: {self.title}"

    def result(self):
        """Runs the pass as a target's pipeline does, so the nodes that it leaves dead are dropped."""
        is_spec, folder = self.before.startswith("graphc:"), self.path.parent.name
        graph = graphc.load(YAML(typ="safe").load(self.before)) if is_spec else parse(self.before)
        settings = json.loads(self.options or "{}")
        options = Options(fuse=settings.pop("fuse", True), expose=settings.pop("expose", ()), settings=settings)
        for target in NAMES if folder == "shared" else [folder]:
            steps = list(get_target(target).passes(graph, options))
            if self.path.stem in (names := [step.__name__ for step in steps]):
                break
        *earlier, step = steps[: names.index(self.path.stem) + 1]
        for each in earlier if is_spec else ():
            graph = each(graph)
        try:
            text = graph_text(Checker(graph).around(step)(graph))
        except graphc.GraphcError as error:
            return f"refuses: {error.message}"
        return UNCHANGED if text == graph_text(graph) else text


def read(path):
    found = []
    for block in re.split(r"(?m)^=== ", path.read_text(encoding="utf-8"))[1:]:
        parts = re.fullmatch(r"([^\n]+)\n(?:options: ([^\n]+)\n)?(.*?)\n---\n(.*?)\n*", block, re.DOTALL)
        assert parts, f"{path} has a case of another form: {block}"
        found.append(PassCase(path, *parts.groups("")))
    return found
