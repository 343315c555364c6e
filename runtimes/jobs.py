"""The worker's side of `worker.py`."""

from __future__ import annotations

import gc
import importlib
import json
import os
import queue
import signal
import sys
import threading
import traceback
from dataclasses import astuple
from pathlib import Path
from typing import Any

from ..compiler.errors import GraphcError
from ..compiler.manifest import FILE_NAME, Manifest
from .backends.base import get_runtime
from .files.lazy import merged
from .files.tensor_files import read_tensors, write_tensors
from .session import Session
from .training import trainable

MODULES_USED: set[str] = set()
"""Those of the jobs so far."""


def serve() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a framework prints goes to the log
    jobs: queue.Queue[str] = queue.Queue()
    threading.Thread(target=_listen, args=[os.dup(0), jobs], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    held = None
    while True:
        job = json.loads(jobs.get())
        try:
            module, _, name = job["name"].rpartition(":")
            MODULES_USED.add(module)
            function = getattr(importlib.import_module(f"graphc.{module}") if module else held, name)
            result = function(*job["arguments"], **job["named"])
            if isinstance(function, type):
                held, result = result, None
            answer = {"result": result}
        except GraphcError as error:
            answer = {
                "kind": type(error).__name__,
                "message": error.message,
                "span": error.span and astuple(error.span),
            }
        except Exception as error:
            answer = {"kind": "TargetError", "message": describe_error(error), "span": None}
        gc.collect(1)
        print(json.dumps(answer), file=answers, flush=True)


def _listen(descriptor: int, jobs: queue.Queue[str]) -> None:
    """The pipe closes when the parent ends, however it ends, and the worker's process group ends with it."""
    for line in os.fdopen(descriptor):
        jobs.put(line)
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


def finish(folder: str, device: str) -> None:
    get_runtime(Manifest.read(Path(folder)).data["target"]).finish(Path(folder), device)


def run(folder: str, device: str, weights: str, runs: list[Any]) -> None:
    """Finish and load the artifact. Each run reads its inputs and state from files, and writes outputs and state.

    A run's files may also replace weights.
    """
    finish(folder, device)
    manifest = Manifest.read(Path(folder))
    session, had_own = None, False
    for sources, destination in runs:
        given = merged(*map(read_tensors, sources))
        state = {name: given[name] for name in manifest.state}
        has_own = any(name in given for name in manifest.weights)
        if session is None or has_own or had_own:
            session = None  # before the next takes as much memory
            session, had_own = Session(Path(folder), device, merged(read_tensors(weights), given), state), has_own
        else:
            session.state.update(state)
        del state
        outputs = session({name: given[name] for name in manifest.inputs})
        write_tensors(Path(destination), {**session.state, **outputs})
        del outputs


def differentiate(folder: str, device: str, weights: str, runs: list[Any], probes: str) -> None:
    """As `run`, but it writes the outputs and the gradients."""
    manifest = Manifest.read(Path(folder))
    for sources, destination in runs:
        given = merged(read_tensors(weights), *map(read_tensors, sources))
        inputs, own, state = (
            {n: given[n] for n in names} for names in (manifest.inputs, manifest.weights, manifest.state)
        )
        model = trainable(Path(folder), own, state, device)
        write_tensors(Path(destination), model.gradients(model.placed(inputs), model.placed(read_tensors(probes))))


def describe_error(error: Exception) -> str:
    """With the last line that it passed in an artifact."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).with_name(FILE_NAME).exists()]
    place = f"\n  at {Path(frames[-1].filename).name}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""
    return f"{type(error).__name__}: {str(error).strip()[:2000]}{place}"
