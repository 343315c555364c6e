"""Runs an ATB artifact: on an Ascend device with `npu`, and on the simulator with `cpu`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ...compiler.errors import TargetError
from ...compiler.manifest import Manifest
from .. import atb_sim
from ..devices import kind_of
from ..process.worker import Worker
from . import ascend
from .base import Run, Runtime

_SECONDS_TO_IMPORT = 120


class AtbRuntime(Runtime):
    def missing(self, device: str) -> str | None:
        if self.simulated(device):
            return None
        try:
            ascend.require_device(device)
        except TargetError as error:
            return error.message
        reasons = [ascend.absent(module) for module in ascend.MODULES.values()]
        return ". Also, ".join(map(str, reasons)) if all(reasons) else None

    def readiness(self, device: str) -> str:
        """Each interface is imported in a process of its own, since the two may not share one."""
        if self.simulated(device):
            return super().readiness(device)
        if reason := ascend.absent("torch_npu"):
            return f"missing: {reason}"
        ready, reasons, chip = [], {}, ""
        for api in ascend.MODULES:
            try:
                with Worker() as worker:
                    chip = ascend.probe(worker, device, api, _SECONDS_TO_IMPORT)["chip"]
                ready.append(api)
            except TargetError as error:
                reasons[api] = error.message
        if not ready and len(set(reasons.values())) == 1:
            return f"missing: {reasons.popitem()[1]}"
        first = f"ready: {chip}, with --atb-api {' or '.join(ready)}" if ready else "missing: neither interface loads"
        return "\n".join([first, *(f"--atb-api {api}: {reason}" for api, reason in reasons.items())])

    def simulated(self, device: str) -> bool:
        return kind_of(device) != "npu"

    def caveats(self, manifest: Manifest, device: str) -> list[str]:
        note = "ATB was simulated on the CPU, by the rules of an Atlas A2. No Ascend device ran this."
        return [note] if self.simulated(device) else []

    def use_full_float32(self, device: str) -> None:
        if not self.simulated(device):
            npu = ascend.load("torch_npu").npu
            npu.set_device(device)  # first, since setting an option may start device 0
            npu.matmul.allow_hf32 = False
            npu.conv.allow_hf32 = False

    def place(self, tensor: Tensor, device: str) -> Tensor:
        if self.simulated(device):
            return tensor
        # A tensor that moves with 5 axes gets a format that ATB refuses.
        return tensor.reshape(-1).to(device).view(tensor.shape) if tensor.ndim > 4 else tensor.to(device)

    def load(self, folder: Path, weights: Mapping[str, Tensor], state: Mapping[str, Tensor], device: str) -> Run:
        if not self.simulated(device):
            ascend.load(ascend.MODULES[Manifest.read(folder).data["settings"].get("atb_api", "libatb_torch")])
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
