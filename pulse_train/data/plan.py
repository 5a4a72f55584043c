"""The step plan: which samples make up each optimizer step.

It depends on the data, the seed, the sequence length and the global batch size alone.
"""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pulse_train.data.corpus import Corpus, Sample
from pulse_train.data.packing import best_fit


class Position(NamedTuple):
    """A place in the data: the epoch, and how many of its packs have been trained."""

    epoch: int = 0
    offset: int = 0


class Step(NamedTuple):
    samples: list[Sample]
    #: Where the step after this one starts.
    next: Position


class Epoch(NamedTuple):
    """Pack `i` holds the samples `order[edges[i]:edges[i + 1]]`."""

    order: NDArray[np.int64]
    edges: NDArray[np.int64]

    @property
    def packs(self) -> int:
        return len(self.edges) - 1


class Plan:
    def __init__(self, corpus: Corpus, seq_length: int, batch_size: int, seed: int) -> None:
        self.corpus = corpus
        self._capacity, self._batch_size, self._seed = seq_length + 1, batch_size, seed
        self._latest: dict[int, Epoch] = {}

    def step(self, position: Position) -> Step:
        """The step that starts at `position`. It reads that step's samples and no others."""
        epoch = self.epoch(position.epoch)
        stop = position.offset + self._batch_size
        numbers = epoch.order[epoch.edges[position.offset] : epoch.edges[min(stop, epoch.packs)]]
        after = (
            Position(position.epoch, stop) if stop < epoch.packs else Position(position.epoch + 1)
        )
        return Step([self.corpus[number] for number in numbers.tolist()], after)

    def steps_in(self, epochs: float) -> int:
        """How many steps make `epochs` epochs, rounded up."""
        # Every epoch packs the same lengths, and so into as many packs.
        return math.ceil(Fraction(str(epochs)) * math.ceil(self.epoch(0).packs / self._batch_size))

    def passes(self, steps: int) -> dict[str, float]:
        """How often `steps` steps from the start go over each source."""
        return dict.fromkeys(self.corpus.source_names, steps / self.steps_in(1))

    def packing_efficiency(self) -> float:
        return int(self.corpus.lengths.sum()) / (self.epoch(0).packs * self._capacity)

    def epoch(self, number: int) -> Epoch:
        if number not in self._latest:
            self._latest = {number: self._pack(number)}
        return self._latest[number]

    def _pack(self, number: int) -> Epoch:
        # RandomState's stream is frozen across NumPy's releases, and Generator's is not.
        random = np.random.RandomState(np.random.PCG64([self._seed, number]))
        shuffled = random.permutation(len(self.corpus))
        packs = best_fit(self.corpus.lengths[shuffled], self._capacity)
        packs = random.permutation(packs.max() + 1)[packs]
        edges = np.concatenate([[0], np.bincount(packs).cumsum()])
        return Epoch(shuffled[np.argsort(packs, kind="stable")], edges)
