"""Keeps a device's plugin that cannot load, such as torch_npu without CANN, from taking torch with it.

From 2.5 on, `import torch` imports every installed plugin, and fails if one does.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import os
import sys

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def switch_off_autoload() -> None:
    """For graphc's own processes. A runtime imports the plugin of its device itself, and says what is wrong with it."""
    os.environ[_AUTOLOAD] = "0"


def import_torch() -> None:
    """For the user's process, whose own code may count on the plugins: those that work are still loaded."""
    if "torch" in sys.modules or _AUTOLOAD in os.environ:
        return
    switch_off_autoload()
    try:
        importlib.import_module("torch")
    finally:
        del os.environ[_AUTOLOAD]
    for plugin in importlib.metadata.entry_points(group="torch.backends"):
        with contextlib.suppress(Exception, SystemExit):
            plugin.load()()
