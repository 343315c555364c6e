"""The worker's side of `worker.py`: it calls whatever each job names."""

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

from ...compiler.errors import GraphcError
from ...compiler.manifest import FILE_NAME
from ..plugins import switch_off_autoload

MODULES_USED: set[str] = set()
"""Those of the jobs so far."""


def serve() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a framework prints goes to the log
    jobs: queue.Queue[str] = queue.Queue()
    threading.Thread(target=_listen, args=[os.dup(0), jobs], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    switch_off_autoload()
    importlib.import_module("torch")  # while the parent prepares the first job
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
            span = error.span and astuple(error.span)
            answer = {"kind": type(error).__name__, "message": error.message, "span": span}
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


def describe_error(error: Exception) -> str:
    """With the last line that it passed in an artifact."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).with_name(FILE_NAME).exists()]
    place = f"\n  at {Path(frames[-1].filename).name}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""
    return f"{type(error).__name__}: {str(error).strip()[:2000]}{place}"
