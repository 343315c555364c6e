"""The way to a Host: in this process, or in another interpreter that stays alive between builds."""

from __future__ import annotations

import atexit
import contextlib
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ....compiler.errors import GraphcError, TargetError
from ...process.worker import cause_of_exit
from ..base import import_artifact
from . import host

if TYPE_CHECKING:
    from .host import Arrays

    Answer = tuple[dict[str, Any], list[Arrays]]

_PIPE_BYTES = 1 << 20


class Connection:
    """To a Host in this process."""

    def __init__(self) -> None:
        self.released: list[int] = []
        """Models that nobody holds any more. The next request takes the news along."""
        self._lock = threading.Lock()
        self._host = host.Host(import_artifact)

    @property
    def alive(self) -> bool:
        return True

    def ask(self, action: str, *groups: Arrays, **arguments: Any) -> list[Arrays]:
        with self._lock:
            released = [self.released.pop() for _ in range(len(self.released))]
            request = {"action": action, "arguments": arguments, "released": released}
            answer, results = self._exchange(request, list(groups))
        if not answer:
            return results
        raise GraphcError(answer["error"]) if answer["of_operand"] else TargetError(f"Relay failed: {answer['error']}")

    def _exchange(self, request: Mapping[str, Any], groups: list[Arrays]) -> Answer:
        return self._host.answer(request, groups)


class Subprocess(Connection):
    def __init__(self, python: str) -> None:
        super().__init__()
        self._python, self._owner = python, os.getpid()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        pipe = subprocess.PIPE
        self.process = subprocess.Popen([python, host.__file__], stdin=pipe, stdout=pipe, stderr=self._log)
        if sys.platform == "linux":
            import fcntl

            for stream in filter(None, (self.process.stdin, self.process.stdout)):
                with contextlib.suppress(OSError):
                    fcntl.fcntl(stream, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        atexit.register(self._stop)

    @property
    def alive(self) -> bool:
        """A forked child needs an interpreter of its own."""
        return self._owner == os.getpid() and self.process.poll() is None

    def _exchange(self, request: Mapping[str, Any], groups: list[Arrays]) -> Answer:
        assert self.process.stdin is not None
        try:
            host.send(self.process.stdin, request, groups)
            return host.receive(self.process.stdout)
        except (EOFError, OSError, ValueError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(5)
            self._stop()
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").strip().splitlines()[-4:]
            last_words = "".join(f"\n  {line[:300]}" for line in lines)
            cause = cause_of_exit(self.process.returncode)
            raise TargetError(f"Relay's interpreter, {self._python}, {cause}{last_words}") from None
        except BaseException:  # after half a message, the streams are of no use
            self._stop()
            raise

    def _stop(self) -> None:
        if self._owner == os.getpid():
            with contextlib.suppress(OSError), self.process:
                self.process.kill()


_connections: dict[str | None, Connection] = {}
_connecting = threading.Lock()


def connect(python: str | None) -> Connection:
    """The one connection to that interpreter, or to this one for None. One that has died is replaced."""
    with _connecting:
        if python not in _connections or not _connections[python].alive:
            _connections[python] = Connection() if python is None else Subprocess(python)
        return _connections[python]
