"""The choices that a seed stands for. There is no limit on how many a graph takes."""

import random


class Dice:
    def __init__(self, seed):
        self._random = random.Random(seed).random  # the one method whose numbers Python keeps between versions

    def between(self, low, high):
        return low + int(self._random() * (high - low + 1))

    def pick(self, options):
        options = list(options)
        return options[self.between(0, len(options) - 1)]

    def chance(self, percent):
        return self._random() * 100 < percent

    def shuffled(self, items):
        rest = list(items)
        return [rest.pop(self.between(0, len(rest) - 1)) for _ in range(len(rest))]

    def maybe(self, percent=50, **options):
        """Some of the attributes, each with one of its options."""
        return {key: self.pick(values) for key, values in options.items() if self.chance(percent)}
