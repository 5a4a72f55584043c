"""The global batches of `pulse-train train`, drawn from the user's data."""

import math
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from pulse_train.checkpoint.progress import Progress
from pulse_train.config.runs import TrainConfig
from pulse_train.data.batching.micro_batcher import RankBatches
from pulse_train.data.dataset.corpus import Corpus
from pulse_train.data.dataset.loading import Datasets
from pulse_train.data.dataset.sampler import DataPosition, Step, StepSampler
from pulse_train.trainer.batch_builder import BatchBuilder
from pulse_train.trainer.global_batch import GlobalBatch


@dataclass
class DatasetBatches:
    data: Datasets
    sampler: StepSampler
    builder: BatchBuilder
    config: TrainConfig
    total_steps: int
    validates_first = True

    def steps(self, progress: Progress) -> Generator[GlobalBatch, None, None]:
        def prepare(position: DataPosition, iteration: int) -> tuple[Step, RankBatches]:
            step = self.sampler.step(position, iteration)
            return step, self.builder.arrange(step.examples, training=True)

        # The next step is read and arranged while this one runs.
        with ThreadPoolExecutor(1) as thread:
            start = DataPosition(progress.epoch, progress.offset)
            coming = thread.submit(prepare, start, progress.iteration + 1)
            for iteration in range(progress.iteration + 1, self.total_steps + 1):
                step, rank_batches = coming.result()
                if iteration < self.total_steps:
                    coming = thread.submit(prepare, step.next, iteration + 1)
                sources, seed = self.data.train.source_names, f"{self.config.seed} {iteration}"
                self.builder.prepare(step.examples)
                loads = None
                if self.config.router_aux_loss_scope == "step":
                    loads = self.builder.count_loads(rank_batches, seed)
                batch = self.builder.build(step.examples, rank_batches, sources, seed, loads)
                batch.position = step.next
                yield batch

    def held_out(self, split: str) -> Iterator[tuple[str, Iterator[GlobalBatch]]]:
        for name, corpus, count in self._scored(split):
            yield name, self.builder.eval_batches(corpus, count)

    def examples_ahead(self, progress: Progress) -> list[tuple[Corpus, Sequence[int]]]:
        """The numbers of the examples that the rest of the run may read, in each corpus."""
        train, sampler, drawn = self.data.train, self.sampler, set[int]()
        steps = range(progress.iteration + 1, self.total_steps + 1)
        if len(steps) >= sampler.steps_in(1):
            drawn.update(range(train.example_bounds[-1]))
        position = DataPosition(progress.epoch, progress.offset)
        for iteration in steps:
            if len(drawn) == train.example_bounds[-1]:
                break
            placed, position = sampler.draw(position, iteration)
            drawn.update(number for _, number in placed)
        scored = [*self._scored("validation"), *self._scored("test")]
        return [(train, sorted(drawn)), *((corpus, range(count)) for _, corpus, count in scored)]

    def _scored(self, split: str) -> Iterator[tuple[str, Corpus, int]]:
        """Each set of the split, with the number of its first examples that are scored."""
        config, most = self.config, math.inf
        assert config.seq_length is not None
        if split == "validation" and config.eval_iters is not None:
            most = config.eval_iters * config.global_batch_size * config.seq_length
        for name, corpus in (self.data.test if split == "test" else self.data.valid).items():
            lengths = corpus.example_lengths
            if count := int(np.searchsorted(np.cumsum(lengths) - lengths, most)):
                yield name, corpus, count
