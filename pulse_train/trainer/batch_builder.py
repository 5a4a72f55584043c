"""From the examples of a step to the forward steps that this rank's engine runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from pulse_train.config.runs import RunOptions
from pulse_train.data.batching.micro_batcher import LEAST_SAVING_ON_A_GPU, MicroBatcher, RankBatches
from pulse_train.data.batching.prefix_tree import MicroBatch, inputs_of
from pulse_train.data.dataset.corpus import Corpus
from pulse_train.data.dataset.example import WEIGHT, Example
from pulse_train.distributed.mesh import Mesh
from pulse_train.errors import UserError
from pulse_train.losses.base import Loss, TokenLoss
from pulse_train.losses.preference import PreferenceLoss, SideSums
from pulse_train.losses.recorder import Recorder
from pulse_train.model.flops import training_flops
from pulse_train.model.inputs import ModelInputs
from pulse_train.model.transformer import Transformer
from pulse_train.trainer.expert_loads import ExpertLoads
from pulse_train.trainer.global_batch import AUX_LOSS, GlobalBatch, MetricSums

#: Validation data is scored in global batches of this many micro-batches for each rank.
_EVAL_MICRO_BATCHES = 16
#: Log-probabilities are measured in batches of this many micro-batches for each pipeline stage.
#: A kill loses the work on one such batch.
_MEASURED_MICRO_BATCHES = 4

#: Runs forward steps without dropout or gradients.
Run = Callable[[Any], None]


class _Step(NamedTuple):
    """What the micro-batches of a step have in common."""

    sums: MetricSums
    seed: str
    #: The factors for a sum of losses, and for a sum over tokens of the balancing loss.
    loss_scale: float
    aux_scale: float
    #: The tokens that pass the routers on all ranks, and how many of them each expert gets.
    tokens: int
    loads: dict[int, Tensor] | None


class BatchBuilder:
    def __init__(
        self, model: Transformer, loss: Loss, options: RunOptions, mesh: Mesh, run: Run
    ) -> None:
        assert options.seq_length is not None
        self._model, self._loss, self._mesh, self._run = model, loss, mesh, run
        self._flops = training_flops(model.config)
        self._capacity = options.micro_batch_size * options.seq_length
        allowed = model.config.spec.shares_prefixes(options.seq_length)
        self._share_prefixes = options.share_prefixes and allowed

    def arrange(self, examples: Sequence[Example], training: bool) -> RankBatches:
        """Divide the examples into micro-batches. This needs no device, so a thread can do it."""
        config, mesh = self._model.config, self._mesh
        batcher = MicroBatcher(
            self._capacity,
            mesh.layout.streams,
            config.spec.flops,
            share_prefixes=self._share_prefixes and not (training and config.noisy),
            multiple_of=mesh.cp.size * (mesh.tp.size if mesh.tp.sequence else 1),
            least_saving=LEAST_SAVING_ON_A_GPU * (mesh.world.device.type == "cuda"),
        )
        return batcher.arrange(examples, mesh.stream)

    def build(
        self,
        examples: Sequence[Example],
        batches: RankBatches,
        sources: list[str],
        seed: str = "",
        step_loads: dict[int, Tensor] | None = None,
    ) -> GlobalBatch:
        """`examples` are those of all ranks, and `batches` is what `arrange` made of them.

        With `step_loads` from `count_loads`, the balancing loss is that of the whole step.
        """
        samples = [sample for example in examples for sample in example.samples]
        for sample in samples:
            if (highest := sample.ids.max()) >= self._model.config.spec.vocab_size:
                raise UserError(f"{sample.origin}: the model has no row for token {highest}.")
        sums = MetricSums(sources, self._loss.metric_names, self._mesh.world.device)
        if self._model.config.spec.num_experts:
            sums.expert_loads = ExpertLoads(self._model.config.spec, self._mesh)
        # The engine divides by this number. Multiplying by it leaves a sum over the whole step.
        parts = len(batches.micro_batches) * self._mesh.size("data")
        loss_scale = parts / sum(map(self._loss.count, examples))
        tokens = sum(len(inputs_of(sample)) for sample in samples)
        step = _Step(sums, seed, loss_scale, parts / tokens, tokens, step_loads)
        forward = partial(self._forward, step)
        return GlobalBatch(
            forward_steps=[partial(forward, *each) for each in enumerate(batches.micro_batches)],
            metric_sums=sums,
            samples=len(samples),
            tokens=sum(len(sample.ids) for sample in samples),
            supervised_tokens=sum(sample.num_labels for sample in samples),
            computed_tokens=batches.computed_tokens,
            flops=batches.load.flops(self._flops),
            examples=None if isinstance(self._loss, TokenLoss) else len(examples),
            weighted=any(
                (sample.label_weights != 1).any() for sample in samples if WEIGHT in sample.values
            ),
            origins=[sample.origin for sample in samples],
        )

    def count_loads(self, batches: RankBatches, seed: str) -> dict[int, Tensor]:
        """Run a step's forward passes ahead of it, and return the experts' loads over all ranks."""
        model, loads = self._model, ExpertLoads(self._model.config.spec, self._mesh)

        def route(number: int, batch: MicroBatch, hidden: Tensor | None) -> Tensor:
            # Without labels, the head has nothing to compute.
            batch = replace(batch, labels=batch.labels[:0], label_rows=batch.label_rows[:0])
            inputs = self.inputs(batch, None, seed, number)
            # With the step's own dropout, each token goes to the experts that it will go to then.
            output = model.train()(hidden, inputs)
            loads.add(output.expert_loads)
            return inputs.copies.new_zeros(()) if model.last else output.result

        self._run([partial(route, *each) for each in enumerate(batches.micro_batches)])
        return loads.all_reduce()

    def prepare(self, examples: Iterable[Example]) -> None:
        """Show the loss the examples of a step or a set, before their forward steps run."""
        if isinstance(self._loss, PreferenceLoss):
            self._loss.prepare(examples, lambda them: dict(chain.from_iterable(self.measure(them))))

    def eval_batches(self, corpus: Corpus, count: int | None = None) -> Iterator[GlobalBatch]:
        """Batch the whole corpus, or its first `count` examples."""
        lengths = corpus.example_lengths[:count]
        self.prepare(map(corpus.example, range(len(lengths))))
        before = np.cumsum(lengths) - lengths
        batch = before // (_EVAL_MICRO_BATCHES * self._capacity * self._mesh.layout.streams)
        for numbers in np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(batch)) + 1):
            examples = [corpus.example(number) for number in numbers.tolist()]
            yield self.build(examples, self.arrange(examples, training=False), corpus.source_names)

    def measure(self, examples: Iterable[Example]) -> Iterator[list[tuple[int, SideSums]]]:
        """Yield the keys and the log-probabilities of `examples`, batch by batch, on every rank."""
        mesh, recording, rest = self._mesh, copy(self), iter(examples)
        room = (
            _MEASURED_MICRO_BATCHES * self._capacity * mesh.layout.streams * mesh.size("pipeline")
        )
        while group := _take(rest, room):
            recording._loss = recorder = Recorder()
            sources = [""] * (1 + max(example.samples[0].source for example in group))
            batch = recording.build(group, self.arrange(group, training=False), sources)
            self._run(batch.forward_steps)
            found = mesh.world.gather(recorder.results() if mesh.reports_loss else [])
            yield list(chain.from_iterable(found))

    def inputs(
        self, batch: MicroBatch, label_weights: np.ndarray | None, seed: str, number: int
    ) -> ModelInputs:
        place = f"{self._mesh.rank('data')} {number}"
        config = self._model.config
        return ModelInputs.of(batch, config.device, label_weights, seed, place, config.cp)

    def _forward(
        self, step: _Step, number: int, batch: MicroBatch, hidden: Tensor | None
    ) -> Tensor:
        model, loss, sums = self._model, self._loss, step.sums
        inputs = self.inputs(batch, loss.label_weights(batch), step.seed, number)
        output = model(hidden, replace(inputs, step_loads=step.loads))
        if sums.expert_loads and model.training:
            sums.expert_loads.add(output.expert_loads)
        if not model.last:
            return output.result
        total, losses, metrics, counts = loss.reduce(batch, output.result)
        sources = [example.samples[0].source for example in batch.examples]
        sums.add_losses(sources, losses, list(map(loss.count, batch.examples)))
        sums.by_example.append((batch.examples, losses))
        for name, value in metrics.items():
            sums.add(name, value, counts.get(name, len(batch.examples)))
        if output.aux_loss is None:
            return total * step.loss_scale
        tokens = int(batch.copies.sum())
        # The micro-batches' own losses are averaged by tokens. Parts of the step's loss add up.
        aux_loss = output.aux_loss * (tokens if step.loads is None else step.tokens)
        sums.add(AUX_LOSS, aux_loss, tokens)
        return total * step.loss_scale + aux_loss * (model.config.aux_loss_coef * step.aux_scale)


def _take(examples: Iterator[Example], tokens: int) -> list[Example]:
    """Take examples until they have this many tokens."""
    taken = []
    while tokens > 0 and (example := next(examples, None)):
        taken.append(example)
        tokens -= sum(len(sample.ids) for sample in example.samples)
    return taken
