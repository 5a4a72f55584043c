"""What the slowest rank computes in a step: for full sequences, or for the user's own samples."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from pulse_train.data.batching.micro_batcher import LEAST_SAVING_ON_A_GPU, MicroBatcher
from pulse_train.data.dataset.example import Example
from pulse_train.data.dataset.sampler import DataPosition, StepSampler
from pulse_train.planning.estimator.job import Candidate, Job

#: A run's first steps are a random sample of it. They are read until one of these is reached.
_STEPS, _EXAMPLES, _TOKENS = 16, 768, 4_000_000
#: Of a step with more examples than this, a part is divided among that part of the ranks.
_EXAMPLES_OF_A_STEP = 256


class Work(NamedTuple):
    """The sums over a step's micro-batches, which a context-parallel group computes together."""

    micro_batches: float
    tokens: float
    #: The pairs of query and key under full attention.
    pairs: float
    labels: float
    #: How many micro-batches like the costliest would take as long. A pipeline fills at its pace.
    even_batches: float
    #: The share of its time that the average rank waits for the slowest.
    waiting: float = 0


WorkOf = Callable[[Job, Candidate], Work]


def full_sequences(job: Job, candidate: Candidate) -> Work:
    """The work if each sequence is one sample of the full length, with a label on every token."""
    count = job.micro_batches(candidate)
    tokens = count * job.tokens(candidate)
    return Work(count, tokens, tokens * job.seq_length / 2, tokens, count)


class _SampledStep(NamedTuple):
    """The examples of a step, or of its beginning if the step is large."""

    examples: list[Example]
    #: The whole step has this many times their tokens.
    scale: float


class Workload:
    """Divides the first steps of a run into micro-batches, just as `train` would."""

    def __init__(self, job: Job, sampler: StepSampler, share_prefixes: bool, partial: bool) -> None:
        """If the sampler's data is `partial`, a step that it cannot fill counts as full."""
        self._job, self._share_prefixes = job, share_prefixes
        full = job.global_batch_size * (job.seq_length + 1) * sampler.packing_efficiency()
        self._steps = _first_steps(sampler, full if partial else None)
        self._loads, self._work = cache(self._divide), cache(self._mean)

    def work(self, job: Job, candidate: Candidate) -> Work:
        """The slowest rank's work, averaged over the steps."""
        layout = candidate.layout
        # These exchange something in each micro-batch, and so wait for each other every time.
        lockstep = layout.zero > 1 or layout.expert > layout.context
        return self._work(candidate.micro_batch_size * job.seq_length, layout.streams, lockstep)

    def most_tokens(self, candidate: Candidate) -> int | None:
        """The tokens in the largest micro-batch. None if only a part of a step was divided."""
        if any(step.scale > 1 for step in self._steps):
            return None
        capacity = candidate.micro_batch_size * self._job.seq_length
        steps = self._loads(capacity, candidate.layout.streams)
        return int(max(loads[..., 0].max() for loads in steps))

    def _mean(self, capacity: int, streams: int, lockstep: bool) -> Work:
        flops, works, costs = np.array(self._job.model.spec.flops), [], np.zeros(2)
        for step, loads in zip(self._steps, self._loads(capacity, streams), strict=True):
            cost = loads @ flops
            if lockstep:
                slowest = loads[cost.argmax(0), np.arange(cost.shape[1])]
            else:
                slowest = loads[cost.sum(1).argmax()]
            count, own = len(slowest), slowest @ flops
            scale = step.scale * len(loads) / streams
            if step.scale > 1:
                count = math.ceil(step.scale * loads[..., 0].sum() / (streams * capacity))
            even = own.sum() / own.max() * count / len(slowest)
            works.append([count, *(scale * slowest.sum(0)), even])
            costs += scale * cost.sum(1).mean(), scale * own.sum()
        return Work._make([*np.mean(works, 0).tolist(), float(1 - costs[0] / costs[1])])

    def _divide(self, capacity: int, streams: int) -> list[np.ndarray]:
        """For each step `[ranks, micro-batches, 3]`: the tokens, the pairs and the labels."""
        divided, flops = [], self._job.model.spec.flops
        least = LEAST_SAVING_ON_A_GPU if self._job.device == "cuda" else 0
        for examples, scale in self._steps:
            ranks = max(round(streams / scale), 1)
            batcher = MicroBatcher(capacity, ranks, flops, self._share_prefixes, least_saving=least)
            divided.append(np.array(batcher.loads(examples), float))
        return divided


def _first_steps(sampler: StepSampler, full: float | None) -> list[_SampledStep]:
    corpus, position, steps = sampler.corpus, DataPosition(), list[_SampledStep]()
    examples = tokens = 0
    while len(steps) < _STEPS and examples < _EXAMPLES and tokens < _TOKENS and not position.epoch:
        placed, position = sampler.draw(position, sampler.batch_sizes.rampup_steps + 1)
        numbers = [number for _, number in placed]
        # A pack lists its examples in a row, so this takes whole packs but for the last.
        kept = numbers[:_EXAMPLES_OF_A_STEP]
        whole, part = (int(corpus.example_lengths[each].sum()) for each in (numbers, kept))
        filled = max(full / corpus.room[numbers].sum(), 1) if full and position.epoch else 1
        steps.append(_SampledStep(list(map(corpus.example, kept)), filled * whole / part))
        examples, tokens = examples + len(kept), tokens + part
    return steps
