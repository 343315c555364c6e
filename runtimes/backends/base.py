"""What a runtime is. Each target has a module here, named after it, with a `RUNTIME`."""

from __future__ import annotations

import importlib
import os
import shutil
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from ...compiler.errors import TargetError
from ...compiler.manifest import Manifest
from ..devices import index_of

if TYPE_CHECKING:
    from torch import Tensor

Run = Callable[[Mapping[str, "Tensor"]], Mapping[str, "Tensor"]]

_importing = threading.RLock()


class Runtime:
    """Everything here takes and gives torch tensors. Importing a runtime must not import its framework."""

    def missing(self, device: str) -> str | None:
        """Why the target cannot run on that device here, with how to get it; None if it can."""
        raise NotImplementedError

    def readiness(self, device: str) -> str:
        """What `graphc targets` says about that device."""
        reason = self.missing(device)
        return f"missing: {reason}" if reason else "ready, simulated" if self.simulated(device) else "ready"

    def simulated(self, device: str) -> bool:
        return False

    def caveats(self, manifest: Manifest, device: str) -> list[str]:
        """What a pass on that device does not show. Every report repeats it."""
        return []

    def use_full_float32(self, device: str) -> None:
        """Stop devices from cutting float32 factors to 11 bits, as TF32 and HF32 do.

        These are settings of the whole process, so only a worker whose results are judged calls this, before it loads.
        """
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # for cuBLAS and cuDNN, whichever framework calls them

    def finish(self, folder: Path, device: str) -> None:
        """Add the files that need the framework to make, for a target with `needs_finishing`.

        `weights.safetensors` is in the folder if the build was given weights.
        """

    def export(self, folder: Path, device: str) -> None:
        """`finish`, for an artifact that the user keeps. A runtime that compiles on first use can do it here ahead."""
        self.finish(folder, device)

    def place(self, tensor: Tensor, device: str) -> Tensor:
        """Where a weight or a state tensor lives. Models that share it hold this same tensor."""
        return tensor

    def load(self, folder: Path, weights: Mapping[str, Tensor], state: Mapping[str, Tensor], device: str) -> Run:
        """A function from checked inputs to outputs. It reads and updates the `state` tensors in place.

        The inputs are contiguous and must be left unchanged. The outputs must survive later calls.
        """
        run: Run = import_artifact(folder).load(dict(weights), dict(state), device)
        return run


def get_runtime(target: str) -> Runtime:
    runtime: Runtime = importlib.import_module(f"{__package__}.{target}").RUNTIME
    return runtime


def require_runtime(target: str, device: str) -> Runtime:
    runtime = get_runtime(target)
    if reason := runtime.missing(device):
        raise TargetError(f"{target} cannot run on {device} here: {reason}")
    return runtime


def missing_cuda_device(device: str) -> str | None:
    import torch

    count = torch.cuda.device_count()
    return None if index_of(device) < count else f"torch {torch.__version__} sees {count} CUDA devices"


def missing_c_compiler() -> str | None:
    """TVM looks for these."""
    compilers = (os.environ.get("CXX"), os.environ.get("CC"), "g++", "gcc", "clang++", "clang", "c++", "cc")
    found = any(map(shutil.which, filter(None, compilers)))
    return None if found else "TVM links its library with a C compiler, and there is none; install gcc or clang"


def import_artifact(folder: Path, name: str = "model") -> ModuleType:
    """Import one of an artifact's modules, with its siblings, apart from those of any other artifact."""
    own = {path.stem for path in folder.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()}

    def take() -> dict[str, ModuleType]:
        return {key: sys.modules.pop(key) for key in list(sys.modules) if key.partition(".")[0] in own}

    with _importing:
        shadowed, bytecode = take(), sys.dont_write_bytecode
        sys.path.insert(0, str(folder))
        sys.dont_write_bytecode = True
        try:
            return importlib.import_module(name)
        finally:
            sys.dont_write_bytecode = bytecode
            sys.path.remove(str(folder))
            sys.path_importer_cache.pop(str(folder), None)
            take()
            sys.modules.update(shadowed)
