"""What each rank of `pulse-train train` does."""

import sys
from dataclasses import replace

from pulse_train.config.objective import WITH_REFERENCE
from pulse_train.config.runs import TrainConfig
from pulse_train.data.dataset.loading import load_data
from pulse_train.data.dataset.sampler import StepSampler
from pulse_train.data.readers.in_memory import GivenData
from pulse_train.engine.engine import zero_init
from pulse_train.engine.modules import PipelineStage
from pulse_train.errors import UserError
from pulse_train.launch.signals import StopMonitor, StopReason
from pulse_train.losses.base import SideSums
from pulse_train.losses.objectives import choose_loss
from pulse_train.optim.schedule import batch_sizes, total_steps
from pulse_train.planning.advice import patience_warning
from pulse_train.planning.summary import print_summary
from pulse_train.replies import LossFunction
from pulse_train.results import TrainResult
from pulse_train.run.directory import writing
from pulse_train.trainer.batch_builder import BatchBuilder
from pulse_train.trainer.reference import ReferencePass
from pulse_train.trainer.release import closing_engine, free_memory
from pulse_train.trainer.run_on_engine import RunOnEngine
from pulse_train.trainer.setup import RunSetup, set_up
from pulse_train.training.callbacks import Callbacks
from pulse_train.training.data_sources import refuse_different_data, shared_sources
from pulse_train.training.dataset_batches import DatasetBatches
from pulse_train.training.frozen_tokens import check_frozen_tokens
from pulse_train.training.loop import train_loop
from pulse_train.training.sample_prompts import read_prompts
from pulse_train.training.sample_replies import SampleReplies


def train_as_rank(
    config: TrainConfig,
    monitor: StopMonitor,
    loss_function: LossFunction | None = None,
    given: GivenData | None = None,
    callbacks: Callbacks | None = None,
) -> TrainResult:
    with set_up(config, choose_layout=True) as setup:
        result = _train(setup, monitor, loss_function, given, callbacks or Callbacks())
        free_memory(setup.model_config)
        return result


def _train(
    setup: RunSetup,
    monitor: StopMonitor,
    loss_function: LossFunction | None,
    given: GivenData | None,
    callbacks: Callbacks,
) -> TrainResult:
    config, mesh, world = setup.config, setup.mesh, setup.mesh.world
    length = config.seq_length
    assert length is not None
    date, path = setup.resume.template_date, setup.directory.path
    sources = shared_sources(config, world, given)
    with world.together():
        batch_sizes(config)  # A mistake in the ramp-up should not wait for the tokenizer.
        data = load_data(config, setup.model_source.tokenizer, length, sources, date)
        sampler = StepSampler(
            data.train, length, config.global_batch_size, config.seed, config.rampup_batch_size
        )
    refuse_different_data(data, world, given)
    if config.load_best_model_at_end and (not data.valid or config.eval_iters == 0):
        patience = config.early_stopping_patience
        asks = "--early-stopping-patience" if patience else "--load-best-model-at-end"
        fix = "--eval-iters 0 turns it off" if data.valid else "give --valid-data-path or --split"
        raise UserError(f"{asks} needs validation: {fix}.")
    world.print(*data.describe())
    if data.train.weights:
        world.print(f"The weights are shares of the {data.train.weighed_by}.")
    prompts = read_prompts(config, data, world)
    trainer = RunOnEngine(setup, data.template, data.train.fingerprint, loss_function)
    with world.together():
        resumes = setup.resume.continues
        warnings = check_frozen_tokens(setup.model_source, data, config, resumes)
        world.print(*warnings, file=sys.stderr)
        total = total_steps(config, sampler, trainer.progress)
        trainer.run.plan(total, next((corpus.fingerprint for corpus in data.valid.values()), None))
        if not trainer.run.idle:
            print_summary(setup, data, sampler, total, trainer.progress.iteration)
        if world.rank == 0:
            with writing(path):
                data.write_account(path)
    tests = {name: corpus.fingerprint for name, corpus in data.test.items()}
    if earlier := trainer.run.earlier_result(tests):
        return _with_history(earlier, trainer)
    reference = ReferencePass(trainer) if config.objective in WITH_REFERENCE else None
    warnings = patience_warning(setup.resolved.stopping, setup.resolved.validation, total)
    world.print(*warnings, file=sys.stderr)
    with zero_init(setup.settings, mesh):
        model = setup.build_model()
    module = PipelineStage(model, mesh) if mesh.size("pipeline") > 1 else model
    trainer.start(module)
    trainer.begin()
    table: dict[int, SideSums] = {}
    loss = choose_loss(config, data.has_token_weights, table, loss_function)
    builder = BatchBuilder(model, loss, config, mesh, trainer.engine.forward)
    batches, progress = DatasetBatches(data, sampler, builder, config, total), trainer.progress
    with closing_engine(trainer.engine, world):
        stop = None
        if reference:
            stop = reference.run(builder, batches.examples_ahead(progress), table, monitor)
        if stop is None:
            replies = SampleReplies(prompts, data.template, trainer, model, builder)
            result = train_loop(trainer, batches, monitor, callbacks, replies)
        else:
            result = _stop_in_reference_pass(trainer, stop)
    callbacks.agree(world)  # One may have failed on the last scores.
    return _with_history(result, trainer)


def _with_history(result: TrainResult, trainer: RunOnEngine) -> TrainResult:
    history = trainer.directory.history() if trainer.world.rank == 0 else []
    return replace(result, history=trainer.world.broadcast(history))


def _stop_in_reference_pass(trainer: RunOnEngine, stop: StopReason) -> TrainResult:
    world, iteration = trainer.world, trainer.progress.iteration
    with world.together():
        if world.rank == 0:
            trainer.directory.set_status("stopped", iteration, stop.name)
    world.print(f"Stopped in the reference pass ({stop.name}). The same command resumes.")
    return TrainResult(iteration, finished=False, model=None)
