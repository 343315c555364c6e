"""Runs artifacts in a process of their own, so that a crash or a hang is one target's result.

The parent sends one JSON job a line, and the worker answers each with one line. Tensors go through files.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from typing import Any

from ...compiler.errors import GraphcError, Span, TargetError, UnsupportedError

DEFAULT_TIMEOUT = 1800.0
_ERRORS = {kind.__name__: kind for kind in (GraphcError, UnsupportedError, TargetError)}


class Worker:
    """Starts at once, so that it imports torch while the parent prepares. After a failure the next job restarts it."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = environment or {}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process: subprocess.Popen[bytes] | None = self._start()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._log.close()

    def ask(self, name: str, timeout: float, /, *arguments: Any, **named: Any) -> Any:
        """Call `module:function` of graphc in the worker, or a method of the object that it holds.

        It holds what a call of `module:Class` makes. Arguments and results are plain values and paths.
        """
        process = self._process = self._process or self._start()
        assert process.stdin is not None and process.stdout is not None
        self._log.seek(0)
        self._log.truncate()
        job = {"name": name, "arguments": arguments, "named": named}
        answers: queue.Queue[bytes] = queue.Queue()
        threading.Thread(target=lambda pipe: answers.put(pipe.readline()), args=[process.stdout], daemon=True).start()
        try:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(json.dumps(job, default=str).encode() + b"\n")
            line = answers.get(timeout=min(timeout, threading.TIMEOUT_MAX))
        except queue.Empty:
            self._stop()
            raise TargetError(f"it gave no result in {timeout:g} s, and was stopped; --timeout allows longer") from None
        except BaseException:  # its answer would be taken for the next job's
            self._stop()
            raise
        if not line.endswith(b"\n"):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            self._stop()
            raise TargetError(f"its process {cause_of_exit(process.returncode)}{self._last_words()}")
        if "kind" in (answer := json.loads(line)):
            raise _ERRORS[answer["kind"]](answer["message"], answer["span"] and Span(*answer["span"]))
        return answer["result"]

    def _start(self) -> subprocess.Popen[bytes]:
        # The worker takes the parent's import path, so that a file in the current folder cannot shadow a module.
        program = "import sys; sys.path[:] = sys.argv[1:]; from graphc.runtimes.jobs import serve; serve()"
        command = [sys.executable, "-X", "faulthandler", "-c", program, *filter(None, sys.path)]
        pipe = subprocess.PIPE
        self._scratch = tempfile.mkdtemp(prefix="graphc-worker-")  # it ends by a kill, so it cannot clear up itself
        return subprocess.Popen(
            command,
            bufsize=0,
            stdin=pipe,
            stdout=pipe,
            stderr=self._log,
            env={**os.environ, "TMPDIR": self._scratch, **self._environment},
            start_new_session=True,
        )

    def _stop(self) -> None:
        if (process := self._process) is None:
            return
        self._process = None
        with process:
            if sys.platform == "win32":
                process.kill()
            else:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _last_words(self) -> str:
        self._log.seek(0)
        return last_words(self._log.read())


def last_words(log: bytes) -> str:
    """The end of a dead process's log, or the lines around a fatal error, indented to follow a message."""
    lines = log.decode(errors="replace").strip().splitlines()
    fatal = next((index for index, line in enumerate(lines) if line.startswith("Fatal Python error")), None)
    shown = lines[-6:] if fatal is None else lines[max(0, fatal - 3) : fatal + 5]
    return "".join(f"\n  {line[:200]}" for line in shown if line)


def cause_of_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = signal.strsignal(-status)
    return f"died of signal {-status} ({name})" + (", perhaps for lack of memory" if status == -9 else "")
