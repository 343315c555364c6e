"""One run of a graph, on a target or on the golden, written to a tensor file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from ..compiler.dims import concrete
from ..compiler.ir import Graph, Value
from ..compiler.targets import get_target
from ..golden import interpreter
from ..runtimes.base import get_runtime, require_runtime
from ..runtimes.tensor_files import BEFORE, Lazy, check_writable, merged, write_tensors
from ..runtimes.worker import Worker
from .progress import ticker
from .runner import scratch_runner
from .settings import Settings
from .trials import Data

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
        require_runtime(target, settings.options.device)
        exposed = [value.name for value in graph.computed()] if dump else []
        files = get_target(target).generate(graph, replace(settings.options, expose=exposed))
    data = Data(graph, settings.weights, settings.inputs, settings.seed, random_state=False)
    (trial,) = data.trials
    layout = {name: (interpreter.torch_dtype(v.dtype), concrete(v.shape, trial.sizes)) for name, v in values.items()}

    # A dump holds all that is needed to judge it, so also the state that the inputs gave.
    before = {name + BEFORE: data.state[name] for name in graph.updates if dump and name in (settings.inputs or ())}
    layout |= {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in before.items()}

    def write(results: Mapping[str, Tensor], simulated: bool = False) -> None:
        found = merged(data.tensors(trial), results)
        write_tensors(
            path, merged(Lazy({name: found.readers[name] for name in values}), before), layout, simulated=simulated
        )

    if target == GOLDEN:
        write(_run_golden(data, values, settings))
    else:
        settings.progress(f"{target}: running", 0, None)
        with (
            Worker() as worker,
            scratch_runner(data, settings.options.device, settings.timeout) as runner,
            runner.run(worker, files, [trial]) as (results,),
        ):
            write(results, get_runtime(target).simulated(settings.options.device))
    return list(layout)


def _run_golden(data: Data, values: Mapping[str, Value], settings: Settings) -> Lazy:
    (trial,) = data.trials
    wanted = {value.name for value in values.values()}
    tick = ticker(settings.progress, GOLDEN, sum(1 for _ in data.graph.computed()))
    held = {}
    for value, result in interpreter.run(data.graph, data.operands(trial), trial.sizes):
        if value.name in wanted:
            held[value.name] = partial(interpreter.dense, result, value.dtype)
        tick()
    return Lazy({name: held[value.name] for name, value in values.items() if value.name in held})
