"""An artifact that is loaded on ranks which this process owns. Tensors go to them and back through files."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from ...compiler.errors import GraphcError, TargetError
from ...compiler.manifest import Manifest
from ..backends.base import get_runtime
from ..files.lazy import Lazy
from ..files.tensor_files import read_tensors, write_tensors
from ..process.worker import DEFAULT_TIMEOUT, Worker
from ..session import InputChecks, State
from . import SPARE_SECONDS


class Pool:
    """The ranks. They end when the last model that uses them is gone, or with the interpreter."""

    def __init__(self, count: int, device: str) -> None:
        self.device, self.folder = device, Path(tempfile.mkdtemp(prefix="graphc-"))
        self.lock = threading.RLock()
        self.dropped: list[str] = []
        self._ended: str | None = None
        self._worker = Worker()
        self._close = weakref.finalize(self, _close, self._worker, self.folder, os.getpid())
        self._ask("runtimes.ranks.launcher:Ranks", count, device, DEFAULT_TIMEOUT, self.folder)

    def check_alive(self) -> None:
        if self._ended is not None:
            raise TargetError(f"this model's ranks have ended, so compile it again: {self._ended}")

    def new_file(self, name: str) -> Path:
        self.check_alive()
        (path := self.folder / f"{name}.safetensors").unlink(missing_ok=True)
        return path

    def ask(self, method: str, *arguments: Any) -> None:
        if dropped := [self.dropped.pop() for _ in range(len(self.dropped))]:
            self._ask("ask", "drop", dropped)
        self._ask("ask", method, *arguments)

    def _ask(self, name: str, *arguments: Any) -> None:
        self.check_alive()
        try:
            self._worker.ask(name, DEFAULT_TIMEOUT + SPARE_SECONDS, *arguments)
        except BaseException as error:
            if isinstance(error, TargetError) or not isinstance(error, GraphcError):
                self._ended = str(error) or "a call was interrupted"
                self._close.detach()
                _close(self._worker, self.folder, os.getpid(), idle=False)
            raise


def _close(worker: Worker, folder: Path, owner: int, *, idle: bool = True) -> None:
    if os.getpid() != owner:  # a fork of the user's process is ending
        return
    with worker, contextlib.suppress(GraphcError):
        if idle:
            worker.ask("close", 20)
    shutil.rmtree(folder, ignore_errors=True)


@dataclass
class _Lent:
    """A state tensor as the user got it: whole. It is kept in step with the slices for as long as the user holds it."""

    reference: weakref.ref[Tensor] | None = None
    unsent: Tensor | None = None

    def tensor(self) -> Tensor | None:
        return None if self.reference is None else self.reference()


class RankSession:
    def __init__(
        self,
        pool: Pool,
        folder: Path,
        source: Path | None,
        keys: Mapping[str, tuple[Sequence[str], bool, bool]],
        share: tuple[RankSession, Mapping[str, str], Sequence[str]] | None,
    ) -> None:
        """`keys` says where in `source` each weight is. `share` has a session, its names for weights, and state."""
        self.pool, self._name = pool, str(folder)
        self.manifest = manifest = Manifest.read(folder)
        self.simulated = get_runtime(manifest.data["target"]).simulated(pool.device)
        self._inputs = InputChecks(manifest)
        self._lent = {name: _Lent() for name in manifest.state}
        shared = None
        if share is not None:
            other, names, state = share
            weights = {name: theirs for name, theirs in names.items() if name in manifest.weights}
            _check_alike(manifest.weights, other.manifest.weights, weights)
            _check_alike(manifest.state, other.manifest.state, {name: name for name in state})
            self._lent |= {name: other._lent[name] for name in state}
            shared = {"model": other._name, "weights": weights, "state": state}
        with pool.lock:
            pool.ask("load", self._name, source, keys, shared)
        weakref.finalize(self, pool.dropped.append, self._name)

    @property
    def state(self) -> State:
        return State(Lazy({name: partial(self._lend, name) for name in self._lent}))

    def __call__(self, given: Mapping[str, Any]) -> dict[str, Tensor]:
        inputs, pool = self._inputs(given, {}), self.pool
        with pool.lock:
            if state := self._held():
                write_tensors(sent := pool.new_file("sent"), state)
                pool.ask("set_state", self._name, sent)
            del state
            for lent in self._lent.values():
                lent.unsent = None
            write_tensors(sent := pool.new_file("sent"), inputs)
            pool.ask("call", self._name, sent, received := pool.new_file("received"))
            found = read_tensors(received)
            outputs = {name: found[name].clone() for name in self.manifest.outputs}
            if state := self._held():
                fetched = self._fetch(list(state))
                for name, tensor in state.items():
                    tensor.copy_(fetched[name])
        return outputs

    def _held(self) -> dict[str, Tensor]:
        return {name: tensor for name, lent in self._lent.items() if (tensor := lent.tensor()) is not None}

    def _fetch(self, names: list[str]) -> Mapping[str, Tensor]:
        path = self.pool.new_file("received")
        self.pool.ask("save_state", self._name, names, path)
        return read_tensors(path)

    def _lend(self, name: str) -> Tensor:
        with self.pool.lock:
            lent = self._lent[name]
            if (tensor := lent.tensor()) is None:
                tensor = self._fetch([name])[name].clone()
            lent.reference, lent.unsent = weakref.ref(tensor), tensor
            return tensor


def _check_alike(ours: Mapping[str, Any], theirs: Mapping[str, Any], names: Mapping[str, str]) -> None:
    def layout(entry: Mapping[str, Any]) -> str:
        if not (shard := entry.get("shard")):
            return "whole"
        copies = f", with {shard['copies']} copies" if "copies" in shard else ""
        return f"sharded along axis {shard['axis']} in parts of {shard['parts']}{copies}"

    for name, other in names.items():
        if (here := layout(ours[name])) != (there := layout(theirs[other])):
            raise GraphcError(f"'{name}' is {here} here, but {there} in the shared model")
