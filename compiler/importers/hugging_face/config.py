"""Turns a config.json into the params of the shipped Llama specs. A key that is not known to be harmless is refused."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import GraphcError, UnsupportedError


class BeyondTheSpecsError(UnsupportedError):
    keys: set[str]
    """Those of the configuration that the Llama specs cannot follow."""


@dataclass(frozen=True)
class Family:
    architecture: str
    defaults: dict[str, Any]
    """What the transformers library takes for an absent key. A family reads no optional key that is not here."""


_COMMON = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "tie_word_embeddings": False,
}
_LLAMA = {**_COMMON, "vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048}
_MISTRAL = {**_LLAMA, "intermediate_size": 14336, "max_position_embeddings": 131072, "num_key_value_heads": 8}
_QWEN = {**_COMMON, "vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768}
_QWEN |= {"num_key_value_heads": 32, "use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
FAMILIES = {
    "llama": Family("LlamaForCausalLM", {**_LLAMA, "attention_bias": False, "mlp_bias": False}),
    "mistral": Family("MistralForCausalLM", {**_MISTRAL, "sliding_window": 4096}),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN),
    "qwen3": Family("Qwen3ForCausalLM", {**_QWEN, "head_dim": 128, "attention_bias": False}),
}
_SIZES = {
    "depth": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "intermediate": "intermediate_size",
    "vocab": "vocab_size",
    "max_positions": "max_position_embeddings",
}
_ONLY: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    **dict.fromkeys(("attention_bias", "mlp_bias", "rope_interleaved", "use_mrope", "use_sliding_window"), (False,)),
    **dict.fromkeys(("add_cross_attention", "is_encoder_decoder", "tie_encoder_decoder"), (False,)),
    "pruned_heads": ({},),
}
"""The values that mean what the specs compute, for a key that the family does not read."""
RUN_OPTIONS = {
    *("use_cache", "cache_implementation", "attn_implementation", "_attn_implementation", "is_decoder"),
    *("_attn_implementation_autoset", "return_dict", "output_attentions", "output_hidden_states", "torchscript"),
    *("chunk_size_feed_forward", "use_bfloat16", "tf_legacy_loss"),
}
"""How the library runs the model. The check goes by the library's own defaults."""
_HARMLESS = {
    *("_name_or_path", "_commit_hash", "transformers_version", "transformers.js_config", "is_llama_config"),
    *("unsloth_version", "unsloth_fixed", "id2label", "label2id", "num_labels", "problem_type", "tokenizer_class"),
    "transformers_weights",
    *RUN_OPTIONS,
    # How it was trained
    *("initializer_range", "attention_dropout", "pretraining_tp", "gradient_checkpointing", "max_sequence_length"),
    *("finetuning_task", "task_specific_params"),
    # How tokens are chosen from the logits
    *("do_sample", "temperature", "top_k", "top_p", "typical_p", "max_length", "min_length", "num_beams"),
    *("num_beam_groups", "diversity_penalty", "repetition_penalty", "length_penalty", "no_repeat_ngram_size"),
    *("encoder_no_repeat_ngram_size", "num_return_sequences", "early_stopping", "output_scores"),
    *("return_dict_in_generate", "remove_invalid_values", "suppress_tokens", "begin_suppress_tokens"),
    *("max_new_tokens", "min_new_tokens", "min_p", "bad_words_ids", "exponential_decay_length_penalty", "prefix"),
}
_FULL, _SLIDING = "full_attention", "sliding_attention"
DTYPES = ("float32", "float16", "bfloat16", "float64")


@dataclass(frozen=True)
class Config:
    model_type: str
    params: dict[str, Any]
    dtype: str | None
    stop: int | None = None
    """A window that the specs cannot follow. They are exact for that many positions."""


