"""Puts an artifact in its folder: whole or not at all, and without losing a file that graphc did not write."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .atomic import is_inside, locked, staging_in, writing
from .errors import GraphcError, listing
from .manifest import FILE_NAME

_DIGESTS = "sha256"

_log = logging.getLogger("graphc")


def write_files(folder: Path, files: Mapping[str, str | bytes]) -> None:
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


@contextlib.contextmanager
def staged(folder: Path, manifest: str = FILE_NAME) -> Iterator[Path]:
    """An empty folder to build in. If the block ends well, its files replace the previous build's in `folder`.

    The block writes the JSON file `manifest`. A build with a manifest of another name is left alone. A file of the
    previous build that has changed since is kept under another name.
    """
    with writing(f"the artifact to {folder}"), staging_in(folder) as staging:
        yield staging.new
        digests = record_files(staging.new, manifest)
        with locked(folder):
            previous, written = _previous_files(folder, manifest)
            taken = (name for name in digests if os.path.lexists(folder / name) or not is_inside(folder, name))
            if foreign := [name for name in taken if name not in previous]:
                raise GraphcError(
                    f"{folder} holds {listing(foreign)}, which graphc did not write for this; choose another folder"
                )
            # Where the previous build recorded no digests, only a file that is written again is sure not to be lost.
            known = written or digests
            changed = [name for name in previous if _digest(folder, name, manifest) != known.get(name)]
            kept = _spare_names(folder, changed)
            staging.swap(previous, list(digests), kept)
    if kept:
        why = "changed after the last build" if written else "may have changed after the last build"
        for name, spare in kept.items():
            _log.warning("%s %s, so it is kept as %s", folder / name, why, folder / spare)


def record_files(new: Path, manifest: str = FILE_NAME) -> dict[str, str]:
    """List the files and their digests in the manifest: by them the next build knows its own. It comes last."""
    paths = (path for path in sorted(new.rglob("*")) if path.is_file() and "__pycache__" not in path.parts)
    names = [name for path in paths if (name := path.relative_to(new).as_posix()) != manifest]
    digests = {name: _digest(new, name, manifest) for name in (*names, manifest)}
    content = {**_read(new / manifest), "files": names, _DIGESTS: digests}
    write_files(new, {manifest: json.dumps(content, indent=1) + "\n"})
    return digests


def _previous_files(folder: Path, manifest: str) -> tuple[list[str], dict[str, str]]:
    """Their names and recorded digests. The manifest comes first, so a folder that has one is always whole."""
    try:
        content = _read(folder / manifest)
        names = [manifest, *content["files"]] if "graphc_version" in content else []
        inside = dict.fromkeys(Path(name).as_posix() for name in names if is_inside(folder, name))
        return [name for name in inside if os.path.isfile(folder / name)], dict(content.get(_DIGESTS, {}))
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return [], {}


def _read(manifest: Path) -> Any:
    return json.loads(manifest.read_bytes())


def _digest(folder: Path, name: str, manifest: str) -> str:
    """That of the manifest leaves out its record of the files. graphc writes no link, so a link matches no file."""
    digest, path = hashlib.sha256(), folder / name
    if path.is_symlink():
        return "link"
    if name == manifest:
        rest = {key: value for key, value in _read(path).items() if key not in ("files", _DIGESTS, "graphc_version")}
        digest.update(json.dumps(rest).encode())
    else:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def _spare_names(folder: Path, names: Sequence[str]) -> dict[str, str]:
    """`model.kept-1.py` for `model.py`, with the first number that is free for them all.

    A file of a subfolder goes to `SUBFOLDER.kept-1/`, since an artifact may take in all that its subfolders hold.
    """

    def spare(name: str, number: int) -> Path:
        top, *below = Path(name).parts
        return Path(f"{Path(top).stem}.kept-{number}{Path(top).suffix}", *below)

    def is_free(number: int) -> bool:
        return not any(os.path.lexists(folder / spare(name, number).parts[0]) for name in names)

    number = next(filter(is_free, itertools.count(1)))
    return {name: spare(name, number).as_posix() for name in names}
