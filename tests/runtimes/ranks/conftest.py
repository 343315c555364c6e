import pytest

from graphc.compiler.parallel import on_ranks
from graphc.compiler.targets.base import Target
from graphc.runtimes.process.worker import Worker
from graphc.verifier.settings import Settings
from graphc.verifier.verify import verify_targets


@pytest.fixture(scope="session")
def verify_ranks():
    """`verify_ranks(target, graph, ranks, **settings)` gives the Result. Its worker only starts ranks, so it forks."""
    with Worker() as worker:

        def verify(target, graph, ranks, **settings):
            return verify_targets(on_ranks(graph, ranks), [target], Settings(**settings), {target: worker}).results[0]

        yield verify


@pytest.fixture
def plant(monkeypatch):
    """`plant(file, old, new)` edits a file of every build."""

    def plant(file, old, new):
        generate = Target.generate

        def edited(self, graph, options):
            files = generate(self, graph, options)
            assert old in files[file]
            return files | {file: files[file].replace(old, new)}

        monkeypatch.setattr(Target, "generate", edited)

    return plant
