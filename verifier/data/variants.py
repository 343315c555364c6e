"""The data that a run or a verification uses: given by the user, or sampled."""

from __future__ import annotations

import contextlib
import copy
import math
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...compiler.dims import concrete
from ...compiler.ir import Declaration, Graph, Node
from ...compiler.manifest import Manifest
from ...compiler.signature import describe
from ...golden.blocks import AT_ONCE, Streamed, streamable
from ...golden.interpreter import torch_dtype
from ...golden.sample import Sampler
from ...runtimes.files.lazy import Lazy, merged
from ...runtimes.files.tensor_files import read_tensors, write_tensors
from ...runtimes.session import signature_errors
from .binding import Checkpoint, bind_inputs

_MOST_SAMPLING_THREADS = 4


@dataclass(frozen=True, eq=False)
class Variant:
    """The data of one run."""

    sizes: Mapping[str, int]
    inputs: Mapping[str, Tensor]
    kind: str = ""
    """What sets it apart from the first variant, other than its sizes: one of `harder_variants.KINDS`."""
    replaced: Mapping[str, Tensor] = field(default_factory=dict)
    """Weights and state of its own."""
    end_to_end: bool = True
    node_by_node: bool = True
    """Whether it is judged in that way."""

    @property
    def scaled(self) -> bool:
        """Its magnitudes are not the model's own, so a value that leaves the dtype's range is no finding."""
        return self.kind in ("small", "large", "outliers")

    @property
    def label(self) -> str:
        return ", ".join(filter(None, (*(f"{name}={size}" for name, size in self.sizes.items()), self.kind)))


def cheapest_first(variants: Iterable[Variant]) -> list[Variant]:
    return sorted(variants, key=lambda variant: math.prod(variant.sizes.values()))


class Data:
    """Weights, starting state and variants for one graph. Weights and state are made or read on each use."""

    def __init__(
        self,
        graph: Graph,
        weights: Mapping[str, Any] | None,
        inputs: Mapping[str, Any] | None,
        seed: int,
        *,
        random_state: bool,
        only: Sequence[Node] | None = None,
    ) -> None:
        """With `only`, `graph` keeps just those nodes, and no weight is needed that they do not read."""
        whole = graph
        self.graph = graph = whole if only is None else _narrowed(whole, only)
        self.label = ""
        """What sets it apart from the other data of a verification."""
        self.seed = seed
        self.sampler = sampler = Sampler(whole, seed)
        self._manifest = Manifest(describe(graph))
        given, start = ({}, {}) if inputs is None else bind_inputs(whole, inputs)
        self.weights: Mapping[str, Tensor] = sampler if weights is None else Checkpoint(whole, weights, graph.weights)
        made = {name: partial(sampler.state if random_state else self._zeros, name) for name in graph.state}
        self.state: Mapping[str, Tensor] = merged(Lazy(made), start)
        self.sampled = {"weights": weights is None and bool(graph.weights), "inputs": not given and bool(graph.inputs)}
        self.notes: list[str] = []
        self.variants = [self.variant(given or sampler.inputs(graph.dims))]

    def _zeros(self, name: str) -> Tensor:
        """A large cache takes one element."""
        type = self.graph.state[name].type
        zeros = torch.zeros((), dtype=torch_dtype(type.dtype)).expand(concrete(type.shape, {}))
        return zeros if zeros.numel() > AT_ONCE else zeros.contiguous()

    def variant(self, inputs: Mapping[str, Tensor]) -> Variant:
        """A variant of these inputs, once they are checked."""
        with signature_errors():
            sizes = self._manifest.sizes({name: tensor.shape for name, tensor in inputs.items()})
            self._manifest.check_values(merged(self.weights, self.state, inputs), sizes)
        return Variant(sizes, inputs)

    def label_of(self, variant: Variant) -> str:
        return ", ".join(filter(None, (variant.label, self.label)))

    def tensors(self, variant: Variant) -> Mapping[str, Tensor]:
        """Every declared tensor."""
        stored = merged(self.weights, self.state, variant.replaced)
        tied = {name: stored.readers[w.tied_to] for name, w in self.graph.weights.items() if w.tied_to}
        return merged(stored, Lazy(tied), variant.inputs)

    def operands(self, variant: Variant) -> Mapping[str, Any]:
        """As `tensors`, for the golden alone: a huge weight that would have to be made whole comes as a Streamed."""
        weights, streams = self.weights, {}
        if isinstance(weights, Sampler | Checkpoint):
            for name in streamable(self.graph):
                if ((weight := self.graph.weights[name]).tied_to or name) not in variant.replaced:
                    streams[name] = Streamed(partial(weights.blocks, name), concrete(weight.type.shape, {}))
        return merged(self.tensors(variant), streams)

    @contextlib.contextmanager
    def stored(self) -> Iterator[Path]:
        """A scratch folder with the files that a worker reads. Within the block, weights and state are read from it."""
        weights, state = self.weights, self.state
        with tempfile.TemporaryDirectory(prefix="graphc-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            try:
                threads = min(torch.get_num_threads(), _MOST_SAMPLING_THREADS) if weights is self.sampler else 1
                self.weights = save_declared(folder / "weights.safetensors", weights, self.graph.weights, None, threads)
                self.state = dict(save_declared(folder / "state.safetensors", state, self.graph.state))
                for index, variant in enumerate(self.variants):
                    own = merged(variant.replaced, variant.inputs)
                    declared = {name: d for name, d in self.graph.declarations().items() if name in own}
                    save_declared(folder / f"inputs{index}.safetensors", own, declared, variant.sizes)
                yield folder
            finally:
                self.weights, self.state = weights, state

    def kept(self) -> Data:
        """Within `stored`, a copy that keeps the stored tensors after the block, and so does not make them again."""
        kept = copy.copy(self)
        kept.weights = dict(self.weights)
        return kept


def _narrowed(graph: Graph, nodes: Sequence[Node]) -> Graph:
    used = {value.state or value.name for node in nodes for value in (*node.inputs, *node.outputs)}
    used |= {weight.tied_to for name, weight in graph.weights.items() if name in used and weight.tied_to}
    weights, state = ({n: d for n, d in declared.items() if n in used} for declared in (graph.weights, graph.state))
    return replace(graph, weights=weights, state=state, nodes=tuple(nodes), outputs={}, updates={})


def save_declared(
    path: Path,
    tensors: Mapping[str, Tensor],
    declared: Mapping[str, Declaration],
    sizes: Mapping[str, int] | None = None,
    threads: int = 1,
) -> Mapping[str, Tensor]:
    """Write declared tensors, with one held for each of the threads that make them. A tied weight is stored once."""
    types = {name: declaration.type for name, declaration in declared.items() if not declaration.tied_to}
    layout = {name: (torch_dtype(t.dtype), concrete(t.shape, sizes or {})) for name, t in types.items()}
    write_tensors(path, _made_ahead(tensors, list(layout), threads) if threads > 1 else tensors, layout)
    return read_tensors(path)


def _made_ahead(tensors: Mapping[str, Tensor], names: Sequence[str], threads: int) -> Iterator[tuple[str, Tensor]]:
    """torch draws the random numbers of one tensor on one core."""
    with ThreadPoolExecutor(threads) as pool:
        waiting = deque(pool.submit(tensors.__getitem__, name) for name in names[:threads])
        for place, name in enumerate(names, threads):
            made = waiting.popleft().result()
            waiting.extend(pool.submit(tensors.__getitem__, later) for later in names[place : place + 1])
            yield name, made
