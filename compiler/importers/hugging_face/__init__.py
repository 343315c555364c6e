"""A Hugging Face folder of a decoder, as prefill, extend and decode specs.

The Llama family fills in the params of the shipped specs. Any other model is traced from the transformers library.
"""

from __future__ import annotations

import importlib.util
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import GraphcError, TargetError, UnsupportedError, listing
from ..base import Imported, Quantization, Request
from ..common.pretrained import release, silent_library
from . import llama
from .config import DTYPES, FAMILIES, BeyondTheSpecsError, is_harmless, read_settings
from .library import Library
from .loading import library_config

_OLDEST_TO_TRACE = (5, 0)
_QUANTIZED = "quantization_config"
_READ_HERE = ("auto_map", _QUANTIZED, "compression_config")


def read(folder: Path, request: Request) -> Imported:
    request.allow_only("a Hugging Face model", "weights")
    if (folder / "adapter_config.json").is_file() and not (folder / "config.json").exists():
        raise GraphcError(f"{folder} holds only an adapter; merge it into its base model with peft, and save that")
    settings = read_settings(path := folder / "config.json")
    model_type = settings.get("model_type")
    if not isinstance(model_type, str):
        raise GraphcError(f"{path} is not a model's configuration: it has no model_type")
    can_trace = importlib.util.find_spec("transformers") is not None
    if model_type in FAMILIES and not (request.traced or request.quantization):
        try:
            return llama.read(folder, request)
        except BeyondTheSpecsError as error:
            # The library would pass over a key that it does not know, and so would a trace of its model.
            if not (can_trace and release() >= _OLDEST_TO_TRACE and error.keys <= _known_keys(model_type)):
                raise
    if not can_trace or release() < _OLDEST_TO_TRACE:
        raise TargetError(
            f"this {model_type} model is imported by tracing, which needs the transformers library: "
            "pip install 'transformers>=5'"
        )
    return _traced(folder, settings, request)


def _known_keys(model_type: str) -> set[str]:
    import transformers

    known = {*vars(transformers.AutoConfig.for_model(model_type)), "rope_scaling", "rope_theta", "torch_dtype"}
    return known - {"architectures"}


def _traced(folder: Path, settings: Mapping[str, Any], request: Request) -> Imported:
    from .traced import decoder

    path, checkpoint = folder / "config.json", request.weights
    config = library_config(folder)
    text = config.get_text_config(decoder=True)
    quantization = request.quantization
    if not quantization and (scheme := getattr(config, _QUANTIZED, None) or getattr(text, _QUANTIZED, None)):
        method = scheme.get("quant_method", "an unnamed method") if isinstance(scheme, Mapping) else scheme
        raise UnsupportedError(
            f"{path} has a quantization_config ({method}), "
            "but the weights do not come from a quantised checkpoint folder"
        )
    if checkpoint is None:
        shapes = None
    else:
        shapes = quantization.shapes if quantization else {key: tuple(x.shape) for key, x in checkpoint.items()}
    dtype = str(config.dtype or text.dtype or _usual_dtype(checkpoint or {}, shapes or {})).removeprefix("torch.")
    if dtype not in DTYPES:
        raise UnsupportedError(f"{path} has the dtype {dtype}, which is none of {', '.join(DTYPES)}")
    try:
        with silent_library():
            found = decoder(config, shapes, quantization, request.name or config.model_type, dtype)
    except GraphcError as error:
        kind = type(error) if isinstance(error, UnsupportedError | TargetError) else GraphcError
        raise kind(f"{folder}: {error.message}") from None
    for key, copy in found.copies:
        assert checkpoint is not None
        if quantization and copy.removesuffix(".weight") in quantization.linears:
            advice = "set tie_word_embeddings to false in config.json to use the quantised tensor"
            raise UnsupportedError(f"{folder} has tie_word_embeddings, but its {copy} is quantised; {advice}")
        if not (checkpoint[key] == checkpoint[copy]).all():
            raise GraphcError(f"{folder} has tie_word_embeddings, but its {copy} differs from its {key}")

    caveats = list(quantization.notes if quantization else ())
    if found.limit:
        caveats.append(
            f"A position of {found.limit.positions:,} or more is an error, "
            f"because {found.limit.why} from that position on."
        )
    if "auto_map" in settings:
        caveats.append(
            "The spec follows the model's code in the transformers library. "
            "The custom code that auto_map names is never run."
        )
    unread = [key for key, value in settings.items() if value is not None and not is_harmless(key)]
    unread = [key for key in unread if key not in _READ_HERE]
    if unread := [key for key in unread if not re.search(rf"\b{re.escape(key)}\b", found.code)]:
        caveats.append(f"The transformers library does not read these keys of config.json: {listing(unread, 12)}.")
    most = found.limit.positions if found.limit else getattr(text, "max_position_embeddings", None)
    weights = sum(map(math.prod, (shapes or {}).values()))
    return Library(folder, request, found.vocabulary, most, weights).imported(
        found.specs, checkpoint or {}, (), caveats, in_place=True, unfit=_unfit(quantization, found.added_biases)
    )


def _unfit(quantization: Quantization | None, added_biases: bool) -> str:
    """Why the library's float model, given the widened weights, does not compute what the specs do."""
    if not quantization:
        return ""
    if quantization.caches or any(each.activations != "float" for each in quantization.linears.values()):
        return "the float model in transformers has no quantised activations or caches"
    lacking = quantization.norm_biases or added_biases
    return "the model in transformers lacks some of the checkpoint's biases" if lacking else ""


def _usual_dtype(checkpoint: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> Any:
    matrices = (checkpoint[key] for key, shape in shapes.items() if len(shape) == 2 and key in checkpoint)
    return next((matrix.dtype for matrix in matrices if matrix.is_floating_point()), "float32")
