"""One run of a graph, on a target or on the golden, written to a tensor file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from ...compiler.dims import concrete
from ...compiler.ir import Graph, Value
from ...compiler.targets import get_target
from ...golden import interpreter
from ...runtimes.backends.base import get_runtime
from ...runtimes.files.tensor_files import BEFORE, check_writable, write_tensors
from ...runtimes.process.worker import Worker
from ...runtimes.ranks import require_devices
from ..data.binding import given_sizes
from ..data.variants import Data
from ..judge.ranks import copies_of
from ..progress import ticker
from ..settings import Settings
from . import footprint
from .runner import Runner

GOLDEN = "golden"


def record(graph: Graph, target: str, settings: Settings, path: Path, *, dump: bool) -> list[str]:
    """Write the outputs and the final state; with `dump`, every named tensor. Returns the names."""
    check_writable(path)
    values = graph.results()
    if dump:
        declared = {name: declaration.value for name, declaration in graph.declarations().items()}
        values = {**declared, **{value.name: value for value in graph.computed()}, **values}
    if target != GOLDEN:
        get_target(target).check_device(settings.options.device)
        get_target(target).check_ranks(graph)
        require_devices(target, settings.options.device, graph.ranks)
        exposed = [value.name for value in graph.computed()] if dump else []
        files = get_target(target).generate(graph, replace(settings.options, expose=exposed))
    sizes = given_sizes(graph, settings.inputs)
    if target == GOLDEN:
        need = footprint.judging(graph, sizes, yardstick=False)
    else:
        need = footprint.running(graph, sizes, settings.options.device, exposed)
    footprint.require_fit(need, sizes, ["write an artifact with graphc build, and run it on a larger machine"])
    data = Data(graph, settings.weights, settings.inputs, settings.seed, random_state=False)
    (variant,) = data.variants
    layout = {name: (interpreter.torch_dtype(v.dtype), concrete(v.shape, variant.sizes)) for name, v in values.items()}

    # A dump holds all that is needed to judge it, so also the state that the inputs gave.
    before = {name + BEFORE: name for name in graph.updates if dump and name in (settings.inputs or ())}
    layout |= {key: layout[name] for key, name in before.items()}

    def write(results: Iterator[tuple[str, Tensor]], simulated: bool = False) -> None:
        def every() -> Iterator[tuple[str, Tensor]]:
            rest, declared = dict.fromkeys(layout), data.tensors(variant)
            for name, tensor in results:
                del rest[name]
                yield name, tensor
            yield from ((name, declared[before.get(name, name)]) for name in rest)

        write_tensors(path, every(), layout, simulated=simulated, ranks=1 if target == GOLDEN else graph.ranks)

    if target == GOLDEN:
        write(_run_golden(data, values, settings))
    else:
        settings.progress(f"{target}: running", 0, None)
        with (
            Worker() as worker,
            data.stored() as folder,
            Runner(data, folder, settings.options.device, settings.timeout).run(worker, files, [variant]) as (results,),
        ):
            layout |= {key: layout[name] for name in values for key in copies_of(name, graph.ranks, results).values()}
            found = ((name, results[name]) for name in layout if name in results)
            write(found, get_runtime(target).simulated(settings.options.device))
    return list(layout)


def _run_golden(data: Data, values: Mapping[str, Value], settings: Settings) -> Iterator[tuple[str, Tensor]]:
    """Each as it is computed, so that a dump is never held."""
    (variant,) = data.variants
    names: dict[str, list[str]] = {}
    for name, value in values.items():
        names.setdefault(value.name, []).append(name)
    tick = ticker(settings.progress, GOLDEN, sum(1 for _ in data.graph.computed()))
    for value, result in interpreter.run(data.graph, data.operands(variant), variant.sizes):
        yield from ((name, interpreter.dense(result, value.dtype)) for name in names.get(value.name, ()))
        tick()
