"""`pretrain` and `pretrain_with_dataloader`: a script's providers on `pulse_train`'s loop."""

import atexit
import json
import math
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from megatron_patches import state
from megatron_patches.arguments import ScriptConfig, namespace_of, parse_flags, with_batch_size
from megatron_patches.batches import SPLITS, ScriptSource
from megatron_patches.model import LlamaModel, LlamaModelPipe
from pulse_train.data.dataset.batch_sizes import BatchSizes
from pulse_train.errors import UserError
from pulse_train.launch.environment import starts_ranks
from pulse_train.launch.failure import reporting_failures
from pulse_train.launch.signals import StopMonitor
from pulse_train.launch.spawn import run_ranks
from pulse_train.losses.cross_entropy import CrossEntropy
from pulse_train.optim.schedule import Schedule
from pulse_train.planning.estimator.sizes import parameter_count
from pulse_train.run.run import Run
from pulse_train.trainer.lifetime import open_run, start_engine
from pulse_train.trainer.rank_trainer import RankTrainer
from pulse_train.trainer.setup import set_up
from pulse_train.training.callbacks import Callbacks
from pulse_train.training.loop import train_loop

Function = Callable[..., Any]


def pretrain_with_dataloader(
    dataloader_provider: Function,
    model_provider: Function,
    forward_step: Function,
    data_post_process: Function | None = None,
    *,
    extra_args_provider: Function | None = None,
    args_defaults: Mapping[str, Any] | None = None,
) -> None:
    """Parse the flags, and train. `data_post_process` is for curricula, and is not called."""
    with reporting_failures():
        config, own = parse_flags(sys.argv[1:], extra_args_provider, args_defaults or {})
        _refuse_flags_of_train(config)
        if config.nproc and starts_ranks(config.nproc):
            run_ranks(lambda _: sys.orig_argv[1:], config.nproc)
            sys.exit(0)
        monitor = StopMonitor(config.exit_duration_in_mins)
        with monitor.before_training(), ExitStack() as stack:
            _start(config, own, stack)
            _train(dataloader_provider, model_provider, forward_step, monitor)
            # The script may go on using the process groups.
            atexit.register(stack.pop_all().close)


def pretrain(
    datasets_provider: Function, model_provider: Function, *others: Any, **named: Any
) -> None:
    """Train from a provider of three data sets. A model type may come before `forward_step`."""
    forward_step = named.get("forward_step_func") or named.get("forward_step")
    pretrain_with_dataloader(
        partial(_loaders, datasets_provider),
        model_provider,
        forward_step or next(filter(callable, others)),
        extra_args_provider=named.get("extra_args_provider"),
        args_defaults=named.get("args_defaults"),
    )


def _refuse_flags_of_train(config: ScriptConfig) -> None:
    if config.context_parallel_size > 1:
        raise UserError(
            "--context-parallel-size: a script's batches cannot be divided by tokens. Use "
            "`pulse-train train`, or --tensor-model-parallel-size with --sequence-parallel."
        )
    if config.reward or config.metric_for_best_model not in ("loss", "eval_loss"):
        given = "--reward" if config.reward else "--metric-for-best-model"
        raise UserError(
            f"{given}: a script's data has no prompts to reply to, so its only score is the loss. "
            "Leave the flag out, or use `pulse-train train`."
        )
    config.refuse_settings_of_rewards()
    if config.sample_prompts:
        raise UserError(
            "--sample-prompts: a script's data has no template that prompts could be put in. "
            "Leave the flag out, or use `pulse-train train`."
        )


def _start(config: ScriptConfig, own: dict[str, Any], stack: ExitStack) -> None:
    setup = stack.enter_context(set_up(config, fit_batch_size=with_batch_size))
    file = Path(stack.enter_context(TemporaryDirectory(prefix="pulse-train-")), "deepspeed.json")
    file.write_text(json.dumps(setup.settings))
    args = namespace_of(setup, str(file))
    vars(args).update(own)
    tokenizer = state.ScriptTokenizer(setup.model_source.tokenizer.pretrained)
    state.current = state.Globals(setup, args, tokenizer)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(config.seed % 2**32)