class _Settings:
    """A mapping that is emptied as it is read, so that what is left is what nothing implements."""

    def __init__(self, given: dict[str, Any], defaults: dict[str, Any], problems: list[str], prefix: str = "") -> None:
        self.left, self.defaults, self.problems, self.prefix = dict(given), defaults, problems, prefix

    def take(self, key: str) -> Any:
        return self.left.pop(key, self.defaults.get(key))

    def refuse(self, key: str, value: Any, why: str) -> None:
        text = json.dumps(value)
        self.problems.append(f"{self.prefix}{key}: {text if len(text) <= 60 else text[:57] + '...'} {why}")

    def number(self, key: str, null: float | None = None, *, whole: bool = False) -> Any:
        """`null` is what that stands for, if it may."""
        value = self.take(key)
        if value is None and null is not None:
            return null
        if type(value) in ((int,) if whole else (int, float)) and 0 < value < math.inf:
            return value
        self.refuse(key, value, f"must be a positive {'whole ' * whole}number")
        return 1

    def flag(self, key: str) -> bool:
        if key not in self.defaults:
            return False
        if not isinstance(value := self.take(key), bool):
            self.refuse(key, value, "must be true or false")
        return bool(value)

    def refuse_the_rest(self) -> None:
        for key, value in self.left.items():
            if value is None or is_harmless(key) or value in _ONLY.get(key, ()):
                continue
            if key in _ONLY:
                self.refuse(key, value, f"is not implemented; only {json.dumps(_ONLY[key][0])} is")
            elif key == "auto_map":
                self.refuse(key, value, "names the model's own code, which graphc never runs")
            else:
                self.refuse(key, value, "is not implemented; remove the key if it does not affect the model's results")


def is_harmless(key: str) -> bool:
    return key in _HARMLESS or key.endswith("_token_id")


def read_settings(path: Path) -> dict[str, Any]:
    try:
        given = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise GraphcError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if not isinstance(given, dict):
        raise GraphcError(f"{path} is not a model's configuration: it must hold a JSON object")
    return given


def read_config(path: Path, cached_tokens: int) -> Config:
    """That of a model in `FAMILIES`. `cached_tokens` is the size of the specs' caches."""
    given = read_settings(path)
    model_type = given.pop("model_type")
    family = FAMILIES[model_type]
    settings = _Settings(given, family.defaults, [])
    without_head = family.architecture.replace("ForCausalLM", "Model")
    if (architectures := settings.take("architectures")) not in (None, [family.architecture], [without_head]):
        settings.refuse("architectures", architectures, f"is not implemented; only {family.architecture} is")
    newer, older = settings.take("dtype"), settings.take("torch_dtype")
    if (dtype := newer or older) not in (None, *DTYPES):
        settings.refuse("dtype" if newer else "torch_dtype", dtype, f"is none of {', '.join(DTYPES)}")
    params = _layer(settings, model_type)
    params |= _rope(settings, params["max_positions"])
    params |= _window(settings, params, cached_tokens)
    stop = params.pop("stop", None)
    settings.refuse_the_rest()
    if settings.problems:
        count = len(settings.problems)
        heading = f"{path} has {count} setting{'s' * (count > 1)} that the Llama specs do not support:"
        error = BeyondTheSpecsError("\n  ".join([heading, *settings.problems]))
        error.keys = {problem.partition(":")[0].partition(".")[0] for problem in settings.problems}
        raise error
    return Config(model_type, params, dtype, stop)


