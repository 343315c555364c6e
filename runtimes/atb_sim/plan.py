"""ATB's two phases: setup turns an operation into checked kernel launches, and launch runs them.

Kernels write into real shared memory, so aliases and in-place writes behave as they do on the device.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import combinations

import torch

from .descriptors import Descriptor
from .errors import AtbUncheckedError, located, require, require_unchecked, warn
from .ops import Op


class Storage:
    """The memory behind one tensor: the caller's, or workspace that exists from first write to last use."""

    def __init__(self, tensor: torch.Tensor | None = None, host: torch.Tensor | None = None) -> None:
        self.memory = None if tensor is None else tensor.view(-1)
        self.host = host
        self.descriptor = None if tensor is None else Descriptor(tuple(tensor.shape), tensor.dtype, host)
        self.is_external = tensor is not None
        # The addresses of a caller's tensor, through which two names may share memory.
        self.span = range(0) if tensor is None else range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)

    def record_write(self, written: Descriptor, role: str) -> None:
        held = self.descriptor
        if held is not None and (held.dtype, held.count) != (written.dtype, written.count):
            raise AtbUncheckedError(
                f"{role} is {written} but its storage holds {held}; storage is never resized or retyped, "
                "so an output buffer or a rewritten tensor must match in dtype and element count"
            )
        self.descriptor = replace(written, host=self.host)

    def view(self, descriptor: Descriptor) -> torch.Tensor:
        if self.memory is None:
            self.memory = torch.empty(descriptor.count, dtype=descriptor.dtype)
        return self.memory.view(descriptor.shape)

    def is_same_memory(self, other: "Storage") -> bool:
        return self is other or (self.is_external and self.span == other.span)

    def overlaps(self, other: "Storage") -> bool:
        return self is other or (self.span.start < other.span.stop and other.span.start < self.span.stop)


@dataclass(frozen=True)
class Operand:
    """A storage as one node sees it; a reshape hook gives the same storage another shape."""

    storage: Storage
    descriptor: Descriptor

    @classmethod
    def of(cls, storage: Storage) -> "Operand":
        assert storage.descriptor is not None
        return cls(storage, storage.descriptor)

    def tensor(self) -> torch.Tensor:
        return self.storage.view(self.descriptor)


@dataclass(frozen=True)
class Launch:
    op: Op
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    path: tuple[str, ...]
    names: list[tuple[str, Operand]] = field(default_factory=list, compare=False)
    """What a recorder keeps after this launch."""
    places: list[tuple[int, str]] = field(default_factory=list, compare=False)
    """For a recorder: the position and the name of each node around this launch, from the outermost to its own."""

    def execute(self) -> None:
        inputs = [operand.tensor() for operand in self.inputs]
        for position in self.op.host_inputs:
            descriptor = self.inputs[position].descriptor
            assert descriptor.host is not None
            inputs[position] = descriptor.host.view(descriptor.shape)
        with located(*self.path):
            self.op.launch(inputs, [operand.tensor() for operand in self.outputs])


class Native(ABC):
    """The native half of an operation. A graph that is built takes over the native halves of its nodes."""

    input_count: int
    output_count: int
    owner: "weakref.ref[Native] | None" = None
    is_in_graph = False

    @abstractmethod
    def set_up(
        self, inputs: Sequence[Operand], outputs: Sequence[Storage], path: tuple[str, ...], is_direct: bool
    ) -> list[Launch]:
        """Check the inputs, record what each output will hold, and list the launches.

        `path` ends at this operation. `is_direct` is false for a node of a graph that runs as a single operation;
        such a node may give the caller's buffer another shape on the way.
        """

    def check_alive(self) -> None:
        if self.owner is not None:
            owner = self.owner()
            if owner is None:
                raise AtbUncheckedError("the graph that owned this operation is gone, and has freed it")
            owner.check_alive()


class Kernel(Native):
    """A single operation."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.input_count = op.input_count
        self.output_count = op.output_count

    def set_up(
        self, inputs: Sequence[Operand], outputs: Sequence[Storage], path: tuple[str, ...], is_direct: bool
    ) -> list[Launch]:
        with located(*path):
            results = self.op.infer([operand.descriptor for operand in inputs])
            for position, (storage, result) in enumerate(zip(outputs, results, strict=True)):
                result.check(f"output {position}")
                if is_direct and storage.is_external:
                    require(
                        storage.descriptor == result,
                        f"output {position} must be {result}, but the tensor given is {storage.descriptor}",
                    )
                storage.record_write(result, f"output {position}")
            self._check_aliases(inputs, outputs)
            self._check_updates(inputs, outputs, path)
        return [Launch(self.op, inputs, [Operand.of(storage) for storage in outputs], path)]

    def _check_aliases(self, inputs: Sequence[Operand], outputs: Sequence[Storage]) -> None:
        for first, second in combinations(outputs, 2):
            require_unchecked(not first.overlaps(second), "two outputs of one operation must not share memory")
        for position, output in enumerate(outputs):
            for source, operand in enumerate(inputs):
                if output.overlaps(operand.storage):
                    sharing = f"output {position} shares memory with input {source}"
                    require_unchecked(
                        self.op.may_overwrite(source, position),
                        f"{sharing}; only elementwise operations, RmsNorm and cache updates work in place",
                    )
                    require_unchecked(
                        output.is_same_memory(operand.storage), f"{sharing}; in place, the two must coincide exactly"
                    )

    def _check_updates(self, inputs: Sequence[Operand], outputs: Sequence[Storage], path: tuple[str, ...]) -> None:
        for position, source in enumerate(self.op.updated_inputs):
            if not outputs[position].is_same_memory(inputs[source].storage):
                rule = (
                    f"output {position} must be the same tensor as input {source}: "
                    "only the addressed rows are written, and the rest of the cache is not copied"
                )
                # Alone, the other rows keep what the caller put there. In a graph they are garbage.
                require_unchecked(len(path) == 1, rule)
                warn(f"{path[0]}: {rule}")


def run(
    launches: Sequence[Launch],
    around: Callable[[Launch], AbstractContextManager[None]],
    keep: Collection[Storage] = (),
) -> None:
    """Launch in order, releasing each workspace tensor after its last use unless it is in `keep`."""
    last_use = {operand.storage: launch for launch in launches for operand in (*launch.inputs, *launch.outputs)}
    for launch in launches:
        with around(launch):
            launch.execute()
        for storage in (operand.storage for operand in (*launch.inputs, *launch.outputs)):
            if last_use[storage] is launch and not storage.is_external and storage not in keep:
                storage.memory = None
