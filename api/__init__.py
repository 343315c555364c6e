"""graphc: describe a model once, lower it to accelerator backends, and find the node that is wrong.

The names in `__all__` are the public Python surface. Every other module and name is private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .compiler.errors import GraphcError, TargetError, UnsupportedError
from .compiler.version import VERSION as __version__

if TYPE_CHECKING:
    from ._build import build
    from ._generate import Token, generate
    from ._import import import_model
    from ._load import load
    from ._model import Model, compile
    from ._record import record
    from ._verify import verify
    from .compiler.ir import Graph
    from .verifier.report.verification import Report

__all__ = [
    "Graph",
    "GraphcError",
    "Model",
    "Report",
    "TargetError",
    "Token",
    "UnsupportedError",
    "__version__",
    "build",
    "compile",
    "generate",
    "import_model",
    "load",
    "record",
    "verify",
]

# Imported on first use, so that `check` and `build` start without torch.
_HOMES = {
    "build": "._build",
    "load": "._load",
    **dict.fromkeys(("Token", "generate"), "._generate"),
    **dict.fromkeys(("Model", "compile"), "._model"),
    "import_model": "._import",
    "record": "._record",
    "verify": "._verify",
    "Graph": ".compiler.ir",
    "Report": ".verifier.report.verification",
}
_WITH_TORCH = ("._model", "._generate", "._import", "._record", "._verify", ".verifier.report.verification")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'graphc' has no attribute '{name}'")
    if _HOMES[name] in _WITH_TORCH:
        importlib.import_module(".runtimes.plugins", __name__).import_torch()
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
