import functools
from types import SimpleNamespace

import pytest
from support import decoders

from graphc import _import


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """`family(model_type, **settings)` gives a tiny checkpoint's `folder`, the library's `model` and our `specs`."""

    @functools.cache
    def made(model_type, **settings):
        folder = tmp_path_factory.mktemp(model_type)
        model = decoders.tiny_model(decoders.tiny_config(model_type, **settings), folder)
        imported = _import.translated(folder, None, {}, None, (), ())
        return SimpleNamespace(folder=folder, model=model, specs=decoders.specs_of(imported), notes=imported.notes)

    return made
