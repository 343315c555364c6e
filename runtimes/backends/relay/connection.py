"""The way to a Host: in this process, or in another interpreter that stays alive between builds."""

from __future__ import annotations

import atexit
import contextlib
import sys
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ....compiler.errors import GraphcError, TargetError
from ...process.child import Child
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
        self.process = Child(f"Relay's interpreter, {python},", [python, host.__file__], shown=(4, 300))
        if sys.platform == "linux":
            import fcntl

            for stream in (self.process.stdin, self.process.stdout):
                with contextlib.suppress(OSError):
                    fcntl.fcntl(stream, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        atexit.register(self.process.stop)

    @property
    def alive(self) -> bool:
        return self.process.alive

    def _exchange(self, request: Mapping[str, Any], groups: list[Arrays]) -> Answer:
        with self.process.exchange():
            host.send(self.process.stdin, request, groups)
            return host.receive(self.process.stdout)


_connections: dict[str | None, Connection] = {}
_connecting = threading.Lock()


def connect(python: str | None) -> Connection:
    """The one connection to that interpreter, or to this one for None. One that has died is replaced."""
    with _connecting:
        if python not in _connections or not _connections[python].alive:
            _connections[python] = Connection() if python is None else Subprocess(python)
        return _connections[python]
