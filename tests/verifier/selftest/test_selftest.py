"""`graphc selftest` and `graphc targets` on a mock card that is wrong in known ways."""

import getpass
import json
import platform
import zipfile
from pathlib import Path

import pytest
from support import mock_card

from graphc.cli.selftest import _cases
from graphc.compiler.ops import OPS
from graphc.runtimes.backends import ascend
from graphc.runtimes.backends.base import get_runtime
from graphc.verifier.selftest import archive, cases, host

NO_LIBRARY = "raise ImportError('libatb.so: cannot open shared object file')"
CRASHES = "import os, signal; os.kill(os.getpid(), signal.SIGSEGV)"


@pytest.fixture
def card(tmp_path, monkeypatch):
    for package in (ascend.CANN, ascend.NNAL, ascend.ATB_MODELS):
        monkeypatch.delenv(package.variable, raising=False)
    return lambda faults=None, **modules: mock_card.host(tmp_path / "site", monkeypatch, faults, **modules)


@pytest.fixture
def written(tmp_path):
    def read():
        zipfile.ZipFile(tmp_path / "graphc-selftest.zip").extractall(tmp_path / "sent")
        return json.loads((tmp_path / "sent/report.json").read_text())

    return read


def of_op(report, op):
    return [entry for entry in report["cases"] if entry["op"] == op]


def test_without_a_card_nothing_is_run_or_written(command, tmp_path):
    said = command("selftest", "--op", "add", status=3)
    assert "there is no torch_npu" in said and "No case was run" in said and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--op", "rms_nrm"], "'rms_norm'"),
        (["--dtype", "int8"], "no dtype 'int8'"),
        (["--atb-api", "atb"], "no interface 'atb'"),
        (["--device", "cuda"], "no device 'cuda'"),
        (["-o", "."], "is a directory"),
        (["--op", "add", "--timeout", "0"], "above 0"),
    ],
)
def test_wrong_options_are_refused(command, arguments, cause):
    assert cause in command("selftest", *arguments, status=2)


def test_every_op_comes_before_any_comes_twice():
    listed = _cases(list(OPS), ["float16"])
    assert [case.op for case in listed[: len(OPS)]] == list(OPS) and len(listed) > 2 * len(OPS)


def test_wrong_values_are_reported_and_can_be_judged_again(card, command, written, tmp_path):
    card({"ELEWISE_SIN": "is off", "ELEWISE_COS": "rounds otherwise"})
    said = command("selftest", "--op", "sin,cos,exp,neg", "--dtype", "float32", status=1)
    report = written()
    assert (report["chip"], report["simulated"], report["stopped"]) == ("Mock910B", False, None)
    verdicts = {(entry["op"], entry["status"], "folder" in entry) for entry in report["cases"]}
    assert verdicts == {("sin", "failed", True), ("cos", "passed", False), ("neg", "passed", False)} | {
        ("exp", "refused", False)
    }
    sin, cos, neg = (of_op(report, op)[0] for op in ("sin", "cos", "neg"))
    assert sin["device_to_simulator"] == pytest.approx(0.05, rel=0.01) and sin["simulator"]["status"] == "passed"
    assert neg["device_to_simulator"] == 0 < cos["device_to_simulator"] < 1e-6
    assert f"sin {sin['case']} in float32" in said and "none of your models" in " ".join(said.split())

    folder = tmp_path / "sent" / sin["folder"]
    again = ("verify", folder / "spec.yaml", "--inputs", folder / "inputs.safetensors", "--against")
    command(*again, folder / "device.safetensors", status=1)
    assert "simulated" in command(*again, folder / "simulator.safetensors")
    command(*again, folder / "golden.safetensors")


@pytest.mark.slow
def test_the_run_outlives_an_error_a_crash_and_a_hang(card, command, written, monkeypatch, tmp_path):
    card({"LOGICAL_AND": "raises", "LOGICAL_OR": "dies", "LOGICAL_NOT": "hangs"})
    monkeypatch.setattr(archive, "MOST_BYTES", 0)
    monkeypatch.setattr(cases.Runner, "run", impatient(cases.Runner.run))
    command("selftest", "--op", "logical_and,neg,logical_or,logical_not,add", "--dtype", "float16", status=3)
    report = written()
    for op, cause in (("logical_and", "aicore error"), ("logical_or", "signal 11"), ("logical_not", "no result in")):
        assert all(entry["status"] == "crashed" and cause in entry["reason"] for entry in of_op(report, op))
    assert {entry["status"] for op in ("neg", "add") for entry in of_op(report, op)} == {"passed"}
    files = [path for path in (tmp_path / "sent").rglob("*") if path.is_file()]
    assert {path.name for path in files} == {"README.txt", "report.json", "spec.yaml", "model.py"}
    text = "".join(path.read_text() for path in files)
    assert ".../device-0.log" in text and not any(own in text for own in ("secret-project", str(Path.cwd()), "/tmp/"))


