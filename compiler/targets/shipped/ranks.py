"""What each rank does around the model: it joins the others, reads its slices, and hands in results."""

import contextlib
import datetime
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from manifest import (
    Entries,
    Entry,
    Manifest,
    SignatureError,
    needs_scale,
    scale_keys,
    slices_of,
    stacked_keys,
    weighted_parts,
)
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.distributed import PrefixStore, Store, rendezvous  # type: ignore[attr-defined]

MANIFEST = Manifest.read(Path(__file__).resolve().parent)
COUNT = MANIFEST.ranks
GRACE = 3
"""The seconds that ranks get to notice a failure of the others."""
_LEFT = threading.Event()


def own_rank() -> int:
    size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
    if size != COUNT:
        raise SignatureError(
            f"this artifact was built for {COUNT} ranks, and was started with {size}; "
            f"run it as: torchrun --nproc-per-node {COUNT} run.py ..."
        )
    return dist.get_rank() if dist.is_initialized() else int(os.environ["RANK"])


def own_device(device: str | torch.device) -> str:
    """The ranks of one host take consecutive devices, from the one that is named."""
    kind, _, first = str(device).partition(":")
    number = int(first or 0) + int(os.environ.get("LOCAL_RANK", "0"))
    if kind == "cuda" and number >= (count := torch.cuda.device_count()):
        raise SignatureError(f"rank {own_rank()} needs cuda:{number} to itself, and torch sees {count} CUDA devices")
    return kind if kind == "cpu" else f"{kind}:{number}"


def prepare_for_atb() -> str:
    """The path of HCCL's rank table, or "" if the ranks meet through the shared memory of one host.

    That memory has one name for all jobs, so each job adds a suffix. No other job on the host has torchrun's port.
    """
    table, here = os.environ.get("RANK_TABLE_FILE", ""), int(os.environ.get("LOCAL_WORLD_SIZE", COUNT))
    if table and not os.path.isfile(table):
        raise SignatureError(f"RANK_TABLE_FILE names {table!r}, and there is no such file")
    if not table and here < COUNT:
        raise SignatureError(
            f"this host has {here} of the {COUNT} ranks, and ATB's ranks on several hosts need a rank table; "
            "set RANK_TABLE_FILE to HCCL's table of their devices"
        )
    if port := os.environ.get("MASTER_PORT"):
        os.environ.setdefault("ATB_SHARE_MEMORY_NAME_SUFFIX", f"graphc_{port}")
    return table


def torchrun_store(timeout: float) -> Store:
    return PrefixStore("graphc", next(rendezvous("env://", timeout=datetime.timedelta(seconds=timeout)))[0])


def connect(device: str, timeout: float, store: Store) -> None:
    """Join the other ranks. Tensors on the host go through gloo."""
    if device.startswith("cuda"):
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.startswith("cuda") else "gloo"
    patience = datetime.timedelta(seconds=timeout)
    dist.init_process_group(backend, store=store, rank=own_rank(), world_size=COUNT, timeout=patience)


def own_slice(x: Tensor, axis: int, parts: Sequence[int], copies: Sequence[int] = ()) -> Tensor:
    return torch.cat([x.narrow(axis, run.start, len(run)) for run in own_runs(x.shape[axis], parts, copies)], axis)


def own_runs(size: int, parts: Sequence[int], copies: Sequence[int] = ()) -> list[range]:
    return slices_of(parts, size, own_rank(), COUNT, copies)


def places(parts: Sequence[int]) -> Tensor:
    """For each entry of a sharded axis, where it is in this rank's slice, or -1."""
    own = own_slice(torch.arange(sum(parts)), 0, parts)
    return torch.full([sum(parts)], -1).index_copy_(0, own, torch.arange(len(own))).int()


