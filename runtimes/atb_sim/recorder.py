"""Shows the tensors of a program's graphs to a listener: by their names, or by their places in the graphs."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Literal

import torch

from .plan import Launch, Operand, Storage
from .wiring import Node, Variable, Wiring

Listener = Callable[[str, torch.Tensor, Literal["given", "written", "result"]], None]
"""Gets a name, the tensor and the moment. A result is an output, or an input that was overwritten, after the run."""


class Recorder:
    """A nested graph's own tensors get its `op_name` as a prefix. So do those of every `forward` after the first."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._calls: Counter[str] = Counter()
        self._prefix = ""
        self._given: dict[str, Operand] = {}
        self._written: set[Storage] = set()

    def begin(self, op_name: str, inputs: Mapping[str, Operand]) -> None:
        repeat = self._calls[op_name]
        self._prefix = f"{op_name}{f'#{repeat + 1}' if repeat else ''}." if self._calls else ""
        self._calls[op_name] += 1
        self._given, self._written = dict(inputs), set()
        for name, operand in inputs.items():
            self._listener(self._prefix + name, operand.tensor(), "given")

    def before(self, launch: Launch) -> None: ...

    def after(self, launch: Launch) -> None:
        self._written.update(operand.storage for operand in launch.outputs)
        for name, operand in launch.names:
            self._listener(self._prefix + name, operand.tensor(), "written")

    def end(self, outputs: Mapping[str, torch.Tensor]) -> None:
        for name, operand in self._given.items():
            if any(operand.storage.overlaps(storage) for storage in self._written):
                self._listener(self._prefix + name, operand.tensor(), "result")
        for name, tensor in outputs.items():
            self._listener(self._prefix + name, tensor, "result")
        self._given, self._written = {}, set()


class TreeRecorder:
    """Gives each tensor the path that ATB gives it in a dump, from the run's folder on.

    It records the operation that is called and each single operation in it.
    """

    def __init__(self, save: Callable[[str, torch.Tensor], None]) -> None:
        self._save = save
        self._runs: Counter[str] = Counter()
        self._top = ""

    def begin(self, op_name: str, inputs: Mapping[str, Operand]) -> None:
        self._runs[op_name] += 1
        self._top = f"{self._runs[op_name] - 1}/{_folder(list(self._runs).index(op_name), op_name)}"
        self._side((), "before/intensor", (operand.tensor() for operand in inputs.values()))

    def before(self, launch: Launch) -> None:
        if launch.places:
            self._side(launch.places, "before/intensor", (operand.tensor() for operand in launch.inputs))

    def after(self, launch: Launch) -> None:
        if launch.places:
            self._side(launch.places, "after/outtensor", (operand.tensor() for operand in launch.outputs))

    def end(self, outputs: Mapping[str, torch.Tensor]) -> None:
        self._side((), "after/outtensor", outputs.values())

    def _side(self, places: Sequence[tuple[int, str]], stem: str, tensors: Iterable[torch.Tensor]) -> None:
        folder = "/".join([self._top, *(_folder(*place) for place in places)])
        for index, tensor in enumerate(tensors):
            self._save(f"{folder}/{stem}{index}.bin", tensor)


def _folder(index: int, name: str) -> str:
    return f"{index}_{re.sub('[^A-Za-z0-9_]', '_', name)[:128] or 'Graph'}"


_active: list[Recorder | TreeRecorder] = []


@contextmanager
def forward(op_name: str, inputs: Mapping[str, Operand], outputs: Mapping[str, torch.Tensor]) -> Iterator[None]:
    for recorder in _active:
        recorder.begin(op_name, inputs)
    yield
    for recorder in _active:
        recorder.end(outputs)


@contextmanager
def around(launch: Launch) -> Iterator[None]:
    for recorder in _active:
        recorder.before(launch)
    yield
    for recorder in _active:
        recorder.after(launch)


def recording(listener: Listener) -> AbstractContextManager[None]:
    return _activated(Recorder(listener))


def recording_tree(save: Callable[[str, torch.Tensor], None]) -> AbstractContextManager[None]:
    return _activated(TreeRecorder(save))


@contextmanager
def _activated(recorder: Recorder | TreeRecorder) -> Iterator[None]:
    _active.append(recorder)
    try:
        yield
    finally:
        _active.pop()


def name_tensors(
    wiring: Wiring, node: Node, inner: str | None, launches: Sequence[Launch], current: Mapping[Variable, Operand]
) -> None:
    """Once a node is set up: prefix the names within it, if it is a graph, and name its outputs after its last launch.

    A graph's inputs are left to its caller to name, so a cache is not recorded once for each layer.
    """
    if not _active or not launches:
        return
    index = next(index for index, each in enumerate(wiring.nodes) if each is node)
    kind = node.label.partition(" ")[0].removesuffix("Operation")
    for launch in launches:
        launch.places.insert(0, (index, f"{kind}Operation" if inner is None else inner))
    for launch in launches if inner is not None else ():
        launch.names[:] = [(f"{inner}.{name}", operand) for name, operand in launch.names]
    for variable in node.outputs:
        if variable not in wiring.inputs:
            writers = [each for each in launches if any(o.storage is current[variable].storage for o in each.outputs)]
            (writers or launches)[-1].names.append((variable.name, current[variable]))
