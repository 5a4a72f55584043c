"""Greedy decoding on the training engine, so that it works on any layout and gathers no weights.

The engine keeps no keys and values. So each new token takes one forward pass over all unfinished
prompts and their replies so far, packed into micro-batches like any other samples.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from pulse_train.checkpoint.portable import stop_ids_of
from pulse_train.data.batching.prefix_tree import MicroBatch
from pulse_train.data.dataset.example import Example, Sample
from pulse_train.data.templates.base import Template
from pulse_train.data.templates.dialogue import reply_text
from pulse_train.launch.signals import StopMonitor, StopReason
from pulse_train.reporting.reporter import NullReporter
from pulse_train.reporting.samples_log import SampleReply, last_sampled
from pulse_train.trainer.rank_trainer import RankTrainer
from pulse_train.trainer.setup import RunSetup
from pulse_train.training.sample_prompts import Prompt


class SampleReplies:
    """Has the model answer `--sample-prompts`, and reports the replies."""

    def __init__(
        self, prompts: Sequence[Prompt], template: Template, trainer: RankTrainer, setup: RunSetup
    ) -> None:
        """Make this after `Run.begin`, which cuts the file of the replies back."""
        self._prompts, self._tokenizer, self._trainer = prompts, template.tokenizer, trainer
        source, world = setup.model_source, trainer.world
        settings = {"eos_token_id": source.spec.hf_config.eos_token_id} | source.generation
        self._ends = {*template.stop_ids, *stop_ids_of(settings), template.tokenizer.eos_id}
        self._done = world.broadcast(None if world.rank else last_sampled(setup.directory.path))

    def report(self, reporter: NullReporter, monitor: StopMonitor) -> list[StopReason]:
        """Report the replies of the current step, unless the run has them. All ranks call this.

        If a rank is asked to stop meanwhile, report nothing and return the reasons.
        """
        trainer, iteration = self._trainer, self._trainer.progress.iteration
        if not self._prompts or self._done == iteration:
            return []
        replies: list[list[int]] = [[] for _ in self._prompts]
        while True:
            unfinished = self._unfinished(replies)
            if not unfinished:
                break
            mine = self._next_tokens(unfinished)
            tokens, reasons = zip(*trainer.world.gather((mine, monitor.reasons())), strict=True)
            stops = sorted(set().union(*reasons))
            if stops:
                return stops
            for number, token in (pair for of_rank in tokens for pair in of_rank):
                replies[number].append(token)
        reporter.samples(iteration, list(map(self._decoded, self._prompts, replies)))
        self._done = iteration
        return []

    def _unfinished(self, replies: list[list[int]]) -> list[Example]:
        """An example for each reply that goes on. Its one label stands for the next token."""
        config, examples = self._trainer.config, []
        for number, (prompt, reply) in enumerate(zip(self._prompts, replies, strict=True)):
            room = min(
                config.validation.sample_max_new_tokens,
                config.data.seq_length + 1 - len(prompt.ids),
            )
            if len(reply) < room and self._ends.isdisjoint(reply[-1:]):
                ids = np.array([*prompt.ids, *reply, 0], np.int64)
                examples.append(
                    Example((Sample(ids, np.arange(len(ids)) == len(ids) - 1),), number)
                )
        return examples

    def _next_tokens(self, examples: list[Example]) -> list[tuple[int, int]]:
        """The key and the likeliest next token of each example that this rank reports."""
        model, found = self._trainer.model, list[tuple[int, int]]()

        def forward(number: int, batch: MicroBatch, hidden: Tensor | None) -> Tensor:
            # Some rotary angles depend on the sample's length, to which the label does not count.
            lengths = [max(length - 1, 0) for length in batch.full_lengths]
            inputs = self._trainer.builder.inputs(
                replace(batch, full_lengths=lengths), None, "", number
            )
            output = model(hidden, replace(inputs, predicts=True)).result
            if not model.last:
                return output
            if self._trainer.mesh.reports_loss:
                keys = [example.key for example in batch.examples]
                found.extend(zip(keys, output.cpu().numpy()[batch.uses].tolist(), strict=True))
            return inputs.copies.new_zeros(())

        batches = self._trainer.builder.arrange(examples, training=False).micro_batches
        self._trainer.forward([partial(forward, *each) for each in enumerate(batches)])
        return found

    def _decoded(self, prompt: Prompt, reply: list[int]) -> SampleReply:
        ended = reply[-1] in self._ends
        text = reply_text(self._tokenizer, reply[: len(reply) - ended], specials=True)
        file = str(self._trainer.config.validation.sample_prompts)
        return SampleReply(file, prompt.line, prompt.text, text, ended)
