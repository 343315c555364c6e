"""Stand-ins for the ops that work across the tokens of a sequence. Each spec has its own nodes for them."""

from __future__ import annotations

from typing import ClassVar

from ....ops.contract.op import Op
from ....ops.transformer.attending import Attending
from ....values import TensorType


class Attend(Attending):
    """Causal attention of `q` `[T, H, D]` over each token's `k` and `v`, which are cached."""

    name = "attention"
    operands: ClassVar[tuple[str, ...]] = ("q", "k", "v", "sinks?")
    window: int | None = None
    softcap: float | None = None

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *_: TensorType) -> TensorType:
        return q.with_axis(2, v.shape[2])


class AttendAndKeepLatent(Attend):
    """The same within a prompt, but only `row` is cached."""

    operands: ClassVar[tuple[str, ...]] = ("q", "k", "v", "row")


class AttendInt8(Attend):
    """The same within a prompt, but the caches hold `k8` and `v8`."""

    operands: ClassVar[tuple[str, ...]] = ("q", "k", "v", "k8", "v8", "scales", "zeros")


class AttendLatent(Attending):
    """Attention over each token's `row`, which is cached. A row is the key, and its first columns are the value."""

    name, operands = "attention", ("q", "row")
    value_size: int

    def infer(self, q: TensorType, row: TensorType) -> TensorType:
        return q.with_axis(2, self.value_size)


class Convolve(Op):
    """A causal convolution of each channel of `x` `[T, C]`."""

    name, operands = "causal_conv", ("x", "weight")

    def infer(self, x: TensorType, weight: TensorType) -> TensorType:
        return x


class DeltaRule(Op):
    name, operands = "gated_delta_rule", ("q", "k", "v", "log_decay", "beta")
    normalize: bool

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *_: TensorType) -> TensorType:
        return v


ACROSS_TOKENS = (Attend, AttendLatent, Convolve, DeltaRule)
