"""`graphc.import_model`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from .compiler import importers
from .compiler.atomic import replacing, writing
from .compiler.dtypes import BF16, parse_dtype
from .compiler.errors import GraphcError, UnsupportedError
from .compiler.importers.base import Imported, InputForm, Request
from .compiler.importers.to_spec.text import spec_text
from .compiler.ir import Graph
from .compiler.spec import loader
from .compiler.spec.callees import SPEC_SUFFIXES
from .runtimes.files.folders import CONFIG, USUAL, has_checkpoint, library_file
from .runtimes.files.hub import download
from .runtimes.files.lazy import Lazy
from .runtimes.files.quantized import dequantized, describe
from .runtimes.files.safetensors_format import METADATA, Reader, write
from .runtimes.files.tensor_files import TensorSource, read_tensors
from .runtimes.tensors import as_tensor

_IMPORTED = {"graphc.imported": "true"}
"""Marks the weights that an import wrote, which alone the next one may replace."""


def import_model(
    source: Any,
    example_inputs: Any = None,
    *,
    shapes: Mapping[str, str | Sequence[int | str]] | None = None,
    dynamic_shapes: Any = None,
    weights: TensorSource | None = None,
    from_tensors: Sequence[str] = (),
    to_tensors: Sequence[str] = (),
    output: str | os.PathLike[str] | None = None,
) -> tuple[Graph, Mapping[str, Tensor]]:
    """The graph of an existing model, and its weights. With `output`, also write the spec there and them beside it.

    A decoder that is traced reads its checkpoint as it is, so only its specs are written.
    `source` is an `nn.Module`, an `ExportedProgram`, an `onnx.ModelProto`, or whatever `graphc import` takes.
    `example_inputs` are a tensor, a tuple or a mapping by name. `shapes` is `--input`, as in `{"x": ["batch", 3]}`,
    where a word is a free dim; for a module, torch.export's `dynamic_shapes` may name those instead.
    """
    path = None if output is None else spec_path(output, weights, source, example_inputs)
    imported = translated(source, example_inputs, shapes or {}, weights, from_tensors, to_tensors, dynamic_shapes)
    if path is not None:
        save(imported, path)
    return loader.load(imported.spec if path is None else path), imported.weights


def translated(
    source: Any,
    example_inputs: Any,
    shapes: Mapping[str, str | Sequence[int | str]],
    weights: TensorSource | None,
    from_tensors: Sequence[str],
    to_tensors: Sequence[str],
    dynamic_shapes: Any = None,
    *,
    traced: bool = False,
) -> Imported:
    """A spec that loads, and its weights as torch tensors. `traced` is as in `Request`."""
    if isinstance(source, str) and source.startswith("hf:"):
        name, source = source[3:].partition("@")[0].rpartition("/")[2], download(source[3:])
    else:
        name = ""
    own_weights, is_folder = False, isinstance(source, str | os.PathLike) and Path(source, CONFIG).is_file()
    if weights is None and is_folder:
        weights, own_weights = source if has_checkpoint(Path(source)) else None, library_file(Path(source)) is not None
    if isinstance(example_inputs, str | os.PathLike):
        example_inputs = {key: as_tensor(value, f"'{key}'") for key, value in read_tensors(example_inputs).items()}
    if not isinstance(shapes, Mapping) or not all(isinstance(each, str | Sequence) for each in shapes.values()):
        raise GraphcError(
            f'shapes must map each input to its shape, as in {{"x": ["batch", 3]}}, and not as in {shapes!r}'
        )
    sizes: dict[str, int] = {}
    forms = {input: _form(input, shape, sizes) for input, shape in shapes.items()}
    start, end = ([names] if isinstance(names, str) else names for names in (from_tensors, to_tensors))
    holder: Any = source if weights is None else weights
    described = describe(holder) if is_folder and isinstance(holder, str | os.PathLike) else None
    found = None if weights is None else read_tensors(weights)
    request = Request(example_inputs, forms, sizes, dynamic_shapes, found, start, end, name, own_weights)
    floats = dequantized(holder) if described and found is not None else None
    request = replace(request, quantization=described, float_weights=floats, traced=traced)
    imported = importers.read(source, request)
    try:
        graph = loader.load(imported.spec)
    except GraphcError as error:
        raise UnsupportedError(f"a spec cannot express this model: {error.message}") from None
    if imported.in_place:
        return imported
    narrow = {key for name, w in graph.weights.items() if w.type.dtype is BF16 for key in (name, *w.stored_keys())}

    def tensor(key: str) -> Tensor:
        found = as_tensor(imported.weights[key], f"the weight '{key}'")
        return found.bfloat16() if key in narrow and not isinstance(imported.weights[key], Tensor) else found

    return replace(imported, weights=Lazy({key: partial(tensor, key) for key in imported.weights}))


def _form(name: str, shape: str | Sequence[int | str], sizes: dict[str, int]) -> InputForm:
    """From `SHAPE[:DTYPE]`, or a list of sizes. The sample sizes that it gives, as in `batch=4`, go into `sizes`."""
    text, _, dtype = shape.partition(":") if isinstance(shape, str) else (",".join(map(str, shape)), "", "")
    text = re.sub(r"(?<=\d)x(?=\d)", ",", text.strip().strip("[]()"))
    axes: list[int | str] = []
    for part in filter(None, (part.strip() for part in text.split(","))):
        if not (match := re.fullmatch(r"([1-9]\d{0,11})|([^\W\d]\w*)(?: *= *([1-9]\d{0,11}))?", part)):
            example = "as in batch,3,224,224 or batch=4,128:int64"
            raise GraphcError(
                f"'{part}' in the shape of '{name}' is neither a positive size nor a dim's name, {example}"
            )
        if match[3] and sizes.setdefault(match[2], int(match[3])) != int(match[3]):
            raise GraphcError(f"the dim '{match[2]}' is given as {sizes[match[2]]} and as {match[3]}")
        axes.append(match[2] or int(match[1]))
    return InputForm(tuple(axes), parse_dtype(dtype.strip()) if dtype else None)


def spec_path(output: str | os.PathLike[str], *sources: object) -> Path:
    """The path, if writing the spec and its weights there loses nothing but an earlier import."""
    path = Path(output)
    if path.suffix.lower() not in SPEC_SUFFIXES:
        raise GraphcError(f"cannot write {path}: the name of a spec ends in {', '.join(SPEC_SUFFIXES)}")
    beside = weights_path(path)
    given = [source for source in sources if isinstance(source, str | os.PathLike) and os.path.exists(source)]

    def is_given(place: Path) -> bool:
        return os.path.exists(place) and any(os.path.samefile(source, place) for source in given)

    if is_given(beside):
        raise GraphcError(f"the weights would overwrite {beside}, which this import reads; choose another output")
    if os.path.exists(beside) and not _is_imported(beside):
        raise GraphcError(
            f"the weights would overwrite {beside}, which graphc import did not write; choose another output"
        )
    if is_given(path.parent) and (beside.name in USUAL or not library_file(path.parent)):
        raise GraphcError(f"{beside} would be taken for a part of the checkpoint there; write to another folder")
    _check_is_spec(path)
    return path


def _is_imported(weights: Path) -> bool:
    try:
        return bool(Reader(weights).metadata == _IMPORTED)
    except Exception:  # whatever a damaged file raises
        return False


def _check_is_spec(path: Path) -> None:
    """Such a name may as well be that of a model's configuration."""
    with writing(path):
        text = path.read_bytes() if path.is_file() else b""
    if text.strip() and not re.search(rb"""(^|[{,])\W*graphc["']?\s*:""", text, re.MULTILINE):
        raise GraphcError(f"the spec would overwrite {path}, which is not a spec; choose another output")


def weights_path(path: Path) -> Path:
    return path.with_suffix(".safetensors")


def save(imported: Imported, path: Path) -> dict[Path, Imported]:
    """Write the specs and the weights, all or none. Gives what each spec's file holds."""
    specs = {path: imported}
    specs |= {path.with_stem(f"{path.stem}_{word}"): other for word, other in imported.companions.items()}
    for each in specs:
        _check_is_spec(each)
    if METADATA in imported.weights:
        raise GraphcError(f"cannot write {weights_path(path)}: no tensor in it may be called {METADATA}")
    with replacing(*([] if imported.in_place else [weights_path(path)]), *specs) as staged:
        if not imported.in_place:
            layout = {key: (tensor.dtype, tensor.shape) for key, tensor in imported.weights.items()}
            with staged[0].open("wb") as file:
                write(file, imported.weights.items(), layout, _IMPORTED)
        for place, spec in zip(staged[-len(specs) :], specs.values(), strict=True):
            place.write_text(spec_text(spec, as_json=path.suffix.lower() == ".json"), encoding="utf-8")
    return specs
