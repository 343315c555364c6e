"""An artifact that a Host holds, as a function of torch tensors."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from ....compiler.manifest import Manifest
from ...tensors import to_array, to_arrays, to_tensors
from .connection import Connection, connect

_handles = itertools.count()
_arrays = partial(to_arrays, bits=True)


class LoadedModel:
    """The state stays in this process, so a call that fails, or a Host that dies, leaves it as it was."""

    def __init__(
        self, python: str | None, folder: Path, weights: Mapping[str, Tensor], state: Mapping[str, Tensor], device: str
    ) -> None:
        self._python, self._folder, self._weights, self._state = python, folder.resolve(), weights, state
        self._device, self._handle, self._lock = device, next(_handles), threading.Lock()
        self._manifest = Manifest.read(folder)
        self._read: dict[str, Tensor] = {}
        """The state that the module reads. It goes with every call, but of a paged cache only the blocks in use."""
        self.connection = self._load()

    def __call__(self, inputs: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        with self._lock:
            if not self.connection.alive:
                self.connection = self._load()
            in_use = self._manifest.blocks(inputs)
            while True:
                blocks = {name: np.array(in_use[name], "int64") for name in self._read if name in in_use}
                state = {name: array[blocks.get(name, ...)] for name, array in _arrays(self._read).items()}
                lacking, *groups = self.connection.ask("call", _arrays(inputs), state, blocks, handle=self._handle)
                if not lacking:
                    break
                self._read.update({name: self._state[name] for name in lacking})
            outputs, *writes = groups
            for written, slots in zip(writes[::2], writes[1::2], strict=True):
                ((name, values),) = written.items()
                held = to_array(self._state[name], bits=True)
                held[divmod(slots[name], held.shape[1]) if slots else ...] = values
        return to_tensors(outputs)

    def _load(self) -> Connection:
        connection = connect(self._python)
        place = {"folder": str(self._folder), "device": self._device}
        connection.ask("load", _arrays(self._weights), handle=self._handle, **place)
        weakref.finalize(self, connection.released.append, self._handle)
        return connection
