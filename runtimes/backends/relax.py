"""Compiles a relax artifact to a shared library, and runs it on TVM's virtual machine."""

from __future__ import annotations

import builtins
import functools
import importlib.metadata
import math
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ...compiler.errors import GraphcError, TargetError
from ..devices import index_of, kind_of
from ..process.worker import Worker
from .base import Run, Runtime, import_artifact, missing_c_compiler, missing_cuda_device

if TYPE_CHECKING:
    from torch import Tensor

LIBRARY = "relax_kernels"
SUPPORTED = "0.27"
INSTALL = f"pip install 'apache-tvm=={SUPPORTED}.*'"
_OLDEST_GPU = 7.5

_libraries: dict[tuple[bytes, ...], ModuleType] = {}


@functools.cache
def _missing_tools() -> str | None:
    try:
        version = importlib.metadata.version("apache-tvm")
    except importlib.metadata.PackageNotFoundError:
        return f"TVM is not installed; run: {INSTALL}"
    if not version.startswith(f"{SUPPORTED}."):
        return f"TVM is {version}, and the kernels are written for {SUPPORTED}; run: {INSTALL}"
    return missing_c_compiler()


def _require_tools() -> None:
    if reason := _missing_tools():
        raise TargetError(f"relax cannot compile here: {reason}")


def _import_model(folder: Path) -> ModuleType:
    """Importing the kernel library takes longer than compiling a small model, so artifacts whose copies of it are
    the same byte for byte share one import.
    """
    sources = tuple(path.read_bytes() for path in sorted((folder / LIBRARY).rglob("*.py")))
    if sources not in _libraries:
        _libraries[sources] = import_artifact(folder, LIBRARY)

    def importer(name: str, *arguments: Any, **options: Any) -> ModuleType:
        return _libraries[sources] if name == LIBRARY else __import__(name, *arguments, **options)

    path, model = folder / "model.py", ModuleType("model")
    vars(model).update(__file__=str(path), __builtins__={**vars(builtins), "__import__": importer})
    exec(compile(path.read_bytes(), path, "exec"), vars(model))
    return model


def _blaming_operands(function: Callable[..., Any]) -> Callable[..., Any]:
    """The kernels check the indices and divisors that a graph computes. Each thread that fails adds to the message."""

    def call(argument: Any) -> Any:
        try:
            return function(argument)
        except (ValueError, RuntimeError) as error:
            _, found, message = str(error).partition("invalid operand: ")
            if found:
                raise GraphcError(message.splitlines()[0].partition("Task ")[0].strip()) from None
            raise

    return call


def compile_library(folder: str | Path, device: str) -> None:
    """Compiling needs no GPU, even for one."""
    _require_tools()
    try:
        _import_model(Path(folder)).export(device)
    except Exception as error:
        raise TargetError(f"TVM failed to compile the model: {type(error).__name__}: {error}") from error


class RelaxRuntime(Runtime):
    def missing(self, device: str) -> str | None:
        if (reason := _missing_tools()) or kind_of(device) == "cpu" or (reason := missing_cuda_device(device)):
            return reason
        import tvm

        if not (gpu := tvm.cuda(index_of(device))).exist:
            return "TVM cannot use the GPU; it needs CUDA 13: libcudart.so.13, and NVIDIA's driver 580 or later"
        if float(gpu.compute_version) < _OLDEST_GPU:
            return f"this GPU has compute capability {gpu.compute_version}, and TVM's CUDA 13 needs {_OLDEST_GPU}"
        return (
            None if shutil.which("nvcc") else "there is no nvcc; install the CUDA 13 toolkit, and add its bin to PATH"
        )

    def finish(self, folder: Path, device: str) -> None:
        compile_library(folder, device)

    def export(self, folder: Path, device: str) -> None:
        """In a process of its own, since LLVM ends the one that it is in when it cannot write a file."""
        _require_tools()
        with Worker({"TVM_LOG_DEBUG": "0"}) as worker:
            try:
                worker.ask("runtimes.backends.relax:compile_library", math.inf, folder, device)
            except TargetError as error:
                raise TargetError(f"relax wrote no library: {error.message}") from None

    def place(self, tensor: Tensor, device: str) -> Tensor:
        return tensor.to(device)

    def load(self, folder: Path, weights: Mapping[str, Tensor], state: Mapping[str, Tensor], device: str) -> Run:
        bind = functools.partial(_import_model(folder).load, state=dict(state), device=device)
        return _blaming_operands(_blaming_operands(bind)(weights).call_with_torch)


RUNTIME = RelaxRuntime()
