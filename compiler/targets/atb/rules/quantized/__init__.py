"""The ops of quantised models. Weights stay packed, and scales and offsets get the kernels' form once, at load."""

from __future__ import annotations

from ..... import ops
from ...lowering import Rule
from . import experts, linears, quantizers

RULES: dict[type[ops.Op], Rule] = {**quantizers.RULES, **linears.RULES, **experts.RULES}
