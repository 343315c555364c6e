"""Replaces a file, or several of one folder together: all of them or none, whatever stops the process."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from filelock import lock_descriptor

from .errors import GraphcError, listing

_PREFIX = ".graphc-draft-"
_LEFT_BY_0_1_0 = ".graphc-*.partial"  # that release gave this name to a staging file
_JOURNAL = "moves.json"
_STREAMS = (Path("/dev"), Path("/dev/fd"))


@contextlib.contextmanager
def writing(what: object) -> Iterator[None]:
    """Reports a failure of the system as `cannot write WHAT`."""
    try:
        yield
    except OSError as error:
        raise GraphcError(f"cannot write {what}: {error.strerror or error}") from None


@contextlib.contextmanager
def replacing(*paths: Path) -> Iterator[list[Path]]:
    """A temporary path for each of `paths`, which share a folder. If the block ends well, they take their places."""
    (folder,) = {path.parent for path in paths}
    for path in filter(os.path.isdir, paths):
        raise GraphcError(f"cannot write {path}: it is a directory")
    with writing(listing(map(str, paths))), staging_in(folder) as staging:
        yield [staging.new / path.name for path in paths]
        names = [path.name for path in paths]
        with locked(folder):
            previous = [name for name in names if os.path.lexists(folder / name)]
            for name in previous:
                with contextlib.suppress(OSError):
                    shutil.copymode(folder / name, staging.new / name)
            staging.swap(previous, names, {})


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Write the whole file or leave the old one. A link is followed, and the old file's permissions are kept."""
    real = Path(os.path.realpath(path))
    with writing(path), _hidden(real.parent, Path.touch) as new:
        with new.open("r+b") as file:
            yield file
            if real.is_file():
                with contextlib.suppress(OSError):
                    shutil.copymode(real, new)
                file.flush()
                os.fsync(file.fileno())  # the new file must be on the disk before the old one is gone
        os.replace(new, real)


def write_text(path: Path, text: str) -> None:
    """As `whole_file`, but a pipe or a device is just written to."""
    with writing(path), path.open("wb") if is_stream(path) else whole_file(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def is_stream(path: Path) -> bool:
    """Whether it is there, and is not a file that another could replace."""
    return os.path.exists(path) and (not os.path.isfile(path) or path.parent in _STREAMS)


@dataclass(frozen=True)
class Staging:
    """A hidden folder, inside the one whose files it is to replace."""

    scratch: Path

    @property
    def new(self) -> Path:
        return self.scratch / "new"

    def swap(self, previous: Sequence[str], names: Sequence[str], kept: Mapping[str, str]) -> None:
        """Take `previous` out of the folder, and then put `names` in. The caller holds the folder's lock.

        Those of `previous` that are in `kept` stay, under the names that it gives.
        """
        folder, own = self.scratch.parent, self.scratch.name
        moves = [(name, kept.get(name, f"{own}/old/{name}")) for name in previous]
        moves += [(f"{own}/new/{name}", name) for name in names]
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
                touched = (*previous, *names, *kept.values())
                _remove_empty(folder / parent for name in touched for parent in Path(name).parents[:-1])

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


@contextlib.contextmanager
def staging_in(folder: Path) -> Iterator[Staging]:
    with _hidden(folder, Path.mkdir) as scratch:
        (staging := Staging(scratch)).new.mkdir()
        try:
            yield staging
        except GraphcError as error:  # the user knows a file by where it was meant to go
            error.message = error.message.replace(str(staging.new), str(folder))
            raise


@contextlib.contextmanager
def _hidden(folder: Path, create: Callable[[Path], None]) -> Iterator[Path]:
    """A staging file or folder in `folder`, which is made if need be, and removed again if it stays empty."""
    created = list(itertools.takewhile(lambda path: not os.path.lexists(path), (folder, *folder.parents)))
    cleanup = contextlib.ExitStack()
    try:
        cleanup.callback(_remove_empty, created)
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder), _uninterrupted():
            create(path := folder / (_PREFIX + os.urandom(6).hex()))
            cleanup.enter_context(_lock(path))  # which tells others that its process lives
            cleanup.callback(_discard, path)
        yield path
    finally:
        with _uninterrupted():
            cleanup.close()


def _discard(staging: Path) -> None:
    """A folder that has a journal stays, since it may hold the only copy of a file."""
    if staging.is_file():
        staging.unlink()
    elif not (staging / _JOURNAL).exists():
        shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other graphc processes from changing the folder, and first clears up after any that was killed."""
    with _lock(folder):
        for path in (*folder.glob(f"{_PREFIX}*"), *folder.glob(_LEFT_BY_0_1_0)):
            with contextlib.suppress(OSError, ValueError, TypeError), _lock(path, wait=False) as abandoned:
                if abandoned and not path.is_symlink():
                    Staging(path).undo()
                    _discard(path)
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
def _lock(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Whether the lock was got. It is on the file or the folder itself, so there is no lock file to leave behind.

    Windows and some network file systems have no such locks.
    """
    with contextlib.ExitStack() as stack:
        held = False
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, descriptor)
                held = lock_descriptor(descriptor, blocking=wait)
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
