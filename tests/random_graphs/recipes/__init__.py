"""How to draw a valid node of each op. A recipe takes the draft and the op's name, and keeps data in its domain.

An op that is not in `RECIPES` is drawn by `from_cases`.
"""

from random_graphs.recipes import attention, elementwise, experts, layers, movement, quantized, recurrent

RECIPES = elementwise.RECIPES | movement.RECIPES | layers.RECIPES | attention.RECIPES | experts.RECIPES
RECIPES |= recurrent.RECIPES | quantized.RECIPES
IDIOMS = movement.IDIOMS + layers.IDIOMS + attention.IDIOMS + experts.IDIOMS + quantized.IDIOMS
"""Runs of ops that models have and targets fuse, and that chance alone would seldom put together."""
