"""Finds out which casts of a float32 module ask for float32, and which only follow the model's dtype.

In float32, `x.to(torch.float32)` and `x.to(weight.dtype)` are one call, which does nothing and leaves no trace. So the
export gets a mark for each, and a second run of the module in bfloat16 shows what each call asks for there.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ..translate.builder import Intent

_LIBRARY: Any = torch.library.Library("graphc", "FRAGMENT")  # type: ignore[no-untyped-call]
_LIBRARY.define("mark(Tensor x, int call) -> Tensor")
_LIBRARY.impl("mark", lambda x, call: x.clone(), "CompositeExplicitAutograd")

_CASTS = (Tensor.float, Tensor.to, Tensor.type, Tensor.type_as)
_COMPUTE_IN_DTYPE = {"softmax", "log_softmax", "softmin", "sum", "nansum", "mean", "prod", "cumsum", "cumprod", "norm"}
_COMPUTE_IN_DTYPE |= {"linalg_norm", "linalg_vector_norm"}


class _Watch(TorchFunctionMode):
    """Sees each call that names a float dtype. A call is known by its place in the code, and by its turn there."""

    def __init__(self, *, marks: bool, unmarked: Collection[Hashable] = ()) -> None:
        super().__init__()
        self._marks, self._unmarked, self._turns = marks, unmarked, Counter[Hashable]()
        self.results: dict[Hashable, torch.dtype] = {}
        self.plain_floats: set[Hashable] = set()
        """The calls of `Tensor.float`, which need no second run."""
        self._shared: list[tuple[Hashable, Tensor, int]] = []

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = (*args[1:], *kwargs.values())
        asked = [each for each in given if isinstance(each, torch.dtype)]
        is_cast = function in _CASTS and (function is not Tensor.to or asked or any(map(torch.is_tensor, given)))
        if not is_cast and not any(dtype.is_floating_point for dtype in asked):
            return function(*args, **kwargs)
        place = _place()
        self._turns[place] += 1
        call, number = (place, self._turns[place]), len(self.results)
        marks = self._marks and call not in self._unmarked
        if marks and args and function.__name__ in _COMPUTE_IN_DTYPE and _takes_mark(args[0]):
            args = (torch.ops.graphc.mark(args[0], number), *args[1:])
        result = function(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        self.results[call] = result.dtype
        self.plain_floats.update([call] * (function is Tensor.float))
        if not marks or not _takes_mark(result):
            return result
        marked = torch.ops.graphc.mark(result, number)
        if any(result is each for each in (*args, *kwargs.values())):
            self._shared += [(call, each, each._version) for each in (result, marked)]
        return marked

    def separated(self) -> set[Hashable]:
        """The calls that gave their operand back, which was then changed in place. A mark would hide that change."""
        return {call for call, tensor, version in self._shared if tensor._version != version}

    @contextlib.contextmanager
    def during(self, module: nn.Module) -> Iterator[None]:
        """Only while the module runs, since torch.export makes such calls too."""
        running: list[nn.Module] = []

        def enter(*_: Any) -> None:
            running.append(module)
            if len(running) == 1:
                self.__enter__()  # type: ignore[no-untyped-call]

        def leave(*_: Any) -> None:
            if running and running.pop() is module and not running:
                self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

        with module.register_forward_pre_hook(enter), module.register_forward_hook(leave, always_call=True):
            try:
                yield
            finally:
                if running:  # an export calls no hook after an error, and torch's stack of modes is then one too deep
                    self.__exit__(None, None, None)  # type: ignore[no-untyped-call]


def _takes_mark(tensor: Any) -> bool:
    """Not one number that torch knows while it traces, because the module may branch on that."""
    return isinstance(tensor, Tensor) and tensor.dtype == torch.float32 and getattr(tensor, "constant", None) is None


def _place() -> Hashable:
    """The instruction outside torch and this file that made the call."""
    frame = inspect.currentframe()
    while frame and (frame.f_globals is globals() or frame.f_globals.get("__name__", "").partition(".")[0] == "torch"):
        frame = frame.f_back
    return frame and (frame.f_code, frame.f_lasti)


def with_marks(module: nn.Module, args: Any, kwargs: Any, free: Any) -> tuple[ExportedProgram, list[Intent]]:
    """The exported program, and what each of its marks means."""
    trace = functools.partial(torch.export.export, module, args, kwargs, dynamic_shapes=free, strict=False)
    if any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in module.parameters()):
        return trace(), []
    watch = _Watch(marks=True)
    with watch.during(module):
        program = trace()
    if separated := watch.separated():
        watch = _Watch(marks=True, unmarked=separated)
        with watch.during(module):
            program = trace()
    in_half = _Watch(marks=False)
    if any(dtype == torch.float32 and call not in watch.plain_floats for call, dtype in watch.results.items()):
        with contextlib.suppress(Exception):  # a module need not run in bfloat16; the calls not reached stay unknown
            halved = copy.deepcopy(module, _in_bfloat16(itertools.chain(module.parameters(), module.buffers())))
            with in_half.during(halved), halved.register_forward_hook(_stop):
                inputs = copy.deepcopy((args, kwargs), _in_bfloat16(pytree.tree_leaves((args, kwargs))))
                torch.export.export(halved, *inputs, strict=False)
    found = in_half.results | dict.fromkeys(watch.plain_floats, torch.float32)
    meanings: dict[torch.dtype | None, Intent] = {torch.float32: Intent.FLOAT32, torch.bfloat16: Intent.DEFAULT}
    return program, [meanings.get(found.get(call), Intent.UNKNOWN) for call in watch.results]


def _stop(*_: Any) -> None:
    raise InterruptedError("every call has been seen, so the rest of the export is not needed")


def _in_bfloat16(tensors: Any) -> dict[int, Any]:
    """What `deepcopy` is to put in place of each tensor. No element is ever written or read."""
    memo = {}
    for tensor in filter(torch.is_tensor, tensors):
        dtype = torch.bfloat16 if tensor.dtype == torch.float32 else tensor.dtype
        empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=tensor.device)
        memo[id(tensor)] = nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
    return memo


@contextlib.contextmanager
def marks_in(program: ExportedProgram) -> Iterator[None]:
    """Marks the casts of a program that is already exported, while this lasts. It cannot tell what they ask for."""
    modules = [each for each in program.graph_module.modules() if isinstance(each, fx.GraphModule)]
    nodes, marks = [node for each in modules for node in each.graph.nodes], []
    in_place = any(getattr(getattr(node.target, "_schema", None), "is_mutable", False) for node in nodes)
    for node in () if in_place else nodes:  # a mark would hide a change from the tensor that was cast
        is_cast = getattr(node.target, "overloadpacket", None) in (torch.ops.aten.to, torch.ops.aten.type_as)
        if is_cast and _takes_mark(node.meta.get("val")):
            with node.graph.inserting_after(node):
                marks.append(mark := node.graph.call_function(torch.ops.graphc.mark.default, (node, 0)))
            mark.meta = dict(node.meta)
            for reader in list(node.users):
                if reader is not mark and reader.op != "output":
                    reader.replace_input_with(node, mark)
    try:
        for each in modules if marks else ():
            each.recompile()
        yield
    finally:
        for mark in marks:
            mark.replace_all_uses_with(mark.args[0])
            mark.graph.erase_node(mark)
        for each in modules if marks else ():
            each.recompile()
