"""Autograd and Adam on the generated `nn.Module`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...compiler.manifest import Manifest
from ..backends.base import import_artifact
from ..devices import kind_of
from . import ADAM_EPSILON, LABELS, Trainable, gradient_name


class Model(Trainable):
    def __init__(
        self, folder: Path, weights: Mapping[str, Tensor], state: Mapping[str, Tensor], device: str, amp: bool
    ) -> None:
        source, manifest = import_artifact(folder), Manifest.read(folder)
        self._manifest, self._device, self._amp, self._kind = manifest, device, amp, kind_of(device)
        self._module = source.load(
            {name: weights[name].clone() for name in manifest.weights}, dict(state), device
        ).module
        self._weights = {name: self._module.get_parameter(source.RENAMED.get(name, name)) for name in manifest.weights}
        self._trained = [weight for weight in self._weights.values() if weight.requires_grad]

    def placed(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        return {name: tensor.to(self._device) for name, tensor in tensors.items()}

    def _forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        with torch.autocast(self._kind, enabled=self._amp):
            outputs: dict[str, Tensor] = self._module(*(inputs[name] for name in self._manifest.inputs))
        return outputs

    def outputs(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        with torch.no_grad():
            return self._forward(inputs)

    def gradients(self, inputs: Mapping[str, Any], probes: Mapping[str, Any]) -> dict[str, Tensor]:
        inputs = _tracked(inputs)
        leaves = {name: x for name, x in {**inputs, **self._weights}.items() if x.requires_grad}
        outputs = self._forward(inputs)
        names = [name for name in probes if outputs[name].requires_grad]
        found = torch.autograd.grad(
            [outputs[n] for n in names], [*leaves.values()], [probes[n] for n in names], allow_unused=True
        )
        pairs = zip(leaves.items(), found, strict=True)
        return outputs | {gradient_name(name): torch.zeros_like(x) if g is None else g for (name, x), g in pairs}

    def backward(self, inputs: Mapping[str, Any]) -> None:
        outputs = self._forward(inputs if self._trained else _tracked(inputs))
        torch.autograd.backward([y.mean() for y in outputs.values() if y.requires_grad])
        self._module.zero_grad()

    def start(self, loss: str, rate: float, weights: Mapping[str, Tensor], frozen: Collection[str] = ()) -> None:
        with torch.no_grad():
            for name, weight in self._weights.items():
                weight.copy_(weights[name]).requires_grad_(weight.requires_grad and name not in frozen)
        self._loss, self._optimiser = loss, torch.optim.Adam(self._trained, rate, eps=ADAM_EPSILON)
        scaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)  # the first is new in torch 2.3
        self._scaler = scaler(enabled=self._amp and self._kind == "cuda")

    def step(self, batch: Mapping[str, Any]) -> Any:
        y, labels = self._forward(batch)[next(iter(self._manifest.outputs))], batch[LABELS]
        y = y.float() if self._amp else y
        if self._loss == "mse":
            loss = torch.nn.functional.mse_loss(y, labels)
        else:
            loss = torch.nn.functional.cross_entropy(y.reshape(-1, y.shape[-1]), labels.reshape(-1))
        self._optimiser.zero_grad()
        torch.autograd.backward(self._scaler.scale(loss))
        self._scaler.step(self._optimiser)
        self._scaler.update()
        return loss.detach()

    def weights(self) -> dict[str, Tensor]:
        return {name: weight.detach() for name, weight in self._weights.items()}


def _tracked(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: x.detach().requires_grad_(x.is_floating_point()) for name, x in inputs.items()}
