"""The module objects that a program gets when it imports `torch_npu`, `_libatb_torch`, `torch_atb` or `acl`."""

from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch

from . import groups, torch_atb
from .bindings import BaseOperation, GraphOperation, Operation
from .device import NpuTensor, check_device, device_count, own_device
from .errors import NotSimulatedError
from .formats import NCHW, ND, format_of


class Stream:
    """Simulated launches finish before they return, so there is never anything to wait for."""

    npu_stream = 1  # the raw handle

    def synchronize(self) -> None:
        """Return at once."""

    def query(self) -> bool:
        return True


_STREAM = Stream()


def _about_device(answer: object) -> Callable[..., object]:
    """Make a function that takes an optional device and always gives the same answer."""

    def ask(device: object = None) -> object:
        check_device(device)
        return answer

    return ask


def _get_npu_format(tensor: torch.Tensor) -> int:
    if not isinstance(tensor, NpuTensor):
        raise RuntimeError("only a tensor on the NPU has a storage format")
    return format_of(tensor)


def _npu_format_cast(tensor: torch.Tensor, acl_format: int) -> torch.Tensor:
    if {_get_npu_format(tensor), acl_format} - {NCHW, ND}:
        raise NotSimulatedError(f"a cast from storage format {format_of(tensor)} to format {acl_format}")
    return tensor


def _seed(seed: int) -> None:
    """Simulated tensors draw their random numbers from the CPU's generator."""
    torch.default_generator.manual_seed(seed)


def _module(name: str, **members: object) -> ModuleType:
    module = ModuleType(name, f"The ATB simulator's stand-in for {name}.")
    module.__spec__ = ModuleSpec(name, loader=None)
    vars(module).update(members)
    return module


NPU = _module(
    "torch_npu.npu",
    is_available=lambda: True,
    is_initialized=lambda: True,
    is_bf16_supported=lambda: True,
    device_count=device_count,
    current_device=own_device,
    init=lambda: None,
    empty_cache=lambda: None,
    set_compile_mode=lambda jit_compile=False: None,
    set_device=_about_device(None),
    synchronize=_about_device(None),
    current_stream=_about_device(_STREAM),
    default_stream=_about_device(_STREAM),
    get_device_name=_about_device("Ascend910B (simulated)"),
    manual_seed=_seed,
    manual_seed_all=_seed,
)

TORCH_NPU = _module(
    "torch_npu",
    __path__=[],
    __version__=f"{torch.__version__.partition('+')[0]}+simulated",
    npu=NPU,
    get_npu_format=_get_npu_format,
    npu_format_cast=_npu_format_cast,
    npu_format_cast_=_npu_format_cast,
)

# CANN's own module. Programs for `torch_atb` make their streams with it. The status 0 means success.
ACL = _module("acl", rt=_module("acl.rt", create_stream=lambda: (Stream.npu_stream, 0), destroy_stream=lambda _: 0))

TORCH_ATB = _module("torch_atb", **torch_atb.MEMBERS)

LIBATB_TORCH = _module(
    "_libatb_torch",
    Operation=Operation,
    BaseOperation=BaseOperation,
    GraphOperation=GraphOperation,
    init_process_group=groups.init_process_group,
    new_group=groups.new_group,
    get_backend=groups.get_backend,
    is_process_group_initialized=groups.is_process_group_initialized,
)
