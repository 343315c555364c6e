"""Imports the code that is copied into artifacts, from where it lies in the source."""

import sys
from pathlib import Path

import pytest

from graphc.compiler import manifest, targets
from graphc.runtimes.backends.base import import_artifact

TARGETS = Path(targets.__file__).parent


def import_shipped(target, name, **beside):
    """A module of the target's `shipped` folder, or with "" of the shared one. `beside` has modules that it imports."""
    with pytest.MonkeyPatch.context() as patch:
        for key, module in {"manifest": manifest, **beside}.items():
            patch.setitem(sys.modules, key, module)
        return import_artifact(TARGETS / target / "shipped", name)


def manifest_with(**keys):
    empty = {"inputs": {}, "outputs": {}, "weights": {}, "state": {}, "dims": {}, "guards": [], "checks": []}
    return manifest.Manifest({"format": 1, "name": "test", "graphc_version": "0", "target": "torch", **empty, **keys})


def import_ranks(count):
    """`ranks.py`, as in an artifact that was built for that many."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifest.Manifest, "read", lambda folder: manifest_with(ranks=count))
        return import_shipped("", "ranks")
