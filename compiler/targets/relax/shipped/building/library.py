"""Exports a module as a shared library, and loads one as a function from inputs to outputs."""

from __future__ import annotations

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from ..codegen.machine import Machine, usable_cores
from .binding import Binding
from .lowering import compile_module, use_exact_cuda_math
from .module import Module

Definition = Callable[[Module], None]
RECORD = "library.json"
SPIN_COUNT = 20_000
"""How often an idle worker yields before it sleeps: a few milliseconds, where TVM's default is about a hundred."""


def export(define: Definition, folder: Path, machine: Machine) -> None:
    """Write the library, and a record of its arguments, into the folder of the source that `define` is in."""
    executable, record = _compile(define, machine)
    name = _library_name(folder, machine)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as staging:
        with _without_notices():
            executable.export_library(str(Path(staging, name)))
        Path(staging, RECORD).write_text(json.dumps({"library": name, **record}, indent=1) + "\n", encoding="utf-8")
        for each in (RECORD, name):  # `load` trusts a library that is there, so it arrives whole and last
            os.replace(Path(staging, each), folder / each)


def load(
    define: Definition, folder: Path, weights: Mapping[str, Any], state: MutableMapping[str, Any], device: str
) -> Binding:
    """Bind weights and state to the folder's library, or to a fresh one if the source or processor differs."""
    kind, _, index = device.partition(":")
    place = tvm.device(kind, int(index or 0))
    if not place.exist:
        raise RuntimeError(f"TVM finds no device '{device}'")
    # Left alone, TVM takes half the cores and pins its workers to them, whatever else runs there.
    os.environ.setdefault("TVM_NUM_THREADS", str(usable_cores()))
    os.environ.setdefault("TVM_BIND_THREADS", "0")
    os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", str(SPIN_COUNT))

    machine = Machine.of(device)
    if machine.is_gpu:
        use_exact_cuda_math()
    library = folder / _library_name(folder, machine)
    if library.exists():
        executable = tvm.runtime.load_module(str(library))
        record = json.loads((folder / RECORD).read_text(encoding="utf-8"))
    else:
        executable, record = _compile(define, machine)
    return Binding(relax.VirtualMachine(executable, place), place, record, weights, state)


def _compile(define: Definition, machine: Machine) -> tuple[Any, dict[str, Any]]:
    module = Module(machine)
    define(module)
    record = {kind: list(getattr(module.signature, kind)) for kind in ("weights", "inputs", "state", "outputs")}
    return compile_module(module.finish(), machine), {"target": str(machine.target), **record}


def _library_name(folder: Path, machine: Machine) -> str:
    """Named after all that it is made from, so that a stale one is neither found here nor reused by the linker."""
    digest = hashlib.sha256(f"{tvm.__version__} {machine.target}".encode())
    for path in (folder / "model.py", *sorted(folder.glob("relax_kernels/**/*.py"))):
        digest.update(path.read_bytes())
    return f"model-{digest.hexdigest()[:12]}.so"


@contextmanager
def _without_notices() -> Iterator[None]:
    """TVM 0.27 logs "Scope Saving" from C++ for each allocation that it exports. Anything else is passed on.

    What LLVM says as it ends the process is lost, so with TVM_LOG_DEBUG set to anything, nothing is held back.
    """
    if "TVM_LOG_DEBUG" in os.environ:
        yield
        return
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as capture:
        os.dup2(capture.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            capture.seek(0)
            os.write(2, b"".join(line for line in capture if b"Scope Saving" not in line))
