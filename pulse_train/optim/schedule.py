"""The length of a run and its learning rates. Neither has any state."""

import math

from pulse_train.checkpoint.progress import Progress
from pulse_train.config.runs import TrainConfig
from pulse_train.data.dataset.batch_sizes import BatchSizes
from pulse_train.data.dataset.corpus import Corpus
from pulse_train.data.dataset.sampler import DataPosition, StepSampler
from pulse_train.errors import UserError


def batch_sizes(config: TrainConfig) -> BatchSizes:
    return BatchSizes(config.global_batch_size, config.rampup_batch_size)


def learning_rate(config: TrainConfig, step: int, total: int) -> float:
    """The rate of `step`, counted from 1, in a run of `total` steps.

    The warm-up reaches the peak on its last step and the decay leaves it on its second, so that
    no step is spent at a rate of zero.
    """
    if config.deepspeed_scheduler:
        return _deepspeed_rate(config, step, total)
    before, after = step - 1, step
    end, warmup = config.lr_decay_iters or total, config.lr_warmup_iters or 0
    if config.rampup_batch_size or config.lr_warmup_samples or config.lr_decay_samples:
        # As in Megatron, the schedule then advances with the packed sequences, not with the steps.
        before, after, end, warmup = map(batch_sizes(config).packs_in, (before, after, end, warmup))
        if not config.lr_decay_iters:
            end = config.lr_decay_samples or config.train_samples or end
        warmup = config.lr_warmup_samples or warmup
    warmup = warmup or round((config.lr_warmup_fraction or 0) * end)
    if after < warmup:
        linear = config.lr_warmup_style == "linear"
        return _warmed(config, after / warmup if linear else math.log(after, warmup))
    return _decayed(config, max(before - warmup, 0) / max(end - warmup, 1))


def _deepspeed_rate(config: TrainConfig, step: int, total: int) -> float:
    """The rate that DeepSpeed's scheduler has once it has been stepped `step` times."""
    end = config.lr_decay_iters or total
    warmup = config.lr_warmup_iters or round((config.lr_warmup_fraction or 0) * end)
    warmup = warmup and max(warmup, 2)
    if step <= warmup:
        linear = config.lr_warmup_style == "linear"
        return _warmed(config, (step - 1) / warmup if linear else math.log(step, warmup))
    span = max(end - warmup, 1)
    if config.lr_decay_style == "cosine":
        return _decayed(config, (step - warmup) / span)
    return _decayed(config, (step - 1 - end + span) / span)


def _warmed(config: TrainConfig, share: float) -> float:
    return config.lr_warmup_init + share * (config.peak_lr - config.lr_warmup_init)


def _decayed(config: TrainConfig, done: float) -> float:
    if config.lr_decay_style == "constant":
        return config.peak_lr
    done = min(done, 1)
    left = 1 - done if config.lr_decay_style == "linear" else (1 + math.cos(math.pi * done)) / 2
    return config.min_lr + left * (config.peak_lr - config.min_lr)


def schedule_notes(config: TrainConfig, total: int) -> list[str]:
    """Spell out a DeepSpeed scheduler, because its defaults stand neither in a flag nor a file."""
    if not config.deepspeed_scheduler:
        return []
    peak = f"DeepSpeed's scheduler: the peak rate is {config.peak_lr:g}"
    warmup = f" after {config.lr_warmup_iters} steps of warm-up" * bool(config.lr_warmup_iters)
    return [f"{peak}{warmup}, and the last step has {learning_rate(config, total or 1, total):g}"]


def warmup_outlasts(config: TrainConfig, total: int) -> str | None:
    """A warning, if the run ends before the warm-up does."""
    if total and (config.lr_warmup_iters or 0) > total:
        return "WARNING: --lr-warmup-iters outlasts the run, so --lr is never reached."
    if total and (config.lr_warmup_samples or 0) > batch_sizes(config).packs_in(total):
        return "WARNING: --lr-warmup-samples outlasts the run, so --lr is never reached."
    return None


def fixed_length(config: TrainConfig) -> int | None:
    """The lowest number of steps that --train-iters, --train-samples or --train-tokens sets."""
    limits, sizes = [config.train_iters], batch_sizes(config)
    if config.train_samples is not None:
        if 0 < config.train_samples < sizes.of_step(1):
            name = "--rampup-batch-size" if config.rampup_batch_size else "--global-batch-size"
            raise UserError(
                f"--train-samples {config.train_samples} is less than one step of "
                f"{name} {sizes.of_step(1)}. Raise the one, or lower the other."
            )
        limits.append(sizes.steps_within(config.train_samples))
    if config.train_tokens is not None:
        assert config.seq_length is not None
        limits.append(sizes.steps_for(math.ceil(config.train_tokens / config.seq_length)))
    return min((limit for limit in limits if limit is not None), default=None)


def total_steps(config: TrainConfig, sampler: StepSampler, progress: Progress) -> int:
    fixed = fixed_length(config)
    if config.epochs is None and fixed is not None:
        return fixed
    taken = progress.iteration
    behind = sampler.steps_before(DataPosition(progress.epoch, progress.offset), taken)
    by_epochs = sampler.steps_in(1 if config.epochs is None else config.epochs)
    by_epochs = taken + max(by_epochs - behind, 0)
    return by_epochs if fixed is None else min(by_epochs, fixed)


def sampled_steps(config: TrainConfig, corpus: Corpus, scale: float) -> int:
    """The steps of a new run whose data is `scale` times as much as its sample `corpus`."""
    assert config.seq_length is not None
    if scale == 1:
        sizes = config.seq_length, config.global_batch_size
        sampler = StepSampler(corpus, *sizes, config.seed, config.rampup_batch_size)
        return total_steps(config, sampler, Progress())
    fixed = fixed_length(config)
    if config.epochs is None and fixed is not None:
        return fixed
    packs = StepSampler(corpus, config.seq_length, 1, config.seed).steps_in(1) * scale
    epochs = 1 if config.epochs is None else config.epochs
    steps = batch_sizes(config).steps_for(math.ceil(packs * epochs))
    return steps if fixed is None else min(steps, fixed)
