"""Random choices. Each takes one draw, so that smaller extents leave the later ones alone."""

import random


class Dice:
    def __init__(self, seed):
        self.roll = random.Random(seed).random

    def chance(self, probability):
        return self.roll() < probability

    def between(self, low, high):
        """Includes both ends."""
        return low + int(self.roll() * (high - low + 1))

    def choose(self, options):
        options = list(options)
        return options[self.between(0, len(options) - 1)]

    def shuffle(self, items):
        return sorted(items, key=lambda _: self.roll())

    def subset(self, items, probability=0.5):
        return [item for item in items if self.chance(probability)]
