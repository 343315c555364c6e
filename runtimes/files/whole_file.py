"""Writes a file whole or leaves the old one, whatever stops the process."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ...compiler.errors import GraphcError

_DRAFT = ".graphc-{}.partial"


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """A link is followed, and the old file's permissions are kept."""
    real = Path(os.path.realpath(path))
    draft = real.with_name(_DRAFT.format(os.urandom(6).hex()))
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(real.parent)
        with contextlib.ExitStack() as alive:
            with draft.open("xb") as file:
                alive.enter_context(_lock(draft))
                yield file
                if real.is_file():  # the new file must be on the disk before the old one is gone
                    shutil.copymode(real, draft)
                    file.flush()
                    os.fsync(file.fileno())
            os.replace(draft, real)
    except OSError as error:
        raise GraphcError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        if os.path.lexists(draft):
            draft.unlink()


def _remove_abandoned(folder: Path) -> None:
    """A draft that is not locked was left by a killed process, unless it is empty: that one may be about to be."""
    for draft in folder.glob(_DRAFT.format("*")):
        with contextlib.suppress(OSError):
            if draft.stat().st_size:
                with _lock(draft) as held:
                    if held:
                        draft.unlink()


@contextlib.contextmanager
def _lock(draft: Path) -> Iterator[bool]:
    """Whether it was got at once. Windows and some network file systems have no locks."""
    with contextlib.ExitStack() as stack:
        held = False
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.flock(stack.enter_context(draft.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                held = True
        yield held
