"""Collects what a format's reader finds, under the keys that are the same for every format."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ....compiler.errors import UnsupportedError
from ..lazy import Lazy
from .description import Description, Linear
from .stored import FLOAT8, FLOATS, Read, Shape, Stored
from .weights import Contents, Input, Weight

_QUANTIZERS_OWN = ("weight_", "input_scale", "input_offset", "input_zero", "input_global", "output_scale", "kv_cache_")
_QUANTIZERS_OWN_TOO = {
    "qweight",
    "qzeros",
    "scales",
    "g_idx",
    "deq_scale",
    "quant_bias",
    "q_scale",
    "k_scale",
    "v_scale",
}
_OF_A_ROUTER = ("e_score_correction_bias", "expert_bias")
"""A router is a linear that may hold these beside its weight."""


class Conversion:
    def __init__(self, format: str, folder: Path, tensors: Mapping[str, Any]) -> None:
        self.stored, self.description = Stored(folder, tensors), Description(format)
        self._for_ops: dict[str, Read] = {}
        self._floats: dict[str, Read] = {}

    def tensors(self) -> Lazy:
        """The stored keys stay too, for a spec that unpacks them itself. A widened weight has used up its scale."""
        stored = self.stored.tensors
        kept = (key for key in stored if key.rpartition(".")[0] in self.description.linears)
        kept = (key for key in kept if not key.endswith(".bias"))  # a static layer's is in its integer bias already
        return Lazy({key: partial(stored.__getitem__, key) for key in kept} | self._for_ops)

    def dequantized(self) -> Lazy:
        return Lazy(self._floats)

    def note(self, text: str) -> None:
        if text not in self.description.notes:
            self.description.notes.append(text)

    def add_float(self, key: str, shape: Shape, read: Read, *, for_ops: bool = True) -> None:
        self.description.shapes[key], self._floats[key] = shape, read
        if for_ops:
            self._for_ops[key] = read

    def add_norm_bias(self, norm: str, read: Read) -> None:
        self.description.norm_biases.add(norm)
        self._for_ops[f"{norm}.bias"] = self._floats[f"{norm}.bias"] = read

    def add_cache(self, attention: str, width: int, parts: Mapping[str, Read]) -> None:
        """The parts are k_scale, v_scale, k_zero and v_zero."""
        self.description.caches[attention] = width
        self._for_ops |= {f"{attention}.quant.{name}": read for name, read in parts.items()}

    def add_linear(self, prefix: str, weight: Weight, input: Input, folded: tuple[Read, Read] | None = None) -> None:
        """`folded` has a static linear's whole scale, and an integer bias that holds its float bias too."""
        if weight.bits == 4 and weight.k % 2:
            raise UnsupportedError(
                f"{prefix} in {self.stored.folder} has 4-bit rows of the odd length {weight.k}; "
                "graphc needs an even length"
            )
        plain = weight.bits == 8 and weight.groups == 1 and weight.zeros is None
        weight_only = input.activations == "float" or not plain
        parts: dict[str, Read] = {"weight": weight.weight}
        if weight_only:
            parts |= {"scale": weight.scale, "zero": weight.zero}
        elif input.scale is None:
            parts["scale"] = lambda: weight.scale()[:, 0]
        else:
            derived = partial(_whole_scale, weight, input.scale), lambda: -input.offset().int() * weight.row_sums()
            parts["scale"], parts["int_bias"] = folded or derived
        of_input = {} if input.scale is None else {"input_scale": input.scale, "input_offset": input.offset}
        of_input |= {} if weight.order is None else {"order": weight.order}
        for name, read in (parts | of_input).items():
            self._for_ops[f"{prefix}.quant.{name}"] = read

        self.add_float(f"{prefix}.weight", (weight.n, weight.k), weight.widened, for_ops=False)
        bias = f"{prefix}.bias"
        if bias in self.stored and bias not in self.stored.taken:
            self.add_float(bias, (weight.n,), self.stored.take(bias, FLOATS, (weight.n,)), for_ops=folded is None)
        key = input.activations, input.levels, Contents(*of_input.values()) if of_input else None
        self.description.linears[prefix] = Linear(
            bits=weight.bits,
            groups=weight.groups,
            activations=input.activations,
            levels=input.levels,
            weight_only=weight_only,
            ordered=weight.order is not None,
            has_bias=bias in self._for_ops,
            input_key=key,
        )

    def finish(self) -> None:
        """Hand on the tensors that no format took, unless one shows that a part of the scheme went unread."""
        stored = self.stored
        for key in stored.tensors:
            if key in stored.taken:
                continue
            owner, _, name = key.rpartition(".")
            dtype, shape = stored.dtype(key), stored.shape(key)
            narrow = dtype in FLOAT8 or (name == "weight" and dtype not in FLOATS and math.prod(shape) > 1)
            suspect = name.startswith(_QUANTIZERS_OWN) or name in _QUANTIZERS_OWN_TOO
            of_linear = owner in self.description.linears and name not in _OF_A_ROUTER
            if narrow or of_linear or (suspect and name not in ("weight_g", "weight_v")):  # those are weight norm's
                what = f"{dtype}{list(shape)}"
                stored.fail(
                    key,
                    f"is {what}, and the checkpoint's {self.description.format} settings do not describe such a tensor",
                )
            self.add_float(key, shape, partial(stored.tensors.__getitem__, key))


def _whole_scale(weight: Weight, input_scale: Read) -> Tensor:
    return torch.mul(weight.scale()[:, 0], input_scale())
