"""Runs a torch artifact."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from ..devices import kind_of
from .base import Run, Runtime, import_artifact, missing_cuda_device


class TorchRuntime(Runtime):
    def missing(self, device: str) -> str | None:
        return missing_cuda_device(device) if kind_of(device) == "cuda" else None

    def place(self, tensor: Tensor, device: str) -> Tensor:
        return tensor.to(device)

    def load(self, folder: Path, weights: Mapping[str, Tensor], state: Mapping[str, Tensor], device: str) -> Run:
        run: Run = import_artifact(folder).load(dict(weights), dict(state), device)
        return run


RUNTIME = TorchRuntime()
