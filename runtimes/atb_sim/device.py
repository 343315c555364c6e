"""Simulated NPU tensors: CPU memory in a tensor subclass that follows torch's rules for a second device."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .formats import NCDHW, format_of, mark_new

Function = Callable[..., Any]
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

# Native half-precision products are very slow on a CPU; the device accumulates them in float32.
_PRODUCTS = frozenset(
    {"matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "dot", "addmm", "baddbmm", "linear", "einsum"}
    | {"conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"}
)
_UNINITIALISED = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})
# These take tensors from both sides; the result lives where the first argument does.
_CROSS_DEVICE = frozenset(
    {"copy_", "__getitem__", "__setitem__", "index_put", "index_put_", "view_as", "reshape_as", "expand_as"}
    | {"is_same_size", "_has_compatible_shallow_copy_type"}
)


class NpuDevice(str):
    """Stands in for `torch.device("npu")`, which torch cannot make without a change that lasts for the process.

    It is a string so that torch's argument parser takes it wherever a device goes.
    """

    type = "npu"

    @property
    def index(self) -> int | None:  # type: ignore[override]
        number = self.partition(":")[2]
        return int(number) if number else None

    def __repr__(self) -> str:
        return "device(type='npu')" if self.index is None else f"device(type='npu', index={self.index})"


def device_count() -> int:
    """The simulated host has one NPU for each rank that runs on it."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def own_device() -> int:
    """The only NPU that this process can use."""
    return int(os.environ.get("LOCAL_RANK", "0"))


def _own_name() -> NpuDevice:
    return NpuDevice(f"npu:{own_device()}")


