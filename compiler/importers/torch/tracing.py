"""Runs a module so that torch.export sees all that it does, and so that the check runs what was exported."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.fx.experimental import symbolic_shapes
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ...errors import UnsupportedError

_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]


class Replacements:
    """What `forward` puts into a list or a dict that it was passed, as in `cache["keys"] = keys`.

    torch.export does not see that, so while this watches, the module returns those entries after its own results.
    """

    def __init__(self, entries: Callable[[tuple[Any, ...], dict[str, Any]], dict[str, Any]]) -> None:
        """`entries` gives the leaves of the arguments, by name."""
        self._entries = entries
        self.names: list[str] = []
        self.own_results: pytree.TreeSpec | None = None

    @contextlib.contextmanager
    def watching(self, module: nn.Module) -> Iterator[None]:
        calls: list[tuple[Any, dict[str, Any]]] = []

        def before(_: nn.Module, *arguments: Any) -> None:
            calls.append((arguments, self._entries(*arguments)))

        def after(_: nn.Module, __: Any, result: Any) -> Any:
            arguments, old = calls.pop()
            if calls:  # the module called itself
                return None
            new = self._entries(*arguments)
            if self.own_results is None:
                self.own_results = pytree.tree_structure(result)
                self.names = [name for name, entry in new.items() if entry is not old.get(name)]
            return (result, [new[name] for name in self.names]) if self.names else None

        with (
            module.register_forward_pre_hook(before, prepend=True, with_kwargs=True),
            module.register_forward_hook(after),
        ):
            yield


class _Traceable(TorchFunctionMode):
    """Rewrites what torch.export would lose or refuse into what means the same."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function == _GET_DATA:  # a write through `.data` would not reach the tensor
            return args[0].detach()
        if function == _SET_DATA and _is_same_view(*args):
            return None  # the end of `x.data += y`, whose write has been seen
        if function == _SET_DATA:
            raise UnsupportedError("an assignment to a tensor's .data is not imported; write tensor.copy_(values)")
        if function is Tensor.__setitem__:
            args = (*_selected(args[0], args[1]), args[2])
        narrows = function in (Tensor.narrow, torch.narrow) and len(args) == 4
        if narrows and _is_computed(start := _number(args[2])):
            return torch.ops.aten.slice(args[0], args[1], start, start + args[3])
        return function(*args, **kwargs or {})


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    shares_memory: bool = torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]
    return shares_memory and (a.shape, a.stride()) == (b.shape, b.stride())


def _number(given: Any) -> Any:
    is_number = isinstance(given, Tensor) and not given.ndim and given.dtype in (torch.int32, torch.int64)
    return given.item() if is_number else given


def _is_computed(number: Any) -> bool:
    return isinstance(number, torch.SymInt) and bool(symbolic_shapes.free_unbacked_symbols(number))


def _selected(x: Tensor, index: Any) -> tuple[Tensor, Any]:
    """The same place to write to, with each position that a tensor gives in a form that can be traced."""
    if isinstance(index, list):
        return x, index
    entries = [_number(entry) for entry in (index if isinstance(index, tuple) else (index,))]
    kept: list[Any] = []
    for at, entry in enumerate(entries):
        if isinstance(entry, slice):
            bounds = (entry.start, entry.stop, entry.step)
            kept.append(slice(*(bound.item() if isinstance(bound, Tensor) else bound for bound in bounds)))
        elif not _is_computed(entry):
            kept.append(entry)
        elif any(each is ... for each in kept):
            x = x.select(-sum(map(_axes_taken, entries[at:])), entry)
        else:
            x = x.select(sum(map(_axes_taken, kept)), entry)
    return x, tuple(kept)


def _axes_taken(entry: Any) -> int:
    if isinstance(entry, Tensor) and entry.dtype in (torch.bool, torch.uint8):
        return entry.ndim
    return int(entry is not None and not isinstance(entry, bool))


@contextlib.contextmanager
def for_export() -> Iterator[None]:
    """torch's transformer layers look at a mask's values to choose a causal kernel. The mask alone gives the same."""
    told = mock.patch("torch.nn.modules.transformer._detect_is_causal_mask", lambda _, said=None, __=None: bool(said))
    with told, _Traceable():
        yield


@contextlib.contextmanager
def as_exported() -> Iterator[None]:
    """Without the fast path of torch's transformer layers, which zeroes the padded places and is never exported.

    Of several writes to one place the last one stays, however many threads there are.
    """
    with contextlib.ExitStack() as stack, torch.no_grad():
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        strict = torch.are_deterministic_algorithms_enabled()
        warns = torch.is_deterministic_algorithms_warn_only_enabled()
        stack.callback(torch.use_deterministic_algorithms, strict, warn_only=warns)
        torch.use_deterministic_algorithms(True, warn_only=True)
        yield


@contextlib.contextmanager
def padded_encoders(module: nn.Module, notes: list[str]) -> Iterator[None]:
    """Adds a note if an encoder that has that fast path is given a padding mask."""
    note = (
        "At padded positions, the spec gives what nn.TransformerEncoder gives with gradients enabled. "
        "Under no_grad, torch may put zeros there."
    )

    def look(_: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if kwargs.get("src_key_padding_mask", (*args, None, None, None)[2]) is not None and note not in notes:
            notes.append(note)

    with contextlib.ExitStack() as stack:
        for each in module.modules():
            if isinstance(each, nn.TransformerEncoder) and getattr(each, "use_nested_tensor", False):
                stack.enter_context(each.register_forward_pre_hook(look, with_kwargs=True))
        yield
