"""Any decoder of the transformers library, as prefill, extend and decode specs. It is traced with no weight in memory.

model -> one layer of each kind -> a row for each token -> ropes, routers, fused projections -> three specs
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ....dtypes import F32
from ....errors import UnsupportedError
from ....ir import Value
from ...base import Quantization
from ...recognise import recognised
from ...to_spec.constants import spelled_out
from ...to_spec.precision import with_wide_tensors
from ...translate.casts import follow_casts
from ..keys import Shapes
from ..keys import places as find_places
from . import empty
from .latent import with_latent_caches
from .patterns import PATTERNS
from .quantized import Schemes, with_quantized_ops
from .rope import with_ropes
from .routing import with_routes
from .rows import in_rows
from .steps import DECODE, EXTEND, PREFILL
from .tracing import trace
from .weights import described, with_fused_projections
from .writing import Writer


@dataclass(frozen=True)
class Decoder:
    specs: Mapping[str, dict[str, Any]]
    """By step: prefill, extend and decode."""
    limit: empty.Limit | None
    vocabulary: int
    copies: set[tuple[str, str]]
    """Pairs of keys that the checkpoint has for one tied tensor."""
    code: str
    """The library's source of the model and its configuration."""
    added_biases: bool
    """Some linears have a bias that the library's model lacks."""


def decoder(config: Any, shapes: Shapes | None, quantization: Quantization | None, name: str, dtype: str) -> Decoder:
    """`config` is the library's. `shapes` are those of the checkpoint's tensors as floats, if there is one."""
    model = empty.empty_model(config)
    added_biases = bool(quantization and shapes) and empty.add_biases(model, shapes or {})
    places, limit = find_places(model, shapes), empty.freeze_ropes(model)
    shard_axes, float32 = empty.shard_axes(model), empty.kept_in_float32(model)
    try:
        schemes = Schemes(quantization, places, {key: len(x) for key, x in model.state_dict().items() if x.ndim})
        traced, places = trace(model, schemes.of_layer), places | schemes.places(places)
        follow_casts(traced.builder)
        g = in_rows(recognised(traced.builder, PATTERNS), limit.positions if limit else None)
        g.wide_outputs = set()
        g = with_routes(with_ropes(recognised(g, PATTERNS)))
        weights = described(g, shard_axes)
        g, specs = with_fused_projections(recognised(g), weights, places, schemes.of_input), {}
        learned = {name for name in g.weights if float32.isdisjoint(weights[name].members)}

        def is_float(weight: Value) -> bool:
            return weight.name in weights and weights[weight.name].members[0] not in schemes.linears

        for step in (PREFILL, EXTEND, DECODE):
            own = recognised(with_latent_caches(g, is_float, reads_cache=step.reads_cache))
            own = with_wide_tensors(spelled_out(own, F32, may_store=False), F32, learned)
            own = with_quantized_ops(own, schemes, weights, places)
            specs[step.name] = Writer(own, traced, step, weights, places).spec(name, dtype)
    except UnsupportedError as error:
        raise UnsupportedError(f"a spec cannot express this {config.model_type} model: {error.message}") from None
    copies = {(place.keys[0], copy) for place in places.values() for copy in place.copies}
    files = {inspect.getmodule(kind) for each in (model, model.config, config) for kind in type(each).__mro__}
    code = "".join(inspect.getsource(file) for file in files if file and file.__name__.startswith("transformers."))
    return Decoder(specs, limit, len(model.get_input_embeddings().weight), copies, code, added_biases)
