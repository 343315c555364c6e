"""One rank's process. It reads its slices and hands in its results with the artifact's own `ranks.py`."""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...compiler.errors import GraphcError
from ...compiler.manifest import Manifest
from ..backends.base import import_artifact
from ..files.tensor_files import read_tensors, write_tensors
from ..jobs import call_in_turn, run_finished
from ..process.serving import describe_error
from ..session import Session
from ..tensors import as_tensor, conform, dtype_of

_COLLECTIVES = str(Path(dist.__file__).parent)
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@dataclass(frozen=True)
class Launch:
    count: int
    device: str
    patience: float
    folder: Path
    seen_waiting: Any
    """Shared with the launcher: when each rank was last seen inside a collective."""

    def log(self, rank: int) -> Path:
        return self.folder / f"rank{rank}.log"


class Answer(NamedTuple):
    kind: str
    """`done`; `refused`, for a user's error; `left alone`, in a collective; or `crashed`."""
    message: str = ""


def serve(number: int, launch: Launch, pipes: Sequence[Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # torch's launcher has it sent when the parent dies
    log = os.open(launch.log(number), os.O_WRONLY | os.O_CREAT)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    faulthandler.enable()
    os.environ |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(number))
    os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(launch.count))
    os.environ |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK)
    os.environ["ATB_SHARE_MEMORY_NAME_SUFFIX"] = f"graphc_{os.getppid()}_{launch.folder.name}"  # one for each job
    torch.set_num_threads(max(1, torch.get_num_threads() // launch.count))
    threading.Thread(target=_report_waiting, args=[number, launch, threading.get_ident()], daemon=True).start()
    rank = Rank(launch)
    while True:
        method, arguments = pipes[number].recv()
        try:
            getattr(rank, method)(*arguments)
            answer = Answer("done")
        except GraphcError as error:
            answer = Answer("refused", error.message)
        except Exception as error:
            waiting = traceback.extract_tb(error.__traceback__)[-1].filename.startswith(_COLLECTIVES)
            answer = Answer("left alone" if waiting else "crashed", describe_error(error))
        pipes[number].send(answer)


def _report_waiting(number: int, launch: Launch, main_thread: int) -> None:
    while True:
        if sys._current_frames()[main_thread].f_code.co_filename.startswith(_COLLECTIVES):
            launch.seen_waiting[number] = time.monotonic()
        time.sleep(0.1)


class Rank:
    """Its methods take paths and plain values. Models go by their artifacts' folders."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._models: dict[str, Session] = {}
        self._ranks: Any = None

    def run(self, folder: str, weights: str, runs: list[Any]) -> None:
        manifest = self._connect(folder)
        write = partial(self._hand_in, {**manifest.state, **manifest.outputs})
        run_finished(Path(folder), self._device, weights, runs, self._read, write)

    def run_in_turn(self, weights: str, state: str, calls: list[Any]) -> None:
        def write(manifest: Manifest, destination: Path, tensors: Mapping[str, Tensor]) -> None:
            self._hand_in({**manifest.state, **manifest.outputs}, destination, tensors)

        self._connect(calls[0][0])
        call_in_turn(self._device, weights, state, calls, self._read, write)

    def load(self, folder: str, source: str | None, keys: Mapping[str, Any], shared: Any) -> None:
        """`keys` says where in the source each weight is. `shared` has a model, and what to take from it."""
        manifest, stored = self._connect(folder), {} if source is None else read_tensors(source)
        # Copies, since the model may outlast the file as it is.
        weights = {name: self._read(name, manifest.weights[name], stored, *at).clone() for name, at in keys.items()}
        state = {}
        if shared is not None:
            other = self._models[shared["model"]]
            weights |= {name: other.weights[theirs] for name, theirs in shared["weights"].items()}
            state = {name: other.state[name] for name in shared["state"]}
        for name, entry in manifest.state.items():
            if name not in state:
                state[name] = torch.zeros(self._ranks.own_shape(entry), dtype=dtype_of(entry))
        self._models[folder] = Session(Path(folder), self._device, weights, state)

    def drop(self, models: Sequence[str]) -> None:
        for model in models:
            del self._models[model]

    def call(self, model: str, inputs: str, destination: str) -> None:
        outputs = self._models[model](dict(read_tensors(inputs)))
        if self._ranks.own_rank() == 0:
            write_tensors(Path(destination), outputs)

    def save_state(self, model: str, names: Sequence[str], destination: str) -> None:
        session = self._models[model]
        self._hand_in(session.manifest.state, Path(destination), {name: session.state[name] for name in names})

    def set_state(self, model: str, source: str) -> None:
        session, given = self._models[model], read_tensors(source)
        for name in given:
            session.state[name] = self._read(name, session.manifest.state[name], given)

    def _connect(self, folder: str) -> Manifest:
        """The ranks meet through a file, so nothing listens but gloo, on the loopback interface."""
        if self._ranks is None:
            self._ranks = import_artifact(Path(folder), "ranks")
            self._device: str = self._ranks.own_device(self._launch.device)
            store = dist.FileStore(str(self._launch.folder / "store"), self._launch.count)  # type: ignore[attr-defined]
            self._ranks.connect(self._device, self._launch.patience, store)
        return Manifest.read(Path(folder))

    def _read(self, name: str, entry: Any, source: Mapping[str, Any], keys: Sequence[str] = (), *form: bool) -> Tensor:
        """`form` says whether the keys are stored transposed, and whether they are stacked."""
        stored = [as_tensor(source[key], f"'{key}'") for key in keys or [name]]
        return conform(self._ranks.read_own(name, entry, stored, *form), dtype_of(entry), f"'{name}'")

    def _hand_in(self, entries: Mapping[str, Any], destination: Path, tensors: Mapping[str, Tensor]) -> None:
        whole = self._ranks.collect(tensors, entries)
        if self._ranks.own_rank() == 0:
            write_tensors(destination, whole)
