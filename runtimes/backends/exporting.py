"""What the runtimes share whose artifacts take numpy arrays, and export a file that holds the weights."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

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

        try:
            import_artifact(folder).export(to_arrays(read_tensors(folder / "weights.safetensors")))
        except (GraphcError, OSError):
            raise
        except Exception as error:
            raise TargetError(f"{self.modules[0]} failed to export: {type(error).__name__}: {error}") from error

    def load(self, folder: Path, weights: Mapping[str, Tensor], state: Mapping[str, Tensor], device: str) -> Run:
        import torch

        run = import_artifact(folder).load(to_arrays(weights), to_arrays(state), device)

        def to_tensor(array: Any) -> Tensor:
            if array.dtype.kind == "V":  # how numpy classes bfloat16
                return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
            return torch.from_numpy(array)

        return lambda inputs: {name: to_tensor(array) for name, array in run(to_arrays(inputs)).items()}


def to_arrays(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Numpy arrays that share the storage of the tensors that are on the host."""
    return {name: _to_array(tensor) for name, tensor in tensors.items()}


def _to_array(tensor: Tensor) -> Any:
    try:
        return tensor.numpy(force=True)
    except TypeError:
        import ml_dtypes
        import torch

        return tensor.view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
