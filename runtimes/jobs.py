"""The jobs that run an artifact in a worker, from tensor files to tensor files."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from ..compiler.manifest import Manifest
from .backends.base import get_runtime
from .files import changes
from .files.lazy import Lazy, merged
from .files.tensor_files import read_tensors, write_tensors
from .session import Session
from .training import trainable

Read = Callable[[str, Any, Mapping[str, Any]], Tensor]
"""Takes a weight or a state tensor from a file, given its name and its entry in the manifest."""
Write = Callable[[Path, Mapping[str, Tensor]], None]


def run(folder: str, device: str, weights: str, runs: list[Any]) -> None:
    get_runtime(Manifest.read(Path(folder)).data["target"]).finish(Path(folder), device)
    stored = Manifest.read(Path(folder)).state
    starts = {Path(destination): merged(*map(read_tensors, sources)) for sources, destination in runs}

    def write(path: Path, tensors: Mapping[str, Tensor]) -> None:
        large = {name: tensors[name] for name in stored if changes.goes_in_pieces(tensors[name])}
        write_tensors(path, {name: tensor for name, tensor in tensors.items() if name not in large})
        if large:
            changes.write_changes(_changes_beside(path), large, starts[path])

    run_finished(Path(folder), device, weights, runs, lambda name, _, source: source[name], write)


def results_of(sources: Sequence[Path], destination: Path) -> Mapping[str, Tensor]:
    """The outputs and the state that a run wrote. Of a large state tensor, `run` writes only what changed."""
    if not _changes_beside(destination).exists():
        return read_tensors(destination)
    start = merged(*map(read_tensors, sources))
    return merged(changes.read_changed(_changes_beside(destination), start), read_tensors(destination))


def _changes_beside(destination: Path) -> Path:
    return destination.with_stem(f"{destination.stem}-changes")


def run_finished(folder: Path, device: str, weights: str, runs: list[Any], read: Read, write: Write) -> None:
    """Each run reads its inputs and state from files, which may also replace weights. It writes outputs and state."""
    manifest, session, had_own = Manifest.read(folder), None, False
    get_runtime(manifest.data["target"]).use_full_float32(device)
    for sources, destination in runs:
        given = merged(*map(read_tensors, sources))
        state = {name: read(name, entry, given) for name, entry in manifest.state.items()}
        has_own = any(name in given for name in manifest.weights)
        if session is None or has_own or had_own:
            session = None  # before the next takes as much memory
            stored = merged(read_tensors(weights), given)
            own = Lazy({name: partial(read, name, entry, stored) for name, entry in manifest.weights.items()})
            session, had_own = Session(folder, device, own, state), has_own
        else:
            _reset(session, state)
        del state
        write(Path(destination), {**session.state, **session({name: given[name] for name in manifest.inputs})})


def _reset(session: Session, state: Mapping[str, Tensor]) -> None:
    for name, start in state.items():
        if changes.goes_in_pieces(session.state[name]):
            changes.make_equal(session.state[name], start)
        else:
            session.state[name] = start


def run_in_turn(device: str, weights: str, state: str, calls: list[Any]) -> None:
    def write(_: Manifest, path: Path, tensors: Mapping[str, Tensor]) -> None:
        write_tensors(path, tensors)

    call_in_turn(device, weights, state, calls, lambda name, _, source: source[name], write)


def call_in_turn(
    device: str,
    weights: str,
    state: str,
    calls: list[Any],
    read: Read,
    write: Callable[[Manifest, Path, Mapping[str, Tensor]], None],
) -> None:
    """Each call has an artifact, a file of inputs, and one for its outputs and the state after it.

    An artifact is loaded at its first call. As with `share`, its weights and state are those of the earlier ones.
    """
    stored, start = read_tensors(weights), read_tensors(state)
    sessions: dict[str, Session] = {}
    for folder, inputs, destination in calls:
        if folder not in sessions:
            manifest = Manifest.read(Path(folder))
            runtime = get_runtime(manifest.data["target"])
            runtime.finish(Path(folder), device)
            runtime.use_full_float32(device)
            own = Lazy({name: partial(read, name, entry, stored) for name, entry in manifest.weights.items()})
            held = {name: tensor for session in sessions.values() for name, tensor in session.state.items()}
            held |= {name: read(name, e, start).clone() for name, e in manifest.state.items() if name not in held}
            sessions[folder] = Session(Path(folder), device, merged(own, *(s.weights for s in sessions.values())), held)
        session = sessions[folder]
        outputs = session(dict(read_tensors(inputs)))
        write(session.manifest, Path(destination), {**session.state, **outputs})


def differentiate(folder: str, device: str, weights: str, runs: list[Any], probes: str) -> None:
    """As `run`, but it writes the outputs and the gradients."""
    manifest = Manifest.read(Path(folder))
    get_runtime(manifest.data["target"]).use_full_float32(device)
    for sources, destination in runs:
        given = merged(read_tensors(weights), *map(read_tensors, sources))
        inputs, own, state = (
            {n: given[n] for n in names} for names in (manifest.inputs, manifest.weights, manifest.state)
        )
        model = trainable(Path(folder), own, state, device)
        write_tensors(Path(destination), model.gradients(model.placed(inputs), model.placed(read_tensors(probes))))
