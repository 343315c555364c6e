"""Traces one layer of each kind. A dry run of the whole model shows which layers do the same."""

from __future__ import annotations

import functools
import itertools
import traceback
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ....errors import GraphcError, UnsupportedError
from ...base import InputForm, Request
from ...torch.exporting import exported, quietly
from ...torch.modules import blamed
from ...torch.program import built
from ...translate.builder import GraphBuilder
from . import hooks
from .empty import give_placeholders, layer_stack

TOKENS = "tokens"
_SAMPLE_TOKENS = 48
_WRAPPED = "decoder."


@dataclass(frozen=True)
class Trace:
    builder: GraphBuilder
    """Cut before each layer and after the last, as `hooks.boundary` says. Only the first layer of a kind has nodes."""
    stack: str
    """The path of the list of layers."""
    kinds: Sequence[Sequence[int]]
    """The layers of each kind."""

    @property
    def depth(self) -> int:
        return sum(map(len, self.kinds))


class Decoder(nn.Module):
    def __init__(self, decoder: nn.Module) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, input_ids: Tensor, position_ids: Tensor) -> Any:
        """The model counts the positions itself, as not every one starts at 0. `in_rows` puts ours in their place."""
        return self.decoder(input_ids=input_ids[None], use_cache=False).logits


def trace(model: nn.Module, form: Callable[[str], Hashable]) -> Trace:
    """The layers of a kind also have the same `form`, by their paths. The model is changed, and cannot run again."""
    give_placeholders(model)
    (stack, layers), whole = layer_stack(model), Decoder(model)
    examples = {name: torch.arange(_SAMPLE_TOKENS) for name in ("input_ids", "position_ids")}
    survey = _Survey(model, stack)
    layers[0].register_forward_pre_hook(_enter_first, with_kwargs=True)
    for index, layer in enumerate(layers):
        layer.register_forward_hook(functools.partial(_leave, index + 1, survey.results))
    with hooks.replacing_functions(model):
        with blamed("it cannot be traced"), quietly(), FakeTensorMode(allow_non_fake_inputs=True) as fake:
            inputs = {name: fake.from_tensor(each) for name, each in examples.items()}
            with torch.no_grad(), survey:
                whole(**inputs)
        kinds = survey.kinds([form(f"{stack}.{index}") for index in range(len(layers))])
        for index in itertools.chain(*(kind[1:] for kind in kinds)):
            layers[index].forward = functools.partial(_skipped, survey.results[index + 1])
        try:
            traced = exported(whole, Request(examples, {name: InputForm((TOKENS,)) for name in examples}))
        except GraphcError as error:
            if "specialized it" in error.message:
                raise UnsupportedError(
                    "its code depends on the number of tokens, for example through a loop over the tokens"
                ) from None
            raise
    tensors = model.state_dict(keep_vars=True)
    saved, first = {_WRAPPED + key for key in tensors}, {id(tensor): key for key, tensor in reversed(tensors.items())}
    builder = built(replace(traced, name=type(model).__name__, outputs=["logits"]), hooks.CONVERTERS, saved)
    builder.nodes = [replace(node, name=_unwrapped(node.name)) for node in builder.nodes]
    builder.labels = {name: _unwrapped(label) for name, label in builder.labels.items()}
    builder.labels |= {name: first[id(tensors[builder.labels[name]])] for name in builder.weights}  # of tied ones
    return Trace(builder, stack, kinds)


def _unwrapped(path: str) -> str:
    return f"{path}.".removeprefix(_WRAPPED).removesuffix(".")


def _enter_first(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if args:
        return (hooks.boundary(args[0], 0), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": hooks.boundary(kwargs["hidden_states"], 0)}


def _leave(following: int, results: dict[int, int], _: nn.Module, __: Any, result: Any) -> Any:
    if isinstance(result, Tensor):
        results[following] = 0
        return hooks.boundary(result, following)
    results[following] = len(result)
    return hooks.boundary(result[0], following), *result[1:]


def _skipped(results: int, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
    return (hidden_states, *[None] * (results - 1)) if results else hidden_states


class _Survey(TorchFunctionMode):
    """Writes down each call of torch, in words that are the same for two layers if they compute the same."""

    def __init__(self, model: nn.Module, stack: str) -> None:
        super().__init__()
        self.results: dict[int, int] = {}
        """How many results each layer has, or 0 for a bare tensor. The key is the number of the next layer."""
        self._stack = stack
        self._weights = {id(tensor): key for key, tensor in reversed(model.state_dict(keep_vars=True).items())}
        self._calls: list[list[Hashable]] = [[]]
        """Those before the first layer, those of each layer, and those after the last."""
        self._made: dict[int, tuple[int, int, int, Tensor]] = {}
        """For each result: its part of `_calls`, its call there, its place among the results, and itself."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        try:
            result = function(*args, **kwargs or {})
        except DataDependentOutputException:
            library = str(Path(torch.__file__).parent)
            caller = [each for each in traceback.extract_stack()[:-1] if not each.filename.startswith(library)][-1]
            line = f"{Path(caller.filename).name}:{caller.lineno}"
            raise UnsupportedError(f"its control flow depends on the values in a tensor, at {line}") from None
        tensors = [each for each in pytree.tree_leaves(result) if isinstance(each, Tensor)]
        if not tensors and function is not Tensor.__setitem__:
            return result
        leaves, layout = pytree.tree_flatten((args, kwargs))
        if function is hooks.boundary:
            if args[1] != len(self._calls) - 1:
                raise UnsupportedError("it does not run its layers once each, in order")
            self._calls[-1].append(self._word(args[0]))
            self._calls.append([])
        else:
            self._calls[-1].append((function, str(layout), *map(self._word, leaves)))
        for place, tensor in enumerate(tensors):
            if all(tensor is not each for each in leaves):
                self._made[id(tensor)] = len(self._calls) - 1, len(self._calls[-1]), place, tensor
        return result

    def _word(self, argument: Any) -> Hashable:
        if not isinstance(argument, Tensor):
            return repr(argument)
        part, form = len(self._calls) - 1, (argument.shape, argument.dtype)
        if key := self._weights.get(id(argument)):
            return key.replace(f"{self._stack}.{part - 1}.", "", 1), form
        if id(argument) not in self._made:
            return id(argument) if isinstance(argument, FakeTensor) else _content(argument), form
        made_in, call, place, _ = self._made[id(argument)]
        if made_in not in (0, part):
            raise UnsupportedError(f"layer {made_in - 1} passes on another tensor besides its result")
        return made_in == part, call, place, form

    def kinds(self, forms: Sequence[Hashable]) -> list[list[int]]:
        if len(self._calls) != (depth := len(forms)) + 2:
            raise UnsupportedError(f"it runs {max(len(self._calls) - 2, 0)} of the {depth} layers in {self._stack}")
        found: dict[Hashable, list[int]] = {}
        for index, calls in enumerate(self._calls[1:-1]):
            found.setdefault((forms[index], *calls), []).append(index)
        return list(found.values())


def _content(tensor: Tensor) -> bytes:
    with hooks.outside_the_trace():
        return tensor.detach().contiguous().flatten().view(torch.uint8).numpy().tobytes()
