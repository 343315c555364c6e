"""Holds loaded relay artifacts in the interpreter that has TVM.

Run as a script, it serves another process over its standard streams. That interpreter may be an old one and has no
graphc, so this file imports only numpy and the standard library.
"""

from __future__ import annotations

import importlib
import json
import os
import select
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    Arrays = Mapping[str, Any]

KEPT_BUILDS = 16


class Host:
    """Each action takes and gives groups of arrays."""

    def __init__(self, import_model: Callable[[Path], Any]) -> None:
        self._import_model = import_model
        self._models: dict[int, Any] = {}
        self._compiled: dict[str, Any] = {}

    def answer(self, request: Mapping[str, Any], groups: list[Arrays]) -> tuple[dict[str, Any], list[Arrays]]:
        for handle in request["released"]:
            self._models.pop(handle, None)
        try:
            return {}, getattr(self, request["action"])(*groups, **request["arguments"])
        except Exception as error:
            if type(error).__name__ == "OperandError":
                return {"error": str(error), "of_operand": True}, []
            return {"error": _describe(error), "of_operand": False}, []

    def export(self, *, folder: str) -> list[Arrays]:
        self._import_model(Path(folder)).export()
        return []

    def load(self, weights: Arrays, *, handle: int, folder: str, device: str) -> list[Arrays]:
        self._models[handle] = self._import_model(Path(folder)).load(weights, {}, device, self._compiled)
        return []

    def call(self, inputs: Arrays, state: Arrays, blocks: Arrays, *, handle: int) -> list[Arrays]:
        """First a group that names the state which the module reads and was not sent. If that is empty, the outputs
        follow, and then two groups for each write to state: its values, and its slots if it has any.

        Of a cache that is in `blocks`, `state` holds only those.
        """
        executor = self._models[handle].executor(inputs)
        for key in list(self._compiled)[:-KEPT_BUILDS]:
            del self._compiled[key]
        if lacking := [name for name in executor.signature["state"] if name not in state]:
            return [dict.fromkeys(lacking, np.empty(0))]
        outputs, writes = executor(inputs, state, blocks) if blocks else executor(inputs, state)
        groups: list[Arrays] = [{}, outputs]
        for name, slots, values in writes:
            groups += [{name: values}, {} if slots is None else {name: slots}]
        return groups


def _describe(error: Exception) -> str:
    """TVM puts its C++ stack first and the reason last."""
    lines = [line for line in str(error).strip().splitlines() if not line.startswith((" ", "Traceback"))]
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith("model.py")]
    place = f"\n  at model.py:{frames[-1].lineno}: {frames[-1].line}" if frames else ""
    return f"{type(error).__name__}: {' '.join(lines)[-1500:]}{place}"


def send(stream: IO[bytes], message: Mapping[str, Any], groups: list[Arrays]) -> None:
    """A line of JSON, then the bytes of each array."""
    layouts = [[(name, array.dtype.name, array.shape) for name, array in group.items()] for group in groups]
    stream.write(json.dumps([message, layouts]).encode() + b"\n")
    for group in groups:
        for array in group.values():
            stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    stream.flush()


def receive(stream: Any) -> tuple[dict[str, Any], list[Arrays]]:
    """Raises EOFError if the other side has gone."""
    if not (line := stream.readline()).endswith(b"\n"):
        raise EOFError
    message, layouts = json.loads(line)
    groups: list[Arrays] = [{name: np.empty(shape, dtype) for name, dtype, shape in layout} for layout in layouts]
    for group in groups:
        for array in group.values():
            if stream.readinto(array.reshape(-1).view(np.uint8)) != array.nbytes:
                raise EOFError
    return message, groups


def _import_afresh(folder: Path) -> Any:
    sys.path.insert(0, str(folder))
    try:
        return importlib.import_module("model")
    finally:
        sys.path.remove(str(folder))
        sys.path_importer_cache.pop(str(folder), None)
        for path in folder.glob("*.py"):
            if getattr(sys.modules.get(path.stem), "__file__", None) == str(path):
                del sys.modules[path.stem]


def _end_with_the_requests() -> None:
    """The pipe closes when the other process ends, however it ends. A long compile must not outlive it."""
    watch = select.poll()
    watch.register(0, select.POLLHUP)
    watch.poll()
    os._exit(0)


def serve() -> None:
    if hasattr(select, "poll"):
        threading.Thread(target=_end_with_the_requests, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever TVM prints goes to the log
    importlib.import_module("tvm.relay")
    sys.dont_write_bytecode = True
    host = Host(_import_afresh)
    try:
        while True:
            send(answers, *host.answer(*receive(sys.stdin.buffer)))
    except (EOFError, BrokenPipeError):
        os._exit(0)


if __name__ == "__main__":
    serve()
