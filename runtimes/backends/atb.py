"""Runs an ATB artifact: on an Ascend device with `npu`, and on the simulator with `cpu`."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Mapping
from importlib.machinery import PathFinder
from pathlib import Path

import torch
from torch import Tensor

from ...compiler.manifest import Manifest
from .. import atb_sim
from ..devices import index_of, kind_of
from .base import Run, Runtime


class AtbRuntime(Runtime):
    def missing(self, device: str) -> str | None:
        if self.simulated(device):
            return None
        if importlib.util.find_spec("torch_npu") is None:
            return "there is no torch_npu; on an Ascend host, pip install torch_npu"
        try:
            count = importlib.import_module("torch_npu").npu.device_count()
        except (Exception, SystemExit) as error:  # 2.1.0 prints its ImportError, and then calls sys.exit()
            cause = error if isinstance(error, Exception) else error.code or error.__context__ or "it ends the process"
            return f"torch_npu does not load ({cause}); run `source set_env.sh` in the CANN toolkit's folder"
        home = os.environ.get("ATB_SPEED_HOME_PATH")
        if PathFinder.find_spec("_libatb_torch", [*sys.path, *([os.path.join(home, "lib")] if home else [])]) is None:
            return "there is no _libatb_torch; install MindIE's ATB Models, whose set_env.sh sets ATB_SPEED_HOME_PATH"
        return None if index_of(device) < count else f"torch_npu sees {count} Ascend devices"

    def simulated(self, device: str) -> bool:
        return kind_of(device) != "npu"

    def caveats(self, manifest: Manifest, device: str) -> list[str]:
        note = "ATB was simulated on the CPU, by the rules of an Atlas A2. No Ascend device ran this."
        return [note] if self.simulated(device) else []

    def use_full_float32(self, device: str) -> None:
        if not self.simulated(device):
            npu = importlib.import_module("torch_npu").npu
            npu.set_device(device)  # first, since setting an option may start device 0
            npu.matmul.allow_hf32 = False
            npu.conv.allow_hf32 = False

    def place(self, tensor: Tensor, device: str) -> Tensor:
        return tensor if self.simulated(device) else tensor.to(device)

    def load(self, folder: Path, weights: Mapping[str, Tensor], state: Mapping[str, Tensor], device: str) -> Run:
        if not self.simulated(device):
            return super().load(folder, weights, state, device)
        with atb_sim.simulated():
            run = super().load(folder, _on_simulator(weights), _on_simulator(state), "npu")

        @torch.no_grad()
        def simulate(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
            with atb_sim.simulated():
                return {name: atb_sim.as_host(tensor) for name, tensor in run(inputs).items()}

        return simulate


def _on_simulator(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: atb_sim.as_device(tensor) for name, tensor in tensors.items()}


RUNTIME = AtbRuntime()
