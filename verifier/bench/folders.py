"""A folder with a frozen TensorFlow graph, its tables of tensors and perhaps a dataset, as a contender."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path

from ...compiler.errors import GraphcError, listing
from ...compiler.targets import get_target
from ...compiler.tensor_tables import read_table
from ...runtimes.backends.base import require_runtime
from ...runtimes.process.worker import Worker
from ..settings import Settings
from .race import Entry
from .report import Row
from .worker.frozen import dataset_file

USUAL_SIZES = [2**power for power in range(12)]


def batch_sizes(folder: Path, *, random: bool) -> list[int]:
    """Those of the dataset; else the powers of two up to 2048, or 1 if no size is free."""
    pattern = dataset_file(folder, "input", "*")
    numbers = [path.stem.rpartition("_")[2] for path in pattern.parent.glob(pattern.name)]
    if odd := [number for number in numbers if number.isdecimal() and number.startswith("0")]:
        raise GraphcError(f"{dataset_file(folder, 'input', odd[0])}: a batch size in a name cannot start with 0")
    if not random and (sizes := sorted(int(number) for number in numbers if number.isdecimal())):
        return sizes
    return USUAL_SIZES if _has_batch(folder) else [1]


def _has_batch(folder: Path) -> bool:
    if not (folder / "model.pb").is_file():
        raise GraphcError(f"{folder} has no model.pb; a folder to time holds a frozen graph and its two CSV files")
    read_table(folder / "output_tensors.csv")
    return any(None in listed.shape for listed in read_table(folder / "input_tensors.csv"))


class Folder(Entry):
    def __init__(
        self, label: str, folder: Path, device: str, sizes: Sequence[int], settings: Settings, *, random: bool
    ) -> None:
        if not _has_batch(folder) and (len(sizes) != 1 or sizes[0] not in (1, *batch_sizes(folder, random=False))):
            raise GraphcError(f"no input in {folder / 'input_tensors.csv'} has a size of None, so the batch is fixed")
        get_target("tensorflow").check_device(device)
        require_runtime("tensorflow", device)
        self._folder, self._device = folder, device
        self._tolerance = astuple(settings.tolerance) if settings.tolerance else (None, None)
        seed = settings.seed
        self._seeds = [seed if random or not dataset_file(folder, "input", size).exists() else None for size in sizes]
        dtype = " and ".join(dict.fromkeys(listed.dtype for listed in read_table(folder / "output_tensors.csv")))
        self.rows = [
            Row(label, str(folder), "tensorflow", device, {"batch": size}, size, dtype=dtype) for size in sizes
        ]

    def start(self, worker: Worker, timeout: float, *, first: bool) -> None:
        worker.ask("verifier.bench.worker.frozen:Frozen", timeout, self._folder, self._device)

    def prepare(self, worker: Worker, index: int, timeout: float, *, first: bool) -> float:
        row, seed = self.rows[index], self._seeds[index]
        answer = worker.ask("prepare", timeout, row.queries, seed, *self._tolerance)
        if answer["problems"]:
            row.status, row.check = "failed", "; ".join(answer["problems"])
        elif any(answer["compared"].values()):
            absent = [name for name, compared in answer["compared"].items() if not compared]
            row.check = "its outputs match the dataset's" + f", which lacks {listing(absent)}" * bool(absent)
        else:
            row.check = "not verified: " + ("the dataset has no outputs" if seed is None else "the inputs are random")
        return float(answer["seconds"])
