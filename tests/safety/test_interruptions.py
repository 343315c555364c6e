"""Whatever stops graphc, a folder holds the old files or the new ones, and no process or scratch file is left."""

import errno
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import graphc
from graphc.compiler.atomic import replacing, write_text
from graphc.compiler.errors import TargetError
from graphc.runtimes.backends.base import get_runtime
from graphc.runtimes.process.worker import Worker

# Does something just before the process moves a file for the nth time.
AT_A_MOVE = """
import errno, itertools, os, signal
replace, count = os.replace, itertools.count(1)
def moving(*paths):
    if next(count) {when}:
        {action}
    replace(*paths)
os.replace = moving
"""
FULL = "raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))"
REBUILD = "build lenet5 -t torch -o out"
MOVES = 1 + 4 + 4
"""The journal, the old files and the new ones."""


def tree(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def builds(tmp_path):
    """`out` holds a build and a file of the user's. Gives that folder, what it holds, and what REBUILD makes of it."""
    for name, spec in (("out", "mlp"), ("fresh", "lenet5")):
        (graphc.build(spec, "torch", tmp_path / name) / "notes.txt").write_text("mine")
    return tmp_path / "out", tree(tmp_path / "out"), tree(tmp_path / "fresh")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_waits_until_the_files_are_in_place(forked, builds, name):
    out, _, new = builds
    first = AT_A_MOVE.format(when=">= 4", action=f"os.kill(os.getpid(), signal.{name})")
    ((status, printed),) = forked(REBUILD, first=first)
    assert status in (1, 128 + getattr(signal, name)) and "Traceback" not in printed
    assert tree(out) == new


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_while_the_files_are_written_leaves_the_old_ones(forked, builds, tmp_path, name):
    out, old, _ = builds
    first = f"import os, pathlib, signal; pathlib.Path.write_bytes = lambda *_: signal.raise_signal(signal.{name})"
    for status, printed in forked(REBUILD, "build mlp -t torch", first=first):
        assert status in (1, 128 + getattr(signal, name)) and "Traceback" not in printed
    assert tree(out) == old and not (tmp_path / "build").exists()


def test_ctrl_c_while_the_commands_are_imported_shows_no_traceback(forked):
    first = "import builtins\ndef stop(*_): builtins.__import__ = real; raise KeyboardInterrupt\n"
    first += "real, builtins.__import__ = builtins.__import__, stop"
    assert forked("check mlp", first=first) == [(130, "")]


def test_a_failure_at_any_move_is_taken_back(forked, builds):
    out, old, new = builds
    for move in range(1, MOVES + 1):
        ((status, printed),) = forked(REBUILD, first=AT_A_MOVE.format(when=f"== {move}", action=FULL))
        assert (status, tree(out)) == (2, old) and "No space left" in printed
    assert forked(REBUILD, first=AT_A_MOVE.format(when=f"> {MOVES}", action=FULL))[0][0] == 0 and tree(out) == new


@pytest.mark.parametrize("action", ["os.kill(os.getpid(), signal.SIGKILL)", FULL], ids=["killed", "no way back"])
@pytest.mark.parametrize("move", [1, 3, 6, MOVES])
def test_the_next_build_restores_what_a_killed_one_had_moved(forked, builds, move, action):
    out, old, new = builds
    assert forked(REBUILD, first=AT_A_MOVE.format(when=f">= {move}", action=action))[0][0] in (-9, 2)
    assert not (out / "manifest.json").exists() or old.items() <= tree(out).items()
    with pytest.raises(graphc.GraphcError, match="missing"):
        graphc.build("lenet5", "torch", out, weights={"fc1.bias": [0]})
    assert tree(out) == old
    assert tree(graphc.build("lenet5", "torch", out)) == new


def test_a_full_disk_leaves_the_old_build_and_the_old_report(forked, builds, tmp_path):
    out, old, _ = builds
    (tmp_path / "page.html").write_text("old")
    (built, page) = forked(REBUILD, "check mlp --html page.html", FSIZE=2000)
    assert built[0] == 2 and "cannot write the artifact to out: File too large" in built[1]
    assert page[0] == 2 and "cannot write page.html: File too large" in page[1]
    assert tree(out) == old and (tmp_path / "page.html").read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fresh", "out", "page.html"]


@pytest.mark.slow
def test_a_full_disk_under_llvm_is_reported_and_leaves_nothing(forked, tmp_path):
    ((status, said),) = forked("build mlp -p hidden=4 -t relax -o out", FSIZE=20_000)
    assert status == 3 and "relax wrote no library" in said and "File too large" in said
    assert not list(tmp_path.iterdir())


def test_builds_into_one_folder_take_turns(forked, builds):
    out, old, new = builds
    slowly = AT_A_MOVE.format(when="> 0", action="__import__('time').sleep(0.02)")
    results = forked(*[REBUILD, "build mlp -t torch -o out"] * 2, first=slowly)
    assert [status for status, _ in results] == [0] * 4, results
    assert tree(out) in (old, new)


def test_files_are_replaced_together_or_not_at_all(tmp_path, monkeypatch):
    paths, replace = (tmp_path / "m.yaml", tmp_path / "m.safetensors"), os.replace

    def write(text):
        with replacing(*paths) as drafts:
            for draft in drafts:
                draft.write_text(text)

    def failing(*moved):
        if next(count) == last:
            raise OSError(errno.ENOSPC, "No space left")
        replace(*moved)

    write("old")
    monkeypatch.setattr(os, "replace", failing)
    for last in range(5):  # noqa: B007
        count = itertools.count()
        with pytest.raises(graphc.GraphcError, match="No space left"):
            write("new")
        assert tree(tmp_path) == {"m.yaml": b"old", "m.safetensors": b"old"}
    write("new")
    assert tree(tmp_path) == {"m.yaml": b"new", "m.safetensors": b"new"}


def test_a_report_keeps_its_link_and_its_mode(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    write_text(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_text() == "new"
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


# The torch artifact starts a process and a scratch file, as a compiler would, and then hangs.
HANGING_VERIFY = """
import sys
from graphc.cli import main
from graphc.compiler.targets.base import Target
generate, hang = Target.generate, '''
import os, subprocess, tempfile, time
tempfile.mkstemp()
sleeper = subprocess.Popen(["sleep", "300"])
open("started.tmp", "w").write(f"{os.getpid()} {sleeper.pid}") and os.rename("started.tmp", "started")
time.sleep(300)
'''
Target.generate = lambda *arguments: generate(*arguments) | {"model.py": hang}
sys.argv[1:] = "verify mlp -t torch -p batch=2 --json report.json".split()
main()
"""


@pytest.mark.parametrize(
    ("victim", "name", "statuses"),
    [
        ("parent", "SIGINT", (1, 130)),
        pytest.param("parent", "SIGTERM", (143,), marks=pytest.mark.slow),
        pytest.param("parent", "SIGKILL", (-9,), marks=pytest.mark.slow),
        pytest.param("worker", "SIGKILL", (3,), marks=pytest.mark.slow),
    ],
)
def test_no_process_outlives_a_verification(tmp_path, victim, name, statuses):
    (scratch := tmp_path / "tmp").mkdir()
    (tmp_path / "report.json").write_text("{}")
    options = {"cwd": tmp_path, "env": {**os.environ, "TMPDIR": str(scratch)}, "stderr": subprocess.PIPE, "text": True}
    restore = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"  # a background job ignores it
    with subprocess.Popen([sys.executable, "-c", restore + HANGING_VERIFY], **options) as parent:
        try:
            wait_for(lambda: (tmp_path / "started").exists() or parent.poll() is not None)
            assert parent.poll() is None, parent.stderr.read()
            worker, sleeper = (psutil.Process(int(pid)) for pid in (tmp_path / "started").read_text().split())
            (parent if victim == "parent" else worker).send_signal(getattr(signal, name))
            assert "Traceback" not in parent.communicate(timeout=120)[1] and parent.returncode in statuses
        finally:
            parent.kill()
    wait_for(lambda: has_ended(worker) and has_ended(sleeper))
    report = json.loads((tmp_path / "report.json").read_text())
    assert report == {} if victim == "parent" else "died of signal 9" in report["results"][0]["error"]
    assert parent.returncode == -9 or not [path for path in scratch.iterdir() if "torchinductor" not in path.name]


def test_a_worker_ends_when_its_parent_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    program = "from graphc.runtimes.process.worker import Worker; worker = Worker(); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (worker,) = psutil.Process(parent.pid).children()
        parent.kill()
    wait_for(lambda: has_ended(worker))


@pytest.mark.slow
def test_relax_keeps_no_library_of_an_export_that_was_cut_short(tmp_path, monkeypatch):
    import tvm

    def cut_short(self, path, **_):
        Path(path).write_bytes(b"half")
        raise KeyboardInterrupt

    folder = graphc.build(graphc.load("mlp", {"hidden": 8}), "relax", tmp_path)
    before = tree(folder)
    monkeypatch.setattr(tvm.runtime.Executable, "export_library", cut_short)
    with pytest.raises(KeyboardInterrupt):
        get_runtime("relax").finish(folder, "cpu")
    assert tree(folder) == before and list(folder.glob("model-*.so"))


def test_a_killed_worker_is_an_error_and_leaves_no_scratch():
    before = set(psutil.Process().children())
    with Worker() as worker:
        (process,) = set(psutil.Process().children()) - before
        scratch = Path(wait_for(lambda: "serve" in str(process.cmdline()) and process.environ()["TMPDIR"]))
        (scratch / "half").touch()
        process.kill()
        with pytest.raises(TargetError, match="died of signal 9"):
            worker.ask("verifier.bench.worker.timing:load", 60)
    assert has_ended(process) and not scratch.exists()
