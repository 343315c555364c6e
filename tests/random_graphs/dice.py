"""Choices, drawn from hypothesis. The first option and `False` are what a failure shrinks towards."""

from hypothesis import strategies as st


@st.composite
def _perhaps(draw, action, percent):
    if happens := Dice(draw).chance(percent):
        action()
    return happens


class Dice:
    def __init__(self, draw):
        self._draw = draw

    def between(self, low, high):
        return self._draw(st.integers(low, high))

    def pick(self, options):
        options = list(options)
        return options[self.between(0, len(options) - 1)]

    def chance(self, percent):
        return self.between(0, 99) >= 100 - percent

    def shuffled(self, items):
        rest = list(items)
        return [rest.pop(self.between(0, len(rest) - 1)) for _ in range(len(rest))]

    def maybe(self, percent=50, **options):
        """Some of the attributes, each with one of its options."""
        return {key: self.pick(values) for key, values in options.items() if self.chance(percent)}

    def repeat(self, action, percent, most):
        """Do it while the chance holds. The shrinker can drop the choices of one round as a whole."""
        for _ in range(most):
            if not self._draw(_perhaps(action, percent)):
                break
