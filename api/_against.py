"""Takes from a vendor's dump what the user would else have to give: the spec, its dtype, the ranks and the data."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ._load import as_graph, is_whole_model, origin_of, sibling
from .compiler.dims import concrete
from .compiler.errors import GraphcError, listing
from .compiler.ir import Graph, leading_to
from .compiler.signature import paged_caches
from .runtimes.files.dumps import Dump
from .runtimes.files.lazy import merged, picked
from .verifier.data.binding import given_sizes, weight_keys
from .verifier.data.dumped import serving
from .verifier.data.dumped.batch import Batch, batches_of, joined
from .verifier.data.dumped.ranks import is_tensor_parallel, of_whole_tensors
from .verifier.data.dumped.rows import packed
from .verifier.data.dumped.unnamed import find_inputs, find_state
from .verifier.report.verification import Report, Result
from .verifier.settings import Settings
from .verifier.verify import verify

_FLOATS = ("float16", "bfloat16", "float32")
_LEAST_SHARE = 0.2
"""Of a dump's float results. A run in half precision also has many in float32, inside its norms."""


def verify_dump(graph: Graph, dump: Dump, settings: Settings, rename: Sequence[tuple[str, str]]) -> Report:
    fit = fitted(graph, dump, settings)
    report = _verify_fit(fit, rename)
    if report.passed and fit.lacks_logits_of_prompt:
        prompt = fitted(graph, replace(dump, later=()), replace(settings, save_mapping=None, mapping=None))
        if not (alone := _verify_fit(prompt, rename)).passed:
            return replace(alone, notes=[*alone.notes, "This verdict is on the prompt. The decode steps passed."])
        report.notes.append("The logits were judged for the prompt and for the last decode step, and for no others.")
    return report


def _verify_fit(fit: _Fit, rename: Sequence[tuple[str, str]]) -> Report:
    graph, dump = fit.graph, fit.dump
    report = verify(graph, None, dump, fit.settings, rename)
    if report.results[0].missing_outputs and all(entry.module for entry in dump.entries.values()):
        _allow_for_outermost_module(graph, dump, report)
    if fit.passes_of_tokens:
        _name_the_pass(graph, fit.passes_of_tokens, report.results[0])
    return replace(report, drawn=graph)


def _name_the_pass(graph: Graph, passes: Sequence[int], result: Result) -> None:
    """A tensor's path is that of the prompt's file, even if only the rows from a decode step are wrong."""
    if not (bad := result.first_bad) or not bad.at:
        return
    tokens = graph.inputs["input_ids"].type.shape
    if any(value.name == bad.tensor and value.shape[:1] == tokens for value in graph.computed()):
        step = passes[bad.at[0]]
        where = f"decode step {step}, which has its own files; the path shown is the prompt's" if step else "the prompt"
        result.notes.insert(0, f"The worst element of '{bad.tensor}' is in {where}.")


def _allow_for_outermost_module(graph: Graph, dump: Dump, report: Report) -> None:
    """At the level L0 the outermost module is not recorded, and it may end with steps such as a cap on the logits.

    The dump is whole without those steps if they have no weights, and start from the result of its last call.
    """
    (result,) = report.results
    judged = {finding.tensor for finding in result.nodes}
    tail = leading_to(graph.nodes, [graph.outputs[n].name for n in result.missing_outputs], lambda v: v.name in judged)
    read = {value.name for node in tail for value in node.inputs}
    last = max(entry.call for entry in dump.entries.values())
    starts = (dump.entries.get(result.dump_paths.get(name, "")) for name in read)
    if any(entry and entry.call == last for entry in starts) and not (read & graph.weights.keys() or result.doubts):
        result.missing_outputs = []
        steps = listing(f"{node.op.name} '{node.name}'" for node in tail)
        result.notes.append(f"The last step(s) of the model are not in the dump, and were not judged: {steps}.")
    report.notes.append(
        'At the level "L0", msprobe does not record the outermost module, so its own last steps are not in the '
        'dump. The level "mix" records them.'
    )


def fitted(graph: Graph, dump: Dump, settings: Settings) -> _Fit:
    """What the user chose always stays. The dump's notes say what was taken."""
    fit = _Fit(graph, dump, settings)
    if is_whole_model(graph) and not fit.from_torch:
        fit.choose_step()
    fit.choose_dtype()
    if settings.weights is None and graph.weights:
        fit.take_weights()
    if fit.from_torch and _is_decoder(graph) and not any(name in (settings.inputs or ()) for name in graph.inputs):
        fit.take_batch()
    elif fit.settings.weights is not None or not graph.weights:
        fit.take_unnamed()
    else:  # no result can confirm an input before the weights are known, so the matching looks for both
        fit.note_passes(1)
        fit.choose_ranks([])
    if fit.dump.ranks > 1:
        fit.dump = of_whole_tensors(fit.graph, given_sizes(fit.graph, fit.settings.inputs), fit.dump)
    fit.dump = fit.dump.noting(*fit.notes)
    return fit


