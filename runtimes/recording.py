"""Records the tensors of an ATB program: by name in a tensor file, or in a folder as msprobe does."""

from __future__ import annotations

import contextlib
import itertools
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from ..compiler.atomic import writing
from . import atb_sim
from .files.dumps.atb_file import write_simulated
from .files.lazy import Lazy
from .files.safetensors_format import Reader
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
        kept: dict[str, Callable[[], Tensor]] = {}
        writes: Counter[str] = Counter()
        numbers = itertools.count()

        def keep(name: str, tensor: Tensor, moment: str) -> None:
            if moment == "written":
                writes[name] += 1
                name += f"#{writes[name]}" if writes[name] > 1 else ""
            elif moment == "result" and name in kept:
                kept[name + ("#1" if writes[name] else BEFORE)] = kept.pop(name)
                kept.pop(f"{name}#{writes[name]}", None)  # the last write is the result itself
            file = Path(folder, f"{next(numbers)}.safetensors")
            save_file({"tensor": atb_sim.as_host(tensor).contiguous()}, file)
            kept[name] = partial(Reader(file).tensor, "tensor")

        with atb_sim.recording(keep):
            yield names
        if kept:
            layout = {name: (tensor.dtype, tensor.shape) for name, tensor in Lazy(kept).items()}
            write_tensors(path, Lazy(kept), layout, simulated=True)
            names += kept


@contextlib.contextmanager
def recorded_tree(folder: Path, rank: int) -> Iterator[list[str]]:
    """Writes each tensor as it comes, and adds its path to the list. The rank stands for the device."""
    numbered = (folder / "data" / f"{rank}_{pid}" for pid in itertools.count(os.getpid()))
    process = next(path for path in numbered if not os.path.lexists(path))  # a container gives each run the same pid
    names: list[str] = []

    def save(name: str, tensor: Tensor) -> None:
        with writing(process / name):
            write_simulated(process / name, atb_sim.as_host(tensor))
        names.append(name)

    with atb_sim.recording_tree(save):
        yield names