def _train(
    dataloader_provider: Function,
    model_provider: Function,
    forward_step: Function,
    monitor: StopMonitor,
) -> None:
    setup, args = state.started().setup, state.get_args()
    mesh = setup.mesh
    run = open_run(setup, data_fingerprint=json.dumps(setup.config.data.data_path))
    mesh.world.print(parameter_count(setup.model_config))
    stage, stages = mesh.rank("pipeline"), mesh.size("pipeline")
    model = model_provider(pre_process=stage == 0, post_process=stage == stages - 1)
    _check_model(model, stages, mesh.layout.zero)
    mesh.world.print(*Schedule.of(setup.config, args.train_iters).notes())
    engine, progress = start_engine(setup, run, model), run.progress
    args.iteration, args.consumed_train_samples = progress.iteration, progress.samples
    args.consumed_valid_samples = _validation_samples(run)
    with mesh.world.together(), args.watching_reads() as read:
        try:
            loaders = dataloader_provider()
        except (StopIteration, RuntimeError) as error:
            # Within a generator, Python turns StopIteration into RuntimeError.
            if not isinstance(error.__cause__ or error, StopIteration):
                raise
            raise UserError(
                f"The dataloader provider ran out of data while it skipped the "
                f"{args.consumed_train_samples} consumed samples. Is it over-skipping? Each "
                f"batch that a rank skips stands for {args.micro_batch_size} x "
                f"{mesh.size('data')} samples, one micro-batch on each data-parallel rank."
            ) from None
    iterators = {
        split: None if loader is None else iter(loader)
        for split, loader in zip(SPLITS, loaders, strict=True)
    }
    source = ScriptSource(model, forward_step, iterators, progress)
    run.plan(source.total_steps)
    if run.earlier_result({}):
        return
    run.begin(setup.settings, setup.kernels, setup.gpu_memory)
    if "consumed_valid_samples" not in read:
        source.skip_validation_samples()
    # The script's forward steps compute their own loss, so the trainer's is never used.
    trainer = RankTrainer(model.model, CrossEntropy(), setup.config, mesh, engine, progress)
    schedule = Schedule.of(setup.config, source.total_steps)
    train_loop(trainer, run, source, schedule.learning_rate, monitor, Callbacks())


def _validation_samples(run: Run) -> int:
    """The rows that validation has taken so far. For an earlier release's run, work them out."""
    progress, manifest = run.progress, run.resume.manifest
    if progress.validation_samples is None:
        assert manifest is not None
        config, last = manifest.config, progress.validated or 0
        # The last validation of a finished run may lie between two intervals.
        validations = math.ceil(last / (config["eval_interval"] or last or 1))
        steps = state.get_args().eval_iters
        progress.validation_samples = validations * steps * config["global_batch_size"]
    return progress.validation_samples


def _check_model(model: Any, stages: int, zero: int) -> None:
    if not isinstance(model, LlamaModel | LlamaModelPipe):
        raise UserError("model_provider must return a LlamaModel or a LlamaModelPipe.")
    if isinstance(model, LlamaModel) and stages > 1:
        raise UserError("With a pipeline, model_provider must return a LlamaModelPipe.")
    if isinstance(model, LlamaModelPipe) and zero > 1:
        raise UserError(f"A LlamaModelPipe works with --zero-stage 0 or 1, not {zero}.")
    for name, parameter in model.named_parameters():
        if "placement" not in vars(parameter):
            raise UserError(
                f"The script adds the parameter {name}, which no checkpoint could hold."
            )


def _loaders(datasets_provider: Function) -> list[Iterator[Any] | None]:
    """Megatron's order: each global batch is cut into micro-batches that the ranks take in turn."""
    args, mesh = state.get_args(), state.mesh()
    validations, interval = 1, args.eval_interval
    if interval:
        validations += max(args.train_iters // interval - args.iteration // interval, 0)
    train = BatchSizes.of(state.started().setup.config.data).packs_in(args.train_iters)
    held_out = args.eval_iters * args.global_batch_size
    valid = args.consumed_valid_samples + validations * held_out
    if mesh.tp.rank:
        return [None] * 3
    datasets = datasets_provider([train, valid, held_out])
    size, stride = args.micro_batch_size, args.micro_batch_size * mesh.size("data")

    def loader(dataset: Any, consumed: int) -> Iterator[Any]:
        rounds = range(consumed, len(dataset) - stride + 1, stride)
        firsts = (first + size * mesh.rank("data") for first in rounds)
        batches = (list(range(first, first + size)) for first in firsts)
        return iter(DataLoader(dataset, batch_sampler=batches))

    consumed = [args.consumed_train_samples, args.consumed_valid_samples, 0]
    pairs = zip(datasets, consumed, strict=True)
    return [None if dataset is None else loader(dataset, taken) for dataset, taken in pairs]
