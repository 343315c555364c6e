"""Runs artifacts in a process of their own, so that a crash or a hang is one target's result.

The parent sends one JSON job a line, and the worker answers each with one line. Tensors go through files.
`serving.py` is the worker's side.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import shutil
import sys
import tempfile
import threading
from collections.abc import Mapping
from typing import Any

from ...compiler.errors import GraphcError, Span, TargetError, UnsupportedError
from .child import Child

DEFAULT_TIMEOUT = 1800.0
_ERRORS = {kind.__name__: kind for kind in (GraphcError, UnsupportedError, TargetError)}


class Worker(contextlib.AbstractContextManager["Worker"]):
    """Starts at once, so that it imports torch while the parent prepares. After a failure the next job restarts it."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = environment or {}
        self._child: Child | None = self._start()

    def __exit__(self, *_: object) -> None:
        self._stop()

    def ask(self, name: str, timeout: float, /, *arguments: Any, **named: Any) -> Any:
        """Call `module:function` of graphc in the worker, or a method of the object that it holds.

        It holds what a call of `module:Class` makes. Arguments and results are plain values and paths.
        """
        job = json.dumps({"name": name, "arguments": arguments, "named": named}, default=str)
        child = self._child = self._child or self._start()
        child.clear_log()
        answers: queue.Queue[bytes] = queue.Queue()

        def listen() -> None:
            with contextlib.suppress(OSError, ValueError):  # a timeout closed the pipe
                answers.put(child.stdout.readline())

        try:
            with child.exchange():
                child.stdin.write(job.encode() + b"\n")
                threading.Thread(target=listen, daemon=True).start()
                if not (line := answers.get(timeout=min(timeout, threading.TIMEOUT_MAX))).endswith(b"\n"):
                    raise EOFError
        except queue.Empty:
            raise TargetError(
                f"it gave no result in {timeout:g} s, and was stopped; use --timeout to allow more time"
            ) from None
        finally:
            if child.returncode is not None:
                self._stop()
        if "kind" in (answer := json.loads(line)):
            raise _ERRORS[answer["kind"]](answer["message"], answer["span"] and Span(*answer["span"]))
        return answer["result"]

    def _start(self) -> Child:
        # The worker takes the parent's import path, so that a file in the current folder cannot shadow a module.
        program = f"import sys; sys.path[:] = sys.argv[1:]; from {__package__}.serving import serve; serve()"
        command = [sys.executable, "-X", "faulthandler", "-c", program, *filter(None, sys.path)]
        self._scratch = tempfile.mkdtemp(prefix="graphc-worker-")  # it ends by a kill, so it cannot clear up itself
        environment = {**os.environ, "TMPDIR": self._scratch, **self._environment}
        return Child("its process", command, bufsize=0, env=environment, start_new_session=True)

    def _stop(self) -> None:
        if (child := self._child) is not None:
            self._child = None
            child.stop()
            shutil.rmtree(self._scratch, ignore_errors=True)
