"""Records the named tensors of a hand-written ATB program in a tensor file."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from . import atb_sim
from .files.lazy import Lazy
from .files.tensor_files import BEFORE, check_writable, write_tensors


@contextlib.contextmanager
def recorded(path: Path) -> Iterator[list[str]]:
    """Writes the file when the block ends, if a graph ran, and then fills the list with its names.

    A name that is written again has `#2`, `#3` and so on for the later values. An output or an overwritten input has
    its last value under its own name, and what the graph was given is then `NAME[before]`.
    """
    check_writable(path)
    names: list[str] = []
    with tempfile.TemporaryDirectory(prefix="graphc-") as folder:
        kept: dict[str, _Kept] = {}
        writes: Counter[str] = Counter()
        numbers = itertools.count()

        def keep(name: str, tensor: Tensor, moment: str) -> None:
            if moment == "written":
                writes[name] += 1
                name += f"#{writes[name]}" if writes[name] > 1 else ""
            elif moment == "result" and name in kept:
                kept[name + ("#1" if writes[name] else BEFORE)] = kept.pop(name)
                kept.pop(f"{name}#{writes[name]}", None)  # the last write is the result itself
            kept[name] = _Kept(Path(folder, f"{next(numbers)}.safetensors"), tensor.dtype, tensor.shape)
            save_file({"tensor": atb_sim.as_host(tensor).contiguous()}, kept[name].file)

        with atb_sim.recording(keep):
            yield names
        if kept:
            layout = {name: (entry.dtype, entry.shape) for name, entry in kept.items()}
            write_tensors(path, Lazy({name: entry.load for name, entry in kept.items()}), layout, simulated=True)
            names += kept


class _Kept(NamedTuple):
    file: Path
    dtype: torch.dtype
    shape: torch.Size

    def load(self) -> Tensor:
        return load_file(self.file)["tensor"]
