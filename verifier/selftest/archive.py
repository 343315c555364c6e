"""The one file that a self-test writes: a zip archive with the results, and the data of each disagreement."""

from __future__ import annotations

import json
import tempfile
import zipfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...compiler.atomic import whole_file
from ...compiler.spec.text.layout import as_yaml
from ...runtimes.files.tensor_files import write_tensors
from ..report.verification import plain
from .cases import STATUSES, Outcome, Side, Tensors
from .host import switches, versions, without_own_names

MOST_BYTES = 20 << 20
"""Of tensors, so that the file can be sent by mail. A case's data also follows from its spec and graphc's version."""
CONTENTS = (
    "It holds the versions of graphc, Python, torch and the Ascend software, the chip's name, the ASCEND_, ATB_, "
    "ASDOPS_ and TASK_QUEUE_ variables that are set to a number, and each case's result and error. For a disagreement "
    "it also holds the spec, the generated code, graphc's own random data and the results. It holds none of your "
    "models or data. Folder names, the host's name and your user name are removed from error messages."
)
_FIGURES = {"tensor", "sizes", "reason", "cause", "at", "expected", "actual"}
_FIGURES |= {"rms_yardsticks", "worst_yardsticks", "relative_error", "allowed_error", "max_error"}
_README = """{title}

This file was written by `graphc selftest`. {contents}

report.json has the results. Each folder in cases/ has one disagreement. To judge it again, run this in the folder:

    graphc verify spec.yaml --weights weights.safetensors --inputs inputs.safetensors --against device.safetensors

Leave out an option whose file is not there.
"""


def counts(outcomes: Sequence[Outcome]) -> dict[str, int]:
    found = Counter(outcome.status for outcome in outcomes)
    return {status: found[status] for status in STATUSES}


def write_archive(path: Path, title: str, run: Mapping[str, Any], outcomes: Sequence[Outcome]) -> None:
    """`run` says what ran the cases, and whether that was `simulated`."""
    entries, room = [], MOST_BYTES
    with whole_file(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for number, outcome in enumerate(outcomes):
            entries.append(entry := _entry(outcome))
            if outcome.agrees:
                continue
            entry["folder"] = folder = f"cases/{number:03}_{outcome.case.op}"
            archive.writestr(f"{folder}/spec.yaml", as_yaml(outcome.case.spec))
            if outcome.source:
                archive.writestr(f"{folder}/model.py", outcome.source)
            simulated = ("simulator", "device") if run["simulated"] else ("simulator",)
            files = {name: _as_file(each, name in simulated) for name, each in outcome.evidence.items() if each}
            entry["has_tensors"] = 0 < (size := sum(map(len, files.values()))) <= room
            if entry["has_tensors"]:
                room -= size
                for name, content in files.items():
                    archive.writestr(f"{folder}/{name}.safetensors", content)
        report = {"format": 1, **run, "versions": versions(), "switches": switches(), "counts": counts(outcomes)}
        archive.writestr("report.json", json.dumps(report | {"cases": entries}, indent=1))
        archive.writestr("README.txt", _README.format(title=title, contents=CONTENTS))


def _as_file(tensors: Tensors, simulated: bool) -> bytes:
    with tempfile.TemporaryDirectory(prefix="graphc-") as folder:
        write_tensors(path := Path(folder, "tensors.safetensors"), tensors, simulated=simulated)
        return path.read_bytes()


def _entry(outcome: Outcome) -> dict[str, Any]:
    case, reason = outcome.case, outcome.reason and without_own_names(outcome.reason)
    entry = {"op": case.op, "case": case.name, "dtype": case.spec["dtype"], "status": outcome.status, "reason": reason}
    if outcome.device and outcome.simulator:
        entry |= {"device": _side(outcome.device), "simulator": _side(outcome.simulator)}
        entry["device_to_simulator"] = plain(outcome.difference)
    return entry


def _side(side: Side) -> dict[str, Any]:
    worst = side.worst and {key: value for key, value in side.worst.to_dict().items() if key in _FIGURES}
    error = side.error and without_own_names(side.error)
    return {"status": side.status, "error": error, "seconds": round(side.seconds, 3), "worst": worst}