def joined(slices: Sequence[Tensor], axis: int, parts: Sequence[int], copies: Sequence[int] = ()) -> Tensor:
    """The whole tensor, from the slice of each rank. A share that several ranks hold comes from the first of them."""
    held = weighted_parts(parts, copies)
    shares = [part * slices[0].shape[axis] // sum(held) for part in held]
    pieces = zip(*(torch.split(x, shares, axis) for x in slices), strict=True)
    steps = copies or [1] * len(parts)
    return torch.cat([run for part, step in zip(pieces, steps, strict=True) for run in part[::step]], axis)


def with_slice_of(
    rank: int, own: Tensor, whole: Tensor, axis: int, parts: Sequence[int], copies: Sequence[int]
) -> Tensor | None:
    """The whole tensor with that rank's slice in its place, or None if it has that slice already."""
    runs = slices_of(parts, whole.shape[axis], rank, COUNT, copies)
    pieces = list(zip(runs, torch.split(own, [len(run) for run in runs], axis), strict=True))
    if all(torch.equal(_bytes(whole.narrow(axis, run.start, len(run))), _bytes(piece)) for run, piece in pieces):
        return None
    whole = whole.clone()
    for run, piece in pieces:
        whole.narrow(axis, run.start, len(run)).copy_(piece)
    return whole


def _bytes(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype).copy_(x.detach()).view(-1).view(torch.uint8)


def own_shape(entry: Entry) -> list[int]:
    shape = list(entry["shape"])
    if shard := entry.get("shard"):
        runs = slices_of(shard["parts"], shape[shard["axis"]], 0, COUNT, shard.get("copies", ()))
        shape[shard["axis"]] = sum(map(len, runs))
    return shape


def own_entries(entries: Entries) -> Entries:
    return {name: {**entry, "shape": own_shape(entry)} for name, entry in entries.items()}


def read_own(name: str, entry: Entry, stored: Sequence[Any], transposed: bool = False, stack: bool = False) -> Tensor:
    """This rank's slice of a weight or a state tensor. It reads no more than that from a file.

    `stored` holds tensors, or safetensors' slices, which are joined along axis 0 and then perhaps `transposed`.
    With `stack`, it holds those of each entry of axis 0 in turn.
    """
    if stack:
        return _read_stack(name, entry, stored, transposed)
    shapes = [list(x.shape if isinstance(x, torch.Tensor) else x.get_shape()) for x in stored]
    wanted = [*entry["shape"][:-2], *entry["shape"][-2:][::-1]] if transposed else entry["shape"]
    fits = all(shape and shape[1:] == wanted[1:] for shape in shapes) and [sum(s[0] for s in shapes)] == wanted[:1]
    if shapes != [wanted] and not fits:
        raise SignatureError(f"'{name}' must be stored as {wanted}, but is {' and '.join(map(str, shapes))}")
    if "shard" not in entry:
        own = stored[0][...] if len(stored) == 1 else torch.cat([x[...] for x in stored])
        return (own.mT if transposed else own).contiguous()
    axis = entry["shard"]["axis"]
    runs = own_runs(entry["shape"][axis], entry["shard"]["parts"], entry["shard"].get("copies", ()))
    if transposed and axis >= len(wanted) - 2:
        axis = 2 * len(wanted) - 3 - axis
    pieces = []
    for run in runs:
        if axis:
            pieces.append(torch.cat([x[(*[slice(None)] * axis, slice(run.start, run.stop))] for x in stored]))
            continue
        offset = 0
        for x, (rows, *_) in zip(stored, shapes, strict=True):
            if (start := max(run.start - offset, 0)) < (stop := min(run.stop - offset, rows)):
                pieces.append(x[start:stop])
            offset += rows
    own = torch.cat(pieces, axis)
    return (own.mT if transposed else own).contiguous()


def _read_stack(name: str, entry: Entry, stored: Sequence[Any], transposed: bool) -> Tensor:
    (count, *shape), shard = entry["shape"], entry.get("shard")
    each: dict[str, Any] = {"shape": shape}
    runs, parts = [range(count)], len(stored) // count
    if shard and shard["axis"]:
        each["shard"] = {**shard, "axis": shard["axis"] - 1}
    elif shard:
        runs = own_runs(count, shard["parts"], shard.get("copies", ()))
    own = (e for run in runs for e in run)
    return torch.stack([read_own(f"{name}[{e}]", each, stored[e * parts : (e + 1) * parts], transposed) for e in own])


def _keys_of(name: str, entry: Entry) -> list[str]:
    keys: list[str] = entry.get("from", [name])
    return stacked_keys(keys, entry["shape"][0]) if entry.get("stack") else keys


def checkpoint_files(path: Path) -> list[Path]:
    """The file itself. Of a folder, the one that config.json names or model.safetensors, else an index's, else all."""
    if not path.is_dir():
        return [path]
    named = None
    with contextlib.suppress(OSError, ValueError, AttributeError):
        named = json.loads((path / "config.json").read_bytes()).get("transformers_weights")
    usual = [str(named)] if named else ["model.safetensors", "model.safetensors.index.json"]
    chosen = [path / name for name in usual if named or (path / name).exists()][:1]
    listed = {file for file in chosen if file.suffix != ".json"}
    for index in sorted({*(chosen or path.glob("*.safetensors.index.json"))} - listed):
        try:
            listed |= {path / Path(name).name for name in json.loads(index.read_bytes())["weight_map"].values()}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise SignatureError(f"cannot read {index}: it has no weight_map from names to files") from None
    return sorted(listed or path.glob("*.safetensors"))


def read_weights(path: Path, entries: Entries) -> dict[str, Tensor]:
    """This rank's weights, from a safetensors file or a folder of them: by full name, or else by `from`."""
    files: dict[str, Any] = {}
    weights = {}
    wanted = {*entries, *(key for name, entry in entries.items() for key in _keys_of(name, entry))}
    for each in checkpoint_files(path):
        try:
            file: Any = safe_open(str(each), "pt")
        except (OSError, SafetensorError) as error:
            doubt = ", which may be damaged, cut short or not a safetensors file" if each.exists() else ""
            raise SignatureError(f"cannot read {each}{doubt}: {error}") from None
        if twice := files.keys() & file.keys() & wanted:
            raise SignatureError(f"several files in {path} hold '{min(twice)}'; name the one to read")
        files |= dict.fromkeys(file.keys(), file)
    # A decoder that was saved without its head has no `model.` before its keys.
    bare = set() if any(key.startswith("model.") for key in files) else files.keys() - wanted
    for name, entry in entries.items():
        keys, transposed, stack = _keys_of(name, entry), entry.get("transpose", False), entry.get("stack", False)
        keys = [short if (short := key.removeprefix("model.")) in bare else key for key in keys]
        if name in files and (keys != [name] or files[name].get_slice(name).get_shape() == entry["shape"]):
            keys, transposed, stack = [name], False, False
        if missing := [key for key in keys if key not in files]:
            raise SignatureError(f"missing weight: {name}" + (f", or '{missing[0]}'" if missing != [name] else ""))
        for key in keys:
            scales = files.keys() & scale_keys(key)
            stored = {"F8": "float8", "I8": "int8"}.get(files[key].get_slice(key).get_dtype()[:2], "")
            if scales and scales.isdisjoint(wanted) and needs_scale(stored, entry["dtype"]):
                raise SignatureError(f"'{key}' is quantised, and the model does not read its scale; dequantise it")
        weights[name] = read_own(name, entry, [files[key].get_slice(key) for key in keys], transposed, stack)
    return weights


def collect(tensors: Mapping[str, Tensor], entries: Entries) -> dict[str, Tensor]:
    """On rank 0, every tensor as a whole. The other ranks get an empty dict.

    What several ranks hold comes from the first of them. If the copy of another rank differs, the tensor is added once
    more with that copy in it, as `NAME[rank R]`.
    """
    whole = {}
    for name, tensor in tensors.items():
        own = _bytes(tensor)  # gloo lacks some dtypes
        found = [torch.empty_like(own) for _ in range(COUNT)] if own_rank() == 0 else None
        dist.gather(own, found)
        if found is None:
            continue
        each = [x.view(tensor.dtype).view(tensor.shape) for x in found]
        if shard := entries[name].get("shard"):
            whole[name] = joined(each, **shard)
            for rank in range(1, COUNT) if "copies" in shard else ():
                if (other := with_slice_of(rank, each[rank], whole[name], **shard)) is not None:
                    whole[f"{name}[rank {rank}]"] = other
        else:
            whole[name] = each[0]
            differing = [rank for rank in range(1, COUNT) if not torch.equal(found[rank], found[0])]
            whole.update((f"{name}[rank {rank}]", each[rank]) for rank in differing)
    return whole


def watch(store: Store) -> None:
    """End this rank once another has given up, so that one that hangs is not left behind on its host."""

    def wait() -> None:
        with contextlib.suppress(RuntimeError):  # the store has gone with its host
            while not store.add("given up", 0) and not _LEFT.wait(0.5):
                pass
        if not _LEFT.wait(2 * GRACE):
            print(f"error: rank {own_rank()} was still running when the others gave up", file=sys.stderr, flush=True)
            os._exit(3)

    threading.Thread(target=wait, daemon=True).start()


def together(call: Callable[[], Mapping[str, Tensor]], device: str, timeout: float, store: Store) -> dict[str, Tensor]:
    """Make the call on every rank, and `collect` the state and the outputs that it gives. A failure ends all ranks."""
    try:
        connect(device, timeout, store)
        watch(store)
        whole = collect(call(), {**MANIFEST.state, **MANIFEST.outputs})
        dist.all_reduce(torch.zeros(1))  # no rank closes its connections while another still reads from them
        _LEFT.set()
        dist.destroy_process_group()
    except Exception as error:
        give_up(store, error)
    return whole


def give_up(store: Store, error: Exception) -> NoReturn:
    """Report a failure, and end. If this rank was waiting for others, it names those that do not give up too."""
    rank, frames = own_rank(), traceback.extract_tb(error.__traceback__)
    waited = frames[-1].filename.startswith(os.path.dirname(dist.__file__))
    if not waited:
        traceback.print_exception(error)
    cause = f"rank {rank}: {type(error).__name__}: {error}"
    with contextlib.suppress(RuntimeError):
        store.add(f"rank {rank} gave up", 1)
        deadline = time.monotonic() + GRACE * waited
        store.add("given up", 1)
        while store.add("given up", 0) < COUNT and time.monotonic() < deadline:
            time.sleep(0.1)
        if waited and (silent := [str(other) for other in range(COUNT) if not store.add(f"rank {other} gave up", 0)]):
            cause = f"rank {' and rank '.join(silent)} died or hangs, so {cause}"
    print(f"error: {cause}", file=sys.stderr, flush=True)
    os._exit(3)  # a collective that is still pending would hold up an orderly exit
