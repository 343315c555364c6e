"""Puts an artifact in its folder: whole or not at all, and without touching a file that graphc did not write."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from .atomic import is_inside, locked, staging_in, writing
from .errors import GraphcError, listing
from .manifest import FILE_NAME


def write_files(folder: Path, files: Mapping[str, str | bytes]) -> None:
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


@contextlib.contextmanager
def staged(folder: Path, manifest: str = FILE_NAME) -> Iterator[Path]:
    """An empty folder to build in. If the block ends well, its files replace the previous build's in `folder`.

    The block writes the JSON file `manifest`. A build with a manifest of another name is left alone.
    """
    with writing(f"the artifact to {folder}"), staging_in(folder) as staging:
        yield staging.new
        names = _record_files(staging.new, manifest)
        with locked(folder):
            previous = _previous_files(folder, manifest)
            taken = (name for name in names if os.path.lexists(folder / name) or not is_inside(folder, name))
            if foreign := [name for name in taken if name not in previous]:
                raise GraphcError(
                    f"{folder} holds {listing(foreign)}, which graphc did not write for this; choose another folder"
                )
            staging.swap(previous, names)


def _record_files(new: Path, file_name: str) -> list[str]:
    """List the files in the manifest, which is how the next build knows its own. The manifest comes last."""
    paths = (path for path in sorted(new.rglob("*")) if path.is_file() and "__pycache__" not in path.parts)
    names = [name for path in paths if (name := path.relative_to(new).as_posix()) != file_name]
    manifest = json.loads((new / file_name).read_text(encoding="utf-8"))
    write_files(new, {file_name: json.dumps({**manifest, "files": names}, indent=1) + "\n"})
    return [*names, file_name]


def _previous_files(folder: Path, file_name: str) -> list[str]:
    """The manifest comes first, so a folder that has one is always whole."""
    try:
        manifest = json.loads((folder / file_name).read_text(encoding="utf-8"))
        names = [file_name, *manifest["files"]] if "graphc_version" in manifest else []
        inside = (Path(name).as_posix() for name in names if is_inside(folder, name))
        return [name for name in dict.fromkeys(inside) if os.path.isfile(folder / name)]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return []
