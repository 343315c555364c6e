"""Lets the transformers library read a decoder's configuration."""

from __future__ import annotations

import json
import re
import tempfile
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
        if library.CONFIG_MAPPING[model_type] not in library.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise UnsupportedError(f"{path} describes a {model_type} model, which is not a decoder; {_OTHER_WAYS}")
        if not isinstance(names := settings.get("architectures") or [], list):
            raise GraphcError(f"architectures in {path} must be a list of class names, and is {json.dumps(names)}")
        if heads := [name for name in names if _OTHER_HEAD.search(str(name))]:
            raise UnsupportedError(f"{path} describes a {heads[0]}, which does not generate text; {_OTHER_WAYS}")
        dropped = RUN_OPTIONS - {"is_decoder"} | {"auto_map"}
        if isinstance(vocabulary, int) and isinstance(padding, int) and padding >= vocabulary:
            dropped |= {"pad_token_id"}  # only training reads it, and the library refuses this one
        kept = {key: value for key, value in settings.items() if key not in dropped}
        with tempfile.TemporaryDirectory(prefix="graphc-") as scratch:
            try:
                # AutoConfig may pick another class than the model_type's, as for a mistral that has layer_types.
                kept = _for_layer_types(kept, library.MistralConfig) if model_type == "mistral" else kept
                Path(scratch, path.name).write_text(json.dumps(kept))
                return library.AutoConfig.from_pretrained(scratch, trust_remote_code=False)
            except Exception as error:  # each configuration checks its keys in its own way
                cause = " ".join(str(error).split())
                raise GraphcError(f"the transformers library refuses {path}: {cause}") from None


def _for_layer_types(settings: dict[str, Any], mistral: Any) -> dict[str, Any]:
    """The class that the library then picks cannot run without a window, and has no default for the head's size."""
    plain = {key: value for key, value in settings.items() if key != "layer_types"}
    if not settings.get("layer_types") or settings.get("sliding_window", True) is None:
        return plain
    return settings | {"head_dim": mistral.from_dict(plain).head_dim}
