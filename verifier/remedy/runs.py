"""Runs of the golden that say how large each tensor is, and how much error a choice of dtypes leaves."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ...compiler.errors import GraphcError
from ...compiler.ir import Graph, Value
from ...golden import replay
from ...golden.cache import Cache
from ...golden.interpreter import Held, Live, operands_of, torch_dtype, walk
from ...runtimes.files.lazy import Lazy
from ..data.variants import Data, Variant
from ..judge.advice import unrounded
from ..progress import Progress

MOST_WORK = 10**12
"""In multiply-adds, for all the runs that measure an error."""
FEWEST_RUNS, MOST_RUNS = 4, 24


def is_affordable(data: Data) -> bool:
    """Whether the fewest runs of a search fit in MOST_WORK."""
    return FEWEST_RUNS * _work(data, data.variants[0]) <= MOST_WORK


def _work(data: Data, variant: Variant) -> int:
    return sum(replay.work(node, variant.sizes) for node in data.graph.nodes)


class Runs:
    def __init__(self, data: Data, variants: Sequence[Variant], progress: Progress) -> None:
        """Errors are measured on the variant that comes nearest to overflow."""
        self.data, self._progress = data, progress
        self.peaks: dict[str, float] = {}
        """The largest finite magnitude of each computed tensor, in any of the variants."""
        progress("searching for a precision that fixes the error", 0, None)
        runs = ((*self._unrounded(variant), variant) for variant in variants)
        _, self._truth, self.variant = max(runs, key=lambda run: run[0])
        self._allowed = min(max(MOST_WORK // _work(data, self.variant), FEWEST_RUNS), MOST_RUNS)
        self._errors: dict[object, float] = {}

    @property
    def left(self) -> int:
        return self._allowed - len(self._errors)

    def error(self, graph: Graph) -> float:
        """The largest relative error of a result when each tensor is rounded to its dtype. An overflow is infinite."""
        if graph.precision not in self._errors:
            self._progress("searching for a precision that fixes the error", len(self._errors), self._allowed)
            try:
                self._errors[graph.precision] = self._measure(graph)
            except GraphcError:  # a value that overflowed or drifted made an index that is out of range
                self._errors[graph.precision] = math.inf
        return self._errors[graph.precision]

    def _unrounded(self, variant: Variant) -> tuple[float, dict[str, Tensor]]:
        """The largest share of its dtype's range that a tensor takes, and the results."""
        graph, fullest, results = self.data.graph, 0.0, {}
        live, names = Live[Held](graph.nodes), _result_names(graph)
        known = ChainMap(live, self.data.operands(variant))  # type: ignore[arg-type]
        for node in graph.nodes:
            computed = unrounded(node, operands_of(node, known), variant.sizes)
            live.release(node)
            for value, held in zip(node.outputs, computed, strict=True):
                live.keep(value.name, held)
                if (floats := _floats(held)) is not None:
                    peak = float(floats.nan_to_num(0, 0, 0).abs_().max())
                    self.peaks[value.name] = max(peak, self.peaks.get(value.name, 0))
                    fullest = max(fullest, peak / value.dtype.largest)
                    if value.name in names:
                        results[value.name] = floats
        return fullest, results

    def _measure(self, graph: Graph) -> float:
        given, largest = self.data.operands(self.variant), 0.0
        declared = Lazy({name: partial(_in_dtype, given, each.value) for name, each in graph.declarations().items()})
        for node, _, results in walk(graph.nodes, declared, self.variant.sizes):
            for value, held in zip(node.outputs, results, strict=True):
                if self.peaks.get(value.name, 0) > value.dtype.largest:
                    return math.inf
                if value.name in self._truth:
                    largest = max(largest, _relative_error(_floats(held), self._truth[value.name]))
        return largest


def _result_names(graph: Graph) -> set[str]:
    return {value.name for value in graph.results().values()}


def _floats(held: Held) -> Tensor | None:
    """Of a cache, the rows that were written."""
    tensor = held.rows if isinstance(held, Cache) else held
    return tensor if tensor is not None and tensor.is_floating_point() and tensor.numel() else None


def _in_dtype(given: Mapping[str, Any], value: Value) -> Any:
    found = given[value.name]
    return found.to(torch_dtype(value.dtype)) if isinstance(found, Tensor) else found


def _relative_error(actual: Tensor | None, truth: Tensor) -> float:
    if actual is None or actual.shape != truth.shape:  # other slots were written
        return math.inf
    finite = truth.isfinite()
    error, signal = (float(x.where(finite, 0).double().norm()) for x in (actual - truth, truth))
    return math.inf if math.isnan(error) else error / signal if signal else 0.0