def _is_decoder(graph: Graph) -> bool:
    """Whether it has the inputs of a packed decoder."""
    return {"input_ids"} < graph.inputs.keys() <= {*serving.ORDER} and graph.inputs["input_ids"].type.rank == 1


class _Fit:
    def __init__(self, graph: Graph, dump: Dump, settings: Settings) -> None:
        self.graph, self.dump, self.settings = graph, dump, settings
        self.notes: list[str] = []
        self.lacks_logits_of_prompt = False
        """The graph gives the logits of each sequence's last token, and that token is from a decode step."""
        self.passes_of_tokens: list[int] = []
        """If the dump has decode steps: the step of each token, with 0 for the prompt."""
        self.from_torch = any(entry.module is not None or "." in (entry.op or "") for entry in dump.entries.values())
        self._first = dump.only(key for key, entry in dump.entries.items() if entry.rank == 0)

    def _reload(self, step: str | None = None, dtype: str | None = None, **params: Any) -> None:
        """A spec stays as it is written. A checkpoint takes the params that it has and that the user did not set."""
        if origin := origin_of(self.graph):
            known = origin.pretrained.specs["prefill"].get("params", ())
            params = {name: value for name, value in params.items() if name in known and name not in origin.params}
            self.graph = sibling(self.graph, step, params, dtype)

    def _shapes(self, role: str, kinds: Collection[str]) -> list[tuple[int, ...]]:
        dump = self._first
        return [dump.shape(key) for key, e in dump.entries.items() if e.role == role and dump.dtype(key) in kinds]

    def _cache_shape(self) -> tuple[int, ...] | None:
        """Blocks, the block size, and then what one token has."""
        return next((concrete(self.graph.state[name].type.shape, {}) for name in paged_caches(self.graph)), None)

    def choose_step(self) -> None:
        """An ATB program that is given block tables reads its KV cache, unless it attends with SelfAttention."""
        dump = self._first
        given = [dump.shape(k) for k, e in dump.entries.items() if not e.depth and dump.dtype(k) in ("int32", "int64")]
        tables = next((shape for shape in given if len(shape) == 2 and shape[:1] in given), None)
        if tables and not any("SelfAttention" in (entry.op or "") for entry in dump.entries.values()):
            tokens = Counter(shape[0] for shape in self._shapes("output", _FLOATS) if len(shape) == 2).most_common(1)
            step = "extend" if tokens and tokens[0][0] > tables[0] else "decode"
            self._reload(step)
            self.notes.append(
                f"The dump has block tables, so it was judged as the step {step}. To choose another step, use --step."
            )

    def choose_dtype(self) -> None:
        counts = Counter({dtype: len(self._shapes("output", [dtype])) for dtype in _FLOATS})
        dtype = next((dtype for dtype in _FLOATS if counts[dtype] > _LEAST_SHARE * counts.total()), None)
        if (origin := origin_of(self.graph)) and origin.dtype is None and dtype not in (None, self.graph.dtype.value):
            self._reload(dtype=dtype)
            self.notes.append(f"The dump was run in {dtype}, so the model was judged in {dtype}.")

    def take_weights(self) -> None:
        """Parameters that are not named as in the spec are left to the matching, as those of an ATB dump are."""
        dump = self._first
        keys = {f"{e.module}.{e.port}".removeprefix("."): k for k, e in dump.entries.items() if e.role == "weight"}
        if weight_keys(self.graph, keys):
            self.settings = replace(self.settings, weights=picked(dump.tensors, keys))
        else:
            unnamed = {key: replace(dump.entries[key], role="input") for key in keys.values()}
            self.dump = replace(self.dump, entries={**self.dump.entries, **unnamed})

    def take_batch(self) -> None:
        """The inputs of a decoder in PyTorch, which has a padded batch and a KV cache of its own kind."""
        if "context_lens" in self.graph.inputs:
            raise GraphcError(
                f"{self.dump} does not hold the KV cache that {self.graph.name} reads, so verify the prefill instead. "
                "Decode steps that were dumped between the same start() and stop() are judged with their prompt"
            )
        batch = joined(batches := batches_of(self.dump))
        block_size = (self._cache_shape() or (0, serving.BLOCK_SIZE))[1]
        last = {"last_logits": True} if self._has_only_last_logits(batches[0], batch) else {}
        self.lacks_logits_of_prompt = bool(last) and len(batches) > 1
        self._reload(None, None, blocks=batch.blocks(block_size), **last)
        inputs = merged(batch.inputs(self.graph, block_size), self.settings.inputs or {})
        self.settings = replace(self.settings, inputs=inputs)

        lengths = listing(str(len(tokens)) for tokens, _ in batch.sequences())
        self.notes.append(f"The token ids are from {batch.key}. The lengths of the sequences are {lengths}.")
        if any(b - a != 1 for _, positions in batch.sequences() for a, b in itertools.pairwise(positions)):
            self.notes.append("The positions in the dump do not rise by 1 for each token. graphc used them unchanged.")
        if padding := int((~batch.real).sum()):
            self.notes.append(f"The {padding} position(s) of padding were not judged.")
        if steps := len(batches) - 1:
            self.notes.append(f"The tokens of {steps} decode step(s) were judged together with those of the prompt.")
            passes = torch.cat([torch.full_like(each.ids, step) for step, each in enumerate(batches)], 1)
            self.passes_of_tokens = passes[batch.real].tolist()
        self.note_passes(len(batches))
        self.choose_ranks([batch.key])
        self.dump = packed(self.dump, [each.real for each in batches])

    def _has_only_last_logits(self, prompt: Batch, whole: Batch) -> bool:
        """`generate` computes the logits of the last column alone."""
        vocabulary = next(iter(self.graph.outputs.values())).shape[-1:]
        counts = [math.prod(shape[:-1]) for shape in self._shapes("output", _FLOATS) if shape[-1:] == vocabulary]
        rows, columns = prompt.ids.shape
        return columns > 1 and counts[-1:] == [rows] == [len(whole.sequences())] and bool(whole.real[:, -1].all())

    def take_unnamed(self) -> None:
        dump, given, decoder = self._first, self.settings.inputs or {}, _is_decoder(self.graph)
        if own := self._cache_shape():
            shapes = self._shapes("input", (*_FLOATS, "int8"))
            written = self._shapes("output", (*_FLOATS, "int8"))
            for blocks, block_size, *_ in [s for s in written + shapes if len(s) == len(own) and s[2:] == own[2:]][:1]:
                self._reload(blocks=blocks, block_size=block_size)
        graph = self.graph
        state = {} if graph.state.keys() <= given.keys() else self._state()
        known = merged(picked(dump.tensors, state), given)
        names = [name for name in serving.ORDER if name in graph.inputs] if decoder else list(graph.inputs)
        block_size = (self._cache_shape() or (0, serving.BLOCK_SIZE))[1]
        implied = partial(serving.implied, block_size) if decoder else lambda *_: None
        found = find_inputs(graph, dump, names, known, self.settings.weights, implied)
        if found:
            places = (f"{name} is {choice.key or 'implied by the others'}" for name, choice in found.items())
            self.notes.append(
                f"The inputs were taken from the dump: {'; '.join(places)}. To use other inputs, give --inputs."
            )
        inputs = merged({name: choice.tensor for name, choice in found.items()}, known)
        self.settings = replace(self.settings, inputs=inputs or None)
        self.note_passes(1)
        self.choose_ranks([choice.key for choice in found.values() if choice.key])
        if batched := [dump.shape(k) for k, tensor in found.values() if k and len(dump.shape(k)) == tensor.ndim + 1]:
            self.dump = packed(self.dump, [torch.ones(batched[0][:2], dtype=torch.bool)])

    def _state(self) -> dict[str, str]:
        """A prefill only writes its KV cache, so it can do without the cache that it started from."""
        graph = self.graph
        if (found := find_state(graph, self._first)) is not None:
            return found
        if _is_decoder(graph) and "context_lens" in graph.inputs:
            raise GraphcError(
                f"{self.dump} does not hold the {len(graph.state)} KV cache tensor(s) that {graph.name} reads. "
                "Dump every layer, give the caches with --inputs, or give the folder of the prefill's run"
            )
        shapes = {concrete(state.type.shape, {}) for state in graph.state.values()}
        if _is_decoder(graph):
            self.dump = self.dump.only(key for key in self.dump.entries if self.dump.shape(key) not in shapes)
        else:
            self.notes.append(
                "The dump does not show the state before the run, so graphc used zeros. Give the state with --inputs."
            )
        return {}

    def note_passes(self, judged: int) -> None:
        if others := len(self.dump.later) + 1 - judged:
            self.notes.append(f"The step has {others} more forward pass(es), which were not judged.")

    def choose_ranks(self, inputs: Sequence[str]) -> None:
        graph, dump = self.graph, self.dump
        if dump.ranks == 1:
            return
        if graph.ranks not in (1, dump.ranks):
            raise GraphcError(f"{dump} came from {dump.ranks} ranks, but --tensor-parallel is {graph.ranks}")
        if graph.ranks > 1 or is_tensor_parallel(dump, inputs):
            self.graph = as_graph(graph, dump.ranks)
            self.notes.append(f"The dump's {dump.ranks} ranks were judged together, as tensor parallel ranks.")
        else:
            self.dump = dump.only(key for key, entry in dump.entries.items() if entry.rank == 0)
            self.notes.append(
                f"The dump's {dump.ranks} ranks are not tensor parallel, so only the first rank was judged. "
                "Give another rank's folder to pick it."
            )