def impatient(run):
    """Only the case that hangs gets a short timeout, so that a busy machine cannot fail the others."""

    def run_with_own_timeout(self, worker, files, *arguments):
        if self._device == "npu" and "LOGICAL_NOT" in files["model.py"]:
            self._timeout = 1
        return run(self, worker, files, *arguments)

    return run_with_own_timeout


@pytest.mark.slow
def test_a_card_that_runs_nothing_ends_the_run_early(card, command, written, monkeypatch):
    card({"import": "raises"})
    monkeypatch.setattr(cases, "MOST_OPS_CRASHED", 2)
    assert "in a row crashed" in command("selftest", "--op", "sin,exp,cos,neg", status=3)
    assert [entry["status"] for entry in written()["cases"][:4]] == ["crashed", "refused", "crashed", "not run"]


@pytest.mark.slow
def test_an_interrupted_run_on_the_simulator_is_written_and_called_simulated(command, written, monkeypatch):
    def first_then_ctrl_c(case, *arguments):
        if case.op == "cos":
            raise KeyboardInterrupt
        if case.op == "neg":
            raise RuntimeError("not implemented for 'Half'")
        return run_case(case, *arguments)

    run_case = cases._run_case
    monkeypatch.setattr(cases, "_run_case", first_then_ctrl_c)
    assert "Simulated: 1 passed, 1 crashed" in command("selftest", "--device", "cpu", "--op", "neg,sin,cos", status=130)
    report = written()
    assert report["simulated"] and "chip" not in report and "interrupted" in report["stopped"]
    assert "graphc itself failed" in report["cases"][0]["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("api", ascend.MODULES)
def test_every_case_passes_on_a_faithful_card(card, command, written, api):
    card()
    command("selftest", "--atb-api", api)
    ran = [entry for entry in written()["cases"] if entry["status"] != "refused"]
    assert len(ran) > 300 and all(entry["device_to_simulator"] == 0 for entry in ran)


def test_the_file_names_versions_and_switches_and_nothing_of_the_host(monkeypatch, tmp_path):
    (tmp_path / "opp").mkdir()
    (tmp_path / "opp/version.info").write_text("path=/data/alice/cann\nVersion=8.2.RC1\n")
    for name, value in {
        "ASCEND_HOME_PATH": tmp_path,
        "ASCEND_LAUNCH_BLOCKING": 1,
        "ATB_TOKEN": "abc",
        "PIN": 7,
    }.items():
        monkeypatch.setenv(name, str(value))
    assert host.versions()["cann"] == "Version=8.2.RC1" and host.switches() == {"ASCEND_LAUNCH_BLOCKING": "1"}
    monkeypatch.setenv("HOME", "/data/Alice Smith")
    monkeypatch.setattr(getpass, "getuser", lambda: "alice")
    monkeypatch.setattr(platform, "node", lambda: "npu7.example.org")
    text = 'File "/data/Alice Smith/x/op.py", log_alice on npu7.example.org (npu7): 1/2 of a/b/c in /opt/lib.so'
    assert host.without_own_names(text) == 'File ".../op.py", log_<user> on <host> (<host>): 1/2 of a/b/c in .../lib.so'


IMPORTS = "import types\n__version__ = '2.1.0'\n"
IMPORTS += "npu = types.SimpleNamespace(device_count=lambda: %d, get_device_name=lambda index: 'Mock910B')"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("modules", "sourced", "said", "not_said"),
    [
        (
            {"torch_atb": None},
            [],
            ["ready: Mock910B, with --atb-api libatb_torch\n", "there is no torch_atb"],
            "NNAL (",
        ),
        (
            {"_libatb_torch": NO_LIBRARY},
            [ascend.CANN, ascend.ATB_MODELS],
            ["with --atb-api torch_atb\n", "(libatb.so: cannot open", "`source set_env.sh` for NNAL", "nnal/atb"],
            "CANN",
        ),
        (
            {"_libatb_torch": CRASHES, "torch_atb": "raise RuntimeError('no libmki.so')"},
            [ascend.CANN],
            ["missing: neither", "signal 11", "NNAL (usually", "ATB Models (usually", "libmki", "again in this shell"],
            "ready",
        ),
        ({"torch_npu": CRASHES}, [], ["missing: torch_npu does not load", "for the CANN toolkit"], "--atb-api"),
        ({"torch_npu": IMPORTS % 0}, [], ["missing: torch_npu sees 0 Ascend devices"], "--atb-api"),
    ],
)
def test_targets_imports_each_interface_and_names_the_script(card, monkeypatch, modules, sourced, said, not_said):
    card(**{"torch_npu": IMPORTS % 1} | modules)
    for package in sourced:
        monkeypatch.setenv(package.variable, "/nowhere")
    state = get_runtime("atb").readiness("npu")
    assert all(words in state for words in said) and not_said not in state, state
