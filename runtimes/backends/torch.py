"""Runs a torch artifact."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from .base import Run, Runtime, import_artifact


class TorchRuntime(Runtime):
    def missing(self, device: str) -> str | None:
        if device.startswith("cuda") and int(device.partition(":")[2] or 0) >= torch.cuda.device_count():
            return f"torch {torch.__version__} sees {torch.cuda.device_count()} CUDA devices"
        return None

    def place(self, tensor: Tensor, device: str) -> Tensor:
        return tensor.to(device)

    def load(self, folder: Path, weights: Mapping[str, Tensor], state: Mapping[str, Tensor], device: str) -> Run:
        run: Run = import_artifact(folder).load(dict(weights), dict(state), device)
        return run


RUNTIME = TorchRuntime()
