"""Differentiates and trains the artifacts of the targets that can be: one module here for each."""

from __future__ import annotations

import importlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from ...compiler.errors import UnsupportedError
from ...compiler.manifest import Manifest

if TYPE_CHECKING:
    from torch import Tensor

TARGETS = ("torch", "tensorflow")
LOSSES = ("cross_entropy", "mse")
LABELS = "labels"
"""In a batch, what the first output is trained towards."""
ADAM_EPSILON = 1e-8


def gradient_name(name: str) -> str:
    return f"grad({name})"


def require_trainable(target: str) -> None:
    if target not in TARGETS:
        raise UnsupportedError(
            f"the {target} target supports only inference; for gradients, use {' or '.join(TARGETS)}"
        )


class Trainable(Protocol):
    """`placed` makes the framework's tensors, which the other methods take. What they give is torch's."""

    def placed(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]: ...

    def outputs(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]: ...

    def gradients(self, inputs: Mapping[str, Any], probes: Mapping[str, Any]) -> dict[str, Tensor]:
        """The outputs, and the gradient of the sum of output times probe for each float input and weight."""

    def backward(self, inputs: Mapping[str, Any]) -> None:
        """A forward pass, and the gradient of the outputs' means: for the weights, or if there are none the inputs."""

    def start(self, loss: str, rate: float, weights: Mapping[str, Tensor], frozen: Collection[str] = ()) -> None:
        """Begin training with Adam, from these weights. Those that are `frozen` stay as they are."""

    def step(self, batch: Mapping[str, Any]) -> Any:
        """One step of the optimiser. Returns the loss before it, as something that `float` takes."""

    def weights(self) -> dict[str, Tensor]: ...


def trainable(
    folder: Path, weights: Mapping[str, Tensor], state: Mapping[str, Tensor], device: str, *, amp: bool = False
) -> Trainable:
    require_trainable(target := Manifest.read(folder).data["target"])
    made: Trainable = importlib.import_module(f".{target}", __name__).Model(folder, weights, state, device, amp)
    return made
