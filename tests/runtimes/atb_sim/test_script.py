"""Running whole programs with `run_script`."""

import sys

import pytest

from graphc.runtimes.atb_sim import run_script


def write(folder, text):
    folder.mkdir(exist_ok=True)
    (folder / "program.py").write_text(text)
    return folder / "program.py"


def test_a_program_runs_as_main_with_its_own_neighbours(tmp_path, capsys):
    before = (list(sys.argv), list(sys.path), sys.modules["__main__"])
    for name in ("first", "second"):
        text = "import sys, torch_npu, beside\nprint(__name__, *sys.argv, sys.path[0], beside.NAME)"
        path = write(tmp_path / name, text)
        (path.parent / "beside.py").write_text(f"NAME = {name!r}")
        assert run_script(path, ["--size", "3"]) == 0
        assert capsys.readouterr().out == f"__main__ {path} --size 3 {path.resolve().parent} {name}\n"
    assert (sys.argv, sys.path, sys.modules["__main__"]) == before
    assert "torch_npu" not in sys.modules


@pytest.mark.parametrize(
    ("text", "status", "message"),
    [
        ("raise SystemExit", 0, ""),
        ("raise SystemExit(7)", 7, ""),
        ("raise SystemExit('goodbye')", 1, "goodbye"),
        ("def broken(:", 1, "SyntaxError"),
        ("import _libatb_torch as atb\natb.BaseOperation('Conv', '{}', 'c')", 1, 'program.py", line 2'),
    ],
)
def test_exit_status(tmp_path, capsys, text, status, message):
    assert run_script(write(tmp_path, text), []) == status
    errors = capsys.readouterr().err
    assert message in errors and "run_script" not in errors


def test_a_missing_program(tmp_path, capsys):
    assert run_script(tmp_path / "absent.py", []) == 2
    assert "cannot open" in capsys.readouterr().err
