"""The entry point of an artifact. It is the same in all of them, and `python run.py --help` says how to call it."""

import argparse
import contextlib
import difflib
import functools
import importlib
import json
import os
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from manifest import Entries, Entry, Manifest, SignatureError, needs_scale, scale_keys
from safetensors import SafetensorError

HERE = Path(__file__).resolve().parent
HELP = """Runs this artifact on a tensor file, and writes its outputs and state to another. graphc is not needed.

    {launcher} run.py inputs.safetensors outputs.safetensors [--weights FILE] [--device DEVICE]
{note}
State starts as zeros unless the inputs give it. To judge the result:

    graphc verify SPEC --inputs inputs.safetensors --weights weights.safetensors --against outputs.safetensors
"""
WITHOUT_CANN = "run `source set_env.sh` in the CANN toolkit's folder, or use `graphc simulate run.py ...`"
FLOAT8 = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
FLOAT8 |= {"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"}

Tensor = Any
"""A numpy array or a torch tensor."""
Tensors = dict[str, Tensor]


class Numpy:
    """Handles tensors for a `model.py` that takes numpy arrays. It needs no torch."""

    def __init__(self) -> None:
        import safetensors.numpy

        self.safetensors: Any = safetensors.numpy
        self.reader: Any = safetensors
        with contextlib.suppress(ImportError):
            import ml_dtypes  # noqa: F401 - gives numpy bfloat16 and float8; the frameworks that have those install it

    def load(self, path: Path) -> Tensors:
        """safetensors makes no numpy array of float8, so those are made here from their bytes."""
        file = self.reader.safe_open(str(path), "np")
        codes = {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
        arrays = {name: file.get_tensor(name) for name, code in codes.items() if code not in FLOAT8}
        for name, entry in self.reader.deserialize(path.read_bytes()) if len(arrays) < len(codes) else ():
            if name not in arrays:
                arrays[name] = np.frombuffer(entry["data"], FLOAT8[codes[name]]).reshape(entry["shape"])
        return arrays

    def from_numpy(self, array: Tensor) -> Tensor:
        return array

    def to_numpy(self, array: Tensor) -> Tensor:
        return array.astype("float32") if array.dtype.name.startswith(("bfloat16", "float8")) else array

    def convert(self, array: Tensor, dtype: str) -> Tensor:
        with np.errstate(all="ignore"):
            return array.astype(dtype, order="C", copy=False)

    def on_host(self, array: Tensor) -> Tensor:
        return np.array(array, order="C")

    def zeros(self, entry: Entry) -> Tensor:
        return np.zeros(entry["shape"], entry["dtype"])


class Torch:
    """The same, for a `model.py` that takes torch tensors."""

    def __init__(self) -> None:
        import safetensors.torch
        import torch

        self.safetensors, self.torch = safetensors.torch, torch

    def load(self, path: Path) -> Tensors:
        return dict(self.safetensors.load_file(path))

    def from_numpy(self, array: Tensor) -> Tensor:
        return self.torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))

    def to_numpy(self, tensor: Tensor) -> Tensor:
        return (tensor.float() if str(tensor.dtype).startswith(("torch.bfloat16", "torch.float8")) else tensor).numpy()

    def convert(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.to(getattr(self.torch, dtype))

    def on_host(self, tensor: Tensor) -> Tensor:
        return tensor.detach().cpu().clone(memory_format=self.torch.contiguous_format)

    def zeros(self, entry: Entry) -> Tensor:
        return self.torch.zeros(entry["shape"], dtype=getattr(self.torch, entry["dtype"]))


Library = Numpy | Torch


def read(library: Library, path: Path) -> Tensors:
    try:
        if path.suffix.lower() != ".npz":
            return library.load(path)
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            return {name: library.from_numpy(arrays[name]) for name in arrays}
    except Exception as error:  # zip, zlib, numpy and safetensors each fail on a damaged file in ways of their own
        doubt = ", which may be damaged or cut short" if path.exists() else ""
        if path.suffix.lower() != ".npz" and isinstance(error, AttributeError | KeyError | TypeError):
            doubt = ", which holds a dtype that the installed libraries lack"
        if path.suffix.lower() not in (".npz", ".safetensors") and path.is_file():
            doubt = " (run.py reads only the .safetensors and .npz formats)"
        raise SignatureError(f"cannot read {path}{doubt}: {error}") from None


def marks_of(manifest: Manifest) -> dict[str, str]:
    """What `graphc verify --against` must know of this run."""
    marks = {"graphc.ranks": str(manifest.ranks)} if manifest.ranks > 1 else {}
    version = getattr(sys.modules.get("torch_npu"), "__version__", "")
    if manifest.data["target"] == "atb" and version.endswith("+simulated"):
        marks["graphc.device"] = "simulated"
    return marks


def write(library: Library, path: Path, tensors: Tensors, marks: dict[str, str]) -> None:
    if path.suffix.lower() == ".npz":
        with zipfile.ZipFile(path, "w") as archive:  # np.savez would take a tensor called `file` for its own argument
            for name, tensor in tensors.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.lib.format.write_array(entry, library.to_numpy(tensor))
            archive.comment = json.dumps(marks).encode() if marks else b""
    else:
        library.safetensors.save_file(tensors, path, marks or None)


def finish(library: Library, path: Path, tensors: Tensors, marks: dict[str, str]) -> int:
    """Write the whole file or leave the old one. Returns the exit status."""
    staging = path.with_name(f".{path.stem}.{os.getpid()}.partial{path.suffix}")
    try:
        write(library, staging, {name: library.on_host(tensor) for name, tensor in tensors.items()}, marks)
        os.replace(staging, path)
    except (OSError, SafetensorError) as error:
        print(f"error: cannot write {path}: {error}", file=sys.stderr)
        return 2
    finally:
        if os.path.lexists(staging):
            staging.unlink()
    return 0


def conform(library: Library, tensors: Tensors, entries: Entries, kind: str) -> Tensors:
    """The declared tensors in their declared dtypes. Floats are rounded; any other change of value is refused."""
    spare = [name for name in tensors if name not in entries]
    problems: list[str] = []
    for name, entry in entries.items():
        if name not in tensors:
            near = difflib.get_close_matches(name, spare, n=1) if len(problems) < 20 else []
            problems.append(f"missing {kind}: {name}" + "".join(f"; did you mean '{other}'?" for other in near))
        elif kind != "input" and (shape := list(tensors[name].shape)) != entry["shape"]:
            problems.append(f"{kind} '{name}' has shape {shape}, but is declared {entry['shape']}")
        elif needs_scale(str(tensors[name].dtype), entry["dtype"]) and not set(scale_keys(name)).isdisjoint(spare):
            problems.append(f"{kind} '{name}' is quantised, and the model does not read its scale; dequantise it")
    if problems:
        raise SignatureError("\n  ".join(problems))
    result = {name: library.convert(tensors[name], entry["dtype"]) for name, entry in entries.items()}
    for name, entry in entries.items():
        if result[name].dtype != tensors[name].dtype:
            before, after = library.to_numpy(tensors[name]), library.to_numpy(result[name])
            if (np.isfinite(before) != np.isfinite(after) if "float" in entry["dtype"] else before != after).any():
                raise SignatureError(f"{kind} '{name}' has values that {entry['dtype']} cannot hold")
    return result


def read_operands(library: Library, manifest: Manifest, arguments: argparse.Namespace) -> list[Tensors]:
    """The weights, the state and the inputs, all checked. A rank gets its own slices of the first two."""
    given = read(library, arguments.inputs)
    inputs = conform(library, given, manifest.inputs, "input")
    own_weights, own_state = manifest.weights, manifest.state
    read_weights: Callable[[Path], Tensors] = functools.partial(read, library)
    if manifest.ranks > 1:
        import ranks

        given = {name: ranks.read_own(name, entry, [given[name]]) for name, entry in own_state.items() if name in given}
        own_weights, own_state = ranks.own_entries(own_weights), ranks.own_entries(own_state)
        read_weights = functools.partial(ranks.read_weights, entries=manifest.weights)
    start = {name: given[name] if name in given else library.zeros(entry) for name, entry in own_state.items()}
    state = conform(library, start, own_state, "state")
    weights = conform(library, read_weights(arguments.weights) if own_weights else {}, own_weights, "weight")
    sizes = manifest.sizes({name: tensor.shape for name, tensor in inputs.items()})
    manifest.check_values({**weights, **state, **inputs}, sizes)
    return [weights, state, inputs]


def parse_arguments(manifest: Manifest) -> argparse.Namespace:
    parser = argparse.ArgumentParser(formatter_class=argparse.RawDescriptionHelpFormatter)
    inputs = parser.add_argument("inputs", type=Path, help=".safetensors or .npz")
    outputs = parser.add_argument("outputs", type=Path, help=".safetensors or .npz")
    stored = HERE / manifest.data.get("weights_file", "weights.safetensors")  # several artifacts may share one
    weights = parser.add_argument("--weights", type=Path, default=stored)
    device = parser.add_argument("--device", default="npu" if manifest.data["target"] == "atb" else "cpu")
    parser.description, weights.help = HELP.format(launcher="python", note=""), "under their full names"
    if manifest.ranks > 1:
        note = "\nEach rank reads only its own slices of the weights, and rank 0 writes whole tensors.\n"
        parser.description = HELP.format(launcher=f"torchrun --nproc-per-node {manifest.ranks}", note=note)
        inputs.help, outputs.help = f"{inputs.help}, on every host", f"{outputs.help}, which rank 0 writes"
        weights.help, device.help = "safetensors: a file or a checkpoint folder", "that of the first rank on this host"
        parser.add_argument("--timeout", type=float, default=300, help="the seconds that a rank waits for the others")
    return parser.parse_args()


def why_it_fails(module: str) -> object:
    try:
        importlib.import_module(module)
    except (Exception, SystemExit) as error:  # 2.1.0 calls sys.exit(), which would look like success
        return error if isinstance(error, Exception) else error.code or error.__context__ or "it ends the process"
    return None


def main() -> int:
    try:
        manifest = Manifest.read(HERE)
        arguments = parse_arguments(manifest)
        if not (manifest.data["target"] == "torch" and arguments.device.startswith("npu")):
            os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # or a torch_npu that cannot load stops `import torch`
        library = Torch() if manifest.data["target"] in ("torch", "atb") else Numpy()
        if manifest.ranks > 1:
            import ranks

            rank, arguments.device = ranks.own_rank(), ranks.own_device(arguments.device)
            if manifest.data["target"] == "atb":
                ranks.prepare_for_atb()
        weights, state, inputs = read_operands(library, manifest, arguments)
        store = ranks.torchrun_store(arguments.timeout) if manifest.ranks > 1 else None
    except (OSError, ValueError, SafetensorError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2

    if manifest.data["target"] == "atb" and (reason := why_it_fails("torch_npu")):
        print(f"error: torch_npu does not load ({reason}); {WITHOUT_CANN}", file=sys.stderr)
        return 3
    if manifest.data["settings"].get("atb_api") == "torch_atb" and (reason := why_it_fails("torch_atb")):
        print(f"error: torch_atb does not load ({reason}); run NNAL's installer with --torch_atb", file=sys.stderr)
        return 3

    def call_model() -> Tensors:
        import model

        outputs = model.load(weights, state, arguments.device)(inputs)
        return {**state, **outputs}

    if store is None:
        return finish(library, arguments.outputs, call_model(), marks_of(manifest))
    whole = ranks.together(call_model, arguments.device, arguments.timeout, store)
    return finish(library, arguments.outputs, whole, marks_of(manifest)) if rank == 0 else 0


if __name__ == "__main__":
    sys.exit(main())
