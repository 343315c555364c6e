"""What an Ascend host has installed, and which `set_env.sh` it lacks when a module does not load."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from importlib.machinery import PathFinder
from types import ModuleType
from typing import NamedTuple

from ...compiler.errors import TargetError
from ..devices import index_of
from ..process.worker import Worker


class Package(NamedTuple):
    """A part of the vendor's software. Its `set_env.sh` sets the variable to its folder."""

    name: str
    variable: str
    usual_folder: str


CANN = Package("the CANN toolkit", "ASCEND_HOME_PATH", "/usr/local/Ascend/ascend-toolkit")
NNAL = Package("NNAL", "ATB_HOME_PATH", "/usr/local/Ascend/nnal/atb")
ATB_MODELS = Package("MindIE's ATB Models", "ATB_SPEED_HOME_PATH", "/usr/local/Ascend/atb-models")

MODULES = {"libatb_torch": "_libatb_torch", "torch_atb": "torch_atb"}
"""The module of each value of `--atb-api`."""
_NEEDS = {"torch_npu": (CANN,), "_libatb_torch": (CANN, NNAL, ATB_MODELS), "torch_atb": (CANN,)}
_WHERE_FROM = {
    "torch_npu": "on an Ascend host, pip install torch_npu",
    "_libatb_torch": f"install {ATB_MODELS.name} and source its set_env.sh, which sets {ATB_MODELS.variable}",
    "torch_atb": "run NNAL's installer with --torch_atb",
}


def absent(module: str) -> str | None:
    """How to get the module, if it is not installed. Nothing is imported."""
    found = module in sys.modules or importlib.util.find_spec(module) or PathFinder.find_spec(module, _folders(module))
    return None if found else f"there is no {module}; {_WHERE_FROM[module]}"


def _folders(module: str) -> list[str]:
    """Where the module lies outside Python's path."""
    home = os.environ.get(ATB_MODELS.variable)
    return [os.path.join(home, "lib")] if home and module == "_libatb_torch" else []


def load(module: str) -> ModuleType:
    """Import the module in this process. Raises TargetError with the way out."""
    if reason := absent(module):
        raise TargetError(reason)
    sys.path += [folder for folder in _folders(module) if folder not in sys.path]
    unset = _unset(module)  # first, since importing torch_atb sets a variable
    try:
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:  # torch_npu 2.1.0 prints its ImportError, and then calls sys.exit()
        cause = error if isinstance(error, Exception) else error.code or error.__context__ or "it ends the process"
        raise TargetError(_does_not_load(module, str(cause), unset)) from None


def _unset(module: str) -> list[Package]:
    return [package for package in _NEEDS[module] if not os.environ.get(package.variable)]


def _does_not_load(module: str, cause: str, unset: list[Package]) -> str:
    scripts = " and ".join(f"{each.name} (usually in {each.usual_folder})" for each in unset or _NEEDS[module])
    way_out = f"run `source set_env.sh` for {scripts}"
    if not unset:
        way_out += " again in this shell. If that does not help, check that the versions fit torch and Python"
    first, newline, rest = cause.strip().partition("\n")
    return f"{module} does not load ({first}); {way_out}{newline}{rest}"


def require_device(device: str) -> None:
    if index_of(device) >= (count := load("torch_npu").npu.device_count()):
        raise TargetError(f"torch_npu sees {count} Ascend devices")


def probe(worker: Worker, device: str, api: str, timeout: float) -> dict[str, str]:
    """Load torch_npu and the interface in the worker, so that a crash or a hang is only an error.

    Gives the chip's name and the version of torch_npu. Raises TargetError with the way out.
    """
    for module in ("torch_npu", MODULES[api]):
        if reason := absent(module):
            raise TargetError(reason)
        try:
            found = worker.ask("runtimes.backends.ascend:try_out", timeout, module, device)
        except TargetError as error:
            cause = error.message.removesuffix("; use --timeout to allow more time").partition(
                "\n  Fatal Python error"
            )[0]
            raise TargetError(_does_not_load(module, cause, _unset(module))) from None
        if "missing" in found:
            raise TargetError(found["missing"])
    return dict(found)


def try_out(module: str, device: str) -> dict[str, str]:
    """The worker's side of `probe`."""
    try:
        load(module)
        require_device(device)
    except TargetError as error:
        return {"missing": error.message}
    torch_npu = load("torch_npu")
    return {"chip": str(torch_npu.npu.get_device_name(index_of(device))), "torch_npu": str(torch_npu.__version__)}
