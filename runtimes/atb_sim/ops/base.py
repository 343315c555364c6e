"""The interface of a simulated operation, and checks that many operations share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import zip_longest

import torch

from ..descriptors import I32, Descriptor, Shape, dtype_name
from ..errors import AtbRefusalError, require

Descriptors = Sequence[Descriptor]
Tensors = Sequence[torch.Tensor]


class Op(ABC):
    """The constructor checks the parameters, `infer` checks shapes and dtypes, and `launch` checks values."""

    input_count = 1
    output_count = 1
    works_in_place = False
    # For each output that is only partly written, the input that it must be.
    updated_inputs: tuple[int, ...] = ()
    # The inputs for which `launch` gets the host copy.
    host_inputs: tuple[int, ...] = ()

    @abstractmethod
    def infer(self, inputs: Descriptors) -> Descriptors:
        """Refuse inputs that the operation does not take, and describe its outputs."""

    @abstractmethod
    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        """Write the outputs. Copying a float32 result into one is the final rounding."""

    def may_overwrite(self, input_position: int, output_position: int) -> bool:
        return self.works_in_place


def require_dtype(tensor: Descriptor, allowed: Sequence[torch.dtype], role: str) -> None:
    if tensor.dtype not in allowed:
        raise AtbRefusalError(f"{role} must be {' or '.join(map(dtype_name, allowed))}, not {dtype_name(tensor.dtype)}")


def require_one_dtype(tensors: Descriptors, roles: str) -> None:
    if len({tensor.dtype for tensor in tensors}) > 1:
        found = ", ".join(dtype_name(tensor.dtype) for tensor in tensors)
        raise AtbRefusalError(f"{roles} must have the same dtype, as nothing is promoted; got {found}")


def require_rank(tensor: Descriptor, allowed: Sequence[int], role: str) -> None:
    if tensor.rank not in allowed:
        raise AtbRefusalError(f"{role} must have rank {' or '.join(map(str, allowed))}; got {tensor}")


def require_matching_caches(keys: Descriptor, values: Descriptor) -> None:
    require(
        keys.shape[:3] == values.shape[:3], f"the caches must agree on their first three axes; got {keys} and {values}"
    )


def wrapped_axis(axis: int, tensor: Descriptor, key: str) -> int:
    require(-tensor.rank <= axis < tensor.rank, f"{key} {axis} is not an axis of {tensor}")
    return axis % tensor.rank


def broadcast(first: Descriptor, second: Descriptor, roles: str) -> Shape:
    pairs = list(zip_longest(reversed(first.shape), reversed(second.shape), fillvalue=1))
    require(
        all(left == right or 1 in (left, right) for left, right in pairs),
        f"{roles} must broadcast together; got {first} and {second}",
    )
    return tuple(max(pair) for pair in reversed(pairs))


def host_lengths(tensor: Descriptor, role: str) -> list[int]:
    """The values of an int32 input that the operation reads on the host."""
    require_dtype(tensor, (I32,), role)
    if tensor.host is None:
        raise AtbRefusalError(
            f"{role} needs a host copy: it must be a graph input that is also given in `bind`, "
            "or that is a CPU tensor in torch_atb"
        )
    return tensor.host.tolist()
