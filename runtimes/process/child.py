"""The parent's side of a process that answers requests over its standard streams. The caller defines the messages."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

from ...compiler.errors import TargetError

_SHOWN = 6, 200
"""How many lines of a log a message shows, and how many characters of each."""


class Child(subprocess.Popen[bytes]):
    """`name` is the subject of the message that says how it died. `shown` goes to `last_words`."""

    stdin: IO[bytes]
    stdout: IO[bytes]

    def __init__(self, name: str, command: Sequence[str], shown: tuple[int, int] = _SHOWN, **options: Any) -> None:
        self._name, self._shown, self._owner = name, shown, os.getpid()
        self._leads_group = options.get("start_new_session", False)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, **options)

    @property
    def alive(self) -> bool:
        """A fork of the parent needs a child of its own."""
        return self._owner == os.getpid() and self.poll() is None

    @contextlib.contextmanager
    def exchange(self) -> Iterator[None]:
        """The block sends one request and reads its answer. It raises EOFError if the answer is cut short."""
        try:
            yield
        except (EOFError, OSError, ValueError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.wait(5)
            self._log.seek(0)
            words = last_words(self._log.read(), self._shown)
            self.stop()
            raise TargetError(f"{self._name} {cause_of_exit(self.returncode)}{words}") from None
        except BaseException:  # the answer would be taken for that of the next request
            self.stop()
            raise

    def clear_log(self) -> None:
        self._log.seek(0)
        self._log.truncate()

    def stop(self) -> None:
        """Kill it. One that was started in a new session takes its own children along."""
        if self._owner == os.getpid() and not self._log.closed:
            with contextlib.suppress(OSError), self._log, self:
                if self._leads_group and sys.platform != "win32":
                    os.killpg(self.pid, signal.SIGKILL)
                self.kill()


def last_words(log: bytes, shown: tuple[int, int] = _SHOWN) -> str:
    """The end of a dead process's log, or the lines around a fatal error, indented to follow a message."""
    lines = log.decode(errors="replace").strip().splitlines()
    fatal = next((index for index, line in enumerate(lines) if line.startswith("Fatal Python error")), None)
    chosen = lines[-shown[0] :] if fatal is None else lines[max(0, fatal - 3) : fatal + 5]
    return "".join(f"\n  {line[: shown[1]]}" for line in chosen if line)


def cause_of_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = signal.strsignal(-status)
    return f"died of signal {-status} ({name})" + (", perhaps for lack of memory" if status == -9 else "")
