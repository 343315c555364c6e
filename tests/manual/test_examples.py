"""Runs the code blocks of each page in order, in one folder, as a reader would.

- yaml: it is loaded. If its first line is `# NAME.yaml`, it is saved under that name.
- sh, console: each command runs, and exits 0 unless it says `# exits N`. Lines that are shown after it must start
  lines of its output, digits apart.
- python: it runs, with the names of the page's earlier blocks.

A block after `<!-- not run: REASON -->` needs what a test machine lacks. Its graphc commands are only parsed.
One after `<!-- run with: COMMAND -->` is that command's input.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import case
from typer.main import get_command

import graphc
from graphc.cli import app, benching, commands, generating, importing, selftest, verifying  # noqa: F401 - they add the commands

ROOT = Path(__file__).resolve().parents[2]
PAGES = [path.relative_to(ROOT).as_posix() for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))]
QUICK = ("docs/tutorial.md", "docs/spec.md", "docs/targets/torch.md")
"""The other pages build full-size models."""
BLOCK = re.compile(r"^(?:<!-- ((?:not run|run with): [^\n]+) -->\n+)?```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(page):
    return BLOCK.findall((ROOT / page).read_text())


def session(kind, text):
    """Each command, with the lines that are shown after it."""
    text = text.replace("\\\n", " ")
    if kind == "sh":
        return [(line, []) for line in text.splitlines() if line.strip() and not line.startswith("#")]
    return [(entry.splitlines()[0], entry.splitlines()[1:]) for entry in re.split(r"(?m)^\$ ", text)[1:]]


def gist(line):
    """Without what varies from run to run."""
    return " ".join(re.sub(r"[-+]?\d[\d,.]*(e[-+]?\d+)?", "#", line).replace("─", "").split())


@pytest.mark.parametrize("page", PAGES)
def test_every_command_is_one_that_graphc_takes(page):
    group = get_command(app.app)
    for _, kind, text in blocks(page):
        assert kind in ("yaml", "sh", "console", "python", "text", "json")
        for line, _ in session(kind, text) if kind in ("sh", "console") else ():
            program, *arguments = shlex.split(line, comments=True)
            if program == "graphc":
                name, *rest = verifying.with_bare_data(arguments)
                group.commands[name].make_context(name, rest)


@pytest.mark.parametrize("page", [case(page, slow=page not in QUICK) for page in PAGES if blocks(page)])
def test_the_page_runs(page, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    names = {}
    for remark, kind, text in (block for block in blocks(page) if not block[0].startswith("not run")):
        if remark:
            subprocess.run(remark.removeprefix("run with: "), input=text, shell=True, text=True, check=True)
        elif kind == "python":
            exec(compile(text, page, "exec"), names)
        elif kind == "yaml":
            path = tmp_path / (re.match(r"# (\w+\.yaml)\n", text) or [None, "unnamed.yaml"])[1]
            path.write_text(text)
            graphc.load(path)
        for line, shown in session(kind, text) if kind in ("sh", "console") else ():
            program, *arguments = shlex.split(line, comments=True)
            status = int((re.search(r"# exits (\d)", line) or [0, 0])[1])
            if program == "graphc" and arguments[0] not in ("simulate", "build"):  # those need a process
                printed = command(*arguments, status=status)
            else:
                done = subprocess.run(line, shell=True, capture_output=True, text=True, check=False)
                printed = done.stdout + done.stderr
                assert done.returncode == status, printed
            if arguments[:1] != ["bench"]:  # its words depend on the machine
                lines = [gist(each) for each in printed.splitlines()]
                absent = [
                    each for each in shown if each != "..." and not any(had.startswith(gist(each)) for had in lines)
                ]
                assert not absent, printed
