"""Lets the transformers library read a decoder's configuration."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from ...errors import GraphcError, UnsupportedError
from ..common.pretrained import silent_library
from .config import RUN_OPTIONS, read_settings

_OTHER_WAYS = "import it through PyTorch or ONNX"
_OTHER_HEAD = re.compile(r"For(MaskedLM|PreTraining|QuestionAnswering|MultipleChoice|\w+Classification)$")


def library_config(folder: Path) -> Any:
    """That of a causal language model, with the library's own defaults for how to run it."""
    settings = read_settings(path := folder / "config.json")
    model_type, vocabulary, padding = settings["model_type"], settings.get("vocab_size"), settings.get("pad_token_id")
    with silent_library() as library:
        if model_type not in library.CONFIG_MAPPING:
            unknown = (
                f'{path} has the model_type "{model_type}", which transformers {library.__version__} does not know'
            )
            raise UnsupportedError(f"{unknown}; graphc never runs a model's own code")
        if (kind := library.CONFIG_MAPPING[model_type]) not in library.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise UnsupportedError(f"{path} is of a {model_type} model, which is not a decoder; {_OTHER_WAYS}")
        heads = [name for name in settings.get("architectures") or () if _OTHER_HEAD.search(str(name))]
        if heads:
            raise UnsupportedError(f"{path} is of a {heads[0]}, which does not generate text; {_OTHER_WAYS}")
        dropped = RUN_OPTIONS - {"is_decoder"} | {"auto_map"}
        if isinstance(vocabulary, int) and isinstance(padding, int) and padding >= vocabulary:
            dropped |= {"pad_token_id"}  # only training reads it, and the library refuses this one
        try:
            return kind.from_dict(_with_floats({key: settings[key] for key in settings.keys() - dropped}))
        except Exception as error:  # each configuration checks its keys in its own way
            raise GraphcError(f"the transformers library refuses {path}: {' '.join(str(error).split())}") from None


def _with_floats(value: Any) -> Any:
    """The library writes an infinity as `{"__float__": "Infinity"}`."""
    if isinstance(value, dict):
        is_float = value.keys() == {"__float__"}
        return float(value["__float__"]) if is_float else {key: _with_floats(item) for key, item in value.items()}
    return list(map(_with_floats, value)) if isinstance(value, list) else value
