"""Makes attention, experts and recurrent layers arrive in a trace as single nodes, and translates those nodes."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from .... import ops
from ....errors import UnsupportedError
from ....ir import Value
from ...recognise.indices import uniform
from ...torch.table import Call, only
from ...translate.steps import Converters
from .across import Attend, Convolve, DeltaRule

NAME = "graphc"
"""What the library's registries call our functions."""
CONVERTERS = Converters()
_LIBRARY: Any = torch.library.Library("graphc", "FRAGMENT")  # type: ignore[no-untyped-call]
_NO_BEARING = {"position_ids", "cache_position", "use_cache", "output_attentions", "output_router_logits"}
_NO_BEARING |= {"output_hidden_states", "return_dict", "logits_to_keep"}
"""Arguments that the library hands on to an attention function, which has no use for them."""
_FAR = 1 << 20


def traced_as(schema: str, result: Callable[..., Tensor]) -> Callable[[Callable[..., Value]], Callable[..., Tensor]]:
    """Defines an op of torch that has only a shape. The decorated function translates it, and the op takes its name."""

    def define(converter: Callable[..., Value]) -> Callable[..., Tensor]:
        name = _LIBRARY.define(f"{schema} -> Tensor")
        torch.library.register_fake(f"graphc::{name}", result, lib=_LIBRARY)
        CONVERTERS[f"graphc.{name}"] = converter
        op: Callable[..., Tensor] = getattr(torch.ops.graphc, name)
        return op

    return define


