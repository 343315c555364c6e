"""Records the calls of a torch module and of its parts, in the layout that `pytorch.py` reads."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ....compiler.atomic import write_text, writing
from ....compiler.errors import GraphcError
from .pytorch import DATA, DEEPEST, INDEX, NESTING

_FILE_NAME = re.compile(r"[A-Za-z0-9_.-]{1,200}")


@contextlib.contextmanager
def recorded_modules(root: Module, folder: Path, *, weights: bool) -> Iterator[None]:
    """The calls that ended are kept even if the block fails, since a crash is a common reason to record."""
    in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = f"rank{torch.distributed.get_rank() if in_group else 0}"
    place = next(p for step in itertools.count() if not os.path.lexists(p := folder / f"step{step}" / rank))
    recorder = _Recorder(place / DATA, weights)
    with contextlib.ExitStack() as stack:
        stack.callback(recorder.finish)
        for path, module in root.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                stack.enter_context(module.register_forward_pre_hook(partial(recorder.enter, path), with_kwargs=True))
                stack.enter_context(module.register_forward_hook(recorder.leave, always_call=True))
        yield
    if not recorder.ended:
        raise GraphcError(f"nothing was recorded: call the {type(root).__name__} inside the with block, as module(x)")


class _Recorder:
    def __init__(self, folder: Path, weights: bool) -> None:
        self._folder, self._weights = folder, weights
        self._counts, self._files = Counter[str](), itertools.count()
        self._open: list[tuple[str, dict[str, Any]]] = []
        self._parents: dict[str, str | None] = {}
        self.ended: dict[str, Mapping[str, Any]] = {}

    def enter(self, path: str, module: Module, arguments: tuple[Any, ...], named: Mapping[str, Any]) -> None:
        """The arguments are saved now, because the module may overwrite them."""
        stem = ".".join(filter(None, ("Module", path, type(module).__name__, "forward")))
        name, is_first = f"{stem}.{self._counts[stem]}", not self._counts[stem]
        self._counts[stem] += 1
        self._parents[name] = self._open[-1][0] if self._open else None
        self._open.append((name, record := {}))
        declared = inspect.signature(module.forward).parameters.values()
        ports = [p.name for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        record["input_args"] = self._saved(f"{name}.input", arguments[len(ports) :])
        record["input_kwargs"] = self._saved(f"{name}.kwargs", {**dict(zip(ports, arguments, strict=False)), **named})
        if self._weights and is_first:
            own = {**dict(module.named_parameters(recurse=False)), **dict(module.named_buffers(recurse=False))}
            record["parameters"] = self._saved(f"{name}.parameters", own)

    def leave(self, module: Module, arguments: tuple[Any, ...], result: object) -> None:
        name, record = self._open.pop()
        record["output"] = self._saved(f"{name}.output", result if isinstance(result, tuple) else [result])
        self.ended[name] = record

    def _saved(self, name: str, held: object, depth: int = 0) -> object:
        """The record of an argument: its lists and dicts, with a file for each tensor."""
        if isinstance(held, Tensor) and held.layout is torch.strided and not held.is_meta:
            file = f"{name if _FILE_NAME.fullmatch(name) else next(self._files)}.pt"
            copy = held.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            with writing(self._folder / file):
                self._folder.mkdir(parents=True, exist_ok=True)
                with (self._folder / file).open("wb") as stream:
                    torch.save(copy, stream)
            return {"type": "torch.Tensor", "dtype": str(held.dtype), "shape": list(held.shape), "data_name": file}
        if isinstance(held, Mapping) and depth < DEEPEST:
            return {str(key): self._saved(f"{name}.{key}", item, depth + 1) for key, item in held.items()}
        if isinstance(held, list | tuple) and depth < DEEPEST:
            return [self._saved(f"{name}.{place}", item, depth + 1) for place, item in enumerate(held)]
        return None

    def finish(self) -> None:
        if self.ended:
            index = {"task": "tensor", "level": "L0", "framework": "pytorch", "data": self.ended}
            write_text(self._folder.with_name(NESTING), json.dumps(self._parents, indent=1))
            write_text(self._folder.with_name(INDEX), json.dumps(index, indent=1))
