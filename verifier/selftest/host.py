"""What the file of a self-test says about the host, and how the host's own names stay out of it."""

from __future__ import annotations

import contextlib
import getpass
import os
import platform
import re
from pathlib import Path

import numpy as np
import torch

from ...compiler.version import VERSION
from ...runtimes.backends.ascend import ATB_MODELS, CANN, NNAL

_DRIVER = Path("/usr/local/Ascend/driver")
_SWITCHES = re.compile(r"(ASCEND|ATB|ASDOPS|TASK_QUEUE)_\w+=\d{1,3}")
"""The environment variables that change how kernels run. Their values are small numbers, and never paths."""
_FOLDERS = re.compile(r"(?<![\w.\])])(?:/[^\s/'\":,()]+)+/")


def versions() -> dict[str, str | None]:
    """None stands for a package whose version file was not found."""
    found: dict[str, str | None] = {"graphc": VERSION, "python": platform.python_version()}
    found |= {"torch": torch.__version__, "numpy": np.__version__}
    found |= {"system": f"{platform.system()} {platform.machine()}", "driver": _version_in(_DRIVER)}
    for key, package in (("cann", CANN), ("nnal", NNAL), ("atb_models", ATB_MODELS)):
        folder = Path(home := os.environ.get(package.variable, ""))
        found[key] = _version_in(folder, folder / "opp", *list(folder.parents)[:2]) if home else None
    return found


def _version_in(*folders: Path) -> str | None:
    """The first line about a version in a `version.info`. The other lines may name the host's folders."""
    for folder in folders:
        with contextlib.suppress(OSError):
            lines = (folder / "version.info").read_text(errors="replace").splitlines()
            if line := next((line for line in lines if "version" in line.lower()), None):
                return without_own_names(" ".join(line.split()))[:100]
    return None


def switches() -> dict[str, str]:
    return {name: value for name, value in sorted(os.environ.items()) if _SWITCHES.fullmatch(f"{name}={value}")}


def without_own_names(text: str) -> str:
    """A message without the folders of its paths, the name of the host and the name of the user."""
    home = os.path.expanduser("~").rstrip("/")
    text = _FOLDERS.sub(".../", text.replace(home, "/home") if home.count("/") > 1 else text)  # it may hold a space
    names = dict.fromkeys((platform.node(), platform.node().partition(".")[0]), "<host>")
    with contextlib.suppress(KeyError, OSError):  # in a container, a user may have no name
        names[getpass.getuser()] = "<user>"
    for name in filter(None, names):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", names[name], text)
    return text
