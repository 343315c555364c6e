"""The contenders that the user asked for: every spec on every target and device, fused or not, with amp or not."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...compiler.errors import GraphcError, TargetError, UnsupportedError
from ...compiler.ir import Graph
from ...compiler.targets import NAMES, Options, settings_of
from ...runtimes.devices import kind_of
from ...runtimes.files.tensor_files import check_writable
from ..settings import Settings
from . import folders
from .race import Entry, Race
from .report import Benchmark
from .specs import Build, Training, Workload

Sweep = tuple[str, Sequence[int]]
Loader = Callable[[str | None], Graph]
"""Loads one spec, in that dtype or in the one that the user chose."""


@dataclass(frozen=True)
class Lineup:
    targets: Sequence[str]
    """Empty means every one that can be timed here."""
    devices: Sequence[str]
    unfused_too: bool
    amp_too: bool


def bench_specs(
    loaders: Sequence[Loader],
    lineup: Lineup,
    sweep: Sweep | None,
    settings: Settings,
    race: Race,
    training: Training,
    save: Path | None,
    weights: Sequence[Mapping[str, Any] | None],
) -> Benchmark:
    """`weights` has those of each spec."""
    if save is not None:
        check_writable(save)
    entries: list[Build] = []
    left_out: dict[str, GraphcError] = {}
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="graphc-", ignore_cleanup_errors=True)))
        for load, found in zip(loaders, weights, strict=True):
            own = replace(settings, weights=found)
            workload = Workload(load(None), own, sweep, training if race.mode == "train" else None, stack)
            builds = [(True, False), *[(False, False)] * lineup.unfused_too, *[(True, True)] * lineup.amp_too]
            for target, device, (fuse, amp) in itertools.product(lineup.targets or NAMES, lineup.devices, builds):
                words = (
                    [workload.graph.name] * (len(loaders) > 1) + [target] + [device] * (list(lineup.devices) != ["cpu"])
                )
                label = " ".join(words + ["unfused"] * (not fuse) + ["amp"] * amp)
                options = Options(device, fuse, settings=settings_of(target, lineup.targets, settings.options.settings))
                half = load("float16" if kind_of(device) == "cuda" else "bfloat16") if amp else None
                try:
                    entries.append(
                        Build(label, workload, target, options, race.mode, half, scratch / str(len(entries)))
                    )
                except GraphcError as error:
                    if lineup.targets:
                        raise
                    left_out[label] = error
        if not entries:
            kind = TargetError if any(isinstance(e, TargetError) for e in left_out.values()) else UnsupportedError
            raise kind("no target is left to time:" + "".join(f"\n  {k}: {e.message}" for k, e in left_out.items()))
        entries[0].save = save and save.absolute()
        report = race.run(_told_apart(entries))
    notes = [f"{label} was left out: {error.message}" for label, error in left_out.items()]
    if save is not None and entries[0].rows[-1].status == "timed":
        size = f" at {sweep[0]}={entries[0].rows[-1].sizes[sweep[0]]}" if sweep else ""
        notes.append(f"The weights that {entries[0].rows[-1].label} trained{size} are in {save}.")
    return replace(report, swept=sweep and sweep[0], notes=notes + report.notes)


def bench_folders(
    paths: Sequence[Path], devices: Sequence[str], sweep: Sweep | None, settings: Settings, race: Race, *, random: bool
) -> Benchmark:
    if sweep and sweep[0] != "batch":
        raise GraphcError(f"a frozen graph has one free size, called batch, and no '{sweep[0]}'")
    sizes = sweep[1] if sweep else folders.batch_sizes(paths[0], random=random)
    entries = [
        folders.Folder(
            f"{path.resolve().name} {device}".removesuffix(" cpu" * (len(devices) == 1)),
            path,
            device,
            sizes,
            settings,
            random=random,
        )
        for path, device in itertools.product(paths, devices)
    ]
    return replace(race.run(_told_apart(entries)), swept="batch")


def _told_apart(entries: Sequence[Entry]) -> Sequence[Entry]:
    seen: Counter[str] = Counter()
    for entry in entries:
        seen[label := entry.rows[0].label] += 1
        for row in entry.rows if seen[label] > 1 else ():
            row.label = f"{label} #{seen[label]}"
    return entries
