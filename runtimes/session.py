"""An artifact that is loaded and ready to call, with every call checked against its manifest."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..compiler.errors import GraphcError, suggest
from ..compiler.manifest import Manifest, SignatureError
from .backends.base import require_runtime
from .tensors import conform, dtype_of


@contextlib.contextmanager
def signature_errors() -> Iterator[None]:
    try:
        yield
    except SignatureError as error:
        raise GraphcError(str(error)) from None


class State(MutableMapping[str, Tensor]):
    """The state tensors themselves. Assigning copies into one, so every model that shares it sees the change."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self._tensors:
            raise GraphcError(f"there is no state '{name}'" + suggest(name, self._tensors, list_up_to=8))
        held = self._tensors[name]
        tensor = conform(value, held.dtype, f"the state '{name}'")
        if tensor.shape != held.shape:
            raise GraphcError(f"the state '{name}' has shape {list(held.shape)}, but is given {list(tensor.shape)}")
        held.copy_(
            tensor.clone() if tensor.untyped_storage().data_ptr() == held.untyped_storage().data_ptr() else tensor
        )

    def __delitem__(self, name: str) -> None:
        raise GraphcError(f"state cannot be removed; to reset it, call state['{name}'].zero_()")

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


class InputChecks:
    """Gives a call's inputs as the model takes them, or refuses them. `stored` has weights and state to check too."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._dtypes = {name: dtype_of(entry) for name, entry in manifest.inputs.items()}
        self._last: tuple[dict[str, torch.Size] | None, dict[str, int]] = None, {}
        """The shapes of the last call, and its dims. They are one value, because several threads may call."""

    def __call__(self, given: Mapping[str, Any], stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        inputs, shapes = {}, {}
        for name, value in given.items():
            if (dtype := self._dtypes.get(name)) is None:
                raise GraphcError(f"there is no input '{name}'" + suggest(name, self._dtypes, list_up_to=12))
            is_ready = type(value) is Tensor and value.dtype is dtype and not value.requires_grad
            tensor = value if is_ready else conform(value, dtype, f"the input '{name}'")
            inputs[name], shapes[name] = tensor.contiguous(), tensor.shape
        try:
            known, sizes = self._last
            if shapes != known:
                self._last = shapes, (sizes := self._manifest.sizes(shapes))
            if self._manifest.data["checks"]:
                self._manifest.check_values({**stored, **inputs}, sizes)
        except SignatureError as error:
            raise GraphcError(str(error)) from None
        return inputs


class Session:
    def __init__(self, folder: Path, device: str, weights: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
        """`weights` has every weight in its dtype. State that is given is used in place; the rest starts as zeros."""
        with signature_errors():
            self.manifest = manifest = Manifest.read(folder)
        runtime = require_runtime(manifest.data["target"], device)
        self.simulated = runtime.simulated(device)
        self.weights = {name: runtime.place(weights[name].contiguous(), device) for name in manifest.weights}
        held = {
            name: runtime.place(state[name] if name in state else torch.zeros(e["shape"], dtype=dtype_of(e)), device)
            for name, e in manifest.state.items()
        }
        self.state = State(held)
        self.run = runtime.load(folder, self.weights, held, device)
        # Python calls a bound method faster than it calls an object, and a small model runs in microseconds.
        self._inputs, self._stored = InputChecks(manifest).__call__, {**self.weights, **held}

    def __call__(self, given: Mapping[str, Any]) -> dict[str, Tensor]:
        return dict(self.run(self._inputs(given, self._stored)))
