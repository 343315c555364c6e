"""`graphc.load`, and what a graph remembers of the checkpoint that it was loaded from."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ._pretrained import STEPS, Pretrained, is_checkpoint
from .compiler.errors import GraphcError, suggest
from .compiler.ir import Graph
from .compiler.parallel import on_ranks
from .compiler.precision import Precision, with_precision
from .compiler.spec import loader
from .compiler.spec.loader import SpecLike

_Source = TypeVar("_Source")


@dataclass(frozen=True)
class Origin:
    pretrained: Pretrained
    params: Mapping[str, Any]
    dtype: object
    step: str | None
    """None if the graph, which is then the prefill, stands for the whole model."""

    def load(self, step: str) -> Graph:
        """A param or a dim that only the other specs have is passed over."""
        specs = self.pretrained.specs
        names = {word: {*spec.get("params", ()), *spec.get("dims", ())} for word, spec in specs.items()}
        elsewhere = set().union(*names.values()) - names[step]
        params = {name: value for name, value in self.params.items() if name not in elsewhere}
        return loader.load_hidden(specs[step], self.pretrained.title, params, self.dtype)


_origins: weakref.WeakKeyDictionary[Graph, Origin] = weakref.WeakKeyDictionary()


def load(
    spec: SpecLike,
    params: Mapping[str, Any] | None = None,
    dtype: object = None,
    precision: Precision | None = None,
    *,
    step: str | None = None,
) -> Graph:
    """Read and check a spec: a path, the name of a shipped spec, or a dict.

    `params` overrides params and the sample sizes of dims. `dtype` replaces the spec's default dtype.
    `precision` runs some nodes in another dtype, as in `{"layers.*.mlp_out": "bfloat16"}`.

    A checkpoint folder or `hf:OWNER/MODEL` is imported. Its graph brings the weights along, and stands for the whole
    model wherever the checkpoint does. `step` picks one spec of it alone: `prefill`, `extend` or `decode`.
    """
    return load_spec(spec, params, dtype, precision, step)


def load_spec(
    spec: SpecLike,
    params: Mapping[str, Any] | None = None,
    dtype: object = None,
    precision: Precision | None = None,
    step: str | None = None,
    *,
    with_weights: bool = True,
) -> Graph:
    """Without `with_weights`, those of a model on the Hub are not fetched."""
    if not is_checkpoint(spec) or isinstance(spec, Mapping):
        if step is not None:
            raise GraphcError("--step picks one of the three specs of a checkpoint, but this model is a single spec")
        return loader.load(spec, params, dtype, precision)
    if step not in (None, *STEPS):
        hint = ". To choose a step of a dump, give its folder, as in --against DUMP/step1" * str(step)[-1:].isdigit()
        raise GraphcError(f"unknown step '{step}'" + suggest(step, STEPS, list_up_to=len(STEPS)) + hint)
    if not isinstance(params or {}, Mapping):
        raise GraphcError(f'params map names to values, as in {{"blocks": 8}}, and this is a {type(params).__name__}')
    origin = Origin(Pretrained(spec, with_weights=with_weights), dict(params or {}), dtype, step)
    graph = with_precision(origin.load(step or "prefill"), precision)
    _origins[graph] = origin
    return graph


def as_graph(
    graph: Graph | SpecLike, ranks: int | None = None, precision: Precision | None = None, *, with_weights: bool = True
) -> Graph:
    if not isinstance(graph, Graph):
        graph, precision = load_spec(graph, precision=precision, with_weights=with_weights), None
    result = with_precision(graph, precision)
    result = result if ranks is None else on_ranks(result, ranks)
    if origin := origin_of(graph):
        _origins[result] = origin
    return result


def origin_of(graph: Graph) -> Origin | None:
    return _origins.get(graph)


def is_whole_model(graph: Graph) -> bool:
    origin = origin_of(graph)
    return origin is not None and origin.step is None


def weights_for(graph: Graph, given: _Source | None) -> _Source | Mapping[str, Any] | None:
    """Those that were given, else those of the graph's checkpoint."""
    origin = origin_of(graph)
    return origin.pretrained.weights if given is None and origin else given


def sibling(
    graph: Graph, step: str | None = None, params: Mapping[str, Any] | None = None, dtype: object = None
) -> Graph:
    """A spec of the same checkpoint, with the same choices but for these."""
    origin = _origins[graph]
    step = step or origin.step or "prefill"
    origin = replace(origin, params={**origin.params, **(params or {})}, dtype=dtype or origin.dtype, step=step)
    loaded = origin.load(step)
    precision = [f"{pattern}={chosen}" for pattern, chosen in graph.precision]
    _origins[loaded] = origin
    return as_graph(loaded, graph.ranks, precision)


def specs_of(graph: Graph) -> dict[str, Graph]:
    """Each spec of the whole model, by its step."""
    return {step: graph if step == "prefill" else sibling(graph, step) for step in _origins[graph].pretrained.specs}
