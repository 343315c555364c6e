"""An artifact as a contender: its forward pass, that and the backward pass, or training."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ....compiler.manifest import Manifest
from ....runtimes.backends.base import get_runtime
from ....runtimes.devices import kind_of
from ....runtimes.files.tensor_files import read_tensors, write_tensors
from ....runtimes.session import Session
from ....runtimes.training import LABELS, trainable
from . import profiles, timing
from .contender import Contender


def ready() -> None:
    """A job that ends when the worker has imported what a contender needs."""


class _Artifact(Contender):
    def __init__(self, folder: str, device: str, weights: str, state: str) -> None:
        self.folder, self.device, self.manifest = Path(folder), device, Manifest.read(Path(folder))
        self.weights, self.state = _loaded(weights), _loaded(state)
        self.runtime = get_runtime(self.manifest.data["target"])
        self.runtime.use_full_float32(device)
        self._uses_cuda = kind_of(device) == "cuda" and self.runtime.place(torch.zeros(1), device).is_cuda

    def synchronise(self) -> None:
        """A target that takes and gives arrays on the host has waited already."""
        if self._uses_cuda:
            torch.cuda.synchronize(self.device)

    def forget_peak_memory(self) -> None:
        super().forget_peak_memory()
        if self._uses_cuda:
            torch.cuda.reset_peak_memory_stats(self.device)

    def outcome(self) -> dict[str, Any]:
        if not self._uses_cuda:
            return super().outcome()
        name, peak = torch.cuda.get_device_name(self.device), torch.cuda.max_memory_allocated(self.device)
        return super().outcome() | {"device_name": name, "peak_device_memory": peak}


class Forward(_Artifact):
    def __init__(self, folder: str, device: str, weights: str, state: str, *, finished: bool) -> None:
        super().__init__(folder, device, weights, state)
        if not finished:
            self.runtime.finish(self.folder, device)
        self._state_file = state
        self.session = Session(self.folder, device, self.weights, self.state)

    def prepare(self, batches: Sequence[str], results: str | None) -> float:
        self.inputs = {name: self.runtime.place(tensor, self.device) for name, tensor in _loaded(batches[0]).items()}
        self.session.state.update(read_tensors(self._state_file))
        first = timing.seconds(self.call)
        if results is not None:
            self.session.state.update(read_tensors(self._state_file))
            write_tensors(Path(results), {**self.session(self.inputs), **self.session.state})
        return first

    def call(self) -> None:
        self.session(self.inputs)
        self.synchronise()

    def profile(self) -> dict[str, float] | None:
        return profiles.of_artifact(self.folder, self.session, self.inputs, self.device, self.synchronise)


class Backward(_Artifact):
    def __init__(self, folder: str, device: str, weights: str, state: str, *, amp: bool = False, **_: Any) -> None:
        super().__init__(folder, device, weights, state)
        self.model = trainable(self.folder, self.weights, self.state, device, amp=amp)

    def prepare(self, batches: Sequence[str], results: str | None) -> float:
        self.inputs = self.model.placed(_loaded(batches[0]))
        self._write_outputs(self.inputs, results)
        return timing.seconds(self.call)

    def call(self) -> None:
        self.model.backward(self.inputs)
        self.synchronise()

    def _write_outputs(self, inputs: Mapping[str, Any], results: str | None) -> None:
        if results is not None:
            write_tensors(Path(results), self.model.outputs(inputs))


class Train(Backward):
    """A block is an epoch, and a call is a step. Each step moves its batch to the device."""

    def __init__(self, *arguments: str, loss: str, rate: float, frozen: Sequence[str], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._start = partial(self.model.start, loss, rate, self.weights, frozen)

    def prepare(self, batches: Sequence[str], results: str | None) -> float:
        self._batches = [_loaded(path) for path in batches]
        self._start()
        self._write_outputs(self.model.placed({n: x for n, x in self._batches[0].items() if n != LABELS}), results)
        self._losses: list[Any] = []
        warm_up = [timing.seconds(partial(self._step, batch)) for batch in (self._batches[0], self._batches[-1])]
        self._start()
        self._losses.clear()
        return warm_up[0]

    def block(self, duration: float) -> list[float]:
        return [timing.seconds(partial(self._step, batch)) for batch in self._batches]

    def _step(self, batch: Mapping[str, Tensor]) -> None:
        self._losses.append(self.model.step(self.model.placed(batch)))
        self.synchronise()

    def outcome(self) -> dict[str, Any]:
        return super().outcome() | {"losses": [float(loss) for loss in self._losses]}

    def save(self, path: str) -> None:
        write_tensors(Path(path), self.model.weights())


def _loaded(path: str) -> dict[str, Tensor]:
    """In memory of their own, as a user's tensors would be, and not mapped from the file."""
    return {name: tensor.clone() for name, tensor in read_tensors(path).items()}
