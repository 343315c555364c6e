"""Exports a Relay module as a library, a graph and params, and keeps them for each size of the free dims."""

from __future__ import annotations

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import bfloat16
import numpy as np
import tvm
from bfloat16 import Array
from compiling import build, host_target
from tvm import relay

HERE = Path(__file__).resolve().parent
# Not model.so, which Python would import in place of model.py.
FILES = ("module.txt", "library.so", "graph.json", "model.params", "export.json")
TEXT, LIBRARY, GRAPH, PARAMS, SIGNATURE = FILES
DTYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8", "I8": "i1", "I32": "<i4", "I64": "<i8", "BOOL": "?"}


def read_tensors(path: Path) -> dict[str, Array]:
    """A .safetensors file, read without that package, which TVM's environment may lack."""
    with open(path, "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = np.fromfile(file, np.uint8)
    header.pop("__metadata__", None)
    return {
        name: data[slice(*entry["data_offsets"])].view(DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in header.items()
    }


def fingerprint(module: tvm.IRModule, signature: dict[str, Any]) -> str:
    """Equal for two builds only if one's files can stand in for the other's."""
    digest = hashlib.sha256(json.dumps([tvm.__version__, str(host_target()), signature, module.astext()]).encode())
    digest.update((HERE / "fusing.py").read_bytes() + (HERE / "compiling.py").read_bytes())
    if signature["constants"]:
        digest.update((HERE / "constants.safetensors").read_bytes())
    return digest.hexdigest()[:20]


def compile_to(folder: Path, module: tvm.IRModule, signature: dict[str, Any], weights: Any = None) -> None:
    """The weights stay arguments of the module, so that every size of the free dims can share one copy of them."""
    target = host_target()
    built = build(module, target)
    params = dict(built.get_params())
    dtypes = {argument.name_hint: argument.type_annotation.dtype for argument in module["main"].params}
    constants = read_tensors(HERE / "constants.safetensors") if signature["constants"] else {}
    for kind, tensors in (("constants", constants), ("weights", weights)):
        for name, plain in signature[kind].items() if tensors is not None else ():
            params[plain] = bfloat16.bits(tensors[name]) if dtypes[plain] == bfloat16.STORAGE else tensors[name]
    (folder / SIGNATURE).unlink(missing_ok=True)  # it vouches for the other files, so it is written last
    built.get_lib().export_library(str(folder / LIBRARY))
    (folder / TEXT).write_text(module.astext())
    (folder / GRAPH).write_text(built.get_graph_json())
    (folder / PARAMS).write_bytes(relay.save_param_dict(params))
    description = {"fingerprint": fingerprint(module, signature), "tvm": tvm.__version__, "target": str(target)}
    (folder / SIGNATURE).write_text(json.dumps({**description, **signature}, indent=1) + "\n")


def export(module: tvm.IRModule, signature: dict[str, Any]) -> None:
    weights = HERE / "weights.safetensors"
    compile_to(HERE, module, signature, read_tensors(weights) if weights.exists() else None)


def holds(folder: Path, key: str) -> bool:
    """Whether the folder has every file of the build with that fingerprint."""
    try:
        recorded = json.loads((folder / SIGNATURE).read_text())["fingerprint"]
    except (OSError, ValueError, KeyError):
        return False
    return recorded == key and all((folder / name).is_file() for name in FILES)


@contextlib.contextmanager
def exported(module: tvm.IRModule, signature: dict[str, Any], compiled: dict[str, dict[str, bytes]]) -> Iterator[Path]:
    """A folder with this module's files: the artifact's own export if that fits, else one in its `cache`.

    Where the cache cannot be written, the folder lasts only for the block.
    """
    key = fingerprint(module, signature)
    kept = HERE / "cache" / key
    for folder in (HERE, kept):
        if holds(folder, key):
            yield folder
            return
    try:
        kept.mkdir(parents=True, exist_ok=True)
        scratch, is_kept = tempfile.TemporaryDirectory(dir=kept), True
    except OSError:
        scratch, is_kept = tempfile.TemporaryDirectory(), False
    with scratch:
        staging = Path(scratch.name)
        if key in compiled:
            for name, content in compiled[key].items():
                (staging / name).write_bytes(content)
        else:
            compile_to(staging, module, signature)
            compiled[key] = {name: (staging / name).read_bytes() for name in FILES}
        for name in FILES if is_kept else ():  # each file arrives whole, even if two processes compile at once
            (staging / name).replace(kept / name)
        yield kept if is_kept else staging
