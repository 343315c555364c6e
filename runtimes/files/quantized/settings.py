"""Finds the settings that say how a folder is quantised, and checks their values."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from ....compiler.errors import GraphcError, UnsupportedError
from ..folders import CONFIG, QUANTIZER_CONFIGS, modelslim_description

MODELSLIM = "msModelSlim"


@dataclass(frozen=True)
class Settings:
    """An object in a JSON file. An entry that is null counts as absent."""

    path: Path
    values: Mapping[str, Any]
    trail: str = ""

    def get(self, key: str, default: Any = None) -> Any:
        return default if (value := self.values.get(key)) is None else value

    def part(self, key: str) -> Settings:
        if not isinstance(values := self.get(key, {}), dict):
            self.wrong(key, "an object")
        return Settings(self.path, values, f"{self.trail}{key}.")

    def choice(self, key: str, allowed: Sequence[Any], default: Any = None) -> Any:
        value = self.get(key, default)
        if (value := value.lower() if isinstance(value, str) else value) not in allowed:
            self.refuse(key, f"graphc reads {', '.join(map(json.dumps, allowed))}")
        return value

    def size(self, key: str) -> int:
        if type(value := self.get(key)) is not int or value < 1:
            self.wrong(key, "a whole number, 1 or more")
        return value

    def block(self, key: str) -> tuple[int, int]:
        value = self.get(key)
        if not isinstance(value, list) or len(value) != 2 or any(type(size) is not int or size < 1 for size in value):
            self.wrong(key, "two sizes, such as [128, 128]")
        return value[0], value[1]

    def refuse(self, key: str, advice: str = "") -> NoReturn:
        raise UnsupportedError(f"{self._shown(key)}, which graphc does not read{advice and '; ' + advice}")

    def wrong(self, key: str, wanted: str) -> NoReturn:
        raise GraphcError(f"{self._shown(key)}, and it must be {wanted}")

    def _shown(self, key: str) -> str:
        text = json.dumps(self.get(key))
        return f"{self.path} gives {self.trail}{key} as {text if len(text) < 100 else text[:96] + ' ...'}"


def model_settings(folder: Path) -> Settings:
    """The language model's part of config.json. What is wrong with that file is for its importer to say."""
    try:
        config = _read(folder / CONFIG).values
    except GraphcError:
        config = {}
    text = config.get("text_config")
    own = {key: value for key, value in text.items() if value is not None} if isinstance(text, dict) else {}
    return Settings(folder / CONFIG, {**config, **own})


def find(folder: Path) -> tuple[str, Settings] | None:
    """The name of the method and its settings, or None for a float folder."""
    if description := modelslim_description(folder):
        return MODELSLIM, _read(description)
    config = model_settings(folder)
    for key in ("quantization_config", "compression_config"):
        if config.get(key):
            settings = config.part(key)
            if settings.get("model_quant_type"):
                return MODELSLIM, settings
            guess = "bitsandbytes" if settings.get("load_in_8bit") or settings.get("load_in_4bit") else "unnamed"
            return str(settings.get("quant_method", guess)).lower(), settings
    for name, (method, mark) in QUANTIZER_CONFIGS.items():
        if (folder / name).is_file() and (settings := _read(folder / name)).get(mark):
            return str(settings.get("quant_method", method)).lower(), settings
    return None


def _read(path: Path) -> Settings:
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise GraphcError(f"cannot read {path}: {error}") from None
    if not isinstance(values, dict):
        raise GraphcError(f"{path} must hold an object, and holds a {type(values).__name__}")
    return Settings(path, values)
