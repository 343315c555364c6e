"""Checks an imported spec: the original model, run in its own framework, against the spec's golden."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..compiler.errors import GraphcError, listing
from ..compiler.importers.base import Original
from ..compiler.ir import Graph
from ..golden import interpreter
from ..runtimes.tensors import as_tensor
from .data.harder_variants import add_variants
from .data.variants import Data, Variant
from .header import scope_of
from .judge.tensors import EndToEnd
from .report.verification import Report, Result
from .settings import Settings


def check_original(graph: Graph, weights: Mapping[str, Any], original: Original, seed: int) -> Report:
    """End to end, on the original's own inputs if it has some, and on sampled ones at two sizes of the free dims."""
    result = Result(original.framework, "cpu", unjudged=[node.name for node in graph.nodes])
    result.scope = scope_of(graph, Settings(), None)
    labels, flat = [], {name for name, value in graph.outputs.items() if value.dtype.is_float}
    for data, variant in _variants(graph, weights, original, seed):
        labels.append(f"{'sampled' if data.sampled['inputs'] else 'example'} inputs {variant.label}".strip())
        start = {name: data.state[name] for name in graph.state if name in (original.inputs or ())}
        try:
            outputs = original.run({**variant.inputs, **start})
        except GraphcError:
            raise
        except Exception as error:  # whatever the framework raises
            result.error = f"on {labels[-1]}: {type(error).__name__}: {str(error).strip()[:600]}"
            break
        result.missing_outputs = [name for name in graph.outputs if name not in outputs]
        flat &= {name for name in flat if name in outputs and not as_tensor(outputs[name], name).any()}
        result.end_to_end += EndToEnd(data, variant, lambda: None).judge(outputs, None)
    if flat and result.error is None:
        result.notes.append(
            f"These outputs were all zeros in every run, so the check shows little: {listing(sorted(flat))}."
        )
    return Report(graph.name, graph.dtype.value, "; ".join(labels), Settings().criterion, results=[result])


def after_prompts(graph: Graph, weights: Mapping[str, Any], original: Original) -> Original:
    """The original, with the state among its inputs that the golden of the main spec leaves after its prompts."""
    if original.prompts is None:
        return original
    data = Data(graph, weights, original.prompts, 0, random_state=False)
    (variant,), last = data.variants, {value.name: name for name, value in graph.updates.items()}
    results = interpreter.run(graph, ChainMap(dict(variant.inputs), data.weights, data.state), variant.sizes)  # type: ignore[arg-type]
    state = {last[value.name]: interpreter.dense(held, value.dtype) for value, held in results if value.name in last}
    return replace(original, inputs={**(original.inputs or {}), **state})


def _variants(
    graph: Graph, weights: Mapping[str, Any], original: Original, seed: int
) -> Iterator[tuple[Data, Variant]]:
    if original.inputs:
        data = Data(graph, weights, original.inputs, seed, random_state=False)
        yield data, data.variants[0]
    if original.takes_samples:
        data = Data(graph, weights, None, seed, random_state=False)
        add_variants(data, ())
        # Afresh, since a variant may hold a negative index, which a framework's embedding refuses.
        yield from (
            (data, data.variant(data.sampler.inputs(variant.sizes))) for variant in data.variants if variant.end_to_end
        )
