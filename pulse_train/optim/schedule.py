"""The learning rate of each step."""

import math
from dataclasses import dataclass
from typing import Self

from pulse_train.config.resolved import ResolvedConfig, ResolvedOptimizer
from pulse_train.data.dataset.batch_sizes import BatchSizes


@dataclass(frozen=True)
class Schedule:
    """A warm-up and a decay over `total_steps`. It has no state, so resuming needs none."""

    options: ResolvedOptimizer
    batch_sizes: BatchSizes
    total_steps: int

    @classmethod
    def of(cls, config: ResolvedConfig, total_steps: int) -> Self:
        return cls(config.optimizer, BatchSizes.of(config.data), total_steps)

    def learning_rate(self, step: int) -> float:
        """The rate of `step`, counted from 1.

        The warm-up reaches the peak on its last step and the decay leaves it on its second, so that
        no step is spent at a rate of zero.
        """
        options = self.options
        if options.deepspeed_scheduler:
            return self._deepspeed_rate(step)
        # How far the run is before and after this step, and where the warm-up and the decay end.
        before, after = step - 1, step
        warmup = options.lr_warmup_iters or 0
        end = options.lr_decay_iters or self.total_steps
        if self.batch_sizes.ramps_up or options.lr_warmup_samples or options.lr_decay_samples:
            # As in Megatron, the schedule then advances with the packed sequences, not the steps.
            packs_in = self.batch_sizes.packs_in
            before, after = packs_in(before), packs_in(after)
            warmup = options.lr_warmup_samples or packs_in(warmup)
            end = packs_in(end)
            if not options.lr_decay_iters:
                end = options.lr_decay_samples or options.train_samples or end
        if not warmup:
            warmup = round((options.lr_warmup_fraction or 0) * end)
        if after < warmup:
            linear = options.lr_warmup_style == "linear"
            return self._warming_up(after / warmup if linear else math.log(after, warmup))
        return self._decaying(max(before - warmup, 0) / max(end - warmup, 1))

    def notes(self) -> list[str]:
        """Spell out a DeepSpeed scheduler, whose defaults stand neither in a flag nor a file."""
        options = self.options
        if not options.deepspeed_scheduler:
            return []
        note = f"DeepSpeed's scheduler: the peak rate is {options.lr:g}"
        if options.lr_warmup_iters:
            note += f" after {options.lr_warmup_iters} steps of warm-up"
        last = self.learning_rate(max(self.total_steps, 1))
        return [f"{note}, and the last step has {last:g}"]

    def warmup_warning(self) -> str | None:
        """A warning, if the run ends before the warm-up does."""
        if not self.total_steps:
            return None
        if (self.options.lr_warmup_iters or 0) > self.total_steps:
            return "WARNING: --lr-warmup-iters outlasts the run, so --lr is never reached."
        if (self.options.lr_warmup_samples or 0) > self.batch_sizes.packs_in(self.total_steps):
            return "WARNING: --lr-warmup-samples outlasts the run, so --lr is never reached."
        return None

    def _deepspeed_rate(self, step: int) -> float:
        """The rate that DeepSpeed's scheduler has once it has been stepped `step` times."""
        options = self.options
        end = options.lr_decay_iters or self.total_steps
        warmup = options.lr_warmup_iters or round((options.lr_warmup_fraction or 0) * end)
        if warmup == 1:
            warmup = 2  # DeepSpeed's shortest.
        if step <= warmup:
            linear = options.lr_warmup_style == "linear"
            return self._warming_up((step - 1) / warmup if linear else math.log(step, warmup))
        span = max(end - warmup, 1)
        if options.lr_decay_style == "cosine":
            return self._decaying((step - warmup) / span)
        return self._decaying((step - 1 - end + span) / span)

    def _warming_up(self, done: float) -> float:
        """The rate when this share of the warm-up is `done`."""
        start, peak = self.options.lr_warmup_init, self.options.lr
        return start + done * (peak - start)

    def _decaying(self, done: float) -> float:
        """The rate when this share of the decay is `done`."""
        style, peak, floor = self.options.lr_decay_style, self.options.lr, self.options.min_lr
        if style == "constant":
            return peak
        done = min(done, 1)
        left = 1 - done if style == "linear" else (1 + math.cos(math.pi * done)) / 2
        return floor + left * (peak - floor)
