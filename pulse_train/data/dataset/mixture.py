"""Weighted mixtures: how often each source is drawn in an epoch, and in what order."""

import math
from fractions import Fraction
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray


def quotas(sizes: list[int], weights: list[Fraction]) -> list[int]:
    """Count the draws from each source in the shortest epoch that sees all of every source."""
    total = max(math.ceil(size / weight) for size, weight in zip(sizes, weights, strict=True))
    counts = [math.floor(total * weight) for weight in weights]
    by_remainder = sorted(range(len(sizes)), key=lambda s: counts[s] - total * weights[s])
    for source in by_remainder[: total - sum(counts)]:
        counts[source] += 1
    return counts


class Draws:
    """An epoch's examples, in an order in which every part keeps the weights.

    Source `s` has the examples from `bounds[s]` up to `bounds[s + 1]`, is drawn `counts[s]` times,
    and is shuffled anew for each pass over it. A part of the order is computed without the rest.
    """

    def __init__(self, bounds: list[int], counts: list[int], seed: list[int]) -> None:
        self._sources = [range(start, stop) for start, stop in pairwise(bounds)]
        self._counts = counts
        self._seed = seed
        self.size = sum(counts)
        # The shuffles use one stream of random numbers: one number for each example in each pass.
        self._offsets = []
        self.random_numbers_used = 0
        for source, count in zip(self._sources, counts, strict=True):
            self._offsets.append(self.random_numbers_used)
            passes = math.ceil(Fraction(count, len(source)))
            self.random_numbers_used += passes * len(source)
        #: For each source, the latest passes: where they begin among its draws, and their examples.
        self._latest = [(0, np.empty(0, np.int64))] * len(counts)

    def between(self, start: int, stop: int) -> NDArray[np.int64]:
        """The draws from `start` up to `stop`. Each source's draws are spread evenly over time."""
        # The number of draws before a time is known only up to rounding, so take some to spare.
        spare = 2 * len(self._counts)
        examples, times = [], []
        before = 0
        for source, count in enumerate(self._counts):
            first = self._share_of(count, max(start - spare, 0))
            last = self._share_of(count, min(stop + spare, self.size))
            examples.append(self._of_source(source, first, last))
            times.append((np.arange(first, last) + 0.5) / float(count))
            before += first
        order = np.argsort(np.concatenate(times), kind="stable")
        return np.concatenate(examples)[order[start - before : stop - before]]

    def tokens(self, lengths: NDArray[np.int64]) -> int:
        """The sum of the `lengths` of all draws."""
        total = 0
        for number, (source, count) in enumerate(zip(self._sources, self._counts, strict=True)):
            passes, rest = divmod(count, len(source))
            total += passes * int(lengths[source.start : source.stop].sum())
            total += int(lengths[self._of_source(number, count - rest, count)].sum())
        return total

    def _share_of(self, count: int, draws: int) -> int:
        """How many of the first `draws` draws fall to a source with `count` in all, rounded."""
        return (2 * draws * count + self.size) // (2 * self.size)

    def _of_source(self, number: int, first: int, last: int) -> NDArray[np.int64]:
        """The examples of one source's own draws from `first` up to `last`."""
        source = self._sources[number]
        begin, examples = self._latest[number]
        is_known = begin <= first and last <= begin + len(examples)
        if first < last and not is_known:
            # Shuffle each pass that these draws touch, by sorting random keys.
            begin = first - first % len(source)
            bits = np.random.PCG64(self._seed).advance(self._offsets[number] + begin)
            passes = math.ceil((last - begin) / len(source))
            keys = np.random.RandomState(bits).random_sample((passes, len(source)))
            examples = source.start + keys.argsort(kind="stable").ravel()
            self._latest[number] = begin, examples
        return examples[first - begin : last - begin]
