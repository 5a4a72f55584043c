"""The length of a run and its learning rates: functions of the options and the step alone."""

import math

from pulse_train.config.optimizer import OptimizerOptions
from pulse_train.errors import UserError


def learning_rate(options: OptimizerOptions, step: int, total: int) -> float:
    """The rate of `step`, counted from 1, in a run of `total` steps.

    The warm-up reaches the peak on its last step and the decay leaves it on its second, so that
    no step is spent at a rate of zero.
    """
    end = options.lr_decay_iters or total
    warmup = options.lr_warmup_iters or round((options.lr_warmup_fraction or 0) * end)
    if step < warmup:
        share = step / warmup if options.lr_warmup_style == "linear" else math.log(step, warmup)
        return options.lr_warmup_init + share * (options.lr - options.lr_warmup_init)
    if options.lr_decay_style == "constant":
        return options.lr
    done = min(max(step - 1 - warmup, 0) / max(end - warmup, 1), 1)
    left = 1 - done if options.lr_decay_style == "linear" else (1 + math.cos(math.pi * done)) / 2
    return options.min_lr + left * (options.lr - options.min_lr)


def fixed_length(options: OptimizerOptions, batch_size: int, seq_length: int) -> int | None:
    """The fewest steps that any of --train-iters, --train-samples and --train-tokens allows."""
    limits = [options.train_iters]
    if options.train_samples is not None:
        if 0 < options.train_samples < batch_size:
            raise UserError(
                f"--train-samples {options.train_samples} is less than one step of "
                f"--global-batch-size {batch_size}. Raise the one, or lower the other."
            )
        limits.append(options.train_samples // batch_size)
    if options.train_tokens is not None:
        limits.append(math.ceil(options.train_tokens / (batch_size * seq_length)))
    return min((limit for limit in limits if limit is not None), default=None)
