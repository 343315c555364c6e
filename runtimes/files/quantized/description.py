"""What a quantised checkpoint holds, in terms that are the same for every format."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

Activations = Literal["float", "dynamic", "static"]


@dataclass(frozen=True, slots=True)
class Linear:
    """One quantised linear. Its tensors have the keys `PREFIX.quant.*`."""

    bits: int
    groups: int
    """How many equal runs of the input have scales of their own."""
    activations: Activations
    levels: float
    """With dynamic activations, a token's scale is its largest magnitude over this."""
    weight_only: bool
    """Whether the product is taken in floats. So it is, too, for int8 activations and weights that the integer
    kernels cannot take: grouped, asymmetric or of 4 bits."""
    ordered: bool
    """Whether the weight's columns are sorted by group, so that the input must be gathered by `quant.order`."""
    has_bias: bool
    """Whether `PREFIX.bias` must still be added."""
    input_key: Hashable
    """Equal for two linears that quantise and reorder an input alike. Comparing it may read small tensors."""


@dataclass
class Description:
    format: str
    notes: list[str] = field(default_factory=list)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Of the float model's tensors. It is empty for a folder that has only a configuration."""
    linears: dict[str, Linear] = field(default_factory=dict)
    norm_biases: set[str] = field(default_factory=set)
    """The RMS norms to which smoothing gave a bias."""
    caches: dict[str, int] = field(default_factory=dict)
    """The attention modules that have an int8 cache, each with the width of its scales."""

    @property
    def float_spec_serves(self) -> bool:
        """Whether the tensors are read as the float model's, as those of FP8 are."""
        return not (self.linears or self.norm_biases or self.caches)