def _like(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@traced_as("boundary(Tensor x, int layer)", _like)
def boundary(c: Call, x: Value, layer: int) -> Value:
    """Cuts the graph before a layer. What comes in is the output `into LAYER`, and goes on as the input `LAYER`."""
    c.g.output(f"into {layer}", x)
    return c.g.input(str(layer), x.dtype, x.shape)


@traced_as(
    "attend(Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? padding, float? scale, int? window, float? softcap)",
    lambda q, k, v, *_: q.new_empty(*q.shape[:2], v.shape[2]),
)
def _attend(c: Call, q: Value, k: Value, v: Value, sinks: Value | None, padding: Value | None, *settings: Any) -> Value:
    only(padding is None or uniform(c.g, padding) == 1, "a padding mask that the model makes itself")
    only(q.shape[0] == k.shape[0], "attention over more keys than tokens")
    scale, window, softcap = settings
    return c.g(Attend(scale=scale, window=window, softcap=softcap), q, k, v, *filter(None, [sinks]))


@traced_as(
    "expert_linear(Tensor x, Tensor weight, Tensor ids, Tensor? bias, bool transposed)",
    lambda x, weight, ids, _, transposed: x.new_empty(*ids.shape, weight.shape[2 if transposed else 1]),
)
def _expert_linear(c: Call, x: Value, weight: Value, ids: Value, bias: Value | None, transposed: bool) -> Value:
    weight = c.g.transposed_weight(weight) if transposed else weight
    return c.g(ops.ExpertLinear(), x, weight, ids, *filter(None, [bias]))


@traced_as("expert_sum(Tensor y, Tensor weights)", lambda y, _: y.new_empty(y.shape[0], y.shape[2]))
def _expert_sum(c: Call, y: Value, weights: Value) -> Value:
    return c.g(ops.ExpertSum(), y, weights)


@traced_as("convolve(Tensor x, Tensor weight)", _like)
def _convolve(c: Call, x: Value, weight: Value) -> Value:
    return c.g(Convolve(), x, weight)


@traced_as(
    "delta_rule(Tensor q, Tensor k, Tensor v, Tensor log_decay, Tensor beta, bool normalize)",
    lambda q, k, v, *_: _like(v),
)
def _delta_rule(c: Call, q: Value, k: Value, v: Value, log_decay: Value, beta: Value, normalize: bool) -> Value:
    return c.g(DeltaRule(normalize=normalize), *map(c.g.widen, (q, k, v, log_decay, beta)))


@dataclass(frozen=True)
class _Mask:
    """What the model hands to its attention in place of a tensor."""

    is_causal: bool
    window: int | None
    padding: Tensor | None

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(
            "it computes attention or the mask in its own code, without the attention interface of transformers"
        )

    __getitem__ = __add__ = __radd__ = __invert__ = to = size = dim = bool = _refuse
    shape = ndim = dtype = property(_refuse)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        cls(False, None, None)._refuse()


@contextlib.contextmanager
def outside_the_trace() -> Iterator[None]:
    """Tensors have values here."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def _mask(*, mask_function: Any, attention_mask: Any = None, local_size: int | None = None, **_: Any) -> _Mask:
    """Asks the model's rule which keys some queries see, around the window's edge and far past it."""
    with outside_the_trace():
        reach = local_size or _FAR // 4
        near = torch.arange(-3, 4)
        places = torch.cat([near + 3, *(near + max(reach * count, 3) for count in (1, 2, 3)), near + _FAR])
        queries, keys, first = places[:, None], places[None], torch.zeros((), dtype=torch.int64)
        wanted = (keys <= queries) & (queries - keys < (local_size or 2 * _FAR))
        seen = mask_function(first, first, queries, keys)
        is_causal = type(seen) is Tensor and bool((seen == wanted).all())  # a rule that reads the inputs gives a fake
        return _Mask(is_causal, local_size, attention_mask)


def _attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **given: Any) -> Any:
    window, is_causal = given.pop("sliding_window", None), given.pop("is_causal", None)
    if attention_mask is None:
        attention_mask = _Mask(getattr(module, "is_causal", True) if is_causal is None else is_causal, window, None)
    if not isinstance(attention_mask, _Mask):
        raise UnsupportedError("it builds its own attention mask or attention bias")
    if not attention_mask.is_causal:
        raise UnsupportedError("its attention is not causal, is chunked, or has a mask other than a sliding window")
    scale, softcap, sinks = (given.pop(key, None) for key in ("scaling", "softcap", "s_aux"))
    used = [key for key, each in given.items() if isinstance(each, Tensor) or each]
    if unknown := [key for key in used if key not in _NO_BEARING]:
        raise UnsupportedError(f"its attention takes the argument '{unknown[0]}', which is not implemented")
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return _attend(q, k, v, sinks, attention_mask.padding, scale, attention_mask.window, softcap)[None], None


def _experts(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    if module.has_post_expert_norm:
        raise UnsupportedError("each of its experts ends in a norm")

    def project(x: Tensor, name: str) -> Tensor:
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        return _expert_linear(x, getattr(module, name), ids, bias, module.is_transposed)

    up = project(x, "gate_up_proj" if module.has_gate else "up_proj")
    rows = (module._apply_gate if module.has_gate else module.act_fn)(up.flatten(0, 1))
    return _expert_sum(project(rows.unflatten(0, ids.shape), "down_proj"), weights.to(x.dtype))


def _causal_conv(
    x: Tensor, weight: Tensor, bias: Any = None, activation: Any = None, dilation: int = 1, **_: Any
) -> Any:
    from transformers.activations import ACT2FN

    if dilation != 1:
        raise UnsupportedError("its causal convolution has a dilation")
    y = _convolve(x.squeeze(0).T, weight)
    y = y if bias is None else y + bias
    return (y if activation is None else ACT2FN[activation](y)).T[None]


def _chunked_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **given: Any) -> tuple[Tensor, None]:
    rows = (x.squeeze(0) for x in (q, k, v, g, beta))
    return _delta_rule(*rows, bool(given.get("use_qk_l2norm_in_kernel")))[None].to(q.dtype), None


_FUNCTIONS = {"causal_conv1d_fn": _causal_conv, "torch_chunk_gated_delta_rule": _chunked_delta_rule}
"""The library has no registry for these. Each model's file has its own copy."""


@functools.cache
def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask)
    ALL_EXPERTS_FUNCTIONS.register(NAME, _experts)


@contextlib.contextmanager
def replacing_functions(model: nn.Module) -> Iterator[None]:
    """While this lasts, the model's recurrent layers are single nodes, and its tokens are one sequence."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("transformers.masking_utils.find_packed_sequence_indices", lambda _: None))
        for code in {sys.modules[type(module).__module__] for module in model.modules()}:
            for name in _FUNCTIONS.keys() & vars(code).keys():
                stack.enter_context(mock.patch.object(code, name, _FUNCTIONS[name]))
        yield
