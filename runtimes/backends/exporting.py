"""What the runtimes share whose artifacts take numpy arrays, and export a file that holds the weights."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from ...compiler.errors import GraphcError, TargetError
from .base import Run, Runtime, import_artifact

if TYPE_CHECKING:
    from torch import Tensor


class ExportingRuntime(Runtime):
    """For a `model.py` with `export(weights)`. Its `load` exports in the same way, and runs the file."""

    modules: ClassVar[tuple[str, ...]]
    """Those that it needs, each under the name that pip knows it by."""

    def missing_modules(self) -> str | None:
        if absent := [name for name in self.modules if importlib.util.find_spec(name) is None]:
            return f"{absent[0]} is not installed; run: pip install {' '.join(absent)}"
        return None

    def export(self, folder: Path, device: str) -> None:
        """Exporting needs no GPU, even for one."""
        if reason := self.missing_modules():
            raise TargetError(f"the model cannot be exported here: {reason}")
        from ..files.tensor_files import read_tensors
        from ..tensors import to_arrays

        try:
            import_artifact(folder).export(to_arrays(read_tensors(folder / "weights.safetensors")))
        except (GraphcError, OSError):
            raise
        except Exception as error:
            raise TargetError(f"{self.modules[0]} failed to export: {type(error).__name__}: {error}") from error

    def load(self, folder: Path, weights: Mapping[str, Tensor], state: Mapping[str, Tensor], device: str) -> Run:
        from ..tensors import to_arrays, to_tensors

        run = import_artifact(folder).load(to_arrays(weights), to_arrays(state), device)
        return lambda inputs: to_tensors(run(to_arrays(inputs)))
