"""Replaces files of one folder together: all of them or none, whatever stops the process."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .errors import GraphcError, listing

_PREFIX = ".graphc-draft-"
_JOURNAL = "moves.json"
_STREAMS = (Path("/dev"), Path("/dev/fd"))


@contextlib.contextmanager
def replacing(*paths: Path) -> Iterator[list[Path]]:
    """A temporary path of the same name for each of `paths`, which share a folder.

    If the block ends well, those that it wrote take their places.
    """
    (folder,) = {path.parent for path in paths}
    try:
        for path in filter(Path.is_dir, paths):
            raise GraphcError(f"cannot write {path}: it is a directory")
        with drafting(folder) as draft:
            yield [draft.new / path.name for path in paths]
            names = [path.name for path in paths if (draft.new / path.name).exists()]
            with locked(folder):
                previous = [name for name in names if os.path.lexists(folder / name)]
                for name in previous:
                    with contextlib.suppress(OSError):
                        shutil.copymode(folder / name, draft.new / name)
                if len(names) == 1:
                    os.replace(draft.new / names[0], folder / names[0])
                else:
                    draft.swap(previous, names)
    except OSError as error:
        raise GraphcError(f"cannot write {listing(map(str, paths))}: {error.strerror or error}") from None


def write_text(path: Path, text: str) -> None:
    """Write the whole file or leave the old one. A link is followed, and a pipe or a device is just written to."""
    content = text.encode(errors="backslashreplace")
    if is_stream(path):
        try:
            path.write_bytes(content)
        except OSError as error:
            raise GraphcError(f"cannot write {path}: {error.strerror}") from None
        return
    with replacing(Path(os.path.realpath(path)) if os.path.islink(path) else path) as (draft,):
        draft.write_bytes(content)


def is_stream(path: Path) -> bool:
    """Whether it is there, and is not a file that another could replace."""
    return os.path.exists(path) and (not os.path.isfile(path) or path.parent in _STREAMS)


@dataclass(frozen=True)
class Draft:
    """A hidden folder, inside the one whose files it is to replace."""

    scratch: Path

    @property
    def new(self) -> Path:
        return self.scratch / "new"

    def swap(self, previous: Sequence[str], names: Sequence[str]) -> None:
        """Take `previous` out of the folder, and then put `names` in. The caller holds the folder's lock."""
        folder, own = self.scratch.parent, self.scratch.name
        moves = [(name, f"{own}/old/{name}") for name in previous] + [(f"{own}/new/{name}", name) for name in names]
        with _uninterrupted():
            (self.scratch / "moves").write_text(json.dumps(moves), encoding="utf-8")
            os.replace(self.scratch / "moves", self.scratch / _JOURNAL)
            try:
                for source, destination in moves:
                    (folder / destination).parent.mkdir(parents=True, exist_ok=True)
                    os.replace(folder / source, folder / destination)
                (self.scratch / _JOURNAL).unlink()
            finally:
                self.undo()
                _remove_empty(folder / parent for name in (*previous, *names) for parent in Path(name).parents[:-1])

    def undo(self) -> None:
        """Take back a swap that did not finish, even one of a process that was killed."""
        folder, journal = self.scratch.parent, self.scratch / _JOURNAL
        if not journal.exists():
            return
        for source, destination in reversed(json.loads(journal.read_text(encoding="utf-8"))):
            trusted = is_inside(folder, source) and is_inside(folder, destination)
            if trusted and os.path.lexists(folder / destination) and not os.path.lexists(folder / source):
                os.replace(folder / destination, folder / source)
        journal.unlink()

    def discard(self) -> None:
        """While it has a journal, it may hold the only copy of a file."""
        if not (self.scratch / _JOURNAL).exists():
            shutil.rmtree(self.scratch, ignore_errors=True)


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Draft]:
    """A draft in `folder`, which is made if need be, and removed again if it stays empty."""
    created = list(itertools.takewhile(lambda path: not os.path.lexists(path), (folder, *folder.parents)))
    cleanup = contextlib.ExitStack()
    try:
        cleanup.callback(_remove_empty, created)
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder), _uninterrupted():
            draft = Draft(Path(tempfile.mkdtemp(prefix=_PREFIX, dir=folder)))
            cleanup.enter_context(_flock(draft.scratch))  # which tells others that its process lives
            cleanup.callback(draft.discard)
        draft.new.mkdir()
        try:
            yield draft
        except GraphcError as error:  # the user knows a file by where it was meant to go
            error.message = error.message.replace(str(draft.new), str(folder))
            raise
    finally:
        with _uninterrupted():
            cleanup.close()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other graphc processes from changing the folder, and first clears up after any that was killed."""
    with _flock(folder):
        for scratch in folder.glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError, ValueError, TypeError), _flock(scratch, wait=False) as abandoned:
                if abandoned and not scratch.is_symlink():
                    Draft(scratch).undo()
                    Draft(scratch).discard()
        yield


def is_inside(folder: Path, name: str) -> bool:
    """Whether the name leads to a place in the folder by plain steps down, with no link on the way."""
    path = Path(name)
    plain = bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in name
    return plain and not any(os.path.islink(folder / parent) for parent in path.parents[:-1])


def _remove_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


@contextlib.contextmanager
def _flock(folder: Path, *, wait: bool = True) -> Iterator[bool]:
    """Whether the lock was got. Windows and some network file systems have none."""
    with contextlib.ExitStack() as stack:
        held = False
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                held = True
        yield held


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C and requests to end wait for the block."""
    names = ("SIGINT", "SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    caught: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: caught.append(number))
        for number in numbers
        if signal.getsignal(number) is not None
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in caught[:1]:
            signal.raise_signal(number)