def _layer(settings: _Settings, model_type: str) -> dict[str, Any]:
    params = {param: settings.number(key, whole=True) for param, key in _SIZES.items()}
    params["kv_heads"] = settings.number("num_key_value_heads", params["heads"], whole=True)
    params["head_dim"] = settings.number("head_dim", params["hidden"] // params["heads"], whole=True)
    if params["heads"] % params["kv_heads"]:
        settings.refuse("num_key_value_heads", params["kv_heads"], f"does not divide the {params['heads']} heads")
    if params["head_dim"] % 2 or not params["head_dim"]:
        settings.refuse("head_dim", params["head_dim"], "must be positive and even, for the rope")
    if model_type == "qwen2":
        settings.take("attention_bias")  # its q, k and v have one, and its o has none, whatever this says
    bias = settings.flag("attention_bias")
    return params | {
        "eps": settings.number("rms_norm_eps"),
        "tied": settings.flag("tie_word_embeddings"),
        "qkv_bias": bias or model_type == "qwen2",
        "o_bias": bias,
        "mlp_bias": settings.flag("mlp_bias"),
        "qk_norm": model_type == "qwen3",
    }


def _rope(settings: _Settings, max_positions: int) -> dict[str, Any]:
    older, newer = settings.take("rope_scaling"), settings.take("rope_parameters")
    key, given = ("rope_scaling", older) if older else ("rope_parameters", newer or {})
    if not isinstance(given, dict):
        settings.refuse(key, given, "must be a mapping")
        given = {}
    rope = _Settings(given, {"rope_theta": settings.take("rope_theta")}, settings.problems, f"{key}." * bool(given))
    kind = rope.left.pop("rope_type", rope.left.pop("type", "default"))
    params = {"rope_theta": rope.number("rope_theta"), "rope_scaling": {"text": "none" if kind == "default" else kind}}
    if kind not in ("default", "linear", "llama3", "yarn"):
        rope.refuse("rope_type", kind, "is not implemented; linear, llama3 and yarn are")
        return params
    trained = rope.number("original_max_position_embeddings", max_positions, whole=True)
    if kind != "default":
        params["rope_factor"] = factor = rope.number("factor", max_positions / trained if kind == "yarn" else None)
    if kind == "llama3":
        slow, fast = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    elif kind == "yarn":
        slow, fast = rope.number("beta_slow", 1), rope.number("beta_fast", 32)
        params["rope_gain"] = rope.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
        if (truncate := rope.left.pop("truncate", True)) is not True:
            rope.refuse("truncate", truncate, "is not implemented; only true is")
    if kind in ("llama3", "yarn"):
        if fast <= slow and not settings.problems:
            rope.refuse("high_freq_factor" if kind == "llama3" else "beta_fast", fast, f"must be above {slow}")
        params |= {"rope_trained_positions": trained, "rope_slow_turns": slow, "rope_fast_turns": fast}
    rope.refuse_the_rest()
    return params


def _window(settings: _Settings, params: dict[str, Any], cached_tokens: int) -> dict[str, Any]:
    """In the specs, the layers from `full_layers` on slide.

    Any other model is exact until a sequence fills its window, so its positions `stop` there.
    """
    first, kinds, depth = settings.take("max_window_layers"), settings.take("layer_types"), params["depth"]
    by_layer = "use_sliding_window" in settings.defaults
    if by_layer:
        slides = _SLIDING in str(kinds) if kinds else not isinstance(first, int) or first < depth
        if not (settings.flag("use_sliding_window") and slides):
            settings.left["sliding_window"] = None
    window = settings.number("sliding_window", math.inf, whole=True)
    known = (_FULL, _SLIDING) if window < math.inf else (_FULL,)
    if kinds is not None and not (isinstance(kinds, list) and all(kind in known for kind in kinds)):
        settings.refuse("layer_types", kinds, f"is not implemented; only {' and '.join(known)} layers are")
        kinds = None
    if window == math.inf:
        return {"window": "inf"}
    full = 0 if not by_layer else kinds.count(_FULL) if kinds else max(first, 0) if isinstance(first, int) else 0
    if "sliding_window" in settings.defaults and _FULL not in (kinds or [])[full:]:
        return {"window": window, "full_layers": full}
    if window < (least := min(params["max_positions"], cached_tokens)):
        why = f"is not implemented for these layers, unless it covers at least {least} positions"
        settings.refuse("sliding_window", window, why)
    return {"window": "inf", "stop": window}