class NpuTensor(torch.Tensor):
    """A tensor on the simulated NPU."""

    is_npu = True

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Iterable[type], args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        return _dispatch(func, args, kwargs or {})

    def npu(self, device: object = None, non_blocking: bool = False) -> torch.Tensor:
        return to_npu(self, device)

    def get_device(self) -> int:
        return own_device()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{repr(as_host(self))[:-1]}, device='{_own_name()}')"

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.dim() == 0 else format(str(self), format_spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        duplicate = as_device(as_host(self).detach().clone()).requires_grad_(self.requires_grad)
        duplicate.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return duplicate

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Save as a host tensor, so that the file loads without the simulator."""
        return as_host(self).detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


class NpuMode(TorchFunctionMode):
    """Catches the calls that ask for the NPU without involving an NPU tensor, such as factories."""

    def __torch_function__(
        self, func: Function, types: Iterable[type], args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _SPECIAL or _names_npu(kwargs.get("device")):
            return _dispatch(func, args, kwargs)
        return func(*args, **kwargs)


def as_device(tensor: torch.Tensor) -> torch.Tensor:
    """Return a simulated NPU tensor that shares the memory of `tensor`."""
    if isinstance(tensor, NpuTensor):
        return tensor
    with torch._C.DisableTorchFunction():
        if not tensor.is_cpu:
            raise ValueError(f"the simulated NPU can only share CPU memory, and this tensor is on {tensor.device}")
        return tensor.as_subclass(NpuTensor)


def as_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return a plain `torch.Tensor` that shares the memory of `tensor`."""
    if type(tensor) is torch.Tensor:
        return tensor
    with torch._C.DisableTorchFunction():
        return tensor.as_subclass(torch.Tensor)


def to_npu(tensor: torch.Tensor, device: object = None, non_blocking: bool = False) -> torch.Tensor:
    """`Tensor.npu`: copy a host tensor to the simulated NPU."""
    check_device(device)
    return tensor if isinstance(tensor, NpuTensor) else as_device(mark_new(tensor.clone()))


def check_device(device: object) -> None:
    """Refuse anything but None, or the number or name of a simulated NPU."""
    number = str(device).removeprefix("npu:")
    if device is not None and number != "npu" and not (number.isdigit() and int(number) == own_device()):
        raise RuntimeError(f"invalid NPU device '{device}': each simulated process has one NPU, here {_own_name()}")


def fill_with_garbage(tensor: torch.Tensor) -> torch.Tensor:
    """Make a read of unwritten memory show: NaN for floats, the largest value for integers."""
    if tensor.is_floating_point() or tensor.is_complex():
        tensor.detach().fill_(float("nan"))
    else:
        tensor.fill_(True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max)
    return tensor


def _names_npu(device: object) -> bool:
    return isinstance(device, str | torch.device) and str(device).partition(":")[0] == "npu"


def _tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple) and any(isinstance(item, torch.Tensor | list | tuple) for item in value):
        items = [_map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_make") else type(value)(items)
    return value


def _dispatch(func: Function, args: Arguments, kwargs: Keywords) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return _SPECIAL.get(getattr(func, "__name__", ""), _compute)(func, args, kwargs)


def _compute(func: Function, args: Arguments, kwargs: Keywords) -> Any:
    """Run an ordinary torch function on the CPU and put its results where the device would."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        attribute = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        if attribute in ("device", "is_cpu"):
            return _own_name() if attribute == "device" else False
        return _map_tensors(as_device, func(*args))
    if name in ("numpy", "__array__"):
        raise TypeError("a tensor on the simulated NPU cannot become a NumPy array; call .cpu() first")

    tensors = list(_tensors_in([*args, *kwargs.values()]))
    device = kwargs.get("device")
    on_npu = True
    if device is not None:
        on_npu = _names_npu(device)
        if on_npu:
            check_device(device)
            kwargs = {**kwargs, "device": "cpu"}
    elif name in _CROSS_DEVICE:
        on_npu = isinstance(tensors[0], NpuTensor)
    elif any(not isinstance(tensor, NpuTensor) and tensor.dim() > 0 for tensor in tensors):
        raise RuntimeError(f"{name}: all tensors must be on the same device, but found npu (simulated) and cpu")

    if name in _PRODUCTS and "out" not in kwargs:
        result = _accumulate_in_float32(func, args, kwargs, tensors)
    else:
        result = func(*args, **kwargs)
    if name in ("as_tensor", "asarray") and not (tensors and isinstance(tensors[0], NpuTensor) == on_npu):
        result = result.clone()
    is_new = on_npu and isinstance(result, torch.Tensor) and result.dim() == 5 and result._base is None
    if is_new and (device is not None or any(format_of(x) == NCDHW for x in tensors)) and name not in _CROSS_DEVICE:
        mark_new(result)
    if on_npu and name in _UNINITIALISED:
        fill_with_garbage(result)
    if on_npu and kwargs.get("requires_grad") and not isinstance(result, NpuTensor):
        return as_device(result.detach()).requires_grad_()  # a factory's result must be a leaf
    return _map_tensors(as_device, result) if on_npu else result


def _accumulate_in_float32(func: Function, args: Arguments, kwargs: Keywords, tensors: list[torch.Tensor]) -> Any:
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    if dtypes not in ({torch.float16}, {torch.bfloat16}):
        return func(*args, **kwargs)

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.is_floating_point() else tensor

    wide_kwargs = {key: _map_tensors(widen, value) for key, value in kwargs.items()}
    return func(*_map_tensors(widen, args), **wide_kwargs).to(dtypes.pop())


def _redirect_to_cpu(args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords, bool | None]:
    """Rewrite the arguments of `to` for the CPU. The flag says whether they ask for the NPU; None if for no device."""
    target = args[0] if args else next((kwargs[key] for key in ("device", "other", "tensor") if key in kwargs), None)
    if isinstance(target, torch.Tensor):
        return args, kwargs, isinstance(target, NpuTensor)
    if not _names_npu(target):
        return args, kwargs, False if isinstance(target, str | torch.device) else None
    check_device(target)
    return (("cpu", *args[1:]), kwargs, True) if args else (args, {**kwargs, "device": "cpu"}, True)


def _transfer(func: Function, args: Arguments, kwargs: Keywords) -> Any:
    """`to`, `type_as` and `cpu`: a change of side always copies."""
    source = args[0]
    rest, kwargs, wants_npu = _redirect_to_cpu(args[1:], kwargs)
    was_npu = isinstance(source, NpuTensor)
    if wants_npu is None:
        wants_npu = was_npu and func.__name__ != "cpu"
    result = func(source, *rest, **kwargs)
    if result is source and wants_npu != was_npu:
        result = source.clone()
    if wants_npu and result is not source and (not was_npu or format_of(source) == NCDHW):
        mark_new(result)
    return as_device(result) if wants_npu else result


def _parse_module_target(func: Function, args: Arguments, kwargs: Keywords) -> Any:
    """The argument parser behind `Module.to`."""
    args, kwargs, wants_npu = _redirect_to_cpu(args, kwargs)
    device, *rest = func(*args, **kwargs)
    return (_own_name() if wants_npu else device, *rest)


def _make_device(func: Function, args: Arguments, kwargs: Keywords) -> Any:
    """`torch.device(...)`."""
    kind = args[0] if args else kwargs.get("type", kwargs.get("device"))
    if not _names_npu(kind):
        return func(*args, **kwargs)
    index = args[1] if len(args) > 1 else kwargs.get("index")
    return NpuDevice(kind if index is None else f"{kind}:{index}")


def _set_attribute(func: Function, args: Arguments, kwargs: Keywords) -> None:
    """`tensor.data = other` moves the tensor to the other's side; modules move their parameters that way."""
    func(*args, **kwargs)
    tensor, value = args
    moves = isinstance(tensor, NpuTensor) != isinstance(value, NpuTensor)
    if moves and func.__self__.__name__ == "data":  # type: ignore[attr-defined]
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if isinstance(value, NpuTensor):
            tensor.__class__ = NpuTensor
            tensor._is_param = is_parameter
        else:
            tensor.__class__ = torch.nn.Parameter if is_parameter else torch.Tensor


_SPECIAL: dict[str, Callable[[Function, Arguments, Keywords], Any]] = {
    "to": _transfer,
    "type_as": _transfer,
    "cpu": _transfer,
    "_parse_to": _parse_module_target,
    "device": _make_device,
    "__set__": _set_attribute,
}
