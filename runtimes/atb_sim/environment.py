"""Makes the process look like an Ascend host for the length of a `with` block."""

import os
import sys
import threading
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from .device import NpuMode, to_npu
from .stand_ins import ACL, LIBATB_TORCH, NPU, TORCH_ATB, TORCH_NPU

_HOME_VARIABLE = "ATB_SPEED_HOME_PATH"


class _Installation:
    """The process-wide changes, kept for as long as any thread is inside a block."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._install()
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._undo.close()

    def _install(self) -> None:
        modules = {"torch_npu": TORCH_NPU, "torch_npu.npu": NPU, "torch.npu": NPU}
        modules |= {"_libatb_torch": LIBATB_TORCH, "torch_atb": TORCH_ATB, "acl": ACL}
        for name, module in modules.items():
            self._set_item(sys.modules, name, module)
        self._set_attribute(torch, "npu", NPU)
        self._set_attribute(torch.Tensor, "npu", to_npu)
        self._set_attribute(torch.Tensor, "is_npu", False)
        self._set_attribute(torch.nn.Module, "npu", _module_to_npu)
        if not os.environ.get(_HOME_VARIABLE):
            self._set_item(os.environ, _HOME_VARIABLE, str(Path(__file__).parent))
        # Programs append this folder to sys.path before they import _libatb_torch.
        library = os.path.join(os.environ[_HOME_VARIABLE], "lib")
        if library not in sys.path:
            self._undo.callback(_drop_from_path, library)

    def _set_item(self, mapping: MutableMapping[str, Any], key: str, value: object) -> None:
        if key in mapping:
            self._undo.callback(mapping.__setitem__, key, mapping[key])
        else:
            self._undo.callback(mapping.pop, key, None)
        mapping[key] = value

    def _set_attribute(self, owner: object, name: str, value: object) -> None:
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, value)


def _module_to_npu(module: torch.nn.Module, device: object = None) -> Any:
    return module._apply(lambda tensor: to_npu(tensor, device))  # type: ignore[no-untyped-call]


def _drop_from_path(folder: str) -> None:
    sys.path[:] = [entry for entry in sys.path if entry != folder]


_INSTALLATION = _Installation()
_THREAD = threading.local()


@contextmanager
def simulated() -> Iterator[None]:
    """Provide the simulated `torch_npu`, `_libatb_torch`, `torch_atb` and "npu" device inside the block.

    Blocks nest. Operations and tensors outlive the block that made them. Torch looks up device names per thread,
    so a thread that uses "npu" as a device enters a block of its own.
    """
    if getattr(_THREAD, "is_inside", False):
        yield
        return
    _THREAD.is_inside = True
    try:
        with _INSTALLATION, NpuMode():
            yield
    finally:
        _THREAD.is_inside = False
